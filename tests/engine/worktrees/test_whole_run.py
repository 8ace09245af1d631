"""`saage run --worktree`, `saage apply`, and the warning that suggests them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.project import finish, kill, wait_until
from support.repos import commit_all, git, make_dirty, run_until_killed
from support.trees import tree

import saage
from saage.workspace import run_worktree

LINES = "".join(f"line {n}\n" for n in range(20))
GATE = {"type": "gate", "prompt": "?"}


def commands(project, *runs):
    """Its steps are a, b, c…; None is a gate, and a dict is a step's own keys."""
    steps = []
    for id_, run in zip("abcdefg", runs, strict=False):
        keys = run if isinstance(run, dict) else {"run": run}
        steps.append({"id": id_, **({"type": "command", **keys} if run else GATE)})
    project.flow(json.dumps({"workflow": steps}))


def unapplied():
    """Why prune would spare the run."""
    spared = {}
    saage.prune_runs(0, unfinished=True, dry_run=True, on_spared=spared.__setitem__)
    return spared.get("r", "")


def test_it_starts_with_the_files_as_they_are_and_its_git_is_its_own(project):
    wrecking = (
        "git add -A && git commit -qm mine && git branch other && git tag t && git stash clear"
        " && git config x.y z && echo changed > data/in && rm .env && ! git push"
    )
    commands(project, "git status --short; git branch --show-current", None, wrecking)
    project.write(".gitignore", "data/\n.env\n")
    make_dirty(project)
    git("config", "user.name", "me")
    git("config", "user.email", "me@example.com")
    project.write("data/in", "input")
    project.write(".env", "A=b")
    project.write("key", "private").chmod(0o600)
    (project.folder / "empty").mkdir(0o700)
    (project.folder / "link").symlink_to("nowhere")
    status, files = git("status", "--short"), tree(project.folder)
    everything = tree(project.folder, skipped=())
    parked = project.run("--worktree", code=3)
    own = Path(parked.shared["workspace"])
    assert own.is_relative_to(project.run_folder())
    assert tree(own) == files
    assert parked.shared["results"]["a"]["stdout"].strip() == f"{status}\nmain"
    done = project.saage("approve", "r", code=0)
    assert f"its files are in a worktree: {own}" in done.stderr
    assert git("log", "-1", "--format=%s by %an", cwd=own) == "mine by me"
    assert tree(project.folder, skipped=()) == everything
    said = project.saage("apply", "r", code=0).stderr
    assert f"they stay in {own}: data/in" in said
    subprocess.run(said.partition("To fetch them: ")[2].splitlines()[0], shell=True, check=True)
    assert git("log", "-1", "--format=%s", "r/main") == "mine"


def test_a_folder_that_is_no_repository_gets_one_even_below_another(project, home):
    git("init", "-q", cwd=home)
    commands(project, "echo more >> a; git diff --name-only; git rev-parse --show-toplevel")
    project.write("a", "one\n")
    result = project.run("--worktree")
    assert result.shared["results"]["a"]["stdout"].split() == ["a", result.shared["workspace"]]
    assert saage.apply_run("r").files == ["a"]
    assert not (project.folder / ".git").exists()


