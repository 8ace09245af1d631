"""Agents' commands: cut output, editors and prompts, and the background."""

import os
import re
import shutil
import signal

import psutil
import pytest
from support.marks import slow
from support.project import finish, is_alive, kill, wait_until
from support.repos import git
from support.standin import Fail, call
from support.steps import agent, save, sh, step

import saage

JOB = "echo x >> starts; echo ready; sh -c 'echo $$ > pid; until [ -e go ]; do sleep .02; done'"
START = call("run_command", command=f"{JOB}; echo late >&2; touch made; exit 3", background=True)
READY = call("check_command", id=1, until="^rea.y$")
HAS_BEGUN = call("run_command", command="until [ -s pid ]; do sleep .01; done")


@pytest.fixture(autouse=True)
def no_job_is_left(project):
    yield
    project.write("go", "")


def results(model):
    return [m["content"] for m in model.requests[-1].messages if m["role"] == "tool"]


def job_is_alive(project):
    pid = int(project.read("pid"))
    return psutil.pid_exists(pid) and is_alive(psutil.Process(pid))


def play(model, *replies):
    """Each reply is given once per turn. A function gets the last file that a cut has named."""

    def respond(request):
        reply = replies[sum(m["role"] == "assistant" for m in request.messages)]
        text = "\n".join(str(m["content"]) for m in request.messages)
        return reply(re.findall(r", in (/\S+) \.\.\.", text)[-1]) if callable(reply) else reply

    model.respond = respond


@pytest.mark.parametrize("mode", ["writes", "workspace"])
def test_a_cut_names_the_whole_and_opens_nothing_else(project, model, home, monkeypatch, mode):
    if mode == "workspace" and not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap")
    with (home / ".saage/config.yaml").open("a") as config:
        config.write(f"sandbox: {{mode: {mode}}}\n")
    monkeypatch.setenv("MY_TOKEN", "hunter2-hunter2-hunter2")
    project.write("leak", "hunter2-hunter2-hunter2\n")
    play(
        model,
        call("run_command", command="seq 20000; cat leak; seq 20000"),
        lambda file: call("search_files", pattern="masked|hunter", path=file),
        lambda file: call("run_command", command=f"grep -c . {file}; ls {os.path.dirname(file)}"),
        lambda file: call("search_files", pattern="holdout", path=os.path.dirname(file)),
        "done",
        lambda file: call("read_file", path=file, offset=15000, limit=1),
        "done",
    )
    check = sh("check", "seq 500001 530000; test {{ iteration }} = 2")
    loop = step("retry_loop", "fix", action=agent(), check=check)
    save(project, sh("secret", "seq -f holdout%g 999"), loop).run()
    _, found, listed, refused, feedback = results(model)
    assert found.endswith(":20001:[masked:MY_TOKEN]") and listed.startswith("exit code: 0\n40001")
    assert mode == "writes" or listed.count(".out") == 1
    assert refused.startswith("ERROR") and "515000" in feedback


def test_no_editor_pager_or_prompt_waits(project, model, home, monkeypatch):
    hang = str(project.write("hang", "#!/bin/sh\ntouch opened\n"))
    os.chmod(hang, 0o755)
    git("init", "-q", cwd=project.folder)
    git("commit", "-qm", "first", "--allow-empty", cwd=project.folder)
    for key in ("core.editor", "sequence.editor", "core.askPass", "user.name", "user.email"):
        git("config", key, hang, cwd=project.folder)
    for name in ("EDITOR", "GIT_EDITOR", "PAGER", "GIT_ASKPASS", "SSH_ASKPASS"):
        monkeypatch.setenv(name, hang)
    monkeypatch.setenv("VISUAL", "/usr/bin/vim")
    commands = {
        "git commit --allow-empty": "empty commit message",
        "git rebase -i --root": "exit code: 0",
        "git -c sequence.editor='echo mine' rebase -i --root": "mine",
        "git log | $PAGER; $EDITOR file": "first",
        "echo url=https://example.invalid | git credential fill": "prompts disabled",
    }
    model.queue(*(call("run_command", command=command) for command in commands), "done")
    shared = save(project, agent(), sh("step", 'echo "$VISUAL$EDITOR"')).run().shared
    assert all(said in got for said, got in zip(commands.values(), results(model), strict=True))
    assert not (project.folder / "opened").exists()
    assert shared["results"]["step"]["stdout"].strip() == hang


