"""A worktree in the folder of an earlier one is as a fresh one would be."""

import os
import random
import shutil
import stat
import subprocess
import sys
from contextlib import suppress

import pytest
from support.marks import slow
from support.repos import commit_all, git, run_until_killed, worktrees_left
from support.steps import save, sh, step

from saage.shell.processes import parent_and_environment
from saage.workspace import spares
from saage.workspace.run_repository import Repository
from saage.workspace.walk import walk_all
from saage.workspace.worktree import Worktree

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="folders are reused on Linux")

FILES = ("a", "b", "run.sh", "src/a", "src/b", "src/deep/a", "lib/a", "private/key", "kept.log")
PLACES = (
    *FILES,
    "new/hidden",
    "src",
    "src/deep",
    "lib",
    "empty",
    "alias",
    "lib/data",
    "new",
    "new/a",
    "x.log",
)


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    """Neither the machine's file system nor others' processes keep a folder from being reused."""
    real = spares._may_reach

    def may_reach(pid, *rest):
        return parent_and_environment(pid)[0] == os.getpid() and real(pid, *rest)

    monkeypatch.setattr(spares, "_may_reach", may_reach)
    monkeypatch.setattr(spares.Spares, "_is_possible", True)


@pytest.fixture
def run(project, tmp_path):
    for name in FILES:
        project.write(name, f"{name}\n")
    os.symlink("a", "alias")
    os.chmod("run.sh", 0o755)
    commit_all(project)
    project.write(".gitignore", "*.log\ndata\n")
    project.write("lib/data/rows", "rows\n")
    os.chmod("private/key", 0o600), os.chmod("private", 0o700), os.mkdir("empty")
    return Run(project.folder, tmp_path / "run")


class Run:
    def __init__(self, workspace, folder):
        self.workspace, self.folder = workspace, folder
        self.repository = self.engine()
        self.links = {"lib/data": str(workspace / "lib/data"), "new/hidden": ""}
        self.base = self.repository.snapshot(self.links)

    def engine(self):
        """What a new engine has: no spares, and no memory of any file."""
        return Repository(self.folder, self.workspace, {})

    def open(self, commit=None, repository=None):
        worktree = Worktree(repository or self.repository, os.urandom(4).hex())
        worktree.create(commit or self.base, self.links)
        worktree.open()
        return worktree

    def spares(self):
        return list((self.folder / "spares").glob("*"))


def described(top):
    def facts(entry):
        status = entry.stat(follow_symlinks=False)
        if entry.is_symlink():
            return os.readlink(entry)
        content = (top / entry).read_bytes() if entry.is_file() else None
        return status.st_mode, content, entry.is_file() and status.st_nlink, os.listxattr(entry)

    found = {name: facts(entry) for name, entry in walk_all(top) if name != ".git"}
    return found | {"": top.stat().st_mode}


def same_size_and_time(path):
    before = path.stat()
    path.write_bytes(b"#" * before.st_size)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def abuse(top, outside, dice):
    def gone(path):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(True)
        return path

    def in_git(*args):
        return lambda path: git(*args, cwd=top)

    acts = [
        gone,
        same_size_and_time,
        lambda path: path.write_text(f"{dice.random()}\n"),
        lambda path: gone(path).write_text("was something else\n"),
        lambda path: gone(path).mkdir(),
        lambda path: (path / "more/yet").mkdir(parents=True),
        lambda path: (path / "__pycache__").mkdir(),
        lambda path: gone(path).symlink_to(outside),
        lambda path: os.mkfifo(gone(path)),
        lambda path: path.chmod(stat.S_IMODE(path.stat().st_mode) ^ dice.choice([0o011, 0o044])),
        lambda path: os.link(path, outside / f"{dice.random()}"),
        lambda path: os.setxattr(path, "user.note", b"left"),
        lambda path: path.rename(top / dice.choice(["moved", "lib", "b"])),
        lambda path: git("init", "-q", str(path)),
        in_git("add", "-Af"),
        in_git("stash"),
        in_git("commit", "-qam", "mine"),
        in_git("update-index", "--assume-unchanged", "a"),
    ]
    for _ in range(dice.randint(1, 5)):
        path = top / dice.choice(PLACES)
        act = dice.choice(acts)
        is_special = path.is_symlink() or path.is_fifo()
        if path.parent.resolve() == path.parent and (not is_special or act in acts[3:5]):
            with suppress(OSError, subprocess.CalledProcessError):
                act(path)


@slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("SAAGE_TEST_SEEDS", "3"))))
def test_a_reused_worktree_equals_a_fresh_one_whatever_was_done_in_it(run, tmp_path, seed):
    dice, commits = random.Random(seed), [run.base]
    (outside := tmp_path / "outside").mkdir()
    (outside / "a").write_text("not the worktree's\n")

    def assert_as_fresh(worktree, commit):
        fresh = run.open(commit, run.engine())
        assert described(worktree.top) == described(fresh.top)
        return fresh

    for _ in range(6):
        worktree = run.open(commit := dice.choice(commits))
        assert not run.spares()
        fresh = assert_as_fresh(worktree, commit)
        for question in ("status --short --ignored", "diff-files", "ls-files -sv", "stash list"):
            answers = (git(*question.split(), cwd=each.top) for each in (worktree, fresh))
            assert next(answers) == next(answers)

        for _ in range(2):
            abuse(worktree.top, outside, dice)
            in_full = Worktree(run.engine(), worktree.name).snapshot(excluded=["nothing"])
            commits.append(worktree.snapshot())
            assert run.repository.is_same(commits[-1], in_full)
            if dice.random() < 0.5:
                worktree.reset(commit := dice.choice(commits))
                assert_as_fresh(worktree, commit)
                assert run.repository.is_same(worktree.snapshot(), commit)
        worktree.close()
        assert len(run.spares()) == 1
    assert (outside / "a").exists() and (run.workspace / "lib/data/rows").exists()


def test_only_what_has_differed_in_some_worktree_is_written_again(run):
    first, other = run.open(), run.open()
    before = {name: (first.top / name).stat().st_mtime_ns for name in FILES}
    (other.top / "b").write_text("built into a folder that they share")
    other.close(), first.close()
    top = run.open().top
    assert [name for name in FILES if (top / name).stat().st_mtime_ns != before[name]] == ["b"]


HOLDS = {
    "cwd": "os.chdir(os.path.dirname(path))",
    "file": "file = open(path, 'a')",
    "map": "c = ctypes.CDLL(None); f = os.open(path, 2); c.mmap(0, 1, 3, 1, f, 0); os.close(f)",
}


@pytest.mark.parametrize("hold", HOLDS)
def test_a_folder_that_a_process_can_still_reach_is_not_reused(run, hold):
    worktree = run.open()
    code = f"import ctypes, os, sys; path = sys.argv[1]; {HOLDS[hold]}; print(); input()"
    command = [sys.executable, "-uc", code, worktree.top / "src/a"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        worktree.close()
        assert process.poll() is None and not run.spares() and not worktree.top.exists()
        process.communicate(b"\n")


def test_kept_files_wait_on_the_shelf_while_the_folder_is_reused(run):
    worktree = run.open()
    (worktree.top / "src/best.log").write_text("best")
    for _ in range(2):
        worktree.close(["src/best.log"])
    assert len(run.spares()) == 1 and not (run.open().top / "src/best.log").exists()
    assert [name for name, _ in walk_all(worktree.shelf)] == ["src", "src/best.log"]
    assert (worktree.shelf / "src/best.log").read_text() == "best"


@pytest.mark.parametrize("is_killed", [False, True])
def test_items_share_a_folder_that_is_gone_when_the_run_ends(project, home, is_killed):
    project.write("still", "")
    project.write(".gitignore", "*.log\n")
    edit = "test ! -e x.log && touch x.log && echo {{ item }} >> all && stat -c %z still >> $HOME/t"
    each = {"over": [1, 2, 3], "worktree": True, "max_concurrency": 1}
    save(project, step("for_each", "each", body=sh("edit", edit), **each))
    if is_killed:
        assert run_until_killed(project, "checkout-index", 3)
    project.resume() if is_killed else project.run()
    assert project.lines("all") == ["1", "2", "3"] and not worktrees_left(project)
    assert is_killed or len(set((home / "t").read_text().splitlines())) == 1
