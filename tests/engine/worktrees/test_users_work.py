"""Whatever a step does in its worktree, the user's work, modes and secrets stay theirs."""

import os
import shlex
import stat
import subprocess

import pytest
from support.repos import commit_all, git
from support.steps import gate, save, sh, step

import saage
from saage.masking import Masker
from saage.workspace.merge import Landing, apply, merge
from saage.workspace.publish import publish
from saage.workspace.run_repository import Repository
from saage.workspace.worktree import Worktree

AS_USER = "git -c user.name=t -c user.email=t@example.com"
COMMITTED, MINE = ["1", "2", "3", "4", "5"], ["mine", "2", "3", "4", "5"]
KEY = "k7Qz9Xw2Lm4Rt8Vb"


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def half_done(project):
    """On a branch ahead of main: an edit, a deletion, a private untracked file, an empty folder."""
    project.write("text", "1\n2\n3\n4\n5\n")
    project.write("gone", "")
    commit_all(project)
    git("checkout", "-qb", "feature")
    project.write("ahead", "committed\n")
    commit_all(project)
    project.write("text", "mine\n2\n3\n4\n5\n").chmod(0o600)
    project.write("own/notes", "mine\n").chmod(0o600)
    os.chmod("own", 0o700)
    os.remove("gone")
    os.mkdir("empty")


def worked(project, tmp_path, script):
    repository = Repository(tmp_path / "run", project.folder.resolve(), {})
    worktree = Worktree(repository, "w")
    worktree.create(repository.snapshot([]), {})
    worktree.open()
    subprocess.run(["sh", "-ec", f"sleep 0.02; {script}"], cwd=worktree.top, check=True)
    return worktree, worktree.save_work()


def land(project, tmp_path, script):
    worktree, work = worked(project, tmp_path, script)
    repository = worktree.repository
    merged, conflicts = merge(
        repository, worktree.state.base, now := repository.snapshot([]), work.commit
    )
    assert not conflicts and not work.clashes
    for _ in range(2):  # as after a kill
        assert not apply(repository, Landing(str(repository.top), now, merged, "", [], "")).blocked


@pytest.mark.parametrize(
    "moving",
    [
        "git checkout -qb fix main",
        "git reset -q --hard feature",
        "git reset -q --soft main",
        f"git reset -q feature; {AS_USER} stash -uq",
        "git checkout -q feature -- .",
        "git restore --source feature --staged --worktree .",
        "git checkout -q main; git checkout -q -; git clean -fdq",
    ],
)
def test_git_commands_keep_the_users_work_and_the_steps_edits(project, tmp_path, moving):
    half_done(project)
    land(project, tmp_path, f"{moving}; echo step >> text; echo step > new")
    assert project.lines("text") == [*MINE, "step"] and project.lines("own/notes") == ["mine"]
    assert sorted(os.listdir()) == [".git", "ahead", "empty", "new", "own", "text"]
    assert [mode(path) for path in ("text", "own", "own/notes")] == [0o600, 0o700, 0o600]


def test_restoring_every_file_from_a_branch_keeps_the_users_work(project, tmp_path):
    half_done(project)
    land(project, tmp_path, "git restore --source feature .; echo step > ahead")
    assert [project.lines(name) for name in ("text", "own/notes", "ahead")] == [
        MINE,
        ["mine"],
        ["step"],
    ]


@pytest.mark.parametrize("then", [":", f"git add -A; {AS_USER} commit -qm step"])
def test_a_step_can_still_change_the_users_work(project, tmp_path, then):
    half_done(project)
    land(project, tmp_path, f"git checkout -qb fix; rm -r own; seq 5 > text; {then}")
    assert project.lines("text") == COMMITTED
    assert not os.path.exists("own")


def test_an_edit_to_the_committed_version_of_the_users_lines_is_a_conflict(project):
    save(project, sh("edit", "git checkout -q feature; sed -i s/1/step/ text", worktree=True))
    half_done(project)
    error = project.run(code=1).error
    assert error["kind"] == "conflict" and "text" in error["message"]
    ref = git("for-each-ref", "--format=%(refname)", "refs/saage")
    assert project.lines("text") == MINE and git("show", f"{ref}:text").startswith("step")


def test_a_climb_scores_and_lands_the_users_work_with_the_winners_modes(project):
    idea = "git checkout -q main; echo 9 > x; chmod 640 x; mkdir -m 700 out"
    score = "test -d out -o {{ iteration }} = 0 && grep -q mine text own/notes && ls own/notes"
    evaluate = sh(
        "eval", f"{score} && mkdir litter && echo score=$(cat x)", set={"score": r"=(\d)"}
    )
    keys = {"metric": "score", "max_iterations": 1, "evaluate": evaluate}
    save(project, step("hill_climb", "climb", propose=sh("idea", idea), **keys)).write("x", "5\n")
    half_done(project)
    project.write(".env", "COLOUR=plain\n")
    project.run()
    assert (project.read("x"), mode("x"), mode("out")) == ("9\n", 0o640, 0o700)
    assert project.lines("text") == MINE and mode("own/notes") == 0o600
    assert os.path.isdir("empty") and not os.path.exists("litter")
    assert git("diff", "--name-only", "feature", "saage/r").split() == ["gone", "text", "x"]
    assert git("diff", "--name-only", "saage/r~", "saage/r") == "x"