def test_a_background_command_is_read_awaited_and_stopped(project, model, home):
    model.queue(
        START,
        READY,
        call("check_command", id=1, wait=0.05, until="ready"),
        call("write_file", path="go", content=""),
        call("check_command", id=1, wait=60),
        call(
            "run_command", command="seq 99999; sleep 99 & echo $! > pid; echo up", background=True
        ),
        call("check_command", id=2, until="up", stop=True),
        call("check_command", id=3),
        call("run_command", command="touch denied", background=True),
        "done",
    )
    with (home / ".saage/config.yaml").open("a") as config:
        config.write("command_policy: {deny: [denied]}\n")
    shared = save(project, agent(tools=["Bash", "Write"])).run().shared
    _, ready, quiet, _, ended, _, stopped, unknown, refused = results(model)
    assert ready == "Command 1 is still running.\nready"
    assert quiet.endswith("No new line matches ready\n[No new output.]")
    assert ended == "Command 1 has ended with exit code 3.\nlate"
    assert stopped.startswith("Command 2 was stopped by you.\n1\n") and ".log ...]" in stopped
    assert "the ids are: 1, 2" in unknown and "refused" in refused and not job_is_alive(project)
    assert "made" in shared["step_metrics"]["a"]["files"]
    assert "late" in project.saage("logs", "r").stdout


@pytest.mark.parametrize("ending", ["answer", "timeout"])
def test_it_ends_with_its_step_and_the_model_is_told(project, model, ending):
    last = {"answer": "done", "timeout": call("check_command", id=1, wait=99)}
    model.queue(START, HAS_BEGUN, last[ending], call("check_command", id=1), "done", "done")
    first = agent(timeout=1 if ending == "timeout" else 99, on_failure="continue")
    is_gone = sh("gone", "! kill -0 $(cat pid) || grep zombie /proc/$(cat pid)/status")
    save(project, first, is_gone, agent("b", continues="a")).run()
    assert not job_is_alive(project)
    assert re.match(r"Command 1 (was stopped when|is gone).*\nready", results(model)[-1])
    assert project.lines("starts") == ["x"]


@slow
@pytest.mark.parametrize("pause", [Fail(401), call("ask_user", prompt="Go on?")])
def test_it_outlasts_an_outage_and_a_question(project, model, pause):
    model.queue(START, HAS_BEGUN, pause, call("check_command", id=1, wait=99), "done")
    save(project, agent(tools=["run_command", "ask_user"], protect=["tests/"]))
    has_halted = finish(project.spawn(*project.run_args())).code == 1
    assert job_is_alive(project)
    project.write("go", "")
    project.saage(*(("resume", "r") if has_halted else ("say", "r", "Yes.")), code=0)
    assert results(model)[-1].startswith("Command 1 has ended with exit code 3.\nready\nlate")
    assert project.lines("starts") == ["x"] and "made" in project.saage("diff", "r").stdout


def test_its_writes_are_the_steps(project, model):
    project.write("tests/a.py", "kept")
    write = "until [ -e go ]; do sleep .01; done; echo gutted > tests/a.py; touch done; sleep 99"

    def respond(request):
        if not request.tool_results:
            return call("run_command", command=write, background=True)
        project.write("go", "")
        wait_until((project.folder / "done").exists)
        return "done"

    model.respond = respond
    assert save(project, agent(protect=["tests/**"])).run(code=1).error["kind"] == "protected"
    assert project.read("tests/a.py") == "kept"
    project.saage("undo", "r", code=0)
    assert not (project.folder / "done").exists()


@pytest.mark.parametrize("then", ["resume", "cancel", "interrupt"])
def test_it_outlives_only_a_killed_engine(project, model, then):
    play(model, START, READY, call("check_command", id=1, wait=99), "done")
    engine = project.spawn(*save(project, agent()).run_args())
    wait_until(lambda: len(model.requests) == 3 and project.lines("pid"))
    if then == "interrupt":
        engine.send_signal(signal.SIGINT)
        finish(engine)
    else:
        kill(engine)
    if then == "cancel":
        project.saage("cancel", "r")
    assert job_is_alive(project) == (then == "resume")
    project.write("go", "")
    project.resume()
    told = {"resume": "ended with exit code 3.\nlate", "cancel": "is gone", "interrupt": "stopped"}
    assert told[then] in results(model)[-1] and project.lines("starts") == ["x"]
    if then == "resume":
        project.saage("fork", "r", "a/turn[2]", code=0)
        assert "is gone" in results(model)[-1]


@slow
def test_a_kill_at_any_record_neither_repeats_nor_loses_it(project, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    save(project, agent()).write(
        "script.yaml",
        """
        replies:
          a:
          - calls:
            - run_command: {command: "echo x >> starts; echo ready; sleep 99", background: true}
            - check_command: {id: 1, until: ready, stop: true}
          - done
        """,
    )
    for number in range(4, 99):
        run_id, records = f"r{number}", iter(range(999))
        if (child := os.fork()) == 0:
            try:
                saage.run_flow(
                    "flow.yaml",
                    run_id=run_id,
                    provider="scripted",
                    on_event=lambda _, n=number, at=records: (
                        next(at) == n and os.kill(os.getpid(), 9)
                    ),
                )
            finally:
                os._exit(0)
        if not os.waitpid(child, 0)[1]:
            break
        wait_until(lambda: all(run.status != "running" for run in saage.list_runs()))
        assert saage.resume_run(run_id).status == "completed"
        told = [r["value"] for r in project.ledger(run_id) if r.get("kind") == "tool"]
        assert told[-1].startswith("Command 1 was stopped by you.\nready")
        assert len(project.lines("starts")) == number - 3
    assert number > 12
