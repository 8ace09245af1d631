import pytest
from support.standin import Fail, Say, call
from support.steps import after, agent, failure, gate, save, sh, step

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def test_an_agent_uses_tools_until_it_answers(project, model):
    model.queue(
        call("write_file", path="a.txt", content="hi"),
        call("run_command", command="cat a.txt"),
        "n=1, n=2",
    )
    outcome = save(
        project, agent(prompt="Do {{ job }}.", set={"n": r"n=(\d)"}), shared={"job": "it"}
    ).run()
    assert (outcome.shared["results"]["a"], outcome.shared["n"]) == ("n=1, n=2", 2)
    assert model.requests[0].prompts == ["Do it."]
    assert "hi" in model.requests[-1].last
    assert "write_file" in outcome.stderr


@pytest.mark.parametrize(
    "reply",
    [
        call("read_file", path="absent.txt"),
        call("read_file", path="../outside.txt"),
        call("read_file", file="a.txt"),
        call("read_file", path="a\0b"),
        call("write_file", path="flow.yaml", content=""),
        call("run_command", command="echo \0"),
        call("teleport"),
        Say(calls=[("read_file", '{"path": ')]),
    ],
)
def test_a_tools_error_goes_back_to_the_model(project, model, reply):
    model.queue(reply, "Done.")
    save(project, agent(tools=["read_file", "write_file", "run_command"])).run()
    assert model.requests[-1].last.startswith("ERROR:")


