import os

import pytest

from saage.workspace.git import Git, GitError, UserGit


def repository(folder, file):
    folder.mkdir()
    (folder / file).write_text(file)
    git = UserGit(folder)
    git("init", "-q")
    git("add", file)
    return git


@pytest.fixture
def in_a_hook(tmp_path, monkeypatch):
    """Returns another repository than the one that the hook belongs to."""
    hooked, other = repository(tmp_path / "hooked", "a"), repository(tmp_path / "it's $x", "b")
    monkeypatch.chdir(hooked.folder)
    monkeypatch.setenv("GIT_DIR", ".git")
    monkeypatch.setenv("GIT_WORK_TREE", str(hooked.folder))
    monkeypatch.setenv("GIT_INDEX_FILE", str(hooked.folder / ".git/index"))
    return other


def test_a_hooks_variables_do_not_lead_to_its_repository(in_a_hook):
    before = dict(os.environ)
    assert in_a_hook.names("ls-files") == ["b"]
    assert in_a_hook("rev-parse", "--show-toplevel") == in_a_hook.folder.resolve().as_posix()
    assert os.environ == before


def test_input_and_failure_pass_through_in_a_hook(in_a_hook):
    blob = in_a_hook("hash-object", "-w", "--stdin", stdin=b"\0\xff\n")
    assert in_a_hook.output("cat-file", "blob", blob) == b"\0\xff\n"
    assert in_a_hook.attempt("config", "no.such") == (1, b"", "")


def test_a_callers_own_index_is_used_in_a_hook(in_a_hook, tmp_path):
    assert in_a_hook.using(tmp_path / "empty").names("ls-files") == []


@pytest.mark.parametrize("kind", [Git, UserGit])
def test_a_missing_folder_is_not_taken_for_the_current_one(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(repository(tmp_path / "here", "a").folder)
    with pytest.raises(GitError, match="gone"):
        kind(tmp_path / "gone").names("ls-files")


def test_a_missing_git_is_named(tmp_path, monkeypatch):
    git = repository(tmp_path / "here", "a")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(GitError, match="git is not on PATH"):
        git.maybe("status")
