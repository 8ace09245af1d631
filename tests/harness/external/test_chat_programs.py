import psutil
from support.marks import slow
from support.project import finish, is_alive, wait_until

from saage import api


def start(project, program):
    return project.saage("run", "chat", "one", "--run-id", "r", "--set", f"uses={program}", code=3)


def test_claude_keeps_its_session(project, fakes):
    fakes.plan(["First."], ["Second."])
    assert start(project, "claude").stdout == "First.\n"
    assert project.saage("say", "r", "two", code=3).stdout == "Second.\n"
    assert [each["prompt"] for each in fakes.starts] == ["one", "two"]
    assert "--resume=s1" in fakes.starts[1]["argv"]


@slow
def test_a_request_for_permission_is_a_gate(project, fakes):
    asks = [{"run": f"touch {name}", "ask": True} for name in ("yes", "no")]
    fakes.plan([{"run": "rm forbidden.csv"}, *asks, "Done."], ["Noted."], ["Third."])
    project.write(".gitignore", "*.csv")
    project.write("forbidden.csv", "mine")
    parked = start(project, "fake-acp --flag 'a b'")
    assert "touch yes" in parked.stderr and "saage approve r" in parked.stderr
    assert not (project.folder / "yes").exists() and fakes.starts[0]["argv"] == ["--flag", "a b"]
    assert "touch no" in project.saage("approve", "r", code=3).stderr
    assert project.saage("reject", "r", "--note", "Not that.", code=3).stdout == "Noted.\n"
    assert (project.folder / "yes").exists() and not (project.folder / "no").exists()
    assert project.read("forbidden.csv") == "mine"  # refused, with nobody asked
    assert "Not that." in fakes.starts[1]["prompt"]
    assert "yes" in project.saage("diff", "r").stdout
    project.saage("say", "r", "two", code=3)  # this program cannot load its session
    assert "[user]\none\n\n[you]\nNoted.\n\n[user]\n\ntwo" in fakes.starts[2]["prompt"]


def test_outside_a_chat_nobody_is_asked(project, fakes):
    fakes.plan([{"run": "touch yes", "ask": True}, "Done."])
    project.flow("workflow: [{id: a, type: agent, prompt: Go, uses: {acp: [fake-acp]}}]").run()
    assert (project.folder / "yes").exists()


@slow
def test_a_program_streams_and_can_be_stopped_also_at_a_request(project, fakes):
    fakes.plan(["So far", {"hold": "never"}], [{"run": "touch no", "ask": True}])
    process = project.spawn("run", "chat", "one", "--run-id", "r", "--set", "uses=fake-acp")
    drafts = lambda: project.run_folder().glob("draft-" + "?" * 12)  # noqa: E731
    wait_until(lambda: any("So far" in file.read_text() for file in drafts()))
    api.interrupt_chat("r")
    assert "you stopped it" in finish(process).stdout
    project.saage("say", "r", "two", code=3)
    program = psutil.Process(fakes.starts[1]["pid"])
    [gate] = api.interrupt_chat("r").gates
    assert gate.path == "chat/message[3]" and not (project.folder / "no").exists()
    wait_until(lambda: not is_alive(program))
