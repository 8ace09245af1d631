import re
import tracemalloc

import pytest

from saage.harness.tools.base import RESULT_CHARS
from saage.harness.tools.text import CHUNK_BYTES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_small_file_comes_with_line_numbers(agent, make, encoding, ending):
    make({"f": f"café{ending}5 €".encode(encoding)})
    assert agent("read_file", path="f") == "1\tcafé\n2\t5 €"
    assert agent("search_files", pattern="é$") == "f:1:café"


@pytest.mark.parametrize(
    ("encoding", "limit", "count"),
    [("utf-8", RESULT_CHARS, 30_000), ("utf-16", RESULT_CHARS, 30_000), ("utf-8", 1000, 600)],
)
def test_pages_add_up_to_the_file_and_their_notes_are_true(agent, make, encoding, limit, count):
    agent.limit = limit
    lines = [f"línea {number}" for number in range(count)] + ["x" * n for n in range(478, 503)]
    text = "\n".join([*lines, "long " * 400])
    make({"f": text.replace("\n", "\r\n").encode(encoding)})
    seen, place = "", {"offset": 1}
    while place:
        page = agent("read_file", path="f", **place)
        assert len(page) <= limit and page.startswith(f"{seen.count(chr(10)) + 1}\t")
        note = re.search(r"(\n\[Line |\[Lines ).*\]$", page)
        seen += re.sub(r"(?m)^\d+\t", "", page[: note and note.start()])
        place = note and dict(re.findall(r"(\w+)=(\d+)", note[0]))
    assert seen == text


def test_offset_and_limit(agent, make):
    make({"f": "a\nb\nc", "g": "a\nb\n", "empty": ""})
    more = "[Lines 2-2. There is more: continue with offset=3.]"
    assert agent("read_file", path="f", offset=2, limit=1) == f"2\tb\n{more}"
    assert agent("read_file", path="f", offset=2, limit=2) == "2\tb\n3\tc"
    assert agent("read_file", path="g", offset=0, limit=2) == "1\ta\n2\tb\n"
    assert "past the end of line 1" in agent("read_file", path="g", column=3)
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
    assert "Line 1 is cut" in first and second == "2\tend\n" and peak < 8_000_000


def test_no_cut_shows_half_of_a_secret(agent, make):
    make(
        {
            "page": "x" * (RESULT_CHARS - 530) + agent.secret + "x" * 50,
            "chunk": "\n" * (CHUNK_BYTES - 10) + agent.secret,
            "pem": agent.key_file.replace("\n", "\r\n"),
            "wide": agent.secret.encode("utf-16"),
        }
    )
    assert "hunter" not in agent("read_file", path="page")
    assert agent("read_file", path="chunk", offset=CHUNK_BYTES - 9).endswith("\t[masked:TOKEN]")
    assert agent("read_file", path="pem", limit=2) == "1\t[masked:PEM]"
    assert agent("read_file", path="wide") == "1\t[masked:TOKEN]"
    assert agent("search_files", pattern="hunter|abcdefgh") == "No matches."


def test_installed_libraries_are_open_and_nothing_beside_them(agent, make, work, home):
    libraries = [
        "env/lib/python3.12/site-packages/a/a.py",
        "app/node_modules/.pnpm/b/node_modules/b/b.js",
        "linked/c.js",
        ".cargo/registry/src/index/d/d.rs",
        "go/pkg/mod/example.com/e/e.go",
    ]
    private = [".cargo/credentials.toml", ".ssh/id", "linked/.env", "env/notes", "package.json"]
    make(dict.fromkeys([*libraries, *private, "linked/package.json"], "text"), home)
    (work / "node_modules").mkdir()
    for name, target in {"c": "linked", "keys": ".ssh", "home": "."}.items():
        (work / "node_modules" / name).symlink_to(home / target)
    agent.configure(environment={"VIRTUAL_ENV": str(home / "env")})
    for file in (home / name for name in libraries):
        assert agent("read_file", path=str(file)) == "1\ttext"
        assert file.name in agent("list_files", path=str(file.parent))
        assert "outside the workspace" in agent("write_file", path=str(file), content="")
    assert "1\t" in agent("read_file", path=re.__file__, limit=1)
    found = agent("search_files", pattern="text", path="node_modules/c")
    assert "c.js:1:text" in found and ".env" not in found
    for path in [*(f"~/{name}" for name in private), "node_modules/keys/id"]:
        assert re.match("ERROR: .* outside .*site-packages$", agent("read_file", path=path))
