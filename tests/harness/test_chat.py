import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import psutil
import pytest
from support.marks import slow
from support.project import SAAGE, finish, is_alive, kill, wait_until
from support.receiver import receiving
from support.standin import Events, Fail, Say, call
from support.terminal import Terminal

import saage
from saage import api
from saage.runs.folder import runs_root


def start(project, *args, code=3):
    return project.saage("run", "chat", "--run-id", "r", *args, code=code)


def say(project, text, code=3):
    return project.saage("say", "r", "--", text, code=code).stdout.rstrip("\n")


def drafts(project):
    return "".join(file.read_text() for file in project.run_folder().glob("draft-" + "?" * 12))


def test_one_conversation_goes_on_until_it_is_ended(project, model):
    model.queue("Hello.", call("write_file", path="a.txt", content="a\n"), "Written.", "Bye.")
    first = start(project, "--set", "prompt=What is {{ 7 * 7 }} {% raw")
    assert first.stdout == "Hello.\n" and "saage say r MESSAGE" in first.stderr
    assert say(project, "Write {{ workspace }}") == "Written."
    assert say(project, "Thanks") == "Bye."
    last = model.requests[-1]
    assert last.prompts == ["What is {{ 7 * 7 }} {% raw", "Write {{ workspace }}", "Thanks"]
    for request in model.requests:  # so a provider's cache holds it
        assert last.messages[: len(request.messages)] == request.messages
        assert request.body["tools"] == last.body["tools"]
    assert "Nobody can answer" not in last.system and "give_up" not in last.tools
    assert "not waiting at a gate" in project.saage("approve", "r", code=2).stderr
    ended = project.saage("finish", "r", "--json", code=0).json
    assert ended["shared"]["results"]["chat"] == "Bye." and ended["usage"]["cost_usd"] > 0
    assert "has completed" in project.saage("say", "r", "More", code=2).stderr


def test_undo_takes_back_one_exchange_or_all_and_no_edit_of_the_persons(project, model):
    model.queue(call("run_command", command="echo 1 > one"), "1")
    model.queue(call("run_command", command="echo 2 > two"), "2")
    start(project, "Go")
    project.write("mine", "my own")
    say(project, "Again")
    assert "mine" not in project.saage("diff", "r", code=0).stdout
    project.saage("undo", "r", "chat[1]", code=0)
    assert sorted(os.listdir()) == ["mine", "two"]
    project.saage("undo", "r", code=0)
    assert os.listdir() == ["mine"]


def test_the_agent_hears_once_of_each_undo_and_redo(project, model):
    model.queue(call("write_file", path="a.txt", content="a"), "Written.")
    model.respond = lambda request: "Noted."
    start(project, "Go")
    for text in ("two", "three"):
        project.saage("undo", "r", "chat[1]", code=0)
        say(project, text)
    say(project, "four")
    assert model.requests[-1].prompts[1:] == [
        "[The user has undone your changes to: a.txt]\n\ntwo",
        "[The user has restored your changes to: a.txt]\n\nthree",
        "four",
    ]


def test_a_failed_reply_does_not_end_it(project, model):
    look = call("list_files")
    model.queue(look, look, "My report.", look, "Done.", Fail(400, "no such model"))
    model.queue(Say("Half", stop="truncated"), Say("No.", stop="refused"), "Fine.", Fail(400))
    assert "max_steps" in start(project, "one", "--set", "max_steps=2").stdout
    assert say(project, "two") == "Done."
    failed = say(project, "three")
    assert "no such model" in failed and "saage resume" not in failed
    assert "cut off" in say(project, "four")
    assert "refused" in say(project, "five")
    assert say(project, "six") == "Fine."
    prompts = model.requests[-1].prompts
    assert prompts[0] == "one" and prompts[-2:] == ["three\n\nfour", "six"]
    say(project, "seven")
    [tolerated] = project.saage("finish", "r", "--json", code=0).json["tolerated"]
    assert (tolerated["step"], tolerated["kind"]) == ("chat[7]/reply", "provider")


def test_a_spent_budget_halts_it_and_keeps_the_message(project, model):
    model.queue(Fail(400), "Second.", "Third.")
    start(project, "one", "--budget", "usd=0.5")
    say(project, "two")
    assert "budget" in project.saage("say", "r", "three", code=1).stderr
    assert project.saage("resume", "r", "--budget", "usd=50", code=3).stdout == "Third.\n"
    assert model.requests[-1].prompts == ["one\n\ntwo", "three"]


