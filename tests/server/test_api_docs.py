import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.project import wait_until
from support.served import Served
from support.standin import StandIn

PAGE = (Path(__file__).parents[2] / "docs/server_api.md").read_text()
SECTIONS = dict(re.findall(r"^### (\w+ /api/\S+)\n(.*?)(?=^#+ |\Z)", PAGE, re.M | re.S))
STARTS = {"POST /api/jobs": "JOB", "POST /api/jobs/{id}/fork": "FORK"}
AFTERWARDS = {"reject": "failed", "resume": "waiting", "approve": "completed"}


def block(language, text):
    found = re.search(rf"```{language}\n(.*?)```", text, re.S)
    return found and found[1]


def holds(real, shown):
    """Whether the page's shortened answer is a part of the real one."""
    if isinstance(shown, dict):
        return all(key in real and holds(real[key], value) for key, value in shown.items())
    if isinstance(shown, list):
        return len(real) == len(shown) and all(map(holds, real, shown))
    return real == shown


def test_every_route_has_an_example(served):
    paths = served.get("/api/openapi.json")["paths"]
    routes = {f"{m.upper()} {path.replace('job_id', 'id')}" for path in paths for m in paths[path]}
    assert {route for route in routes if " /api/" in route} <= set(SECTIONS)


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("sh")), reason="needs curl")
def test_each_example_does_what_the_page_says(tmp_path):
    server = Served(tmp_path)
    chat = {"flow": "chat", "overrides": {"prompt": "Hi"}}
    server.flow("release", block("yaml", PAGE))
    words = '{"flow": "release", "knobs": [{"name": "version", "value": "2.10"}], "note": ""}'
    with StandIn(lambda request: words) as model:
        provider = {"type": "local", "model": "m", "base_url": model.url()}
        (server.home / "server.yaml").write_text(json.dumps({"parser_provider": provider}))
        (server.home / "config.yaml").write_text(json.dumps({"provider": provider}))
        opening = block("sh", PAGE).replace("8321", str(server.start().port))
        try:
            ids = {"CHAT": server.post("/api/jobs", 201, **chat)["job_id"], "JOB": ""}
            server.until(ids["CHAT"], "waiting")
            for route, section in SECTIONS.items():
                command = ["sh", "-ec", opening + block("sh", section)]
                out = subprocess.check_output(command, env=server.env | ids, text=True)
                if shown := block("text", section):
                    assert out.rstrip().splitlines()[-2:] == shown.splitlines()[-2:]
                    continue
                if name := STARTS.get(route):
                    ids[name] = json.loads(out)["job_id"]
                shown = block("json", section) or '{"job_id": "3fa9c41d07"}'
                assert holds(
                    json.loads(out), json.loads(shown.replace("3fa9c41d07", ids["JOB"]))
                ), out
                wait_until(lambda: not server.get("/api/jobs", status="running"))
                if status := AFTERWARDS.get(route.rpartition("/")[2]):
                    assert server.get(f"/api/jobs/{ids['JOB']}")["status"] == status
        finally:
            server.close()