@pytest.mark.parametrize("is_resumed", [False, True])
def test_only_a_failed_call_is_sent_as_one(project, model, is_resumed):
    project.write("ERROR: disk full.log", "")
    reads = [("list_files", {"pattern": "*.log"}), ("read_file", {"path": "absent.log"})]
    model.queue(Say(calls=reads), *[Fail(401)] * is_resumed, "Done.")
    flags = ("--provider", "anthropic", "--model", "m", "--base-url", model.url("anthropic"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANTHROPIC_API_KEY", "made-up-key")
        shown = save(project, agent()).run(*flags, code=int(is_resumed)).stderr
        if is_resumed:
            project.resume()
    log, absent = model.requests[-1].messages[-1]["content"]
    assert log["content"].startswith("ERROR: disk full") and not log.get("is_error")
    assert absent["is_error"] and "absent.log" in absent["content"]
    assert "disk full" not in shown and "a: ERROR:" in shown


def test_max_steps_counts_model_calls(project, model):
    model.respond = lambda request: call("list_files")
    assert failure(save(project, agent(), defaults={"max_steps": 3}).run(code=1)) == (
        "max_steps",
        "a",
    )
    assert ["Report" in request.last for request in model.requests] == [False] * 3 + [True]


@pytest.mark.parametrize("stop", ["truncated", "refused"])
def test_a_broken_off_reply_is_no_answer_and_runs_no_call(project, model, stop):
    calls = [("write_file", {"path": "a.txt", "content": "half"})]
    model.respond = lambda request: Say("Done.", calls, stop=stop)
    assert failure(save(project, agent()).run(code=1)) == (stop, "a")
    assert not project.lines("a.txt")


def test_an_agents_timeout_ends_its_model_call(project, model):
    model.queue(Say("Late.", delay=600))
    assert failure(save(project, agent(timeout=0.3)).run(code=1)) == ("timeout", "a")


@pytest.mark.parametrize(
    ("keys", "bad", "told", "good", "result", "kind"),
    [
        ({"set": {"n": r"n=(\d)"}}, "Two.", r"n=(\d)", "n=2", "n=2", "no_match"),
        ({"schema": SCHEMA}, '{"n": "two"}', "integer", '{"n": 2}', {"n": 2}, "schema"),
        ({"schema": SCHEMA}, "Two.", "JSON", '```json\n{"n": 2}\n```', {"n": 2}, "schema"),
    ],
)
def test_an_unfit_answer_is_asked_for_again_twice_at_most(
    project, model, keys, bad, told, good, result, kind
):
    model.queue(bad, bad, bad, bad, bad, good)
    assert failure(save(project, agent(max_steps=1, **keys)).run(code=1)) == (kind, "a")
    assert len(model.requests) == 3
    assert told in model.requests[-1].last
    assert project.resume().shared["results"]["a"] == result


def retry(action, check):
    return step("retry_loop", "loop", action=action, check=check)


def test_a_checks_output_reaches_every_agent_of_the_next_action(project, model):
    model.respond = lambda request: "Done."
    check = sh("c", "echo HEAD{{ iteration }}; seq 100000; echo TAIL >&2; test {{ iteration }} = 3")
    save(project, retry([agent("x"), agent("y")], check), agent("later")).run()
    tasks = [request.last for request in model.requests]
    assert tasks[0] == tasks[1] == tasks[6] == "Work."
    for task in tasks[4:6]:
        assert ("HEAD2" in task, "TAIL" in task, "HEAD1" in task) == (True, True, False)
        assert len(task) < 50_000


def test_feedback_holds_what_a_judge_said_before_it_was_asked_again(project, model):
    model.queue("v1", "The sign is wrong.", "ACTION: fail", "v2", "ACTION: pass")
    save(project, retry(agent(), agent("judge", "Judge."))).run()
    assert "The sign is wrong." in model.requests[3].last
    assert "sign" not in model.requests[4].last


def test_a_failed_actions_error_and_a_gates_note_are_feedback(project, model):
    model.respond = lambda request: "Done."
    build = sh("build", "echo no semicolon >&2; test {{ iteration }} != 1")
    save(project, retry([agent(), build], gate())).run(code=3)
    assert "no semicolon" in model.requests[-1].last
    project.saage("reject", "r", "--note", "shorter, please", code=3)
    assert "shorter, please" in model.requests[-1].last


def test_an_agent_that_repeats_a_failing_call_is_told_so(project, model):
    model.queue(*[call("read_file", path="absent.txt")] * 4, "Done.")
    save(project, agent()).run()
    first, *_, last = model.requests[-1].tool_results
    assert last.startswith(first)
    assert "same" in last.removeprefix(first)


def test_one_turns_calls_keep_their_order_round_a_write(project, model):
    project.write("a.txt", "old")
    read = ("read_file", {"path": "a.txt"})
    model.queue(
        Say(calls=[read, ("write_file", {"path": "a.txt", "content": "new"}), read]), "Done."
    )
    save(project, agent()).run()
    before, _, later = model.requests[-1].tool_results
    assert ("old" in before, "new" in later) == (True, True)


def test_agents_in_branches_work_at_once(project, model):
    def respond(request):
        mine, other = request.prompts[0]
        return (
            request.last
            if request.tool_results
            else call("run_command", command=f"touch {mine}; {after(other)}; echo met")
        )

    model.respond = respond
    results = (
        save(project, step("parallel", "all", body=[agent("x", "xy"), agent("y", "yx")]))
        .run()
        .shared["results"]
    )
    assert ("met" in results["x"], "met" in results["y"]) == (True, True)


def test_a_script_is_matched_by_path_then_id_and_halts_when_it_runs_out(project):
    loop = step(
        "counting_loop",
        "loop",
        max_iterations=3,
        body=[agent(), sh("c", "echo {{ results.a }} >> trace")],
    )
    outcome = save(project, loop, replies={"a": ["any"], "loop[1]/a": ["first"]}).run(code=1)
    assert (failure(outcome), project.lines("trace")) == (
        ("provider", "loop[3]/a"),
        ["first", "any"],
    )


def test_one_turns_reads_run_at_once(project, model):
    # git asks this hook on each look at the workspace, and it lets none go until two have asked.
    hook = project.write(
        "hook", "#!/bin/sh\nmkdir one || mkdir two\n" + after("two") + "\ntouch met; false"
    )
    hook.chmod(0o755)
    setup = sh("setup", "git init -q; git add flow.yaml; git config core.fsmonitor ./hook")
    model.queue(Say(calls=[("git_status", {}), ("git_status", {})]), "Done.")
    save(project, setup, agent(timeout=15)).run()
    assert (project.folder / "met").exists()
