"""The shipped flows off their scripted path: on a user's files, and when things go wrong."""

import json

import pytest


def run(project, flow, *args, script=None, code=0):
    given = ("--script", project.write("../script.yaml", script)) if script else ()
    return project.saage("run", flow, "--provider", "scripted", "--json", *given, *args, code=code)


def test_demos_run_again_and_leave_the_current_folder_alone(project):
    for flow in ["story_writer", "poll_job", "code_review", "loop_until_done"] * 2:
        outputs = run(project, flow).json["outputs"]
    assert outputs == {"passes": 2}
    assert list(project.folder.iterdir()) == []


def test_fix_failing_test_is_told_why_its_fix_failed(project):
    project.write("pytest.ini", "[pytest]\naddopts = --no-such-option\n")
    assert run(project, "fix_failing_test", "--run-id", "r").json["outputs"]["attempts"] == 2
    tasks = [line["value"]["task"] for line in project.ledger() if line.get("kind") == "opening"]
    assert ["assert 6 == 5" in task for task in tasks] == [False, True]


def test_fix_failing_test_leaves_a_passing_project_alone(project):
    project.write("calc.py", "mine = 1\n")
    project.write("test_mine.py", "from calc import mine\ndef test_it(): assert mine\n")
    assert run(project, "fix_failing_test", "--workspace", ".").json["outputs"]["attempts"] == 0
    assert sorted(path.name for path in project.folder.iterdir()) == ["calc.py", "test_mine.py"]
    assert project.read("calc.py") == "mine = 1\n"


def test_the_knobs_of_the_demos(project):
    story = run(project, "story_writer", "--set", "iterations=1")
    assert story.shared["step_metrics"]["chapters"]["iterations"] == 1
    game = run(project, "guessing_game", "--set", "target=37")
    assert game.json["outputs"] == {"number": 37, "guesses": 3}
    assert run(project, "guessing_game", "--set", "max_guesses=2", code=1).error["step"] == "lost"


@pytest.mark.parametrize(
    ("said", "job_id"),
    [("Submitted batch job 77", 77), ("Job <512> is submitted.", 512), ("job_id=a-9f", "a-9f")],
)
def test_poll_job_reads_the_id_that_a_scheduler_prints(project, said, job_id):
    knobs = ("--set", f"submit=echo '{said}'", "--set", 'status=echo "$JOB_ID"')
    outcome = run(project, "poll_job", *knobs, script="replies: {classify: 'ACTION: complete'}")
    assert outcome.json["outputs"] == {"job_id": job_id, "polls": 1, "last": str(job_id)}


def test_parallel_checks_reports_every_failure_and_fails(project):
    project.write("a.txt", "<<<<<<< HEAD\n")
    script = "replies: {read_docs: {json: {problems: [No README.]}}}"
    knobs = ("--workspace", ".", "--set", "test_command=echo broken; exit 3", "--run-id", "r")
    error = run(project, "parallel_checks", *knobs, script=script, code=1).error
    assert "tests: broken\nlint: ./a.txt:1:<<<<<<< HEAD\ndocs: No README.\n" in error["message"]
    for part in ("tests: failed", "broken", "lint: failed", "a.txt:1", "- No README."):
        assert part in project.read("checks-r.md")


def test_an_unsure_classification_goes_to_a_person(project):
    script = "replies: {classify: {json: {reason: Unclear., kind: bug, confidence: 0.4}}}"
    run(project, "classify_and_act", "$(touch x) END", "--run-id", "r", script=script)
    lines = project.lines("other-r.md")
    assert (lines[0], lines[-1]) == ("For a person to decide. Unclear.", "$(touch x) END")


def test_an_odd_draft_in_a_tournament_gets_a_bye(project):
    drafts = {f"drafts[{index}]/draft": text for index, text in enumerate("xyz")}
    verdicts = [{"json": {"reason": "", "winner": winner}} for winner in "BA"]
    script = json.dumps({"replies": {**drafts, "judge": verdicts}})
    outcome = run(project, "tournament", "--set", 'angles=["a","b","c"]', script=script)
    assert [match["item"] for match in outcome.shared["results"]["matches"]] == [["z", "y"]]
    assert outcome.json["outputs"]["winner"] == "z"


@pytest.mark.parametrize(
    ("knob", "step"), [("max_passes=1", "not_done"), ("find=exit 1", "passes[1]/look")]
)
def test_loop_until_done_fails_unless_it_is_done(project, knob, step):
    assert run(project, "loop_until_done", "--set", knob, code=1).error["step"] == step


def test_fan_out_synthesis_refuses_to_answer_from_no_files(project):
    project.write("notes.txt", "x")
    error = run(project, "fan_out_synthesis", "--workspace", ".", code=1).error
    assert "0 files match *.md" in error["message"]
