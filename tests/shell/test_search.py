import re
import tracemalloc

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.marks import slow

from saage.errors import StepError
from saage.runs.output import Stream
from saage.shell import output_files
from saage.shell.output_files import last_match

PATTERNS = [
    r"x=(\d+)",
    r"\d+",
    r"\b\d\d\b",
    r"(?m)^x=(\S*)$",
    r"^(.)",
    r"(\d+)$",
    r"(\d)\Z",
    r'"([^"]*)"',
    r"(?<!=)1(?!2)",
    r"é+",
    r"\d*",
    "\ufffd",
]
PIECES = [b"x=", b"1", b"23", b"\n", b"\r", b" ", b'"', "é".encode(), b"\xff", b"." * 15]


def find(folder, data, pattern):
    (folder / "log").write_bytes(data + b"x=999 written by a background child")
    return last_match(Stream(log="log", size=len(data)), folder, re.compile(pattern))


@pytest.fixture
def small_windows(monkeypatch):
    for name, size in {
        "DATA_BYTES": 96,
        "_WINDOW": 96,
        "_LONGEST_MATCH": 24,
        "_CONTEXT": 3,
    }.items():
        monkeypatch.setattr(output_files, name, size)


@slow
@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES), min_size=30, max_size=150), st.sampled_from(PATTERNS))
def test_windows_give_the_answer_of_the_whole(tmp_path, small_windows, pieces, pattern):
    data = b"".join(pieces)
    text = re.sub(r"\r\n?", "\n", data.decode(errors="replace"))
    compiled = re.compile(pattern)
    possible = (compiled.match(text, start) for start in range(len(text)))
    assume(all(len(found[0]) <= 24 for found in possible if found))
    expected = [(found[0], found.groups()) for found in compiled.finditer(text)][-1:]
    found = find(tmp_path, data, pattern)
    assert ([(found[0], found.groups())] if found else []) == expected


def test_short_output_lies_in_the_stream(tmp_path):
    assert last_match(Stream("a=1 a=2"), tmp_path, re.compile(r"a=(\d)"))[1] == "2"
    assert last_match(Stream(), tmp_path, re.compile("a")) is None


def test_pairs_are_counted_from_the_start(tmp_path, small_windows):
    for padding in range(12):
        assert find(tmp_path, b'"in" out ' * 50 + b"." * padding, r'"([^"]*)"')[1] == "in"


def test_an_early_match_in_a_log_with_no_newline(tmp_path):
    (tmp_path / "log").write_bytes(b"best=0.97 " + "\r50% █\xff".encode() * 7_000_000)
    stream = Stream(log="log", size=(tmp_path / "log").stat().st_size)
    tracemalloc.start()
    try:
        assert last_match(stream, tmp_path, re.compile(r"best=(\S+)"))[1] == "0.97"
        assert tracemalloc.get_traced_memory()[1] < 40_000_000
    finally:
        tracemalloc.stop()


def test_an_earlier_match_does_not_win_over_a_long_one(tmp_path):
    data = b"BEGIN old END\nBEGIN\n" + b"123456789\n" * 1_000_000 + b"END\n"
    assert len(find(tmp_path, data, r"(?s)BEGIN(.*?)END")[1]) == 10_000_001


def test_an_endless_match_is_refused_and_not_cut_short(tmp_path, small_windows):
    with pytest.raises(StepError, match="too much to capture"):
        find(tmp_path, b"x=" + b"1" * 1000, r"x=(\d+)")
