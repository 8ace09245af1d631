import re
import subprocess

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from saage.harness.tools import list_and_search
from saage.harness.tools.base import RESULT_CHARS
from saage.harness.tools.list_and_search import Search
from saage.workspace import walk


def files(listing):
    return [line for line in listing.split("\n") if not line.endswith("/")]


def test_list_leaves_out_what_is_ignored_with_no_repository(agent, make):
    names = "a.py a.log keep.log build/x src/b.py src/c.tmp env/pyvenv.cfg env/x node_modules/x"
    make(dict.fromkeys(names.split(), ""))
    make(
        {".gitignore": "\ufeff*.log\r\n!keep.log\r\nbuild/\r\n[z-a]\r\n", "src/.gitignore": "*.tmp"}
    )
    assert agent("list_files").split() == [
        *(".gitignore", "a.py", "env/", "keep.log", "src/", "src/.gitignore", "src/b.py")
    ]
    assert agent("list_files", path="build") == "build/x"
    assert agent("list_files", path="src", pattern="*.{py,tmp}") == "src/b.py"
    assert "does not exist" in agent("list_files", path="nowhere")


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("*.py", "a.py src/b.py src/deep/c.py"),
        ("**/*.py", "a.py src/b.py src/deep/c.py"),
        ("./src/*.py", "src/b.py"),
        ("src/**/*.{py,js}", "src/b.py src/deep/c.py src/deep/d.js"),
        ("src/deep/**", "src/deep/c.py src/deep/d.js"),
        ("!*.py", "src/deep/d.js"),
        ("*", "a.py src/b.py src/deep/c.py src/deep/d.js"),
    ],
)
def test_globs(agent, make, pattern, found):
    make(dict.fromkeys(["a.py", "src/b.py", "src/deep/c.py", "src/deep/d.js"], ""))
    assert agent("list_files", pattern=pattern).split() == found.split()


segment = st.sampled_from(["a", "b", "*", "**", "*.x", "?", "[ab]", "c.x"])
rule = st.builds(
    lambda start, parts, end: start + "/".join(parts) + end,
    st.sampled_from(["", "", "!", "/", "!/"]),
    st.lists(segment, min_size=1, max_size=3),
    st.sampled_from(["", "/"]),
)


@settings(max_examples=150)
@given(st.lists(rule, max_size=4), st.lists(rule, max_size=2))
def test_list_agrees_with_git(agent, work, make, outer, inner):
    if not (work / ".git").exists():
        subprocess.run(["git", "init", "-q"], cwd=work, check=True)
        make(
            dict.fromkeys(
                ["c.x", "a/c.x", "a/a", "a/b/a", "a/b/c.x", "b/a/b", "b/b", "b/c.x/a"], ""
            )
        )
    make({".gitignore": "\n".join(outer), "a/.gitignore": "\n".join(inner)})
    seen = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], cwd=work)
    assert files(agent("list_files").replace("No files found.", "/")) == seen.decode().split()


@pytest.mark.parametrize(
    ("rules", "listing"),
    [("*.log", "a.py"), ("work/", "a.log\na.py"), ("work/*", "a.log\na.py"), ("*", "a.log\na.py")],
)
def test_an_enclosing_repository_never_hides_the_whole_workspace(agent, work, make, rules, listing):
    make({".git/HEAD": "", ".gitignore": rules, "work/a.py": "", "work/a.log": ""}, work.parent)
    assert agent("list_files") == listing


def test_long_results_are_cut_with_a_note(agent, make):
    make({f"deep/{number}": "hit\n" for number in range(1100)} | {"z.py": ""})
    listing = agent("list_files")
    assert "z.py" in listing and "[Cut after 1000 entries" in listing
    assert "[Cut after 200 matches" in agent("search_files", pattern="hit")
    make({"wide": ("x" * 5000 + "needle" + "y" * 5000 + "\n") * 150})
    found = agent("search_files", pattern="needle", path="wide")
    assert len(found) <= RESULT_CHARS and re.match(r"wide:1:\.\.\.x+needley+\.\.\.\n", found)


