import asyncio
import errno
import os
import stat
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from saage.harness.tools import crash_safe_write
from saage.harness.tools.text import SAMPLE_BYTES
from saage.runs.recorder import Recorder


def test_write_append_edit_delete(agent, work):
    assert agent("write_file", path="a/b/f", content="one\n") == "Wrote a/b/f (4 bytes)."
    assert agent("append_file", path="a/b/f", content="two\n") == "Appended 4 bytes to a/b/f."
    assert (
        agent("edit_file", path="a/b/f", old="two", new="2")
        == "Edited a/b/f at line 2:\n1\tone\n2\t2"
    )
    assert (work / "a/b/f").read_bytes() == b"one\n2\n"
    assert "not empty" in agent("delete_file", path="a")
    for path in ("a/b/f", "a/b/", "a"):
        assert agent("delete_file", path=path) == f"Deleted {path}."
    assert "does not exist" in agent("delete_file", path="a")
    assert "does not exist" in agent("edit_file", path="x/y", old="a", new="b")
    assert "cannot be deleted" in agent("delete_file", path=".")
    assert os.listdir(work) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_encoding_and_line_endings_are_kept(agent, work, make, encoding, ending):
    def saved(text):
        return text.replace("\n", ending).encode(encoding)

    make({"f": saved("café\nnoir\n")})
    agent("edit_file", path="f", old="café\nnoir", new="thé\r\ntrès\nvert")
    agent("append_file", path="f", content="5 €\n")
    assert (work / "f").read_bytes() == saved("thé\ntrès\nvert\n5 €\n")
    agent("write_file", path="f", content="à\nb\n")
    assert (work / "f").read_bytes() == saved("à\nb\n")


def test_mixed_line_endings_are_kept(agent, work, make):
    make({"f": "a\r\nb\nc\r\nd\ne\n"})
    agent("edit_file", path="f", old="a\nb\nc\n", new="A\nb\nC\n")
    assert (work / "f").read_bytes() == b"A\r\nb\nC\r\nd\ne\n"
    agent("write_file", path="f", content="new\nA\nb\nC\nd\ne\n")
    assert (work / "f").read_bytes() == b"new\nA\r\nb\nC\r\nd\ne\n"


noise = st.lists(st.sampled_from([b"a", b"\n", b"\r\n", b"\xff", b"\xc3", "é".encode(), b"\r"]))


@settings(max_examples=60)
@given(noise, noise)
def test_an_edit_changes_no_other_byte(agent, work, before, after):
    before, after = b"." + b"".join(before) + b" ", b"".join(after)
    (work / "f").write_bytes(before + b"OLD\r\nTEXT" + after)
    agent("edit_file", path="f", old="OLD\nTEXT", new="NEW")
    assert (work / "f").read_bytes() == before + b"NEW" + after


def test_text_that_the_file_cannot_hold_is_refused(agent, work, make):
    make({"old": "café".encode("cp1252"), "bin": b"a\0b"})
    assert "not UTF-8" in agent("append_file", path="old", content="日本")
    assert "lone surrogate" in agent("write_file", path="new", content="\ud800")
    assert "binary" in agent("edit_file", path="bin", old="a", new="b")
    assert sorted(os.listdir(work)) == ["bin", "old"]


OTHER_ENCODINGS = {
    "shift_jis": "表示ソ、ﾃｽﾄ能",
    "euc_jp": "表示する",
    "gbk": "乗丂中文",
    "gb18030": "中😀ä",
    "big5": "許功蓋",
    "latin-1": "café à",
    "iso2022_jp": "表示する、ボタン",
    "iso2022_kr": "한국어",
}


@pytest.mark.parametrize(("encoding", "words"), OTHER_ENCODINGS.items())
def test_a_file_in_another_encoding_takes_only_ascii(agent, work, make, encoding, words):
    text = f"# {words}\nsize = 1\n"
    make({"f": text.encode(encoding)})
    for new in ("é", "日本", "\ufffd"):
        for result in (
            agent("edit_file", path="f", old="size", new=new),
            agent("edit_file", path="f", old=new, new="size"),
            agent("append_file", path="f", content=new),
            agent("write_file", path="f", content=new),
        ):
            assert "must be ASCII" in result
    assert (work / "f").read_bytes() == text.encode(encoding)
    agent("edit_file", path="f", old="size = 1", new="size = 2")
    agent("append_file", path="f", content="end\n")
    assert (work / "f").read_bytes() == f"# {words}\nsize = 2\nend\n".encode(encoding)


@pytest.mark.parametrize(("encoding", "words"), OTHER_ENCODINGS.items())
def test_an_edit_never_matches_inside_a_character(agent, work, make, encoding, words):
    data = words.encode(encoding)
    for byte in {byte for byte in data if byte < 128} - {ord(" "), *b"caf"}:
        make({"f": data})
        assert agent("edit_file", path="f", old=chr(byte), new="?").startswith("ERROR")
        assert (work / "f").read_bytes() == data
    make({"f": f"{words} \\n\n".encode(encoding)})
    agent("edit_file", path="f", old="\\", new="/")
    assert (work / "f").read_bytes() == f"{words} /n\n".encode(encoding)


