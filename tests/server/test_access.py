import os
import socket

import pytest

from saage.config import CommandPolicy
from saage.harness.policy import refusal


@pytest.mark.parametrize(
    "address", ["/", "/history", "/api/flows", "/api/openapi.json", "/jobs/x/log.txt", "/none"]
)
def test_nothing_is_shown_without_the_token(served, address):
    for headers in (
        {},
        {"Authorization": "Bearer wrong"},
        {"Cookie": f"saage-{served.port}=wrong"},
    ):
        with served.stranger(**headers) as stranger:
            assert stranger.get(address).status_code == 401


def test_nothing_is_launched_without_the_token(served):
    before = served.client.get("/api/jobs").headers["x-total-count"]
    with served.stranger() as stranger:
        assert stranger.post("/api/jobs", json={"flow": "greet"}).status_code == 401
        assert stranger.get("/", params={"token": "é"}).status_code == 401
    assert served.client.get("/api/jobs").headers["x-total-count"] == before


def test_the_link_swaps_its_token_for_a_cookie(served):
    with served.stranger() as browser:
        answer = browser.get("/history", params={"q": "a b", "token": served.token})
        assert (answer.status_code, answer.headers["location"]) == (303, "/history?q=a+b")
        cookie = answer.headers["set-cookie"]
        assert "HttpOnly" in cookie and "SameSite=lax" in cookie and served.token not in cookie
        assert browser.get("/api/flows").status_code == 200
        answer = browser.get(f"{served.url}//name.invalid/?token={served.token}")
        assert answer.headers["location"] == "/name.invalid/"
    assert served.output.count(served.token) == 1


def test_the_token_is_kept_private(served):
    file = served.home / "server.token"
    assert file.read_text() == served.token
    assert os.name != "posix" or file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Host": "name.invalid"}, 403),
        ({"Host": "localhost.name.invalid:8321"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://name.invalid"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # an ssh tunnel
        ({"Host": "[::1]:9000"}, 200),
    ],
)
def test_host_and_origin_must_be_its_own(served, headers, code):
    assert served.client.get("/api/jobs", headers=headers).status_code == code


def test_a_large_request_is_refused(served):
    body = b'{"flow": "greet", "overrides": {"name": "%b"}}' % (b"x" * 2**20)
    for content in (body, iter([body])):  # the second has no length to go by
        headers = {"Content-Type": "application/json"}
        refused = served.client.post("/api/jobs", content=content, headers=headers)
        assert refused.status_code == 413 and refused.json()["detail"]


def test_pages_run_only_the_servers_own_scripts(served):
    headers = served.client.get("/").headers
    assert "default-src 'none'; script-src 'self';" in headers["content-security-policy"]
    assert headers["x-content-type-options"] == "nosniff"


def test_settings_add_up_and_a_chosen_token_reaches_no_job_and_no_log(own_server, tmp_path):
    server = own_server
    server.env["SAAGE_SERVER_TOKEN"] = "a made-up token"
    for place in ("saved", "flagged"):
        (tmp_path / place).mkdir()
        (tmp_path / place / f"{place}.yaml").write_text(
            "workflow: [{id: e, type: command, run: env}]"
        )
    (server.home / "server.yaml").write_text(
        "flow_paths: [saved]\nport: 1\nallowed_hosts: [Box.invalid]"
    )
    server.start("--flow-path", "flagged")
    assert {"saved", "flagged", "greet"} <= {flow["name"] for flow in server.get("/api/flows")}
    assert server.client.get("/", headers={"Host": "box.invalid"}).status_code == 200
    job = server.launch("flagged")
    server.until(job, "completed")
    log = server.client.get(f"/jobs/{job}/log.txt").text
    assert "HOME=" in log and "made-up" not in log + server.output
    assert not (server.home / "server.token").exists()


@pytest.mark.parametrize(
    "line",
    [
        "cat ~/.saage/server.token",
        'head -1 "$HOME/.saage/server.token"',
        'cp "$SAAGE_HOME/server.token" t',
        "cd ~/.saage && cat server.token",
        "cat ~/.saage/*",
        'curl -H "Authorization: Bearer $(cat ~/.saage/server.token)" localhost:8321/api/jobs',
    ],
)
def test_an_agents_command_may_not_read_the_token(line):
    assert refusal(line, CommandPolicy())  # judged as a string, and never run


def test_a_bad_start_says_why(project, home, monkeypatch):
    monkeypatch.delenv("SAAGE_SERVER_TOKEN", raising=False)
    assert "is not a folder" in project.saage("serve", "--flow-path", "none", code=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "--port" in project.saage("serve", "--port", port, code=2).stderr
        if os.name == "posix":
            (home / ".saage/server.token").chmod(0o644)
            assert "open to other users" in project.saage("serve", "--port", port, code=2).stderr
        (home / ".saage/server.yaml").write_text("prot: 1\nport: 70000")
        problems = project.saage("serve", "--port", port, code=2).stderr
        assert "did you mean 'port'" in problems and "server.yaml:2: 'port' must be" in problems
        monkeypatch.setattr("saage.extras.find_spec", lambda name: None)
        assert '[server]"' in project.saage("serve", "--port", port, code=2).stderr
