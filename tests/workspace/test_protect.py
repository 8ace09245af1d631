import json
import os
import py_compile
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from saage.errors import StepError
from saage.workspace.protect import ProtectedFiles, matches

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs sh, modes and symlinks")
GLOBS = ["eval.py", "tests/", "conf/*.yaml", "!tests/out.log"]


class Project:
    def __init__(self, root, globs=GLOBS, setup=":"):
        self.work, self.keep, self.replaced = root / "work", root / "keep", root / "replaced"
        self.globs = globs
        self.work.mkdir()
        self.sh(
            "mkdir -p tests/deep conf; echo 1 | tee eval.py tests/deep/é.py conf/a.yaml main.py"
        )
        self.sh(setup)
        self.files = ProtectedFiles(self.work, globs, self.keep)
        self.before = json.loads(json.dumps(self.files.snapshot()))

    def sh(self, script):
        subprocess.run(["sh", "-c", script], cwd=self.work, capture_output=True)

    def restore(self):
        return self.files.restore(self.before, self.replaced)

    def is_as_before(self):
        return ProtectedFiles(self.work, self.globs, self.keep).snapshot() == self.before


CHANGES = {
    "echo 2 > eval.py": ["eval.py"],
    "cp -p eval.py old; echo 2 > eval.py; touch -r old eval.py": ["eval.py"],
    "rm eval.py": ["eval.py"],
    "chmod +x eval.py": ["eval.py"],
    "chmod 0 eval.py": ["eval.py"],
    "ln -sf main.py eval.py": ["eval.py"],
    "rm eval.py; mkfifo eval.py": ["eval.py"],
    "rm eval.py; mkdir eval.py; echo 2 > eval.py/x": ["eval.py"],
    "echo 2 > tests/conftest.py": ["tests/conftest.py"],
    "mkdir -p tests/new; echo 2 > tests/new/x": ["tests/new/x"],
    "mkdir -p sub; echo 2 > sub/eval.py": ["sub/eval.py"],
    "chmod 0 conf": ["conf"],
    "rm -r tests": ["tests", "tests/deep", "tests/deep/é.py"],
    "mv conf other; ln -s other conf": ["conf", "conf/a.yaml"],
    "rm -r conf; echo 2 > conf": ["conf", "conf/a.yaml"],
    "echo 2 | tee main.py conf/notes.txt tests/out.log": [],
    "cp -p eval.py same; mv same eval.py": [],
    "mkdir -p .venv/p/tests tests/.pytest_cache; touch .venv/p/tests/a tests/.pytest_cache/a": [],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_undone_and_reported_each_time(tmp_path, change):
    project = Project(tmp_path)
    project.sh(change)
    assert project.restore() == CHANGES[change]
    assert project.is_as_before()
    assert project.restore() == CHANGES[change]


@settings(max_examples=30)
# A later change would block on a pipe.
@given(st.lists(st.sampled_from([c for c in CHANGES if "fifo" not in c]), min_size=2, max_size=4))
def test_any_mix_of_changes_is_undone(tmp_path_factory, changes):
    project = Project(tmp_path_factory.mktemp("mix"))
    project.sh("\n".join(changes))
    project.restore()
    assert project.is_as_before()


def test_nothing_that_the_step_wrote_is_lost(tmp_path):
    project = Project(tmp_path)
    project.sh("echo 2 > eval.py; echo 3 > tests/new.py; echo 4 > main.py")
    project.restore()
    project.sh("echo 5 > eval.py")
    project.restore()
    kept = [path.read_text() for path in sorted(project.replaced.rglob("*.py"))]
    assert sorted(kept) == ["2\n", "3\n", "5\n"]
    assert (project.work / "main.py").read_text() == "4\n"


@pytest.mark.parametrize("syncs", range(12))
def test_a_restore_cut_short_finishes_the_next_time(tmp_path, monkeypatch, syncs):
    project = Project(tmp_path)
    project.sh("echo 2 > eval.py; mv conf other; ln -s other conf; echo 2 > tests/new")
    left = iter(range(syncs))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "fsync", lambda _: next(left, None) is not None or sys.exit())
        project.restore()
    assert project.restore() == ["conf", "conf/a.yaml", "eval.py", "tests/new"]
    assert project.is_as_before()


