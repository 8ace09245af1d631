import json

import pytest
from support.standin import Fail, Say, call
from support.steps import agent, save, sh

KEY, TOKEN = "sk-made-up-0123456789", "hf_made_up_9876543210"


@pytest.fixture(autouse=True)
def secrets(monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", KEY)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("DB_PASSWORD", "unlisted-password")


def everything_kept(project, outcome, model):
    files = [file.read_bytes() for file in project.run_folder().rglob("*") if file.is_file()]
    bodies = json.dumps([request.body for request in model.requests])
    return b"".join(files).decode(errors="replace") + bodies + outcome.stdout + outcome.stderr


def test_who_sees_which_variable(project, model):
    model.queue(call("run_command", command="env > agent.env"), "Done.")
    save(project, sh("c", "env > step.env"), agent(), secrets=["HF_TOKEN"]).run()
    for file, expected in ("step.env", [False, True, True]), ("agent.env", [False, True, False]):
        assert [
            value in project.read(file) for value in (KEY, TOKEN, "unlisted-password")
        ] == expected


def test_no_secret_reaches_a_model_a_run_file_or_the_screen(project, model):
    project.write("notes.txt", f"{KEY} {TOKEN}")
    looks = [
        ("read_file", {"path": "notes.txt"}),
        ("search_files", {"pattern": "made"}),
        ("run_command", {"command": "cat notes.txt; cat notes.txt >&2"}),
    ]
    model.queue(Say(calls=looks), Fail(401, f"bad key {KEY}"))
    steps = (
        sh(
            "c",
            "cat notes.txt; echo $HF_TOKEN >&2; false",
            set={"got": ".+"},
            on_failure="continue",
        ),
        agent(prompt="See {{ got }} {{ results.c }}"),
    )
    flags = "--provider", "openrouter", "--model", "m", "--base-url", model.url(), "-v"
    outcome = save(project, *steps, secrets=["HF_TOKEN"]).run(*flags, code=1)
    assert KEY in model.requests[0].headers["authorization"]
    assert len(model.requests[-1].tool_results) == 3
    kept = everything_kept(project, outcome, model)
    assert (KEY in kept, TOKEN in kept) == (False, False)


def test_a_mask_is_never_written_over_its_secret(project, model):
    project.write("settings.txt", TOKEN)

    def respond(request):
        results = request.tool_results
        return (
            call("write_file", path="settings.txt", content=results[0])
            if len(results) == 1
            else "Done."
        )

    model.respond = respond
    model.queue(call("read_file", path="settings.txt"))
    save(project, agent(), secrets=["HF_TOKEN"]).run()
    assert model.requests[-1].last.startswith("ERROR:")
    assert project.read("settings.txt") == TOKEN


def test_a_flow_cannot_send_a_key_elsewhere(project, model):
    with type(model)() as other:
        pin = {"type": "openrouter", "model": "m", "base_url": other.url()}
        assert other.url() in save(project, agent(), provider=pin).run(code=2).stderr
        assert not other.requests
