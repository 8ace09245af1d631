"""What the server says when it refuses, and what Home says of a run that it cannot repeat whole."""

import re

from support.served import Served
from support.standin import Say, StandIn

from saage.errors import UsageError
from saage.remote.protocol import packed, unpacked

FOR_A_TERMINAL = re.compile(r"--[a-z]|saage [a-z]+")


def test_a_refusal_names_its_fields_in_words_for_a_page(served):
    served.flow(
        "needy",
        "{inputs: {n: {type: integer}, who: {required: true}}, workflow: [{id: a, type: agent, prompt: Go.}]}",
    )
    request = {"flow": "needy", "overrides": {"n": "abc"}, "budget": {"seconds": "soon"}}
    refused = served.post("/api/jobs", 422, **request, provider="openai", model="m")
    assert set(refused["fields"]) == {"overrides.n", "budget.seconds", "provider"}
    assert sorted(refused["detail"].splitlines()) == sorted(refused["fields"].values())
    assert not FOR_A_TERMINAL.search(refused["detail"])
    assert set(served.post("/api/jobs", 422, flow="needy", provider="x")["fields"]) == {"provider"}
    assert "pass --provider and --model" in served.saage("run", "needy").stderr

    served.flow("needy", "workflow: [{id: a, type: gate, prompt: Well}]")
    job = served.launch("needy")
    served.until(job, "waiting")
    served.flow(
        "needy", "workflow: [{id: a, type: gate, prompt: Well}, {id: b, type: command, run: ls}]"
    )
    refused = served.post(f"/api/jobs/{job}/approve", 409)
    assert list(refused["fields"]) == ["force"] and not FOR_A_TERMINAL.search(refused["detail"])
    assert "add --force" in served.saage("approve", job).stderr
    served.post(f"/api/jobs/{job}/approve", force=True)
    served.until(job, "completed")


def test_run_again_says_what_it_cannot_fill_in(served, tmp_path):
    knobs = ("--set", "name=key [masked:OLD_TOKEN]", "--set", "extra='7'")
    ran = served.saage(
        "run", "greet", *knobs, "--workspace", tmp_path, "--mode", "edit", "--run-id", "odd"
    )
    assert ran.returncode == 0, ran.stderr
    page = served.client.get("/?again=odd").text
    assert "masked secret" in page and "OLD_TOKEN" not in page
    assert f"It worked in {tmp_path}" in page and "cannot set its edit mode" in page
    assert "is gone or cannot be read" in served.client.get("/?again=none").text


def test_plain_words_survive_a_note_that_was_cut_off(served):
    start = '{"flow": "greet", "knobs": [{"name": "times", "value": "2"}], "note": "'
    with StandIn() as model, served.using(model):
        model.queue(Say(start + "And so on. " * 99, stop="truncated"))
        proposal = served.post("/api/parse", text="greet twice")
    assert proposal["overrides"] == {"times": 2} and len(proposal["note"]) <= 300


def test_a_refusal_from_a_box_keeps_both_wordings():
    refusal = UsageError("it has changed. ", cli="Add --force.", web="Force it.", field="force")
    arrived = unpacked(packed(refusal))
    assert (str(arrived), arrived.web, arrived.fields) == (
        str(refusal),
        refusal.web,
        refusal.fields,
    )
    assert unpacked(b"from an older saage").web == "from an older saage"


def test_chat_is_a_link_and_does_not_count_as_a_flow(tmp_path):
    (tmp_path / "empty").mkdir()
    server = Served(tmp_path).start("--flow-path", tmp_path / "empty")
    try:
        page = server.client.get("/").text
    finally:
        server.close()
    assert "No flows yet" in page and '<a id="flow-chat" href="/chat"' in page
