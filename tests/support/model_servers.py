"""Real model servers on loopback: llama.cpp, Ollama and a LiteLLM proxy.

Each gets an empty environment and `folder` as its HOME, logs to `folder / "server.log"`, and yields
its root URL.
"""

import json
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx2
import psutil

STARTUP_SECONDS = 120
_LITELLM_DOWNLOADS = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS")


@contextmanager
def llama_server(binary, model, template, folder, context):
    port = _free_port()
    command = [
        *(binary, "--model", model, "--jinja", "--chat-template-file", template),
        *("--host", "127.0.0.1", "--port", port, "--ctx-size", context, "--parallel", 1),
        *("--temp", 0, "--threads", 1),
    ]
    with _serving(command, {}, folder, port, "/health") as url:
        yield url


@contextmanager
def ollama_server(binary, model, template, folder, context):
    """It serves the GGUF file `model` as `smollm2`."""
    port = _free_port()
    env = {
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_CONTEXT_LENGTH": str(context),
        "OLLAMA_NO_CLOUD": "1",
    }
    (folder / "Modelfile").write_text(
        f'FROM {model}\nTEMPLATE """{template.read_text().rstrip()}"""\n'
        "PARAMETER stop <|im_end|>\nPARAMETER num_thread 1\nPARAMETER top_k 1\n"
    )
    with _serving([binary, "serve"], env, folder, port, "/") as url:
        create = [binary, "create", "smollm2"]
        env["HOME"] = str(folder)
        done = subprocess.run(create, cwd=folder, env=env, capture_output=True)
        assert done.returncode == 0, done.stderr
        yield url


@contextmanager
def litellm_proxy(binary, upstream, key, folder):
    """It serves the Chat Completions server at `upstream` as `smollm2`, to those who have `key`."""
    port = _free_port()
    route = {"model": "hosted_vllm/smollm2", "api_base": upstream, "api_key": "none"}
    config = {
        "model_list": [{"model_name": "smollm2", "litellm_params": route}],
        "general_settings": {"master_key": key},
        "router_settings": {"num_retries": 0, "disable_cooldowns": True},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    command = [
        *(binary, "--config", "config.yaml"),
        *("--host", "127.0.0.1", "--port", port),
    ]
    env = {f"LITELLM_LOCAL_{name}": "True" for name in _LITELLM_DOWNLOADS}
    env["LITELLM_MODE"] = "PRODUCTION"  # or it reads .env files
    with _serving(command, env, folder, port, "/health/liveliness") as url:
        yield url


@contextmanager
def _serving(command, env, folder, port, health):
    log, url = folder / "server.log", f"http://127.0.0.1:{port}"
    with log.open("wb") as output:
        server = psutil.Popen(
            list(map(str, command)),
            cwd=folder,
            env=env | {"HOME": str(folder)},
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + STARTUP_SECONDS
        while not _answers(url + health):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield url
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in (server, *server.children(recursive=True)):  # Ollama has a runner
                process.kill()
        server.wait()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _answers(url):
    try:
        return httpx2.get(url, trust_env=False).status_code == 200
    except httpx2.TransportError:
        return False
