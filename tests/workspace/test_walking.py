import errno
import os

import pytest

from saage.workspace import protect
from saage.workspace.credential_files import nearest_files
from saage.workspace.walk import GitWalker, files_under, files_written, walk


@pytest.fixture
def top(tmp_path):
    for name in ("a", "inner/b", "other/c"):
        (tmp_path / "top" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "top" / name).write_text(name)
    return tmp_path / "top"


@pytest.fixture
def refuse_inner(monkeypatch):
    scandir = os.scandir

    def refuse(code):
        def refusing(path):
            if str(path).rstrip("/").endswith("inner"):
                raise OSError(code, os.strerror(code))
            return scandir(path)

        monkeypatch.setattr(os, "scandir", refusing)

    return refuse


def asking_git(top):
    walker = GitWalker()
    try:
        return [found.entry.path for found in walker.walk(str(top), with_git=False)]
    finally:
        walker.close()


WALKS = {
    "unignored": lambda top: [name for name, _ in walk(top, top, None)],
    "files": lambda top: list(files_under(top)),
    "git": asking_git,
    "everything": lambda top: [entry.path for entry in GitWalker().everything(str(top))],
    "protect": lambda top: list(
        protect.ProtectedFiles(top, ["*"], top.parent / "copies").snapshot()
    ),
    "env files": lambda top: [name for name, _ in nearest_files(str(top))],
}


@pytest.mark.parametrize("name", WALKS)
@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENOMEM])
def test_exhaustion_is_not_an_empty_folder(top, refuse_inner, name, code):
    refuse_inner(code)
    with pytest.raises(OSError) as raised:
        WALKS[name](top)
    assert raised.value.errno == code


@pytest.mark.parametrize("name", WALKS)
@pytest.mark.parametrize("code", [errno.EACCES, errno.ENOENT])
def test_a_forbidden_or_vanished_folder_hides_no_other(top, refuse_inner, name, code):
    refuse_inner(code)
    assert {os.path.basename(path) for path in WALKS[name](top)} & set("abc") == {"a", "c"}


def test_a_summary_that_met_exhaustion_says_that_there_may_be_more(top, refuse_inner):
    assert files_written(str(top), 0, "")[1] is False
    refuse_inner(errno.EMFILE)
    assert files_written(str(top), 0, "")[1] is True
