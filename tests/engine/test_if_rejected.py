"""What a gate's card says of a rejection, beside what a rejection then does."""

import pytest
from support.steps import agent, gate, mark, save, sh, step, use

import saage
from saage.runs.history import History
from saage.runs.result import open_gates
from saage.views.gates import gate_card

FAILS, GOES_ON = "the run fails.", "fails, but the run continues."
NOTE = "Your note is used as feedback."
DISCARDED = "this experiment is discarded, and the run continues."
BRANCH = "the run fails once the other branches have ended."
SKIPPED = "the rest of the clean-up is skipped"


def retry(check, id_="fix", **keys):
    return step(
        "retry_loop", id_, **{"action": mark("act"), "max_iterations": 2} | keys, check=check
    )


def fan(**keys):
    return step(
        "for_each", "fan", over=[0, 1, 2], body=[gate(when="item == 0"), mark("item")], **keys
    )


def poll(**keys):
    return step("polling_loop", "poll", interval_seconds=0.01, max_wait_seconds=60, **keys)


def climb(asks=None, **keys):
    score = sh("score", "cat value", set={"score": r"\d+"})
    evaluate = [gate(when=f"iteration == {asks}"), score] if asks is not None else score
    parts = {"propose": sh("idea", "echo 2 > value"), "evaluate": evaluate} | keys
    return step("hill_climb", "climb", metric="score", max_iterations=1, **parts)


def card():
    history = History.read(saage.find_run("r"))
    return gate_card(history, open_gates(history)[0])


# Each rejection: the sentence after "If you reject, ", and the note. Then the status and the trace.
CASES = {
    "alone": (gate(), [(FAILS, "")], "failed", ""),
    "tolerated": (gate(on_failure="continue"), [(f"g {GOES_ON}", "")], "completed", "end"),
    "tolerated further out": (
        step("sequence", "all", body=[gate(), mark("rest")], on_failure="continue"),
        [(f"all {GOES_ON}", "")],
        "completed",
        "end",
    ),
    "a check": (
        retry(gate()),
        [
            (f"fix starts attempt 2 of 2. {NOTE}", ""),
            (f"fix has no attempts left, and {FAILS}", "x"),
        ],
        "failed",
        "act act",
    ),
    "an action": (
        retry(mark("check"), action=gate(), on_failure="continue"),
        [
            (f"fix starts attempt 2 of 2. {NOTE}", ""),
            (f"fix has no attempts left, and fix {GOES_ON}", ""),
        ],
        "completed",
        "end",
    ),
    "stop_on_failure": (
        retry(gate(), max_iterations=3, stop_on_failure=True),
        [
            (f"{FAILS} With a note, fix starts attempt 2 of 3 instead. {NOTE}", "again"),
            (f"{FAILS} With a note, fix starts attempt 3 of 3 instead. {NOTE}", ""),
        ],
        "failed",
        "act act",
    ),
    "a note does not pass through a spent loop": (
        retry(retry(gate(), "inner", action=mark("in"), max_iterations=1), stop_on_failure=True),
        [(f"inner has no attempts left, and {FAILS}", "again")],
        "failed",
        "act in",
    ),
    "tolerated, but its verdict counts": (
        retry([gate(on_failure="continue"), mark("rest")], max_iterations=1),
        [("", "")],
        "failed",
        "act rest",
    ),
    "a counting loop": (
        step("counting_loop", "count", max_iterations=2, body=[mark("pass"), gate()]),
        [(FAILS, "")],
        "failed",
        "pass",
    ),
    "a branch": (
        step("parallel", "both", body=[gate(), mark("other")]),
        [(BRANCH, "")],
        "failed",
        "other",
    ),
    "an item": (fan(keep_going=3), [(BRANCH, "")], "failed", "item item"),
    "an item that may fail": (
        fan(max_failures=1),
        [("this item fails, and fan fails too if more than 1 of its items do.", "")],
        "completed",
        "item item end",
    ),
    "items that may all fail": (
        fan(max_failures=3),
        [(f"this item {GOES_ON}", "")],
        "completed",
        "item item end",
    ),
    "a poll": (poll(poll=gate()), [(FAILS, "")], "failed", ""),
    "a poll with a status": (
        poll(poll=gate(), status=sh("status", "echo 'ACTION: complete'")),
        [("the job's status is checked anyway.", "")],
        "completed",
        "end",
    ),
    "a worktree's verify": (
        sh("edit", "echo edit >> trace", worktree={"verify": [gate()], "rework": 1}),
        [(f"edit runs again. {NOTE}", "no"), (f"the changes are not merged, and {FAILS}", "")],
        "failed",
        "",
    ),
    "a sub-flow": (step("flow", "sub", flow="inner.yaml"), [(FAILS, "")], "failed", "tidy"),
    "a sub-flow as a check": (
        retry(step("flow", "sub", flow="inner.yaml"), on_failure="continue"),
        [
            (f"fix starts attempt 2 of 2. {NOTE}", ""),
            (f"fix has no attempts left, and fix {GOES_ON}", ""),
        ],
        "completed",
        "act tidy act tidy end",
    ),
    "a baseline": (climb(asks=0), [(FAILS, "")], "failed", ""),
    "an evaluation": (climb(asks=1), [(DISCARDED, "")], "completed", "end"),
    "an evaluation of an agent's proposal": (
        climb(asks=1, propose=agent()),
        [("the proposer gets one chance to fix this experiment.", ""), (DISCARDED, "")],
        "completed",
        "end",
    ),
    "a proposal": (
        climb(propose=[sh("idea", "echo 2 > value"), gate()]),
        [(DISCARDED, "")],
        "completed",
        "end",
    ),
    "a climb's verify": (climb(verify=gate()), [(DISCARDED, "")], "completed", "end"),
    "a holdout": (climb(holdout=gate()), [(FAILS, "")], "failed", ""),
}


