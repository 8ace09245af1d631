import asyncio
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import jsonschema
import pytest

from saage.errors import UsageError
from saage.harness.tools.catalog import builtin_tools
from saage.harness.tools.signature import from_function
from saage.spec.tool_allow_lists import DEFAULT_TOOLS, NAMED_ONLY_TOOLS


def test_the_catalog_has_every_tool_with_its_parameters():
    tools = builtin_tools()
    assert tuple(t for t in tools if t != "check_command") == DEFAULT_TOOLS + NAMED_ONLY_TOOLS
    fixed = {
        "read_file": "path offset limit column",
        "write_file": "path content",
        "append_file": "path content",
        "edit_file": "path old new replace_all",
        "delete_file": "path",
        "run_command": "command timeout background",
        "git_status": "",
        "git_diff": "staged path ref",
        "git_add": "paths",
        "git_commit": "message",
        "git_branch": "name",
        "git_checkout": "ref create",
        "git_log": "n",
        "ask_user": "prompt",
    }
    assert {n: " ".join(tools[n].schema.parameters["properties"]) for n in fixed} == fixed
    for tool in tools.values():
        jsonschema.Draft202012Validator.check_schema(tool.schema.parameters)
        assert "anyOf" not in str(tool.schema.parameters)
        assert tool.access == "read" or not tool.concurrent
    edits = [name for name, tool in tools.items() if tool.access == "edit"]
    assert edits == ["write_file", "append_file", "edit_file", "delete_file"]


def test_the_catalog_loads_no_heavy_library():
    heavy = {"regex", "pathspec", "httpx2", "mcp", "bs4", "ddgs", "pydantic", "tree_sitter"}
    code = (
        "import sys, saage.harness.tools.mcp, saage.harness.tools.catalog as c; c.builtin_tools();"
        "print(*sys.modules)"
    )
    assert not heavy & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def echo(n: int, words: list[str] | None = None, loud: bool = False, text: str = "") -> list:
    """Say it back."""
    return [n, words, loud, text]


@pytest.mark.parametrize(
    ("arguments", "result"),
    [
        ({"n": "5", "words": None, "loud": None}, '[5,null,false,""]'),
        ({"n": 5.0, "words": "a b", "loud": "true"}, '[5,["a b"],true,""]'),
        ({"n": 1, "words": '["a", "b"]', "text": 12}, '[1,["a","b"],false,"12"]'),
        ({"n": 1, "words": "7", "text": '"null"'}, '[1,["7"],false,"\\"null\\""]'),
    ],
)
def test_arguments_are_read_leniently(agent, arguments, result):
    assert agent(from_function(echo), **arguments) == result


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({}, "missing argument 'n'"),
        ({"n": None}, "bad argument 'n'"),
        ({"n": "five"}, "bad argument 'n'"),
        ({"n": "\ud800"}, "bad argument 'n'"),
        ({"n": 1.5}, "bad argument 'n'"),
        ({"n": 1, "text": {"a": 1}}, "bad argument 'text'"),
        ({"n": 1, "word": "x"}, "unknown argument 'word'; did you mean 'words'?"),
    ],
)
def test_bad_arguments_say_what_was_expected(agent, arguments, problem):
    result = agent(from_function(echo), **arguments)
    assert result.startswith(f"ERROR: {problem}")
    assert "Expected: echo(n: integer, words?: array, loud?: boolean, text?: string)" in result


@dataclass
class Point:
    x: int


def test_an_async_function_with_nested_types(agent):
    async def move(point: Point, way: Literal["left", "right"], note=None):
        return Point(point.x + (1 if way == "right" else -1))

    tool, arguments = from_function(move), {"point": {"x": 1}, "way": "right"}
    jsonschema.validate(arguments, tool.schema.parameters)
    assert (agent(tool, **arguments), tool.access) == ('{"x":2}', "full")


def test_a_path_is_text_to_the_model(agent):
    def folder_of(file: Path) -> Path:
        return file.parent

    assert agent(from_function(folder_of), file="a/b") == '"a"'
    assert agent(from_function(folder_of), file=[]).startswith("ERROR: bad argument")


def test_a_sync_function_leaves_the_event_loop_free(agent):
    barrier = threading.Barrier(2, timeout=60)

    def meet() -> int:
        return barrier.wait()

    async def both():
        return await asyncio.gather(*(agent.acall(from_function(meet)) for _ in range(2)))

    assert sorted(asyncio.run(both())) == ["0", "1"]


@pytest.mark.parametrize("error", [KeyError("lost"), StopIteration("lost"), SystemExit("lost")])
def test_a_functions_exception_goes_to_the_model(agent, error):
    def fail():
        raise error

    result = agent(from_function(fail))
    assert result.startswith("ERROR: ") and type(error).__name__ in result and "lost" in result


def test_a_function_is_not_called_again_after_a_crash(agent):
    calls = []

    def pay(cents: int):
        calls.append(cents)

    agent(from_function(pay), at="call", cents=5)
    agent.resume()
    assert "outcome is unknown" in agent(from_function(pay), at="call", cents=5)
    assert calls == [5]


def test_a_function_that_cannot_be_a_tool_is_refused():
    def spread(*words): ...

    def opaque(lock: threading.Thread): ...

    for function in (spread, opaque, lambda: 1):
        with pytest.raises(UsageError, match="cannot make a tool"):
            from_function(function)


def test_ask_user(agent):
    async def ask(effects, prompt):
        return f"yes to {prompt}"

    assert agent("ask_user", prompt="Go?").startswith("ERROR: there is no terminal")
    agent.configure(ask=ask)
    assert agent("ask_user", prompt="Go?") == "yes to Go?"
