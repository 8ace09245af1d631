"""Conversations that go on: across attempts, steps and resumes."""

import pytest
from support.marks import slow
from support.standin import Fail, Say, call
from support.steps import agent, failure, save, sh, step

LOOK = call("list_files")


def retry(action, passes_at=3, id_="fix", **keys):
    check = sh(
        f"{id_}_check", f"echo miss {{{{ iteration }}}}; test {{{{ iteration }}}} -ge {passes_at}"
    )
    return step("retry_loop", id_, action=action, check=check, **keys)


def answers(request):
    return [m["content"] for m in request.messages if m["role"] == "assistant" and m["content"]]


@pytest.mark.parametrize("is_resumed", [False, True])
def test_the_next_attempt_continues_with_only_the_feedback(project, model, is_resumed):
    model.queue(LOOK, "first", "second", *[Fail(401)] * is_resumed, "third")
    save(project, retry(agent())).run(code=int(is_resumed))
    if is_resumed:
        project.resume()
    before, last = model.requests[2], model.requests[-1]
    assert last.messages[: len(before.messages)] == before.messages
    assert answers(last) == ["first", "second"]
    assert [("Work." in p, "miss 2" in p) for p in last.prompts] == [(1, 0), (0, 0), (0, 1)]
    assert "conversation of fix[2]/a" in project.saage("report", "r", "--format", "json").stdout


@pytest.mark.parametrize(("of_loop", "of_agent"), [(True, False), (False, True)])
def test_fresh_starts_anew(project, model, of_loop, of_agent):
    model.queue("first", "second")
    save(project, retry(agent(fresh=of_agent), 2, fresh=of_loop)).run()
    assert not answers(model.requests[1]) and "miss 1" in model.requests[1].last


def test_judges_and_items_start_anew_and_a_nested_loop_goes_on(project, model):
    model.respond = lambda request: f"{request.prompts[0].split('.')[0]}\nACTION: pass"
    each = step("for_each", "each", over=["x"], body=agent("item", "Item."))
    inner = step("retry_loop", "inner", action=agent(), check=agent("judge", "Judge."))
    save(project, retry([inner, each], 2)).run()
    assert [len(answers(request)) for request in model.requests] == [0, 0, 0, 1, 0, 0]


def test_continues_takes_up_another_steps_conversation_with_new_instructions(project, model):
    project.write("docs/skill.md", "You write docs.")
    model.queue(LOOK, "planned", "built", "described")
    second = agent("b", "Build it.", continues="a")
    save(project, agent(), second, agent("c", "Describe it.", continues="a", skill="docs")).run()
    assert model.requests[2].prompts == ["Work.", "Build it."]
    assert answers(model.requests[3]) == ["planned"]
    assert model.requests[3].system == model.requests[0].system
    assert "You write docs." in model.requests[3].last


def test_a_summary_keeps_each_steps_task_and_the_latest_feedback(project, model):
    model.queue("planned", "first", Say("second", usage=(9000, 1)), "Notes.", "third")
    build = agent("b", "Build it.", continues="a", provider={"context_window": 10000})
    save(project, agent(), retry(build)).run()
    (opening,) = model.requests[-1].prompts
    assert [opening.count(text) for text in ("Work.", "Build it.", "miss 1", "miss 2")] == [
        1,
        1,
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("provider", "name"), [("anthropic", "claude-opus-4-8"), ("openai", "gpt-5"), ("local", "x")]
)
def test_reasoning_goes_back_only_with_the_tools_that_it_was_signed_with(
    project, model, monkeypatch, provider, name
):
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", "made-up-key")
    model.queue(Say(calls=LOOK.calls, thinking="Aha."), *[Say("Done.", thinking="Hm.")] * 3)
    save(project, agent(), agent("b", continues="a", tools=[]), agent("c", continues="b"))
    project.run("--provider", provider, "--model", name, "--base-url", model.url(provider))
    assert ["Aha." in str(request.body) for request in model.requests] == [False, True, False, True]


def test_continues_must_name_an_agent(project):
    refused = save(project, sh("plan", "true"), agent(continues="plan")).run(code=2)
    assert "no agent step of this flow has the id 'plan'" in refused.stderr


def test_an_attempt_that_timed_out_in_a_call_is_continued(project, model):
    model.queue(call("run_command", command="sleep 30"), "Done.")
    save(project, retry(agent(timeout=1), 1)).run()
    assert "ran out of time" in model.requests[1].tool_results[0]