def test_one_byte_anywhere_shows_that_a_file_is_not_utf8(agent, work, make):
    data = b"a" * crash_safe_write.HEAD_BYTES + b"caf\xe9"
    make({"f": data, "log": "\x1b[1mbold\x1b(B\x1b[m "})
    for tool in ("append_file", "write_file"):
        assert "must be ASCII" in agent(tool, path="f", content="é")
    assert (work / "f").read_bytes() == data
    assert agent("append_file", path="log", content="é").startswith("Appended")


def test_no_encoding_is_guessed(agent, work, make):
    make({"latin": b"caf\xe9", "wide": "ab".encode("utf-16-le")})
    assert agent("read_file", path="latin") == "1\tcaf\ufffd"
    assert "delete_file first" in agent("write_file", path="wide", content="c")
    assert (work / "wide").read_bytes() == b"a\0b\0"


@pytest.mark.skipif(sys.platform == "win32", reason="needs modes and links")
def test_mode_and_links_are_kept(agent, work, make):
    make({"run.sh": "a"})
    (work / "run.sh").chmod(0o751)
    (work / "link").symlink_to("run.sh")
    os.link(work / "run.sh", work.parent / "cached")
    agent("append_file", path="link", content="b")
    assert (work / "link").is_symlink() and (work / "run.sh").read_text() == "ab"
    assert stat.S_IMODE((work / "run.sh").stat().st_mode) == 0o751
    assert (work.parent / "cached").read_text() == "a"


def test_a_miss_shows_what_was_near(agent, work, make):
    text = "import os\n\ndef add(a, b):\n\treturn a - b\n\nx = 1\nx = 1\naaa\n"
    make({"f": text})

    def edit(old):
        return agent("edit_file", path="f", old=old, new="?")

    assert edit("def add(a, b):\n    return a - b").endswith(
        "line 3, which differs in whitespace:\ndef add(a, b):\n\treturn a - b"
    )
    assert edit("return a + b").endswith("line 4:\n\treturn a - b")
    assert "Nothing similar" in edit("zzzzzz")
    assert "more than once (lines 6, 7)" in edit("x = 1")
    assert "more than once" in edit("aa")
    assert "is empty" in edit("")
    assert (work / "f").read_text() == text


def test_a_mask_is_never_written_over_a_secret(agent, work, make):
    make({".env": f"TOKEN={agent.secret}\nDEBUG=0\n"})
    seen = agent("read_file", path=".env")
    for result in (
        agent("write_file", path=".env", content=seen.replace("=0", "=1")),
        agent("edit_file", path=".env", old=seen, new=seen.replace("=0", "=1")),
        agent("edit_file", path=".env", old="DEBUG=0", new="COPY=[masked:TOKEN]"),
    ):
        assert "[masked:TOKEN] is a placeholder for a secret" in result
    miss = agent("edit_file", path=".env", old="TOKEN=hunt", new="TOKEN=")
    assert miss.startswith("ERROR") and "hunter" not in miss
    agent("edit_file", path=".env", old="DEBUG=0", new="DEBUG=1")
    assert (work / ".env").read_text() == f"TOKEN={agent.secret}\nDEBUG=1\n"
    assert agent("write_file", path="doc", content="Shown as [masked:TOKEN].").startswith("Wrote")