def test_an_ended_chat_is_recorded_as_a_test(project, model):
    project.flow("workflow: [{id: c, type: chat, prompt: one, agent: {id: a, type: agent}}]")
    model.queue("First.", "Second.")
    project.run(code=3)
    say(project, "two")
    project.saage("finish", "r", code=0)
    project.saage("test", ".", "--record", "r", code=0)
    assert "two" in project.read("script.yaml")
    project.saage("test", ".", code=0)


def test_a_knob_chooses_its_skill(project, model):
    project.write(".claude/skills/poet/SKILL.md", "---\nname: poet\ntools: [Read]\n---\nRhyme.")
    assert "did you mean 'poet'" in start(project, "--set", "skill=poett", code=2).stderr
    model.queue("Roses.", "Violets.")
    assert "talk about" in start(project, "--set", "skill=poet").stdout
    assert [say(project, "Go"), say(project, "On")] == ["Roses.", "Violets."]
    last = model.requests[-1]
    assert "Rhyme." in last.system and last.tools == ["read_file"] and last.prompts == ["Go", "On"]


def test_it_can_read_all_of_a_long_report(project, model):
    steps = [{"id": f"s{n}", "type": "command", "run": f"seq -f '{n}-%g' 900"} for n in range(9)]
    project.flow(json.dumps({"workflow": steps})).saage("run", "flow.yaml", "--run-id", "long")

    def respond(request):
        if request.tool_results:
            return request.last
        path = request.last.split("bytes in all, in ")[1].split(" ...]")[0]
        return call("search_files", pattern="4-450", path=path)

    model.respond = respond
    assert "4-450" in start(project, "Why?", "--set", "about=long").stdout
    assert "4-450" not in model.requests[0].last and model.requests[0].last.endswith("Why?")
    missing = project.saage("run", "chat", "Why?", "--set", "about=nope", code=1)
    assert "there is no run 'nope'" in missing.stderr


@pytest.mark.parametrize("type_", ["anthropic", "openai", "local"])
def test_a_reply_streams_and_can_be_stopped(project, model, monkeypatch, type_):
    monkeypatch.setenv(f"{type_.upper()}_API_KEY", "made-up-key-of-some-length")
    cut = {"anthropic": 5, "openai": -2, "local": 3}[type_]
    model.queue(Say("It began so", cut=cut, then="hang"), "Next.")
    options = {"provider": type_, "model": "m", "base_url": model.url(type_)}
    with ThreadPoolExecutor() as pool:
        run = pool.submit(saage.run_flow, "chat", run_id="r", knobs={"prompt": "one"}, **options)
        try:
            wait_until(lambda: "It began so" in drafts(project))
        finally:
            api.interrupt_chat("r")
    assert run.result().shared["results"]["reply"] == "It began so" and drafts(project) == ""
    assert say(project, "two") == "Next." and model.requests[-1].prompts == ["one\n\ntwo"]


def test_a_secret_that_is_split_between_pieces_is_never_shown(project, model, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "zebra-made-up-value")
    pieces = ["Use zebra-ma", "de-up-value or ", "zebra-made"]
    model.queue(Events([{"choices": [{"delta": {"content": each}}]} for each in pieces], "hang"))
    process = project.spawn("run", "chat", "Go", "--run-id", "r")
    wait_until(lambda: drafts(project).endswith("Use [masked:DEPLOY_TOKEN] or "))
    api.interrupt_chat("r")
    assert finish(process).code == 3 and "zebra" not in json.dumps(project.ledger())


@pytest.mark.parametrize("is_killed", [False, True])
def test_stopping_a_reply_stops_its_command(project, model, is_killed):
    model.queue(call("run_command", command="echo $$ > pid; exec sleep 600"), "Second.")
    process = project.spawn("run", "chat", "one", "--run-id", "r")
    command = psutil.Process(int(wait_until(lambda: project.lines("pid"))[0]))
    if is_killed:
        kill(process)
    else:
        say(project, "two", code=0)
    api.interrupt_chat("r")
    wait_until(lambda: not is_alive(command))
    if is_killed:
        assert say(project, "two") == "Second."
    else:
        assert finish(process).stdout == "Second.\n"
    assert model.requests[-1].prompts == ["one", "two"]
    assert "reply was stopped" in model.requests[-1].tool_results[0]
    assert "pid" in project.saage("diff", "r", "chat[1]").stdout