def test_search(agent, make):
    make(
        {"a.py": "x\nTodo: é\n", "b.txt": "todo", "c.py": b"\0todo", "big": "no\n" * 200_000 + "hi"}
    )
    assert agent("search_files", pattern="todo") == "b.txt:1:todo"
    assert agent("search_files", pattern="todo", glob="*.py", ignore_case=True) == "a.py:2:Todo: é"
    assert agent("search_files", pattern="^hi$") == "big:200001:hi"
    assert "binary" in agent("search_files", pattern="todo", path="c.py")
    assert "not a valid regular expression" in agent("search_files", pattern="f(")


@settings(max_examples=150)
@given(
    st.text("ab \n", max_size=20),
    st.sampled_from(
        ["a", "^$", "^", "$", r"a\s+b", r"\s", "b$", "[^a]+b", r"\Aa", r"b\Z", r"a(?!\s)", "a*"]
    ),
)
def test_search_agrees_with_matching_each_line(agent, make, text, pattern):
    make({"f": text})
    hits = [f"f:{n}:{x}" for n, x in enumerate(text.splitlines(), 1) if re.search(pattern, x)]
    assert agent("search_files", pattern=pattern) == ("\n".join(hits) or "No matches.")


def test_a_slow_pattern_cannot_hang_the_run(agent, make, monkeypatch):
    monkeypatch.setattr(list_and_search, "SECONDS", 0.3)
    monkeypatch.setattr(walk, "_MATCH_SECONDS", 0.1)
    make({"f": "a" * 80 + "!", "a" * 200: ""})
    assert "ran out of time" in agent("search_files", pattern=r"^(a|aa)+\1$")
    assert "too large" in agent("search_files", pattern="((a{999}){999}){999}")
    assert "aaa" not in agent("list_files", pattern="*a" * 12 + "b")


ATOMS = r"a b \s \S \W \n . [^a] [a\s] [\t-a] ^ $ \b \B \A \Z"
FORMS = "{} {} (?:{})+ (?:{})*+ (?={}) (?!{}) (?<={}) (?<!{}) (?>{}|a) (?s:{})"
piece = st.builds(str.format, st.sampled_from(FORMS.split()), st.sampled_from(ATOMS.split()))


@settings(max_examples=300)
@given(st.text("ab \n", max_size=12), st.lists(piece, min_size=1, max_size=3).map("".join))
def test_searching_by_block_misses_no_line(text, pattern):
    hits = [(n, x) for n, x in enumerate(text.splitlines(), 1) if regex.search(pattern, x)]
    assert list(Search(pattern, False, lambda: 60).lines([text])) == hits


def test_a_pattern_that_runs_on_over_lines_is_tried_on_each_instead():
    text = "a#\n" + "a line\n" * 30_000 + "z\na hit%\n"
    search = Search(r"[^z]+[#%]", False, lambda: 60)
    assert list(search.lines([text])) == [(1, "a#"), (30_003, "a hit%")]


def test_flags_that_clash_are_an_error(agent):
    assert "not a valid regular expression" in agent("search_files", pattern="(?V0)(?V1)a")


def test_context_lines_come_once_each(agent, make):
    make({"a": "hit\n2\nhit\nhit\n5\n6\n7\nhit\n", "b": "1\nhit"})
    found = agent("search_files", pattern="hit", context=1).split("\n")
    assert (
        " ".join(found) == "a:1:hit a-2-2 a:3:hit a:4:hit a-5-5 -- a-7-7 a:8:hit -- b-1-1 b:2:hit"
    )


def test_a_small_window_gets_a_true_note(agent, make):
    agent.limit = 1000
    make({"a": "hit\n" * 150})
    *lines, note = agent("search_files", pattern="hit").split("\n")
    assert f"Cut after {len(lines)} matches" in note and len(lines) < 100