def test_each_worktree_has_its_own_stash_branches_and_config(project, tmp_path):
    half_done(project)
    script = f"git checkout -qb fix; git config a.b c; echo first > ahead; {AS_USER} stash -q"
    first, _ = worked(project, tmp_path, script)
    second = Worktree(first.repository, "second")
    second.create(first.state.base, {})
    second.open()
    git("checkout", "-qb", "fix", cwd=second.top)
    assert git("stash", "list", cwd=second.top) == ""
    assert git("config", "--default=", "a.b", cwd=second.top) == ""
    git("gc", "-q", "--prune=now", cwd=second.top)
    git("stash", "pop", "-q", cwd=first.top)
    assert list(first.repository.git.changes(first.state.base, first.save())) == ["ahead"]


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077])
def test_modes_and_empty_folders_go_both_ways(project, tmp_path, umask):
    before = {"private": 0o600, "opened": 0o600, "closed": 0o644, "plain": 0o644, "users": 0o644}
    for name, bits in before.items():
        project.write(name, "").chmod(bits)
    for name in ("empty", "unwanted", "ignored"):
        os.mkdir(name, 0o700)
    project.write("emptied/file", "")
    project.write(".gitignore", "ignored/\nbuild/\n")
    script = f"""
        ls -ld private empty | cut -c-10 > seen; test ! -e ignored
        echo x > key; chmod 600 key closed; echo x >> opened; chmod 644 opened; echo x > users
        mkdir -p new/deep build; mkdir -m 750 vault; touch vault/file; rmdir unwanted; rm emptied/*
        chmod 400 {project.folder}/users"""
    old = os.umask(umask)
    try:
        land(project, tmp_path, script.strip())
    finally:
        os.umask(old)
    assert project.lines("seen") == ["drwx------", "-rw-------"]
    after = {"key": 0o600, "closed": 0o600, "opened": 0o644, "users": 0o400, "vault": 0o750}
    after = before | after | {"new/deep": 0o777 & ~umask, "empty": 0o700}
    assert {name: mode(name) for name in after} == after
    assert os.listdir("emptied") == [] and not {"unwanted", "build"} & {*os.listdir()}


def test_no_untracked_secret_gets_into_the_users_objects(project, tmp_path):
    project.write("tracked", "")
    project.write("log", "")
    commit_all(project)
    changed = {
        "prod.env": "A=HIDDEN\n",
        "deploy.pem": "HIDDEN\n",
        "secrets.yaml": "db: HIDDEN\n",
        "settings.yaml": "lr: 1\napi_key: HIDDEN12345x\n",
        "client.py": "key = 'ghp_HIDDEN1a2b3c4d5e6f7g8h'\n",
        "diary": "HIDDEN, and only for me\n",
    }
    for name, text in (changed | {"untouched": "HIDDEN\n\n", "deleted": "HIDDEN too\n"}).items():
        project.write(name, text)
    os.chmod("diary", 0o600)
    project.write("train.py", "model(pad_token=tokenizer.eos)\n")
    script = f"echo step | tee -a {' '.join(changed)} tracked train.py new; rm deleted"
    worktree, work = worked(project, tmp_path, f"{script}; cp untouched copy; echo {KEY} > log")
    ref, masker = "refs/heads/work", Masker({"API_KEY": KEY})
    published = publish(worktree, worktree.state.base, work.commit, ref, "Work", masker)
    objects = subprocess.check_output(["git", "cat-file", "--batch-all-objects", "--batch"])
    assert b"HIDDEN" not in objects and KEY.encode() not in objects
    assert set(published.left_out) == {*changed, "copy", "log"}
    assert git("diff", "--name-status", "work~", "work").split() == [
        *("A", "new", "M", "tracked", "M", "train.py")
    ]


def failing(run):
    return sh("edit", f"{run}; false", worktree=True, on_failure="continue")


def test_prune_spares_the_only_copy_and_its_advice_works(project):
    save(project, failing("echo hours > new")).run()
    pruned = project.saage("prune", "--older-than", "0", code=0)
    assert pruned.stdout == "" and "Kept r" in pruned.stderr and "--force" in pruned.stderr
    assert saage.prune_runs(0, dry_run=True, force=True) == ["r"]
    advice = pruned.stderr.partition("patch: ")[2].splitlines()[0]
    subprocess.run(["git", "apply"], input=subprocess.check_output(shlex.split(advice)), check=True)
    assert project.read("new") == "hours\n" and saage.prune_runs(0) == ["r"]


@pytest.mark.parametrize(("name", "pruned"), [("new", ["r"]), ("new.key", [])])
def test_prune_counts_on_a_ref_in_the_users_repository(project, name, pruned):
    commit_all(save(project, failing(f"echo hours > {name}")))
    saage.run_flow("flow.yaml", run_id="r")
    assert saage.prune_runs(0) == pruned


def test_prune_spares_a_stopped_step_and_a_stopped_climb_until_they_land(project):
    propose = [sh("idea", "echo {{ iteration }} > x"), gate("ask", when="iteration == 2")]
    evaluate = sh("eval", "echo score=$(cat x)", set={"score": r"=(\d)"})
    keys = {"metric": "score", "max_iterations": 2, "propose": propose, "evaluate": evaluate}
    job = step("sequence", "job", worktree=True, body=[sh("edit", "echo 0 > x"), gate()])
    save(project, job, step("hill_climb", "climb", **keys))
    saage.run_flow("flow.yaml", run_id="r")
    for name in ("job", "climb"):
        spared = {}
        assert saage.prune_runs(0, unfinished=True, on_spared=spared.__setitem__) == []
        assert f"what {name} changed: x" in spared["r"]
        saage.answer_gate("r", True)
    project.write("x", "the user's, later\n")
    assert saage.prune_runs(0) == ["r"]
