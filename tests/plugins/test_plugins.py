"""The package in docs/plugins.md, installed with pip, and used through the command line."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
import tomlkit
from click.testing import CliRunner
from support.project import SAAGE, finish, kill, wait_until
from support.served import Served
from support.standin import StandIn

import saage
from saage.cli import cli
from saage.config import ProviderSpec, load_config
from saage.spec.schema import flow_schema

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "plugins.md").read_text("utf-8")
FILES = dict(re.findall(r"^`saage-demo/(\S+)`:\n\n```\w+\n(.*?)^```", PAGE, re.M | re.S))
FILES["saage_demo/executor.py"] = (DOCS / "examples/executor.py").read_text("utf-8")
ASK = "workflow: [{id: ask, type: agent, prompt: Hello}]"
FIRST = "{id: first, type: command, run: echo first >>count}"

ODD = """
import os
from saage import Halt, Reply

class Down:
    def __init__(self, spec):
        self.spec = spec

    async def complete(self, conversation):
        if self.spec.model == "halt":
            raise Halt("provider", "line down")
        raise RuntimeError("bad key " + os.environ.get("DOWN_PASS", ""))

class Picky:
    def __init__(self, spec):
        self.word = spec.options["word"] + os.environ[spec.api_key_env]

    async def complete(self, conversation):
        return Reply(self.word)

