import re
import shutil

import pytest
from playwright.sync_api import expect
from support.marks import slow
from support.pages import MARKUP, button
from support.project import wait_until
from support.standin import StandIn, call


@slow
def test_a_message_waits_and_is_heard_by_the_selected_agent_alone(page, served):
    folder = served.flow(
        "talk",
        """
        workflow:
          - id: both
            type: parallel
            body:
              - {id: left, type: agent, prompt: You are left., tools: [run_command]}
              - {id: right, type: agent, prompt: You are right., tools: [run_command]}
        """,
    )
    wait = call("run_command", command="until [ -e go ]; do sleep 0.02; done")
    with StandIn(lambda r: "Done." if r.tool_results else wait) as model, served.using(model):
        job = served.launch("talk")
        wait_until(lambda: len(model.requests) == 2)
        page.goto(f"/jobs/{job}?step=both/left")
        box, messages = page.get_by_label("Message", exact=True), page.locator("#messages li")
        box.fill(f"For all: {MARKUP}")
        button(page, "Send").click()
        expect(box).to_have_value("")
        page.get_by_label("Send to").select_option(label="to both/left only")
        box.fill("For one")
        box.press("Control+Enter")
        expect(messages).to_contain_text([f"For all: {MARKUP}", "For one"])
        expect(messages).to_contain_text(["Waiting for an agent", "Waiting for both/left"])
        box.fill("A draft")
        (folder / "go").touch()
        expect(page.locator("#status")).to_have_text("completed")
    expect(messages).to_contain_text(["and by 1 more", "Received by both/left just now"])
    expect(box).to_have_value("A draft")
    box.clear()
    expect(box).to_be_hidden()
    heard = {"You are left" in str(r.body): r.last for r in model.requests[2:]}
    assert "For all" in heard[True] and "For one" in heard[True]
    assert "For all" in heard[False] and "For one" not in heard[False]


@slow
def test_finish_a_counting_loop(page, served):
    folder = served.flow(
        "counting",
        """
        workflow:
          - id: loop
            type: counting_loop
            max_iterations: 50
            body: [{id: work, type: command, run: "echo x >> passes; until [ -e go ]; do sleep 0.02; done"}]
          - {id: after, type: command, run: echo went on}
        """,
    )
    job = served.launch("counting")
    page.goto(f"/jobs/{job}")
    expect(page.get_by_role("link", name="Run again")).to_have_attribute("href", f"/?again={job}")
    expect(page.get_by_label("Message", exact=True)).to_have_count(0)  # it has no agent
    button(page, "Finish the loop").click()
    button(page, "Finish it").click()
    expect(page.locator("#graph")).to_contain_text("It will finish")
    (folder / "go").touch()
    expect(page.locator("#status")).to_have_text("completed")
    expect(page.locator("#log")).to_contain_text("went on")
    assert (folder / "passes").read_text() == "x\n"
    expect(page.locator(".controls")).to_have_count(0)
    assert "no loop to finish" in served.post(f"/api/jobs/{job}/finish", 409)["detail"]
    assert "has not started one" in served.post(f"/api/jobs/{job}/resume", 409, more=2)["detail"]


@slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_fork_at_a_turn_with_another_model_and_knob(page, served):
    served.flow(
        "forked",
        """
        inputs: {count: {type: integer, default: 1}}
        workflow:
          - {id: write, type: agent, prompt: Write., tools: [write_file]}
          - {id: show, type: command, run: "echo $(cat made.txt) {{ count }}"}
        outputs: {shown: results.show.stdout}
        """,
    )
    with StandIn() as model, served.using(model):
        model.queue(call("write_file", path="made.txt", content="first"), "Done.", "Done again.")
        job = served.launch("forked", count=2)
        served.until(job, "completed")
        page.goto(f"/jobs/{job}?step=write")
        changes = page.get_by_role("link", name="This step's changes")
        expect(changes).to_have_attribute("href", f"/jobs/{job}/changes?step=write")
        page.get_by_text("Fork from here").click()
        page.get_by_label("Start before").select_option(label="turn 2")
        page.get_by_label("Model").fill("other")
        expect(page.get_by_label("count")).to_have_value("2")
        page.get_by_label("count").fill("many")
        button(page, "Start the fork").click()
        expect(page.locator(".fork")).to_contain_text("must be a")
        page.get_by_label("count").fill("3")
        button(page, "Start the fork").click()
        expect(page.locator("#origin")).to_contain_text(f"Forked from {job} at write/turn[2]")
        expect(page.locator("#outputs")).to_contain_text("first 3")
    assert [request.body["model"] for request in model.requests] == ["m", "m", "other"]
    fork = re.search(r"/jobs/(\w+)", page.url)[1]
    compare = page.get_by_role("link", name="Compare the two")
    expect(compare).to_have_attribute("href", f"/compare?a={job}&b={fork}")
    assert "no step 'nope'" in served.post(f"/api/jobs/{job}/fork", 409, step="nope")["detail"]


@slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_finish_a_climb_that_its_budget_has_halted(page, served):
    folder = served.flow(
        "halted",
        """
        budget: {tokens: 1}
        workflow:
          - id: climb
            type: hill_climb
            metric: score
            max_iterations: 5
            propose: {id: idea, type: agent, prompt: Improve it., tools: [write_file]}
            evaluate: {id: judge, type: command, run: cat value, set: {score: '\\d+'}}
        """,
    )
    (folder / "value").write_text("1\n")
    with (
        StandIn(lambda _: call("write_file", path="value", content="2")) as model,
        served.using(model),
    ):
        job = served.launch("halted")
        served.until(job, "failed")
        page.goto(f"/jobs/{job}?step=climb[0]/judge")
        expect(page.locator(".notice.failed")).to_contain_text("budget")
        expect(page.locator(".notice.failed")).not_to_contain_text("--budget")
        expect(page.locator(".unlanded")).to_contain_text("choose Finish the climb")
        expect(page.locator(".unlanded")).not_to_contain_text("saage finish")
        expect(page.locator(".step-heading")).to_contain_text("judge")
        expect(page.locator(".fork")).to_have_count(0)  # none can start inside a climb
        button(page, "Finish the climb").click()
        button(page, "Finish it").click()
        expect(page.locator("#status")).to_have_text("completed")
    expect(page.locator("[data-step=climb]")).to_contain_text("finish")


@slow
def test_a_chats_run_shows_its_messages_as_heard(page, served):
    with StandIn(lambda _: "Hello.") as model, served.using(model):
        job = served.launch("chat", prompt="Hi")
        served.until(job, "waiting")
        served.post(f"/api/jobs/{job}/say", text="And you?")
        page.goto(f"/jobs/{job}")
        expect(page.locator("#messages")).to_contain_text(re.compile(r"And you\?\s+Received by"))
        link = page.get_by_role("link", name="Open the chat")
        expect(link).to_have_attribute("href", f"/chat/{job}")
        button(page, "End the chat").click()
        button(page, "Finish it").click()
        expect(page.locator("#status")).to_have_text("completed")
