import json
import shutil
from pathlib import Path

import pytest
from support.marks import slow
from support.shipped import (
    PASS,
    ROOT,
    commit_all,
    finished,
    git,
    make_repository,
    question,
    start,
    writes,
)

FLOW = "flows/goal"
LONG = "".join(f"line {number}\n" for number in range(20))
FILES = {
    "list.txt": "apples\n",
    "long.txt": LONG,
    "old.txt": "x\n",
    ".gitignore": "node_modules/\n",
}


def checks(*commands, protect=()):
    return {"json": {"commands": list(commands), "protect": list(protect)}}


def plan(*stages, message="Reach the goal"):
    stages = [[{"task": "Do it.", "fixes": fixes} for fixes in stage] for stage in stages]
    return {"json": {"stages": stages, "message": message}}


def goal(project, replies, run_id="r", code=3, **knobs):
    knobs = {"prompt": "A goal.", "review_plan": False, **knobs}
    return start(project, FLOW, replies, knobs, run_id, code)


def reject(project, note="", code=3):
    return project.saage("reject", "r", "--note", note, "--json", code=code)


def runs(command):
    return {"calls": [{"run_command": {"command": command}}]}


def continued(project):
    """The steps whose conversations were taken up."""
    prompts = (r["value"] for r in project.ledger("r") if r.get("kind") == "opening")
    return [prompt["continues"] for prompt in prompts if "continues" in prompt]


def told(project, step_id):
    """All that each run of that agent was told at its start."""
    steps = json.loads(project.saage("report", "r", "--format", "json").stdout)["steps"]
    return [
        " ".join(e["text"] for e in each["entries"] if e["kind"] in ("system", "task"))
        for each in steps
        if each["path"].endswith(f"/{step_id}")
    ]


def approve(project, run_id="r", code=0):
    return project.saage("approve", run_id, "--json", code=code)


def small_goal(project, files, check="true", code=3, replies=(), **knobs):
    """With checks that were approved earlier, as far as the last gate."""
    saved = {"done": "As ever.", "commands": [check], "protect": []}
    project.write(".git/saage-checks.json", json.dumps(saved))
    replies = {"plan": plan([[]]), "implement": writes(files), "review": PASS, **dict(replies)}
    return goal(project, replies, code=code, **knobs)


@pytest.fixture
def first_commit(project):
    return make_repository(project, FILES)


def test_two_goals_from_drafted_checks_to_a_push(project, first_commit, tmp_path):
    git("init", "-q", "--bare", remote := tmp_path / "remote.git")
    git("remote", "add", "origin", remote)
    project.write("node_modules/tool", "")
    agreed = ("test -e node_modules/tool", "grep -q pears list.txt")
    replies = {
        "define": [checks(f"touch {tmp_path}/ran"), checks(*agreed, protect=["/old.txt"])],
        "plan": plan([[2], []]),
        "sub_goals[0]/attempt[1]/implement": writes({"list.txt": "apples\npears\n"}),
        "sub_goals[1]/attempt[1]/implement": writes({"list.txt": "apples\nplums\n", "old.txt": ""}),
        "rework[1]/attempt[1]/implement": writes({"list.txt": "apples\npears\nplums\n"}),
        "review": [PASS] * 3,
    }
    asked = goal(project, replies, done="There are pears.", push=True)
    assert f"1. touch {tmp_path}/ran" in question(asked)
    asked = project.saage("reject", "r", "--note", "No.", "--json", code=3)
    assert f"1. {agreed[0]}\n  2. {agreed[1]}\n" in question(asked)
    assert not Path(".git/saage-checks.json").exists()
    assert continued(project) == ["agree/draft[1]/define"]

    asked = approve(project, code=3)
    assert "+pears\n+plums\n" in question(asked) and "push that branch to origin" in question(asked)
    assert (git("rev-parse", "HEAD"), git("status", "--porcelain")) == (first_commit, "")

    commit = approve(project).json["outputs"]["commit"]
    assert git("-C", remote, "rev-parse", "main") == git("rev-parse", "HEAD") == commit
    assert git("show", "--name-only", "--format=%s") == "Reach the goal\n\nlist.txt"
    assert project.lines("list.txt") == ["apples", "pears", "plums"]
    assert git("status", "--porcelain") == "" and not (tmp_path / "ran").exists()

    # No `define` is scripted now. The first try breaks a saved check, and the second fails review.
    tries = ["apples\n", "pears\nTODO\n", "pears\n"]
    replies = {
        "plan": plan([[]]),
        "implement": [reply for text in tries for reply in writes({"list.txt": text})],
        "review": ["A stub. ACTION: fail", PASS],
    }
    assert "-apples\n" in question(goal(project, replies, run_id="second"))
    approve(project, "second")
    assert git("show", "HEAD:list.txt") == "pears"
    assert git("-C", remote, "rev-parse", "main") == git("rev-parse", "HEAD^") == commit

    asked = goal(project, {"define": checks("true")}, run_id="third", done="Something else.")
    assert "Done means: Something else." in question(asked)