def test_a_message_at_any_moment_is_read_once(project, model):
    """It is sent from another thread, as the engine writes each record of an exchange in turn."""
    model.respond = lambda request: "Noted."
    start(project, "Begin")
    with ThreadPoolExecutor() as pool:
        for moment in count():
            records, sent = count(), []

            def send(record, moment=moment, records=records, sent=sent):
                if next(records) == moment:
                    queued = saage.find_run("r").inbox.queued()
                    sent.append(pool.submit(saage.say, "r", f"<late {moment}>"))
                    wait_until(lambda: saage.find_run("r").inbox.queued() != queued)

            saage.say("r", f"<main {moment}>", on_event=send)
            if not sent:
                break
            sent[0].result()
            told = "".join(model.requests[-1].prompts)
            assert (told.count(f"<main {moment}>"), told.count(f"<late {moment}>")) == (1, 1)
    assert moment > 5


@slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_kill_at_any_record_loses_and_repeats_nothing(project, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    project.flow(
        """
        workflow:
          - {id: talk, type: chat, prompt: one, agent: {id: bot, type: agent, prompt: Be brief.}}
          - {id: after, type: assign, values: {last: results.talk}}
        """,
        "replies: {bot: [A, {calls: {append_file: {path: marks, content: x}}}, B]}",
    )

    def carry_on(run, on_event=None):
        if run not in [info.run_id for info in saage.list_runs()]:
            saage.run_flow("flow.yaml", run_id=run, provider="scripted", on_event=on_event)
        elif saage.get_run(run).status == "interrupted":
            saage.resume_run(run, on_event=on_event)
        if '"two"' not in (runs_root() / run / "ledger.jsonl").read_text():
            saage.say(run, "two", on_event=on_event)
        if saage.get_run(run).status == "waiting":
            saage.finish_run(run, on_event=on_event)

    for moment in count():
        run, records = f"r{moment}", count()
        if (child := os.fork()) == 0:
            try:
                carry_on(
                    run, lambda _, n=records, at=moment: next(n) == at and os.kill(os.getpid(), 9)
                )
            finally:
                os._exit(0)
        was_killed = os.waitpid(child, 0)[1] != 0
        wait_until(lambda: all(info.status != "running" for info in saage.list_runs()))
        carry_on(run)
        assert saage.get_run(run).shared["last"] == "B", moment
        assert project.read("marks") == "x" * (moment + 1)
        asked = [r["value"] for r in project.ledger(run) if r.get("kind") == "opening"]
        assert [each.get("message", each["task"]) for each in asked] == ["Be brief.\n\none", "two"]
        if not was_killed:
            break
    assert moment > 20


def test_an_idle_chat_is_not_resumed_or_notified_and_is_pruned(project, model, home):
    project.flow("workflow: [{id: a, type: command, run: test -f ok}]")
    project.saage("run", "flow.yaml", "--run-id", "failed", code=1)
    model.queue("Hello.")
    with receiving() as receiver:
        with (home / ".saage/config.yaml").open("a") as config:
            config.write(f"notify: {{urls: ['{receiver.url}'], events: [waiting]}}\n")
        start(project, "Hi")
        assert receiver.messages == []
    assert project.saage("resume", "--json", code=1).json["run_id"] == "failed"
    assert saage.prune_runs(0) == ["r"]


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_on_a_terminal(project, model):
    model.queue("Hello there.", "Second answer.", "Third answer.")
    with closing(Terminal([*SAAGE, "run", "chat", "Hi", "--run-id", "r"])) as terminal:
        terminal.type("More\n")  # before it has answered
        terminal.expect(r"(?s)Hello there\..*?Ctrl-D.*?  > ")
        terminal.expect(r"(?s)Second answer\..*?  > ")
        terminal.type("/later\n")
        assert terminal.exit_code() == 3
    with closing(Terminal([*SAAGE, "say", "r", "Back"])) as terminal:
        terminal.expect(r"(?s)Third answer\..*  > ")
        terminal.type("\x04")
        assert terminal.exit_code() == 0
    assert model.requests[-1].prompts == ["Hi", "More", "Back"]


@pytest.mark.parametrize(
    ("step", "problem"),
    [
        ("{id: c, type: chat, agent: {id: a, type: command, run: ls}}", "must be one agent step"),
        (
            "{id: c, type: chat, agent: {id: a, type: agent, worktree: true}}",
            "cannot have worktree",
        ),
        ("{id: a, type: agent, prompt: Go, uses: '{{ who }}'}", "must be declared under inputs"),
        ("{id: f, type: flow, flow: chat, with: {uses: claude}}", "cannot be set for a sub-flow"),
    ],
)
def test_mistakes_in_a_flow(project, step, problem):
    assert problem in project.flow(f"workflow: [{step}]").run(code=2).stderr
