import re
import tracemalloc

import pytest

from saage.harness.tools.base import RESULT_CHARS
from saage.harness.tools.read import PAGE_CHARS
from saage.harness.tools.text import CHUNK_BYTES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_small_file_is_just_its_text(agent, make, encoding, ending):
    make({"f": f"café{ending}5 €".encode(encoding)})
    assert agent("read_file", path="f") == "café\n5 €"
    assert agent("search_files", pattern="é$") == "f:1:café"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_pages_add_up_to_the_file(agent, make, encoding):
    text = "".join(f"línea {number}\n" for number in range(30_000))
    make({"f": text.replace("\n", "\r\n").encode(encoding)})
    seen, offset = "", 1
    while offset:
        page = agent("read_file", path="f", offset=offset)
        assert len(page) <= RESULT_CHARS
        note = re.search(r"\[Lines .* offset=(\d+)\.\]$", page)
        seen, offset = seen + page[: note and note.start()], note and int(note[1])
    assert seen == text


def test_offset_and_limit(agent, make):
    make({"f": "a\nb\nc", "g": "a\nb\n", "empty": ""})
    more = "[Lines 2-2. There is more: go on with offset=3.]"
    assert agent("read_file", path="f", offset=2, limit=1) == f"b\n{more}"
    assert agent("read_file", path="f", offset=2, limit=2) == "b\nc"
    assert agent("read_file", path="g", offset=0, limit=2) == "a\nb\n"
    assert agent("read_file", path="f", offset=9).endswith("the file has 3 lines")
    assert agent("read_file", path="g", offset=3).endswith("the file has 2 lines")
    assert agent("read_file", path="empty") == "[The file is empty.]"


def test_what_cannot_be_read_is_explained(agent, make):
    make({"logo.png": b"\x89PNG\0\0", "src/main.py": ""})
    assert "binary file of 6 bytes" in agent("read_file", path="logo.png")
    assert "is a folder" in agent("read_file", path="src")
    assert "did you mean 'main.py'" in agent("read_file", path="src/mian.py")


def test_a_huge_line_is_read_in_bounded_memory(agent, make):
    make({"f": b"x" * 30_000_000 + b"\nend\n"})
    tracemalloc.start()
    first, second = agent("read_file", path="f"), agent("read_file", path="f", offset=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "Line 1 is cut" in first and second == "end\n" and peak < 8_000_000


def test_no_cut_shows_half_of_a_secret(agent, make):
    make(
        {
            "page": "x" * (PAGE_CHARS - 10) + agent.secret + "x" * 50,
            "chunk": "\n" * (CHUNK_BYTES - 10) + agent.secret,
            "pem": agent.key_file.replace("\n", "\r\n"),
            "wide": agent.secret.encode("utf-16"),
        }
    )
    assert "hunter" not in agent("read_file", path="page")
    assert agent("read_file", path="chunk", offset=CHUNK_BYTES - 9) == "[masked:TOKEN]"
    assert agent("read_file", path="pem", limit=2) == "[masked:PEM]"
    assert agent("read_file", path="wide") == "[masked:TOKEN]"
    assert agent("search_files", pattern="hunter|abcdefgh") == "No matches."