def test_uncommitted_work_and_a_commit_made_at_the_gate_stay_apart(project, first_commit):
    git("config", "core.autocrlf", "true")
    mine = LONG.replace("line 0", "staged")
    Path("long.txt").write_bytes(mine.replace("\n", "\r\n").encode())
    git("add", "long.txt")
    project.write("list.txt", "unstaged\n")
    project.write("untracked.txt", "mine\n")
    asked = small_goal(project, {"long.txt": mine.replace("line 19", "goal"), "é new/a.txt": "a\n"})
    assert "staged" not in question(asked)
    git("rm", "-q", "old.txt")
    git("commit", "-qm", "Meanwhile", "old.txt")

    approve(project)
    assert git("log", "--format=%s").splitlines() == ["Reach the goal", "Meanwhile", "Start"]
    assert (
        git("show", "--shortstat", "--format=")
        == " 2 files changed, 2 insertions(+), 1 deletion(-)"
    )
    assert git("status", "--porcelain") == " M list.txt\nM  long.txt\n?? untracked.txt"
    assert git("show", ":long.txt").splitlines() == project.lines("long.txt")
    assert project.lines("long.txt")[::19] == ["staged", "goal"]


def test_a_goal_that_overlaps_uncommitted_work_waits_until_that_is_committed(project, first_commit):
    project.write("list.txt", "mine\n")
    stopped = small_goal(project, {"list.txt": "mine, and more\n"}, code=1)
    assert "apart from your uncommitted work" in stopped.error["message"]
    assert project.read("list.txt") == "mine\n"
    commit_all("Mine")
    project.write("later.txt", "also mine\n")
    assert "-mine\n+mine, and more" in question(project.resume(code=3))
    approve(project)
    assert git("status", "--porcelain") == "?? later.txt"


@slow
def test_what_a_check_rewrites_or_leaves_behind_is_not_delivered(project, first_commit):
    project.write("long.txt", "staged\n" + LONG)
    git("add", "long.txt")
    check = "echo tidied >> long.txt; rm -f old.txt; mkdir -p out; date > out/report.xml"
    small_goal(project, {"new.txt": "new\n"}, check=check)
    approve(project)
    assert git("show", "--name-only", "--format=") == "new.txt"
    assert git("status", "--porcelain") == "M  long.txt" and not Path("out").exists()
    assert project.read("long.txt") == "staged\n" + LONG


@slow
def test_a_commit_that_passes_only_with_uncommitted_work_does_not_land(project, first_commit):
    project.write("helper.txt", "untracked\n")
    small_goal(project, {"new.txt": "new\n"}, check="test -e helper.txt")
    assert approve(project, code=1).error["step"].endswith("check_commit")
    assert git("rev-parse", "HEAD") == first_commit and not Path("new.txt").exists()


@slow
def test_stages_build_on_each_other_and_a_rejected_diff_leaves_no_trace(project, first_commit):
    replies = {
        "define": checks("test -e a", "test -e b"),
        "plan": plan([[1]], [[]]),
        "implement": [
            *writes({"a": "first"}),
            {"calls": {"edit_file": {"path": "a", "old": "first", "new": "second"}}},
            "Done.",
        ],
        "review": [PASS, PASS],
        "mend": writes({"b": "mended"}),
        "review_all": PASS,
    }
    goal(project, replies)
    shown = question(approve(project, code=3))
    assert "+second" in shown and "+mended" in shown and len(finished(project, "mend")) == 1
    assert "`test -e b` failed" in told(project, "mend")[0]
    assert reject(project, code=1).error["kind"] == "rejected"
    assert question(project.resume(code=3)) == shown
    assert (git("rev-parse", "HEAD"), git("status", "--porcelain")) == (first_commit, "")