def untyped(*anything): ...
"""
ODD_ENTRIES = {
    "saage.providers": {
        "down": "saage_odd:Down",
        "picky": "saage_odd:Picky",
        "broken": "saage_absent:x",
        "scripted": "saage_absent:x",
    },
    "saage.tools": {
        "broken": "saage_absent:x",
        "read_file": "saage_absent:x",
        "untyped": "saage_odd:untyped",
        "tally": "saage_demo.tools:count_words",
    },
    "saage.executors": {"broken": "saage_absent:x", "partial": "saage_odd:untyped"},
}


def wheel(folder, name, files, groups):
    """Written by hand, since no build backend can be fetched offline."""
    info, path = f"{name}-1.0.dist-info", folder / f"{name}-1.0-py3-none-any.whl"
    entries = "".join(
        f"[{group}]\n" + "".join(f"{key} = {value}\n" for key, value in names.items())
        for group, names in groups.items()
    )
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": entries,
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(path, "w") as archive:
        for file, text in files.items():
            archive.writestr(file, text)
    return path


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder, files = tmp_path_factory.mktemp("plugins"), dict(FILES)
    groups = tomlkit.parse(files.pop("pyproject.toml"))["project"]["entry-points"]
    wheels = [
        wheel(folder, "saage_demo", files, groups),
        wheel(folder, "saage_odd", {"saage_odd.py": ODD}, ODD_ENTRIES),
    ]
    pip = [sys.executable, "-m", "pip", "--isolated", "install", "--no-index", "--no-cache-dir"]
    subprocess.run([*pip, "--target", folder / "site", *wheels], check=True, capture_output=True)
    return folder / "site"


@pytest.fixture(autouse=True)
def site(installed, tmp_path, monkeypatch):
    """A copy of the installed packages, on the path of this process and of those it starts."""
    folder = shutil.copytree(installed, tmp_path / "site")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return folder


def uninstall(site):
    """Returns the function that installs the demo again."""
    info = site / "saage_demo-1.0.dist-info"
    away = info.rename(site.parent / "away")
    importlib.invalidate_caches()
    return lambda: away.rename(info)


def configure(home, text):
    (home / ".saage").mkdir(exist_ok=True)
    (home / ".saage/config.yaml").write_text(text)


def test_a_provider_is_named_by_a_flag_a_flow_or_the_config(project, home):
    def answer(flow, *flags):
        done = project.flow(flow).saage("run", "flow.yaml", "--json", *flags, code=0)
        return done.shared["results"]["ask"]

    assert answer(ASK, "--provider", "parrot").startswith("You said: Hello")
    assert answer(f"provider: {{type: parrot, options: {{greeting: Hi}}}}\n{ASK}").startswith("Hi:")
    configure(home, "provider: {type: parrot, options: {greeting: Ahoy}}")
    assert answer(ASK).startswith("Ahoy: Hello")
    assert '"parrot"' in json.dumps(flow_schema())


@pytest.fixture
def set_up(monkeypatch):
    def run(*flags, stdin="", code=0):
        with monkeypatch.context() as patch:
            patch.setenv("PATH", "")  # no coding agent is to be found
            done = CliRunner().invoke(cli, ["setup", *flags], input=stdin, catch_exceptions=False)
        assert done.exit_code == code, done.output
        return done.output

    return run


def test_setup_saves_a_provider_that_a_flag_names(project, set_up):
    assert "It answers." in set_up("--provider", "parrot")
    assert "You said" in project.flow(ASK).saage("run", "flow.yaml", "--json", code=0).stdout
    set_up("--model", "grey")
    assert load_config().provider == ProviderSpec(type="parrot", model="grey")


@pytest.mark.parametrize("model", ["", "grey"])
def test_setup_offers_a_provider_in_its_menu(set_up, model):
    output = set_up(stdin=f"parrot\n{model}\n")
    assert "parrot" in output.splitlines()[0] and "scripted" not in output
    assert load_config().provider == ProviderSpec(type="parrot", model=model or None)


def test_setup_checks_a_provider_with_its_saved_options_and_key(home, set_up, monkeypatch):
    monkeypatch.setenv("PICKY_PASS", "made-up-word-123")
    configure(home, "provider:\n  type: picky\n  options: {word: Hi}\n")
    assert "It answers." in set_up("--provider", "picky", "--api-key-env", "PICKY_PASS")
    assert load_config().provider.options == {"word": "Hi"}


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        ("parot", 2, "did you mean 'parrot'?"),
        ("scripted", 2, "not 'scripted'"),
        ("parrot --key-stdin", 2, "reads its key from the environment"),
        ("broken", 1, "failed to load"),
        ("picky", 1, "cannot be set up"),
        ("down --api-key-env DOWN_PASS", 1, "bad key"),
    ],
)
def test_setup_saves_no_provider_that_does_not_work(set_up, monkeypatch, flags, code, words):
    monkeypatch.setenv("DOWN_PASS", "made-up-word-123")
    output = set_up("--provider", *flags.split(), code=code)
    assert words in output and "made-up" not in output
    assert load_config().provider is None


def test_the_server_offers_a_provider_and_launches_with_it(tmp_path):
    server = Served(tmp_path / "served", PYTHONPATH=os.environ["PYTHONPATH"])
    server.flow("ask", ASK)
    with closing(server.start()):
        assert "<option>parrot</option>" in server.client.get("/").text
        refusal = server.post("/api/jobs", 422, flow="ask", provider="parot")
        assert "did you mean 'parrot'?" in str(refusal)
        job = server.post("/api/jobs", 201, flow="ask", provider="parrot")["job_id"]
        server.until(job, "completed")
        assert "You said: Hello" in server.saage("logs", job).stdout


def test_a_usd_budget_needs_a_price_and_counts_by_it(project):
    assert "price" in project.flow(f"provider: parrot\n{ASK}").run("--budget=usd=9", code=2).stderr
    project.flow(f"provider: {{type: parrot, price: {{input: 1, output: 2}}}}\n{ASK}")
    assert project.run("--budget=usd=9").json["usage"]["cost_usd"] == pytest.approx(20e-6)


@pytest.mark.parametrize(
    "first",
    [
        "type: down",
        "type: down, model: halt",
        "type: local, model: m, base_url: 'URL', retry: {max_attempts: 1}",
    ],
)
def test_a_plugin_is_a_fallback_and_has_fallbacks(project, first):
    with StandIn() as server:
        url = server.url()  # and nothing listens there afterwards
    project.flow(f"provider: {{{first.replace('URL', url)}, fallback: [{{type: parrot}}]}}\n{ASK}")
    assert project.run().shared["results"]["ask"].startswith("You said")


def test_a_failing_provider_halts_the_run_and_shows_no_key(project, home, monkeypatch):
    monkeypatch.setenv("DOWN_PASS", "made-up-word-123")
    configure(home, "provider: {type: down, api_key_env: DOWN_PASS}")
    done = project.flow(ASK).run(code=1)
    assert done.error["kind"] == "provider" and "bad key" in done.error["message"]
    assert "made-up" not in done.stdout + done.stderr + json.dumps(project.ledger())
    project.resume("--provider", "parrot")


@pytest.mark.parametrize("setting", ["base_url: 'http://127.0.0.1:9'", "api_key_env: MY_PASS"])
def test_a_flow_cannot_choose_a_plugins_key_or_address(project, home, setting):
    pin = f"provider: {{type: parrot, {setting}}}"
    assert "If you trust it" in project.flow(f"{pin}\n{ASK}").run(code=2).stderr
    configure(home, pin)
    project.run()


def test_a_provider_carries_over_to_a_resume_and_is_missed_there(project, site):
    project.flow("""
        workflow:
          - {id: check, type: command, run: test -e go}
          - {id: ask, type: agent, prompt: Hello}
    """).run("--provider", "parrot", code=1)
    project.write("go", "")
    reinstall, before = uninstall(site), project.ledger()
    assert "not 'parrot'; if it is a plug-in, install" in project.resume(code=2).stderr
    assert project.ledger() == before and "failed" in project.saage("runs", code=0).stdout
    reinstall()
    assert project.resume().shared["results"]["ask"].startswith("You said")


@pytest.mark.parametrize("name", ["count_words", "tally"])
def test_a_tool_exists_only_where_it_is_named(project, name):
    class Caller:
        async def complete(self, conversation):
            if len(conversation.messages) == 1:
                return saage.Reply(calls=(saage.ToolCall("1", name, {"text": "a b c"}),))
            return saage.Reply(conversation.messages[-1].text)

    project.write("count/skill.md", f"---\ntools: [{name}]\n---\nCount.")
    project.flow(f"""
        workflow:
          - {{id: step, type: agent, prompt: Count., tools: [{name}]}}
          - {{id: skill, type: agent, skill: count}}
          - {{id: neither, type: agent, prompt: Count.}}
    """)
    results = saage.run_flow("flow.yaml", provider=Caller()).shared["results"]
    assert (results["step"], results["skill"]) == ("3", "3")
    assert "not allowed" in results["neither"]


def test_validate_and_test_know_a_tool_and_built_in_names_stay_built_in(project, site):
    project.flow(
        "workflow: [{id: ask, type: agent, prompt: Count., tools: [count_words, read_file]}]",
        "replies: {ask: [{calls: [{count_words: {text: a b}}]}, Two.]}",
    )
    project.saage("validate", "flow.yaml", code=0)
    project.saage("test", ".", code=0)
    project.run()  # as `scripted`, which a broken plug-in also calls itself
    uninstall(site)
    assert "unknown tool 'count_words'" in project.saage("test", ".", code=2).stderr


@pytest.mark.parametrize(
    ("step", "executor", "words"),
    [
        ("provider: parot", "", "did you mean 'parrot'?"),
        ("provider: broken", "", "provider plug-in 'broken' (saage_absent:x) failed to load"),
        ("tools: [count_word]", "", "did you mean 'count_words'?"),
        ("tools: [broken]", "", "tool plug-in 'broken' (saage_absent:x) failed to load"),
        ("tools: [untyped]", "", "cannot make a tool of"),
        ("tools: [tally], uses: claude", "", "cannot call the Python tool tally"),
        ("", "backgrund", "did you mean 'background'?"),
        ("", "broken", "executor plug-in 'broken' (saage_absent:x) failed to load"),
        ("", "background", "cannot be set up: KeyError('folder')"),
        ("", "partial", "has no `submit` method"),
    ],
)
def test_a_bad_plugin_is_refused_before_the_first_step(
    project, home, step, executor, words, monkeypatch
):
    monkeypatch.setenv("PATH", "")  # no agent program is to be found
    configure(home, f"executors: {{spare: {{type: {executor or 'slurm'}}}}}")
    second = (
        f"type: agent, prompt: Go., {step}" if step else "type: command, run: ls, runs_on: spare"
    )
    project.flow(f"provider: parrot\nworkflow: [{FIRST}, {{id: second, {second}}}]")
    done = project.run(code=2)
    assert words in done.stderr + done.stdout
    assert not project.lines("count")


def test_a_name_that_two_packages_add_is_refused(project, site):
    with (site / "saage_odd-1.0.dist-info/entry_points.txt").open("a") as file:
        file.write("[saage.providers]\nparrot = saage_odd:Down\n")
    assert "several packages" in project.flow(ASK).run("--provider", "parrot", code=2).stderr


@pytest.fixture
def job(project, home):
    """A flow whose job waits for the file `go`."""
    if not shutil.which("setsid"):
        pytest.skip("no setsid")
    configure(home, "executors: {spare: {type: background, folder: ~/jobs, poll: 0.05, n: 1.50}}")
    project.flow("""
        workflow:
          - id: job
            type: command
            runs_on: spare
            run: echo ran >>count; until [ -e go ]; do sleep 0.05; done; echo loss=3
            set: {loss: 'loss=(\\d)'}
    """)
    engine = project.spawn(*project.run_args())
    wait_until(lambda: project.lines("count") or engine.poll() is not None)
    assert engine.poll() is None, finish(engine).stdout
    yield engine
    project.write("go", "")


def test_an_executors_job_outlives_the_engine_and_is_not_repeated(project, job, site):
    kill(job)
    reinstall = uninstall(site)
    assert "'background'" in project.resume(code=2).stderr
    project.saage("runs", code=0)
    reinstall()
    project.write("go", "")
    assert finish(project.spawn("resume", "r", "--json")).shared["loss"] == 3
    assert project.lines("count") == ["ran"]


def test_an_executors_job_is_cancelled_without_its_engine(project, job, home):
    kill(job)
    project.saage("cancel", "r", code=0)
    assert len(list(home.glob("jobs/*/cancelled"))) == 1


def test_built_in_names_never_read_entry_points(project, home):
    configure(home, "provider: scripted\nexecutors: {gpu: {type: slurm}}")
    project.flow(f"workflow: [{FIRST}]")
    command = [
        sys.executable,
        "-X",
        "importtime",
        *SAAGE[1:],
        "run",
        "flow.yaml",
        "--provider=local",
    ]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "saage.plugins" in imports and "importlib.metadata" not in imports