def test_after_a_refusal_the_next_attempt_starts_anew(project, model):
    model.queue(Say("No.", stop="refused"), "Done.")
    save(project, retry(agent(), 1)).run()
    assert not answers(model.requests[1])


def test_a_worktree_that_is_new_is_pointed_out(project, model):
    model.queue("first", "second")
    save(project, retry(agent(worktree=True), 2)).run()
    assert answers(model.requests[1]) == ["first"] and "now working in" in model.requests[1].last


@pytest.mark.parametrize("fresh", [False, True])
def test_an_agent_that_continues_in_a_new_worktree_keeps_its_unfinished_edits(
    project, model, fresh
):
    a, b, c = (call("write_file", path=name, content="x") for name in "abc")
    model.queue(a, LOOK, "Not done.", b, LOOK, "Not done.", c, "Done.")
    save(project, retry(agent(worktree=True, max_steps=2, fresh=fresh), 1)).run()
    assert [name for name in "abc" if (project.folder / name).exists()] == list(
        "c" if fresh else "abc"
    )


def test_max_steps_warns_then_asks_for_a_report_and_a_resume_goes_on(project, model):
    project.write("tests/t", "mine")
    model.queue(*[LOOK] * 10, "Half is done.", *[LOOK] * 8, "All done.")
    stopped = save(project, agent(max_steps=10, protect=["tests/"])).run(code=1)
    assert failure(stopped) == ("max_steps", "a") and "Half is done." in stopped.stderr
    assert "2 model calls left" in model.requests[8].last and "Report" in model.requests[10].last
    project.write("tests/t", "edited while it was stopped")
    assert project.resume().shared["results"]["a"] == "All done."
    assert "10 more model calls" in model.requests[11].last
    assert len(model.requests[-1].tool_results) == 18
    assert project.read("tests/t") == "edited while it was stopped"


def test_a_second_resume_has_the_same_conversation_and_protection(project, model):
    project.write("tests/t", "mine")
    model.queue(LOOK, "Not yet.", LOOK, "No.", call("run_command", command="echo x > tests/t"), "")
    save(project, agent(max_steps=1, protect=["tests/"])).run(code=1)
    project.resume(code=1)
    assert failure(project.resume(code=1))[0] == "protected" and project.read("tests/t") == "mine"
    assert model.requests[4].prompts[:2] == model.requests[2].prompts


def test_giving_up_spends_no_more_attempts_until_a_resume(project, model):
    model.queue(call("give_up", reason="The test is wrong."), "Fixed.")
    stopped = save(project, retry(retry(agent(), 1, "inner"), 1)).run(code=1)
    assert failure(stopped)[0] == "gave_up" and "The test is wrong." in stopped.stderr
    assert len(model.requests) == 1
    project.resume()
    assert len(model.requests[1].tool_results) == 1


def test_a_recording_runs_out_of_steps_as_the_run_did_and_skips_a_resumed_give_up(project, model):
    model.queue(call("give_up", reason="No."), "Done.", LOOK, "Half is done.")
    save(project, agent(), agent("b", max_steps=1)).run(code=1)
    assert failure(project.resume(code=1)) == ("max_steps", "b")
    project.saage("test", ".", "--record", "r", code=0)


def test_reasoning_alone_is_no_answer(project, model):
    model.queue(Say(thinking="Hm."), "42")
    assert save(project, agent()).run().shared["results"]["a"] == "42"
    model.queue(*[Say(thinking="Hm.")] * 3)
    assert "no answer" in project.resume("--from", "a", code=1).error["message"]


@slow
@pytest.mark.parametrize(
    ("provider", "name"), [("anthropic", "claude-opus-4-8"), ("openai", "gpt-5")]
)
def test_forty_turns_with_two_retries_read_nine_tenths_from_the_cache(
    project, model, monkeypatch, provider, name
):
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", "made-up-key")
    for number in range(40):
        project.write(f"f{number}", f"line {number}\n" * 200)
        read = Say(calls=[("read_file", {"path": f"f{number}"})], thinking=f"Next: {number}")
        model.queue("Done." if number in (19, 29, 39) else read)
    flags = ("--provider", provider, "--model", name, "--base-url", model.url(provider))
    usage = save(project, retry(agent())).run(*flags).json["usage"]
    assert len(model.requests) == 40 and len(model.requests[-1].tool_results) == 37
    assert usage["cache_read_tokens"] >= 0.9 * usage["input_tokens"]
