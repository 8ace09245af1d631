import pytest
from support.shipped import git, make_repository, question, start, writes

FLOW = "flows/migrate"
FILES = {"a b.txt": "old\n", "b.txt": "old old\n", "c.txt": "old old old\n", "fine.txt": "new\n"}
KNOBS = {
    "prompt": "Replace old with new.",
    "files": "*.txt",
    "matching": "old",
    "verify": 'date > litter.log; ! grep old "$FILE"',
    "first": 1,
}
SPENT = {"input_tokens": 900, "output_tokens": 100, "cost_usd": 0.25}
TRIAL = {"first_files/each[0]/attempt[1]/edit": writes({"b.txt": "new new\n"}, usage=SPENT)}


@pytest.fixture(autouse=True)
def first_commit(project):
    return make_repository(project, {**FILES, "index.md": "Done:\n", "tests.md": "strict\n"})


def runs(command):
    return {"calls": [{"run_command": {"command": command}}]}


def migrate(project, replies, code=3, **knobs):
    return start(project, FLOW, {**TRIAL, **replies}, {**KNOBS, **knobs}, code=code)


def test_a_costed_trial_then_the_rest_with_a_conflict_reworked(project, first_commit):
    project.write("notes.md", "mine\n")
    git("add", "notes.md")
    replies = {
        "other_files/each[0]/attempt[1]/edit": writes(
            {"a b.txt": "new\n", "index.md": "Done: a\n"}
        ),
        "other_files/each[1]/attempt[1]/edit": writes({"c.txt": "new\n", "index.md": "Done: c\n"}),
        "rework[1]/attempt[1]/edit": writes({"c.txt": "new\n", "index.md": "Done: a c\n"}),
    }
    shown = question(migrate(project, replies, also=["index.md"]))
    assert "+new new" in shown and "for 1000 tokens and $0.25." in shown
    assert "the other 2: 2000 tokens and $0.50." in shown

    outputs = project.saage("approve", "r", "--json", code=0).json["outputs"]
    assert outputs == {"changed": ["a b.txt", "b.txt", "c.txt"], "unchanged": []}
    assert project.read("index.md") == "Done: a c\n"
    status = git("status", "--porcelain").splitlines()
    assert status == [' M "a b.txt"', " M b.txt", " M c.txt", " M index.md", "A  notes.md"]
    assert git("rev-parse", "HEAD") == first_commit


def test_a_rejection_leaves_the_files_as_they_were(project):
    migrate(project, {})
    assert project.saage("reject", "r", "--json", code=1).error["kind"] == "rejected"
    assert git("status", "--porcelain") == ""


def test_a_file_that_fails_does_not_land_and_a_resume_does_only_that(project):
    cheat = "echo new > 'a b.txt'; echo lax > tests.md; git commit -qam hide"
    check = "date > litter.log; mkdir __pycache__; touch __pycache__/a.pyc; echo new > c.txt"
    replies = {
        "other_files/each[0]/attempt[1]/edit": [runs(cheat), "Done."],
        "other_files/each[0]/attempt[2]/edit": "My own file is done.",
        "other_files/each[1]/attempt[1]/edit": [runs(check), "Done."],
    }
    migrate(project, replies, attempts=1, max_concurrency=1)
    message = project.saage("approve", "r", "--json", code=1).error["message"]
    assert "put back:\ntests.md" in message and "1 of 2 items failed: a b.txt" in message
    assert git("status", "--porcelain") == " M b.txt\n M c.txt"

    ended = project.resume().json
    assert (ended["outputs"]["changed"], ended["tolerated"]) == (["a b.txt", "b.txt", "c.txt"], [])
    assert git("status", "--porcelain") == ' M "a b.txt"\n M b.txt\n M c.txt'


def test_a_resume_takes_other_files_and_another_verify(project):
    replies = {"first_files/each[0]/attempt[2]/edit": "It is done."}
    error = migrate(project, replies, code=1, files="*.rs", verify="false", attempts=1).error
    assert "No file matches *.rs" in error["message"]
    assert project.resume("--set", "files=b.txt", code=1).error["kind"] == "exhausted"
    assert project.resume("--set", "verify=true").json["outputs"]["changed"] == ["b.txt"]


def test_there_is_no_gate_when_the_trial_is_all_and_no_change_is_reported_as_none(project):
    knobs = {**KNOBS, "files": "fine.txt", "matching": ""}
    outcome = start(project, FLOW, {"edit": "Nothing to do."}, knobs)
    assert outcome.json["outputs"] == {"changed": [], "unchanged": ["fine.txt"]}


def test_verify_sees_the_linked_folders(project):
    project.write(".git/info/exclude", "tools\n")
    project.write("tools/lint", "")
    migrate(project, {}, code=0, files="b.txt", verify="test -e tools/lint", link=["tools"])
    assert project.read("b.txt") == "new new\n"