def test_a_part_of_a_repository_with_a_venv_and_a_worktree_step(project):
    show = "python -c 'import pkg; print(pkg.__file__)'; cat ../lib; echo x >> made"
    commands(project, show, {"run": show, "worktree": True})
    project.write("app/src/pkg.py", "")
    project.write("lib", "beside\n")
    commit_all(project)
    venv = project.folder / "app/.venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (next(venv.glob("lib/*/site-packages")) / "app.pth").write_text(f"{venv.parent}/src")
    shared = project.run("--worktree", "--workspace", "app").shared
    whole, step = (shared["results"][id_]["stdout"].split() for id_ in "ab")
    assert whole == [f"{shared['workspace']}/src/pkg.py", "beside"]
    assert step[0].startswith(f"{project.run_folder()}/worktrees/")
    assert git("status", "--short", cwd=shared["workspace"]) == "?? made"
    applied = saage.apply_run("r")
    assert (applied.files, applied.notes) == (["made"], [])
    assert project.lines("app/made") == ["x", "x"]


def test_an_input_too_large_to_copy_is_shared_and_readable(project, monkeypatch):
    monkeypatch.setattr(run_worktree, "MOST_BYTES", 5000)
    calls = [
        {"read_file": {"path": "data/big"}},
        {"write_file": {"path": "flow.yaml", "content": ""}},
    ]
    project.flow(
        "workflow: [{id: a, type: agent, prompt: Work.}]",
        json.dumps({"replies": {"a": [{"calls": calls}, "done"]}}),
    )
    project.write(".gitignore", "data/\nbeside\n")
    project.write("data/big", "row\n" * 2000)
    project.write("../elsewhere", "found")
    (project.folder / "beside").symlink_to("../elsewhere")
    result = project.run("--worktree")
    assert "shares them" in result.stderr
    assert Path(result.shared["workspace"], "data").is_symlink()
    assert Path(result.shared["workspace"], "beside").read_text() == "found"
    read, written = (r["value"] for r in project.ledger() if r.get("kind") == "tool")
    assert "row" in read
    assert "part of the flow's definition" in written
    assert not unapplied()


def test_an_agent_cannot_discard_the_copy_of_the_users_work_which_apply_would_carry_over(project):
    calls = [{"run_command": {"command": c}} for c in ("git reset --hard", "echo new > new")]
    project.flow(
        "workflow: [{id: a, type: agent, prompt: Work.}]",
        json.dumps({"replies": {"a": [{"calls": calls}, "done"]}}),
    )
    make_dirty(project)
    project.run("--worktree")
    assert saage.apply_run("r").files == ["new"]


def test_apply_merges_once_keeps_the_users_edits_and_can_be_undone(project):
    commands(
        project, "sed -i 1s/line/run/ a; rm gone; mkdir d; echo 1 > d/new", None, "echo 2 >> a"
    )
    project.write("a", LINES)
    project.write("gone", "x")
    own = Path(project.run("--worktree", code=3).shared["workspace"])
    (own / "by_hand").write_text("in the worktree")
    project.write("a", LINES.replace("line 0", "mine"))
    before = tree(project.folder)
    assert "conflict in a" in project.saage("apply", "r", code=2).stderr
    assert tree(project.folder) == before
    assert unapplied()
    project.write("a", LINES.replace("line 9", "mine"))
    before = tree(project.folder)
    assert saage.apply_run("r").files == ["a", "by_hand", "d/new", "gone"]
    assert project.read("a") == LINES.replace("line 0", "run 0").replace("line 9", "mine")
    assert not unapplied()
    project.saage("undo", code=0)
    assert tree(project.folder) == before
    assert unapplied()
    saage.apply_run("r")
    project.write("d/new", "edited since")
    assert "Nothing to apply" in project.saage("apply", "r", code=0).stderr
    project.saage("approve", "r", code=0)
    assert saage.apply_run("r").files == ["a"]
    assert (project.lines("a")[-1], project.read("d/new")) == ("2", "edited since")


@pytest.mark.parametrize(("count", "then"), [(1, "apply"), (3, "apply"), (2, "undo")])
def test_a_killed_apply_is_completed_or_taken_back(project, count, then):
    commands(project, "echo new >> a; rm b; mkdir b; echo new | tee b/c d")
    project.write("a", "old\n")
    project.write("b", "old\n")
    own, before = project.run("--worktree").shared["workspace"], tree(project.folder)
    assert run_until_killed(project, "restoring", count, "apply", "r")
    project.saage(then, "r", code=0)
    assert tree(project.folder) == (tree(own) if then == "apply" else before)


def test_prune_spares_an_applied_run_until_its_ignored_results_are_moved(project):
    commands(project, "echo code > a; mkdir out; echo hours > out/weights")
    project.write(".gitignore", "out/\n")
    commit_all(project)
    own = Path(project.run("--worktree").shared["workspace"])
    saage.apply_run("r")
    assert "only copy of ignored or large results: out" in unapplied()
    shutil.move(own / "out", project.folder)
    assert saage.prune_runs(0) == ["r"]


def test_a_failed_worktree_steps_changes_count_as_unapplied(project):
    commands(project, {"run": "echo x > made; exit 1", "worktree": True, "on_failure": "continue"})
    commit_all(project)
    project.run("--worktree")
    assert "commits on other branches" in unapplied()


def test_refusals(project, monkeypatch):
    commands(project, "true")
    project.run()
    assert "has no worktree" in project.saage("apply", "r", code=2).stderr
    assert not unapplied()
    project.run("--worktree", code=2)
    assert saage.get_run("r").status == "completed"
    shutil.rmtree(project.run_folder())
    monkeypatch.setenv("PATH", "")
    assert "git is not on PATH" in project.run("--worktree", code=2).stderr
    assert not project.run_folder().exists()


def test_a_run_names_the_one_that_is_live_in_its_workspace(project, tmp_path):
    waiting = f"touch began; until [ -e {tmp_path}/go ]; do sleep 0.02; done"
    project.write(
        "slow.yaml", json.dumps({"workflow": [{"id": "a", "type": "command", "run": waiting}]})
    )
    commands(project, "true")
    slow = project.spawn("run", "slow.yaml", "--run-id", "slow")
    try:
        wait_until((project.folder / "began").exists)
        [warning] = saage.run_flow("flow.yaml").warnings
        assert "run slow" in warning
        assert "--worktree" in warning
        assert saage.run_flow("flow.yaml", worktree=True).warnings == []
        assert saage.run_flow("flow.yaml", workspace=tmp_path / "project2").warnings == []
        kill(slow)
        assert saage.run_flow("flow.yaml").warnings == []
    finally:
        (tmp_path / "go").touch()
        finish(slow)


def test_apply_does_not_take_a_stash_of_the_users_work_for_its_deletion(project):
    commands(project, "git -c user.name=t -c user.email=t@example.com stash -u; echo new > new")
    make_dirty(project)
    project.run("--worktree")
    before = tree(project.folder)
    said = project.saage("apply", "r", code=2).stderr
    assert tree(project.folder) == before
    subprocess.run(said.partition("then apply again: ")[2].splitlines()[0], shell=True, check=True)
    assert saage.apply_run("r").files == ["new"]


def test_an_undo_that_names_no_run_leaves_an_unapplied_copy_alone(project):
    commands(project, "echo new > new")
    own = Path(project.run("--worktree").shared["workspace"])
    assert "never applied" in project.saage("undo", code=2).stderr
    assert (own / "new").exists()
    assert saage.undo_run("r").files == ["new"]


def test_a_commit_that_conflicts_names_the_repository_to_mend(project):
    steps = [{"id": "a", "type": "command", "run": "echo run >> mine"}]
    project.flow(json.dumps({"workflow": [*steps, {"id": "b", "type": "commit", "message": "m"}]}))
    commit_all(project)
    project.write("mine", "untracked\n")
    own = project.run("--worktree", code=1).stderr.partition("repository: ")[2].split()[0]
    git("add", "mine", cwd=own)
    git("-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-qm", "mine", cwd=own)
    project.resume(code=0)


def test_apply_in_a_shallow_clone_says_where_the_commits_are(project, tmp_path):
    commands(project, "git -c user.name=t -c user.email=t@example.com commit --allow-empty -m x")
    commit_all(project)
    git("clone", "-q", "--depth=1", project.folder.as_uri(), str(tmp_path / "shallow"))
    project.run("--worktree", "--workspace", str(tmp_path / "shallow"))
    assert "Its commits stay" in saage.apply_run("r").notes[0]


def test_it_warns_of_links_that_lead_elsewhere_from_the_copy(project):
    commands(project, "true")
    project.write("../beside", "")
    for name, target in {"back": project.write("a", ""), "out": "../beside", "fine": "a"}.items():
        (project.folder / name).symlink_to(target)
    said = project.run("--worktree").stderr
    assert "through these links: back\n" in said
    assert "are broken in the copy: out\n" in said


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can sync one file system")
def test_it_does_not_wait_for_the_machines_other_disks(project, monkeypatch):
    monkeypatch.delattr("os.sync")
    commands(project, "true")
    assert saage.run_flow(project.folder, worktree=True).status == "completed"


def test_apply_says_when_it_removes_uncommitted_work(project):
    commands(project, "git checkout a; rm mine b; echo run >> c")
    for name in "abc":
        project.write(name, "committed\n")
    commit_all(project)
    for name in ("a", "c", "mine"):
        project.write(name, "mine\n")
    project.run("--worktree")
    assert "your uncommitted work in a, mine, since" in project.saage("apply", "r", code=0).stderr
    saage.undo_run("r")
    assert project.read("a") == project.read("mine") == "mine\n"