def test_a_full_disk_leaves_the_file_as_it_was(agent, work, make, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    make({"f": "old"})
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert agent("write_file", path="f", content="new") == "ERROR: f: No space left on device"
        assert agent("append_file", path="f", content="new") == "ERROR: f: No space left on device"
    assert [(file.name, file.read_text()) for file in work.iterdir()] == [("f", "old")]


def test_a_program_that_has_the_file_open_loses_nothing_to_an_append(agent, work):
    with open(work / "log", "a", buffering=1) as log:
        log.write("one\n")
        agent("append_file", path="log", content="two\n")
        log.write("three\n")
    assert (work / "log").read_text() == "one\ntwo\nthree\n"


def test_an_append_is_not_misled_by_a_character_that_its_sample_splits(agent, work, make):
    start = "a" * (SAMPLE_BYTES - 1) + "é"
    make({"f": start})
    agent("append_file", path="f", content="é")
    assert (work / "f").read_bytes() == f"{start}é".encode()


def test_a_large_file_takes_appends_but_no_edits(agent, work, make):
    size = crash_safe_write.HEAD_BYTES + 1
    make({"log": b"x" * size})
    agent("append_file", path="log", content="end")
    assert "too large" in agent("edit_file", path="log", old="end", new="")
    assert (work / "log").read_bytes() == b"x" * size + b"end"


@pytest.mark.parametrize(("size", "branches"), [(0, 30), (1_100_000, 24)])
def test_branches_that_append_at_once_lose_nothing(agent, work, make, size, branches):
    make({"log": "." * size})
    agent.effects.recorder.branches = branches

    async def all_append():
        calls = (agent.acall("append_file", path="log", content="x") for _ in range(branches))
        await asyncio.gather(*calls)

    asyncio.run(all_append())
    assert (work / "log").read_text().count("x") == branches


def killed(agent, moment, tool, arguments):
    """Make the call in a child that dies, with no clean-up, at that moment."""
    if (child := os.fork()) == 0:
        if moment != "end":
            setattr(*MOMENTS[moment], lambda *_: os._exit(0))
        try:
            agent(tool, at="call", **arguments)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    agent.resume()


MOMENTS = {
    "staging": (os, "fsync"),
    "before the intent": (Recorder, "append"),
    "after the intent": (Recorder, "sync_now"),
    "before the rename": (os, "replace"),
    "end": None,
}
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@forks
@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize(
    ("tool", "arguments", "result", "files"),
    [
        ("append_file", {"content": "a"}, "Appended 1 bytes to f.", {"f": "aa"}),
        ("edit_file", {"old": "a", "new": "ab"}, "Edited f at line 1:\n1\tab", {"f": "ab"}),
        ("write_file", {"content": "b"}, "Wrote f (1 bytes).", {"f": "b"}),
        ("delete_file", {}, "Deleted f.", {}),
    ],
)
def test_a_change_happens_once_wherever_it_is_killed(
    agent, work, make, moment, tool, arguments, result, files
):
    make({"f": "a"})
    for _ in range(2):
        killed(agent, moment, tool, {"path": "f", **arguments})
    assert agent(tool, at="call", path="f", **arguments) == result
    assert {file.name: file.read_text() for file in work.iterdir()} == files


@forks
@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("files", [{}, {"f": ""}])
def test_an_append_happens_once_though_another_branch_resumes_first(
    agent, work, make, files, moment
):
    make(files)
    killed(agent, moment, "append_file", {"path": "f", "content": "x"})
    agent("append_file", path="f", content="x")
    agent("append_file", at="call", path="f", content="x")
    assert {file.name: file.read_text() for file in work.iterdir()} == {"f": "xx"}


@forks
def test_an_append_happens_once_though_another_branch_has_moved_its_text(agent, work, make):
    make({"f": "a"})
    killed(agent, "end", "append_file", {"path": "f", "content": "x"})
    agent("edit_file", path="f", old="a", new="aaa")
    agent("append_file", at="call", path="f", content="x")
    assert (work / "f").read_text() == "aaax"


@forks
def test_an_append_that_was_cut_short_is_finished(agent, work, make):
    make({"f": "a"})
    killed(agent, "end", "append_file", {"path": "f", "content": "xyz"})
    os.truncate(work / "f", 2)
    agent("append_file", at="call", path="f", content="xyz")
    assert (work / "f").read_text() == "axyz"


def test_the_ledger_gets_no_content(agent):
    agent("write_file", path="f", content="a long novel")
    assert b"novel" not in (agent.effects.recorder.folder.path / "ledger.jsonl").read_bytes()


def test_replace_all_keeps_line_endings_and_shows_the_first_place(agent, make, work):
    make({"f": "a\r\nx\r\nb\nx\nc"})
    assert "replace_all" in agent("edit_file", path="f", old="x\n", new="y\n")
    told = agent("edit_file", path="f", old="x\n", new="y\n", replace_all=True)
    assert "2 places (lines 2, 4)" in told and "1\ta\n2\ty\n3\tb" in told
    assert (work / "f").read_bytes() == b"a\r\ny\r\nb\ny\nc"


def test_replace_all_leaves_secrets_whole_and_unseen(agent, make, work):
    make({"f": f"hunter TOKEN\n{agent.secret}"})
    assert "a secret" in agent("edit_file", path="f", old="hunter", new="x", replace_all=True)
    told = agent("edit_file", path="f", old="TOKEN", new="KEY", replace_all=True)
    assert told.endswith("1\thunter KEY\n2\t[masked:TOKEN]")
    assert agent.secret in (work / "f").read_text()


def test_pasted_line_numbers_are_pointed_out(agent, make):
    make({"f": "a\n\tb\n"})
    assert "line numbers" in agent("edit_file", path="f", old=agent("read_file", path="f"), new="")


def test_extended_attributes_are_kept(agent, make, work):
    make({"f": "a"})
    try:
        os.setxattr(work / "f", "user.note", b"mine")
    except (OSError, AttributeError):
        pytest.skip("this file system has no extended attributes")
    (work / "f").chmod(0o444)
    agent("edit_file", path="f", old="a", new="b")
    assert (work / "f").read_text() == "b" and os.getxattr(work / "f", "user.note") == b"mine"