@slow
def test_notes_on_the_plan_and_the_diff_go_back_to_the_agents(project, first_commit):
    replies = {
        "plan": [runs("touch planners"), plan([[]], message="First")],
        "replan": plan([[]], message="Second"),
        "implement": [
            runs("echo one > a; mkdir out; date > 'out/a [1].xml'; touch .coverage; git add -A"),
            "I could not do CAVEAT.",
        ],
        "review": [runs("grep one a && echo reviewer > a"), PASS],
        "mend": [
            runs("echo two >> a; git -c user.name=a -c user.email=a@b commit -qam mine"),
            "Added two. <commit-message>Third</commit-message>",
            runs("echo three >> a"),
            "Added three.",
        ],
        "review_all": [PASS, PASS],
    }
    check = "mkdir -p out; date > 'out/a [1].xml'"
    asked = small_goal(project, {}, check, replies=replies, review_plan=True, rounds=2)
    assert "The plan for: First" in question(asked) and "1.1 Do it." in question(asked)
    assert "The plan for: Second" in question(reject(project, "PLAN-NOTE"))
    asked = project.saage("approve", "r", "--note", "GO-NOTE", "--json", code=3)
    assert "+one\n" in question(asked) and "CAVEAT" in question(asked)
    shown = question(reject(project, "NOTE-1"))
    assert "+one\n+two\n" in shown and "CAVEAT" in shown and "Added two." in shown
    assert reject(project, "NOTE-2", code=1).error["kind"] == "exhausted"
    assert "+three\n" in question(project.resume(code=3))
    approve(project)

    assert git("show", "--name-only", "--format=%s") == "Third\n\na"
    assert project.lines("a") == ["one", "two", "three"]
    assert git("status", "--porcelain") == git("for-each-ref", "refs/saage/proposals") == ""
    (review,), mends = told(project, "review"), told(project, "mend")
    assert "CAVEAT" in review and "b/out" not in review and "b/.coverage" not in review
    assert "PLAN-NOTE" in review and "GO-NOTE" in told(project, "implement")[0]
    assert "The user rejected it, with this note:\nNOTE-1" in mends[0] and "NOTE-2" in mends[1]
    assert all(note in told(project, "review_all")[1] for note in ("NOTE-1", "NOTE-2", "CAVEAT"))
    assert continued(project) == ["build/plan", "build/offers[2]/whole[1]/mend"]


@slow
def test_a_hung_check_is_named_and_a_resume_goes_on_after_giving_up(project, first_commit):
    gives_up = {"calls": [{"give_up": {"reason": "It needs a DATABASE."}}]}
    replies = {"implement": [*writes({"hang": ""}), gives_up, runs("mv hang a"), "Done."]}
    check = "test ! -e hang || { echo LAST-WORDS; sleep 60; }"
    stopped = small_goal(project, {}, check, code=1, replies=replies, check_timeout=3)
    assert stopped.error["kind"] == "gave_up" and "It needs a DATABASE." in stopped.stderr
    assert f"LAST-WORDS\n\n`{check}` was still running." in told(project, "implement")[1]
    assert "b/a" in question(project.resume(code=3))


def test_the_example_leaves_out_the_bytecode_of_an_installed_copy(project, tmp_path):
    flow = shutil.copytree(ROOT / FLOW, tmp_path / "goal", ignore=shutil.ignore_patterns("work"))
    (flow / "example/__pycache__").mkdir(exist_ok=True)
    (flow / "example/__pycache__/prices.pyc").write_bytes(b"\0")
    start(project, flow, {}, {"prompt": "A goal.", "push": True}, code=1)
    assert git("ls-files").split() == ["prices.py", "test_prices.py"]


def test_a_command_that_could_hide_text_never_reaches_the_gate(project, first_commit):
    drafts = [checks("touch x #\rtrue"), checks("true\ntouch x"), checks("test -e list.txt")]
    assert "touch" not in question(goal(project, {"define": drafts}))


def test_a_failure_does_not_advise_editing_a_built_in_flow(project):
    failed = goal(project, {}, code=1)
    assert "saage resume r" in failed.stderr and "on_failure" not in failed.stderr


def test_a_missing_remote_is_found_before_any_work(project, first_commit):
    assert "no remote named origin" in goal(project, {}, code=1, push=True).error["message"]


@slow
def test_a_commit_that_a_hook_has_changed_is_not_pushed(project, first_commit, tmp_path):
    git("init", "-q", "--bare", remote := tmp_path / "remote.git")
    git("remote", "add", "origin", remote)
    project.write(".git/hooks/pre-commit", "#!/bin/sh\necho more >> a; git add a\n").chmod(0o755)
    small_goal(project, {"a": "a\n"}, push=True)
    assert "not pushed" in approve(project, code=1).error["message"]
    assert git("-C", remote, "for-each-ref") == ""


def test_the_planner_assigns_members_and_every_reviewer_must_pass(project):
    make_repository(project, FILES)
    planned = plan([[]])
    planned["json"]["stages"][0][0]["member"] = "deep"
    replies = {
        "plan": planned,
        "implement": [*writes({"new.txt": "1\n"}), "Mended."],
        "reviews[0]/review": [PASS, PASS],
        "reviews[1]/review": ["It has no test.\nACTION: fail", PASS],
    }
    team = [{"name": "fast"}, {"name": "deep", "description": "For hard parts."}]
    reviewers = [{"name": "x"}, {"name": "y", "description": "Minds tests."}]
    ran = small_goal(project, {}, replies=replies, team=team, reviewers=reviewers)
    assert (
        sum("Minds tests." in text.partition("Agents that")[0] for text in told(project, "review"))
        == 2
    )
    assert "deep: For hard parts." in told(project, "plan")[-1]
    assert "It has no test." in told(project, "implement")[-1]
    speakers = [r["value"]["name"] for r in project.ledger("r") if r.get("kind") == "speaker"]
    assert sorted(speakers) == ["deep", "deep", "x", "x", "y", "y"] and ran.json["gates"]
