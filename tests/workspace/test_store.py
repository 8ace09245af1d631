import hashlib
import os
import stat

import pytest

from saage.files import write_whole
from saage.workspace.content_store import ContentStore


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def test_each_object_is_a_plain_file_named_by_its_hash(tmp_path):
    (folder := tmp_path / "store").mkdir()
    (file := tmp_path / "file").write_bytes(large := bytes(range(256)) * 9000)
    ContentStore(folder).put_file(file, sha256(large))
    assert ContentStore(folder).put(b"small") == sha256(b"small")
    stored = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert stored == {sha256(large): large, sha256(b"small"): b"small"}


def test_a_file_that_has_changed_is_not_stored_under_its_old_hash(tmp_path):
    (folder := tmp_path / "store").mkdir()
    (file := tmp_path / "file").write_bytes(b"new")
    ContentStore(folder).put_file(file, sha256(b"old"))
    assert os.listdir(folder) == []


def test_an_object_that_was_cut_short_is_written_again(tmp_path):
    store = ContentStore(tmp_path)
    (tmp_path / sha256(b"whole")).write_bytes(b"wh")
    assert not store.is_intact(sha256(b"whole"))
    assert store.is_intact(store.put(b"whole"))


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
def test_a_draft_is_private_and_an_interrupted_write_leaves_the_old_file(tmp_path):
    (file := tmp_path / "file").write_bytes(b"old")

    def interrupted():
        yield b"new"
        [draft] = set(tmp_path.iterdir()) - {file}
        assert stat.S_IMODE(draft.stat().st_mode) == 0o600
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_whole(file, interrupted(), mode=0o644)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("file", b"old")]
