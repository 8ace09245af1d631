"""`saage say`: messages to agents, and answers to their questions."""

import json

import pytest
from support.project import kill, wait_until
from support.standin import Fail, Say, call
from support.steps import after, agent, gate, save, sh, step, use

from saage import UsageError, api

LOOK = call("list_files")
ASK = call("ask_user", prompt="Which colour?")
NOTE = "Use {{ tabs }}, $(not) spaces."


def times_told(request, text=NOTE):
    return "".join(request.prompts).count(text)


def saying_at(model, number, *replies, to=None):
    """The user speaks while the model writes its reply of that number."""

    def respond(request):
        if len(model.requests) == number:
            api.say("r", NOTE, to)
        return replies[len(model.requests) - 1]

    model.respond = respond


def test_it_reaches_the_next_call_and_stays_in_a_continued_conversation(project, model):
    saying_at(model, 1, LOOK, "Done.", "More.", "Other.")
    ran = save(project, agent(), agent("b", "Go on.", continues="a"), agent("c")).run()
    assert list(map(times_told, model.requests)) == [0, 1, 1, 0]
    second, third = model.requests[1:3]
    assert third.messages[: len(second.messages)] == second.messages
    assert "from the user" in second.last and f"a: got your message: {NOTE}" in ran.stderr
    for view in ("logs", "r"), ("report", "r", "--format", "markdown"):
        assert NOTE in project.saage(*view, code=0).stdout


@pytest.mark.parametrize("ending", ["ACTION: fail", call("give_up", reason="No.")])
def test_it_comes_before_the_step_can_finish(project, model, ending):
    saying_at(model, 1, ending, "ACTION: pass")
    assert save(project, agent()).run().shared["results"]["a"] == "ACTION: pass"
    assert times_told(model.requests[1]) == 1


def test_a_sub_agent_does_not_get_it(project, model):
    project.write("scout/skill.md", "---\nname: scout\ndescription: Looks.\n---\nLook.")
    saying_at(model, 2, call("delegate", agent="scout", task="See."), LOOK, "Seen.", "Done.")
    save(project, agent(agents=["scout"])).run()
    assert list(map(times_told, model.requests)) == [0, 0, 0, 1]


@pytest.mark.parametrize(("number", "told"), [(2, [0, 0, 1, 1, 1]), (1, [0, 1, 1, 1, 1])])
def test_whoever_has_the_task_after_a_hand_off_knows_it(project, model, number, told):
    hand_off = call("hand_off", agent="big", note="Yours.")
    saying_at(model, number, hand_off, LOOK, "Done.", hand_off, "Done again.")
    check = sh("check", "test {{ iteration }} = 2")
    fix = step("retry_loop", "fix", action=agent(agents=[{"name": "big"}]), check=check)
    save(project, fix).run()
    assert list(map(times_told, model.requests)) == told


@pytest.mark.parametrize("first", ["n=1", call("give_up", reason="No."), Say(thinking="Hm.")])
def test_a_recording_has_only_the_answer_that_stood(project, model, first):
    saying_at(model, 1, first, "n=2")
    save(project, agent(set={"n": r"n=(\d)"}), sh("c", "test {{ n }} = 2")).run()
    project.saage("test", ".", "--record", "r", code=0)


def test_it_outlasts_a_summary(project, model):
    saying_at(model, 1, LOOK, Say(calls=LOOK.calls, usage=(9000, 1)), "Notes.", "Done.")
    save(project, agent(provider={"context_window": 10000})).run()
    assert "Notes." in model.requests[3].last and times_told(model.requests[3]) == 1


def test_once_and_in_order_across_a_kill_and_masked(project, model, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "a-secret-0123456789")
    model.queue(Fail(401), Say(delay=60), "Done.", "Other.")
    save(project, agent(), agent("b"), secrets=["DB_PASSWORD"]).run(code=1)
    assert "saage resume r" in project.saage("say", "r", NOTE, code=0).stderr
    [file] = (project.run_folder() / "inbox/queue").iterdir()
    content, engine = file.read_bytes(), project.spawn("resume", "r")
    wait_until(lambda: len(model.requests) == 2)
    kill(engine)
    file.write_bytes(content)  # as if it had died before it removed the file
    api.say("r", "Second: a-secret-0123456789")
    project.resume()
    assert list(map(times_told, model.requests)) == [0, 1, 1, 0]
    assert "Second: [masked:DB_PASSWORD]" in model.requests[2].last.partition(NOTE)[2]
    files = (file for file in project.run_folder().rglob("*") if file.is_file())
    assert not any(b"a-secret" in file.read_bytes() for file in files)


def test_all_agents_at_work_get_it_and_later_ones_do_not(project, model):
    def respond(request):
        if request.prompts[0] == "Later." or request.tool_results:
            return "Done."
        if request.prompts[0] == "1":
            api.say("r", NOTE)
            project.write("go", "")
        return call("run_command", command=after("go"))

    model.respond = respond
    each = step("for_each", "each", over=[0, 1], max_concurrency=2, body=agent(prompt="{{ item }}"))
    save(project, each, agent("b", "Later.")).run()
    assert list(map(times_told, model.requests[-3:])) == [1, 1, 0]


