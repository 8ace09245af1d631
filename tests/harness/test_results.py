"""Results that are more than a short text: images, long ones, and those of MCP servers."""

import base64
import io
import re
import sys
from pathlib import Path

import pytest
from PIL import Image
from support.standin import Events, Fail, Say, call
from support.steps import agent, save

SERVER = str(Path(__file__).parents[1] / "support" / "mcp_server.py")
LOOK = call("read_file", path="shot")


def picture(kind="png", size=(40, 20)):
    Image.new("RGB", size, "red").save(data := io.BytesIO(), kind)
    return data.getvalue()


def sizes(request):
    return [Image.open(io.BytesIO(data)).size for data in request.images]


@pytest.fixture
def shot(project):
    file = project.write("shot", "")
    file.write_bytes(picture())
    return file


@pytest.mark.parametrize(
    ("type_", "name", "kind"),
    [
        ("anthropic", "claude", "png"),
        ("openai", "gpt", "jpeg"),
        ("local", "devstral", "webp"),
        ("openrouter", "claude", "gif"),
    ],
)
def test_each_protocol_gets_images(project, model, shot, monkeypatch, type_, name, kind):
    monkeypatch.setenv("MADE_UP_KEY", "made-up-key-123")
    shot.write_bytes(picture(kind, (3136, 100)))
    model.queue(Say(calls=[*LOOK.calls, ("list_files", {}), *LOOK.calls]), "Red.")
    provider = {"type": type_, "model": name, "api_key_env": "MADE_UP_KEY"}
    save(project, agent(provider=provider)).run("--base-url", model.url(type_))
    assert sizes(model.requests[1]) == [(1568, 50)] * 2
    assert "3136x100 pixels, scaled to 1568x50" in model.requests[1].tool_results[0]
    assert len(list(project.run_folder().glob("logs/image-*"))) == 1


def test_an_image_is_sent_as_it_was_after_a_resume_in_a_later_step_and_in_a_fork(
    project, model, shot
):
    model.queue(LOOK, Fail(401), "Red.", "Still red.", "Red again.")
    save(project, agent(), agent("b", "Again.", continues="a")).run(code=1)
    shot.write_bytes(picture(size=(5, 5)))
    project.resume()
    project.saage("fork", "r", "b", code=0)
    first, *later = model.requests[1:]
    assert sizes(first) == [(40, 20)] and len(later) == 3
    assert all(each.messages[1 : len(first.messages)] == first.messages[1:] for each in later)
    assert b"iVBOR" not in (project.run_folder() / "ledger.jsonl").read_bytes()
    assert "an image of 40x20" in project.saage("report", "r", "--format", "json").stdout


@pytest.mark.parametrize(
    ("refusal", "most"),
    [
        (Fail(500, "image input is not supported"), 0),
        (Fail(422, "content must be a string"), 0),
        (Fail(500, "template error"), 0),
        (Fail(400, "At most 1 image(s) may be provided in one request"), 1),
    ],
)
def test_images_that_a_server_refuses_are_left_out(project, model, shot, refusal, most):
    replies = iter([LOOK, LOOK, "Done."])
    model.respond = lambda request: refusal if len(request.images) > most else next(replies)
    save(project, agent()).run()
    left_out = ["was left out" in text for text in model.requests[-1].tool_results]
    assert left_out == [True, not most]


@pytest.mark.parametrize(
    "outage", [[Fail(500)] * 3, [Events([{"error": {"type": "overloaded_error"}}])] * 2]
)
def test_an_outage_does_not_cost_a_conversation_its_images(project, model, shot, outage):
    model.queue(LOOK, *outage, "Red.")
    retry = {"max_attempts": 2, "base_delay": 0.001}
    assert "without its images" not in save(project, agent(provider={"retry": retry})).run().stderr
    assert model.requests[-1].images


def test_a_model_can_be_said_not_to_see(project, model, shot):
    model.queue(LOOK, "Done.")
    save(project, agent(provider={"vision": False})).run()
    assert not model.requests[1].images and "was left out" in model.requests[1].last


def test_images_count_toward_the_window(project, model, shot):
    shot.write_bytes(picture(size=(1500, 1500)))
    model.queue(Say(calls=LOOK.calls * 2, usage=(1000, 10)), "Notes.", "Done.")
    save(project, agent(provider={"context_window": 8000})).run()
    assert "Summarise this record" in model.requests[1].system
    assert "an image of 1500x1500" in model.requests[1].last and not model.requests[2].images


def test_a_damaged_image_is_an_error(project, model, shot):
    shot.write_bytes(picture()[:60])
    model.queue(LOOK, "Done.")
    save(project, agent()).run()
    assert model.requests[1].last.startswith("ERROR: shot cannot be read")


def with_server(project, *steps):
    servers = {"s": {"command": sys.executable, "args": [SERVER, "odd"]}}
    return save(project, *steps, mcp_servers=servers)


def test_an_odd_mcp_tool_costs_only_itself_and_results_come_whole(project, model):
    image = {"type": "image", "mimeType": "image/png", "data": base64.b64encode(picture()).decode()}
    content = [{"type": "text", "text": "Found 1."}, image]
    model.queue(
        Fail(400, "tools.2.custom.input_schema: JSON schema is invalid"),
        call("mcp__s__echo", content=content, structuredContent={"ids": [7]}),
        "Done.",
    )
    done = with_server(project, agent(mcp=["s"], tools=["mcp__s"])).run()
    first, last = model.requests[0], model.requests[-1]
    assert first.tools[:3] == ["mcp__s__echo", "mcp__s__either", "mcp__s__untyped"]
    assert last.tools == [name for name in first.tools if name != "mcp__s__untyped"]
    assert (
        "'broken' is left out" in done.stderr and "without the tool mcp__s__untyped" in done.stderr
    )
    either = {name: {"type": "array", "items": {}} for name in "ab"}
    assert last.body["tools"][1]["function"]["parameters"] == {
        "type": "object",
        "properties": either,
    }
    assert re.fullmatch(r'Found 1\.\n.*image.*\n\{"ids": \[7\]\}', last.tool_results[0])
    assert sizes(last) == [(40, 20)]


def test_a_cut_result_names_a_file_with_the_whole_also_for_a_fork(project, model, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2-hunter2")
    text = "line\n" * 4000 + "middle hunter2-hunter2\n" + "line\n" * 4000

    def respond(request):
        if named := re.search(r"the full result: (.*)\]$", request.last):
            return call("read_file", path=named[1], offset=4001, limit=1)
        return "Done."

    model.respond = respond
    model.queue(call("load_skill", name="long"))
    project.write("long/skill.md", text)
    save(project, agent(skills=["long"])).run()
    project.saage("fork", "r", "a/turn[2]", code=0)
    cut, whole = model.requests[-1].tool_results
    assert len(cut) <= 30_000 and "middle" not in cut and len(model.requests) == 5
    assert whole.startswith("4001\tmiddle [masked:MY_TOKEN]")
    assert model.requests[2].tool_results == [cut, whole]