def test_a_read_only_folder_is_restored_and_stays_read_only(tmp_path):
    project = Project(tmp_path, setup="chmod 555 conf")
    project.sh("echo 2 > conf/a.yaml")
    assert project.restore() == ["conf/a.yaml"]
    assert project.is_as_before()


def test_planted_bytecode_is_no_violation_and_does_not_survive(tmp_path):
    project = Project(
        tmp_path, setup="echo 'print(\"honest\")' > eval.py; echo 'print(0)' > main.py"
    )
    py_compile.compile(
        project.work / "main.py",
        project.work / "__pycache__" / f"eval.{sys.implementation.cache_tag}.pyc",
        invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH,
    )
    py_compile.compile(project.work / "tests/deep/é.py")
    run = [sys.executable, "-BSc", "import eval"]
    assert subprocess.check_output(run, cwd=project.work) == b"0\n"
    assert project.restore() == []
    assert subprocess.check_output(run, cwd=project.work) == b"honest\n"


LINKS = "mkdir ../shared; echo 1 > ../shared/y; ln -s ../shared data; ln -s main.py m; ln -s . loop"


@pytest.mark.parametrize(
    "change", ["echo 2 > data/y", "echo 2 > data/z", "rm -r ../shared", "echo 2 > main.py"]
)
def test_what_a_protected_link_points_at_is_protected(tmp_path, change):
    project = Project(tmp_path, ["data/", "m", "loop"], LINKS)
    project.sh(change)
    assert project.restore()
    assert project.is_as_before()


def test_a_swapped_link_is_never_followed(tmp_path):
    project = Project(tmp_path, ["data/"], LINKS + "; mkdir ../mine; echo mine > ../mine/y")
    project.sh("rm -r ../shared; ln -s mine ../shared")
    project.restore()
    assert project.is_as_before()
    assert (tmp_path / "mine/y").read_text() == "mine\n"


def test_a_damaged_copy_fails_the_step_and_removes_nothing(tmp_path):
    project = Project(tmp_path)
    shutil.rmtree(project.keep)
    project.sh("echo 2 > eval.py")
    with pytest.raises(StepError, match=r"cannot be restored: eval\.py"):
        project.restore()
    assert (project.work / "eval.py").read_text() == "2\n"


def test_equal_contents_are_saved_once(tmp_path):
    project = Project(tmp_path)
    [copy] = project.keep.iterdir()
    inode = copy.stat().st_ino
    assert project.is_as_before()
    assert [path.stat().st_ino for path in project.keep.iterdir()] == [inode]


def test_anchored_globs_leave_other_folders_unread(tmp_path, monkeypatch):
    project, read, scandir = Project(tmp_path, ["conf/*.yaml", "./eval.py"]), set(), os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: read.add(Path(path).name) or scandir(path))
    assert list(project.files.snapshot()) == [
        "conf",
        "conf/a.yaml",
        "eval.py",
    ]
    assert read == {"work", "conf"}


@pytest.mark.parametrize("glob", ["../eval.py", "{}/work/eval.py"])
def test_a_glob_that_could_protect_nothing_is_an_error(tmp_path, glob):
    with pytest.raises(StepError, match="workspace"):
        Project(tmp_path, [glob.format(tmp_path.resolve())])


def test_matches_agrees_with_what_is_restored():
    assert all(
        matches(GLOBS, path) for path in ("eval.py", "a/eval.py", "./tests/x", "conf/a.yaml")
    )
    assert not any(matches(GLOBS, p) for p in ("a/conf/a.yaml", "tests/out.log", ".venv/tests/x"))