def test_to_names_a_step_and_what_nobody_got_is_reported(project, model):
    model.respond = lambda request: "Done."
    loop = step("counting_loop", "build", max_iterations=3, body=agent("b"))
    save(project, agent("early"), gate(), agent(), loop).run(code=3)
    refused = project.saage("say", "r", NOTE, "--to", "biuld", code=2)
    assert "did you mean 'build'" in refused.stderr
    for to, text in ("build", NOTE), ("build[2]/b", "Twice."), ("early", "Too late."):
        assert api.say("r", text, to).status == "waiting"
    ran = project.saage("approve", "r", code=0)
    assert list(map(times_told, model.requests)) == [0, 0, 1, 0, 0]
    assert [times_told(request, "Twice.") for request in model.requests] == [0, 0, 0, 1, 0]
    assert "no agent got your message for early: Too late." in ran.stderr


def test_a_completed_run_takes_it_only_with_from_and_a_redone_step_gets_it_again(project, model):
    model.respond = lambda request: "Done."
    save(project, agent()).run()
    assert "such as --from a" in project.saage("say", "r", "Refused.", code=2).stderr
    project.saage("say", "r", "Refused.", "--from", "nowhere", code=2)
    project.saage("say", "r", NOTE, "--from", "a", code=0)
    project.resume("--from", "a")
    assert list(map(times_told, model.requests)) == [0, 1, 1]
    assert not times_told(model.requests[-1], "Refused.")
    for text in " ", "x" * 20_001, "\udc80":
        with pytest.raises(UsageError, match="message"):
            api.say("r", text, from_step="a")


def test_a_step_that_timed_out_before_it_replied_passes_it_on(project, model):
    model.respond = lambda request: Say("Done.", delay=60 * request.last.startswith("Slow."))
    slow = agent(prompt="Slow.", timeout=0.3, on_failure="continue")
    save(project, gate(), slow, agent("b")).run(code=3)
    api.say("r", NOTE)
    project.saage("approve", "r", code=0)
    assert model.requests[-1].prompts[0].startswith("Work.") and times_told(model.requests[-1]) == 1


def test_every_later_proposer_gets_it_and_no_judge(project, model):
    def respond(request):
        if len(model.requests) == 1:  # while the baseline is judged
            api.say("r", NOTE)
        return "score 1" if request.prompts[0].startswith("Judge") else "Changed."

    model.respond = respond
    propose = [agent("idea", "Improve."), sh("edit", "echo {{ iteration }} > n")]
    judge = agent("judge", "Judge.", set={"score": r"score (\d)"})
    climb = step("hill_climb", "c", propose=propose, evaluate=judge, metric="score")
    save(project, climb | {"max_iterations": 2}).run()
    assert list(map(times_told, model.requests)) == [0, 1, 0, 1, 0]


def test_a_question_parks_the_run_and_say_answers_it(project, model):
    project.write("kept", "old")
    model.queue(ASK, "Done.")
    ledger = project.run_folder() / "ledger.jsonl"
    asking = agent(tools=["ask_user"], protect=["kept"])
    beside = sh("work", f"until grep -q Which {ledger}; do sleep 0.02; done; sleep 0.4; touch made")
    ran = save(project, step("parallel", "both", body=[asking, beside])).run(code=3)
    [question] = ran.json["gates"]
    assert question["prompt"] == "Which colour?" and (project.folder / "made").exists()
    assert question["command"] == "saage say r --to both/a ANSWER"
    for shown in (
        ran.stderr,
        project.saage("approve", "r", code=2).stderr,
        project.saage("report", "r", "--format", "markdown", code=0).stdout,
        project.saage("report", "r", "--format", "html", code=0).stdout,
    ):
        assert question["command"] in shown and "saage approve" not in shown
    project.resume(code=3)
    project.saage("say", "r", "--to", "both/a", "Teal.", code=0)
    assert model.requests[1].tool_results == ["Teal."] and len(model.requests[1].prompts) == 1
    start, end = (record for record in project.ledger() if record.get("path") == "both/a")
    assert end["seconds"] < end["clock"] - start["clock"] - 0.2  # the wait is off the clock


def test_several_questions_in_worktrees_are_answered_by_name(project):
    replies = {
        f"each[{n}]/a": [
            use("write_file", path=f"f{n}", content="x"),
            use("ask_user", prompt="Go?"),
            "Done.",
        ]
        for n in (0, 1)
    }
    body = agent(tools=["ask_user", "write_file"], worktree=True)
    each = step("for_each", "each", over=[0, 1], max_concurrency=2, body=body)
    first, second = save(project, each, replies=replies).run(code=3).json["gates"]
    assert "name one with --to" in project.saage("say", "r", "Yes.", code=2).stderr
    project.saage("say", "r", "Yes.", "--to", second["step"], code=3)
    assert json.loads(project.saage("say", "r", "Yes.", "--json", code=0).stdout)["gates"] == []
    assert first != second and project.read("f0") == project.read("f1") == "x"


def test_a_finally_that_cannot_park_goes_on_without_an_answer(project, model):
    model.queue(ASK, ASK, "Done.")
    tools = ["ask_user"]
    save(project, agent(tools=tools), finally_=[agent("tidy", tools=tools)]).run(code=3)
    assert api.cancel_run("r").status == "cancelled"
    assert model.requests[-1].last.startswith("ERROR:")
