import saage

FLOW = """
    shared: {n: 1, word: old, items: [a, bad, c]}
    workflow:
      - {id: first, type: command, run: "echo {{ n }} >> seen; echo word=set", set: {word: "=(.*)"}}
      - {id: second, type: command, run: "echo {{ n }} >> seen; test {{ n }} -gt 1"}
      - id: each
        type: for_each
        over: items
        body: {id: one, type: command, run: "test {{ item }} != bad && echo {{ item }} >> seen"}
    outputs: {n: n}
"""


def test_a_knob_changes_for_what_has_not_run_and_stays_changed(project):
    project.flow(FLOW).run(code=1)
    project.resume("--set", "n=2", code=1)
    result = saage.resume_run("r", knobs={"items": ["a", "b", "c"]})
    assert result.outputs == {"n": 2}
    assert project.lines("seen") == ["1", "1", "2", "a", "b", "c"]


def test_a_knob_that_could_change_nothing_is_refused(project):
    project.flow(FLOW).run(code=1)
    ledger = project.ledger()
    assert "never mentions 'm'" in project.resume("--set", "m=2", code=2).stderr
    assert "--set n" in project.resume("--set", "n=two", code=2).stderr
    assert "--from first" in project.resume("--set", "word=new", code=2).stderr
    assert project.ledger() == ledger
    project.resume("--set", "word=new", "--set", "n=2", "--set", "items=[]", "--from", "first")
    assert "has completed" in project.resume("--set", "n=3", code=2).stderr