@pytest.mark.parametrize("name", CASES)
def test_a_rejection_does_what_the_card_said(project, name):
    asking, rejections, status, trace = CASES[name]
    project.write("value", "1\n")
    save(project, gate(), file="inner.yaml", finally_=[mark("tidy")])
    edits = [use("write_file", path="value", content=f"{n}\n") for n in (2, 3)]
    replies = {"a": [edits[0], "Two.", edits[1], "Three."]} if "agent" in name else None
    defaults = {"on_failure": "continue"}  # which covers no rejection
    save(project, asking, mark("end"), replies=replies, defaults=defaults).run(code=3)
    for sentence, note in rejections:
        assert card().if_rejected == (sentence and f"If you reject, {sentence}")
        result = saage.answer_gate("r", False, card().id, note)
    assert (result.status, " ".join(project.lines("trace"))) == (status, trace)
    assert project.read("value") == ("2\n" if name == "a holdout" else "1\n")


@pytest.mark.parametrize(
    ("command", "sentence", "error"),
    [("true", f"{SKIPPED}, and {FAILS}", "rejected"), ("false", f"{SKIPPED}.", "exit")],
)
def test_in_finally(project, command, sentence, error):
    save(project, sh("work", command), finally_=[gate(), mark("rest")]).run(code=3)
    assert card().if_rejected == f"If you reject, {sentence}"
    assert saage.answer_gate("r", False).error.kind == error and not project.lines("trace")


def test_a_resume_that_changes_the_outcome_changes_the_card(project):
    save(project, retry(gate(), max_iterations=1)).run(code=3)
    first = card()
    assert first.has_changes is False and "no attempts left" in first.if_rejected
    project.resume(code=3)
    assert card() == first
    save(project, retry(gate())).resume("--force", code=3)
    assert card().id != first.id and "attempt 2 of 2" in card().if_rejected
    saage.answer_gate("r", False)
    saage.answer_gate("r", False)
    project.resume(code=3)  # which gives the loop its attempts again
    assert "attempt 4 of 4" in card().if_rejected
