import os
import re
import shlex

import pytest
from support.project import SAAGE
from support.terminal import Terminal

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")

GATES = """
    workflow:
      - {id: hold, type: command, run: "until test -f go; do sleep 0.02; done"}
      - {id: first, type: gate, prompt: "Ship [bold]it[/bold]?"}
      - {id: second, type: gate, prompt: Sure?}
"""


@pytest.fixture
def terminal(project):
    opened = []

    def start(*args, command=None):
        opened.append(Terminal(command or [*SAAGE, *(args or project.run_args())]))
        return opened[-1]

    yield start
    project.write("go", "")
    for one in opened:
        one.close()


def results(project):
    steps = project.saage("report", "r", "--format", "json").json["steps"]
    return {s["id"]: e["text"] for s in steps for e in s["entries"] if e["kind"] == "answer"}


def test_only_an_explicit_yes_to_the_question_approves(project, terminal):
    project.flow(GATES)
    screen = terminal()
    screen.expect(r"hold +\d+ s")
    screen.type("yes\nye")  # before there is a question
    screen.expect("yes\n")
    project.write("go", "")
    screen.expect(r"Ship \[bold\]it\[/bold\]\?(?s:.*)Approve\? ")
    for unclear in ("s\n", "\n", "yesterday\n", "ok\n", "yes?\n"):
        screen.type(unclear)
        screen.expect(r"Approve\? ")
    screen.type("Yes, looks right\n")
    screen.expect(r"Sure\?(?s:.*)Approve\? ")
    screen.type("n use the café bucket\n")
    assert screen.exit_code() == 1
    assert results(project) == {
        "first": "approved: looks right",
        "second": "rejected: use the café bucket",
    }


@pytest.mark.parametrize(("keys", "code"), [("\x04", 3), ("later\n", 3), ("y\x03", 130)])
def test_a_gate_can_be_left_unanswered(project, terminal, keys, code):
    project.flow(GATES).write("go", "")
    screen = terminal()
    screen.expect(r"Approve\? ")
    screen.type(keys)
    assert screen.exit_code() == code
    assert results(project) == {}
    assert re.search(r"first +1 waiting", screen.text)


def test_questions_take_turns_and_give_way_to_an_answer_from_elsewhere(project, terminal):
    project.flow("""
        workflow:
          - id: both
            type: parallel
            body: [{id: one, type: gate, prompt: One?}, {id: two, type: gate, prompt: Two?}]
    """)
    screen = terminal()
    screen.expect(r"One\?(?s:.*)Approve\? ")
    assert "Two?" not in screen.text
    screen.type("y")  # half an answer, to a question that is about to go away
    screen.expect("y")
    project.saage("approve", "r", "one", "--note", "from afar")
    screen.expect(r"Two\?(?s:.*)Approve\? ")
    screen.type("\n")
    screen.expect(r"Approve\? ")
    screen.type("y\n")
    assert screen.exit_code() == 0
    assert results(project) == {"one": "approved: from afar", "two": "approved"}


def test_a_background_job_parks_and_leaves_the_keyboard_alone(project, terminal):
    project.flow(GATES).write("go", "")
    run = shlex.join([*SAAGE, *project.run_args()])
    screen = terminal(command=["sh", "-c", f"set -m; {run} & wait $!; c=$?; read l; echo $c $l"])
    screen.type("yes\n")
    screen.expect("3 yes")
    assert "Approve?" not in screen.text


def test_an_agent_gets_an_answer_or_an_error(project, terminal):
    project.flow(
        "workflow: [{id: talk, type: agent, prompt: Ask., tools: [ask_user]}]",
        "replies: {talk: [{calls: [{ask_user: {prompt: 'Colour?'}}, "
        "{ask_user: {prompt: 'Size?'}}]}, Done.]}",
    )
    screen = terminal()
    screen.expect(r"Colour\?\s+Your answer: ")
    screen.type("teal\n")
    screen.expect(r"Size\?\s+Your answer: ")
    screen.type("\x04")
    assert screen.exit_code() == 0
    first, second = (r["value"] for r in project.ledger() if r.get("kind") == "tool")
    assert first == "teal"
    assert second.startswith("ERROR:")


def test_the_bar_counts_what_an_earlier_engine_finished(project, terminal):
    project.flow("""
        workflow:
          - id: each
            type: for_each
            over: "range(400) | list"
            body:
              - {id: note, type: assign, values: {n: item}}
              - id: hold
                type: command
                when: item == 300
                run: until test -f go; do sleep 0.02; done
    """)
    screen = terminal()
    screen.expect(r"each\[300\]/hold +\d+ s\s+each .* 300/400")
    screen.type("\x03")
    assert screen.exit_code() == 130
    assert re.findall(r"\+ each\[(\d+)\]/note ok", screen.text) == list(map(str, range(301)))
    screen = terminal("resume", "r")
    screen.expect(r"each\[300\]/hold +\d+ s\s+each .* 300/400")
    project.write("go", "")
    assert screen.exit_code() == 0
