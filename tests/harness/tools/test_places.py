import os
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs links and FIFOs")

WRITERS = {
    "write_file": {"content": "x"},
    "append_file": {"content": "x"},
    "edit_file": {"old": "kept", "new": "x"},
}
READERS = {"read_file": {}, "list_files": {}, "search_files": {"pattern": "kept"}}
DELETER = {"delete_file": {}}


def refused(agent, tools, path, reason):
    for tool, arguments in tools.items():
        result = agent(tool, path=path, **arguments)
        assert result.startswith("ERROR: ") and reason in result, (tool, result)


def test_nothing_outside_the_workspace_is_reached(agent, work, make):
    outside = work.with_name("work-too")
    make({"f": "kept"}, outside)
    (work / "door").symlink_to(outside)
    (work / "link").symlink_to(outside / "f")
    (work / "dangling").symlink_to(outside / "new")
    (work / "loop").symlink_to("loop")
    for path in ("../work-too/f", str(outside / "f"), "door/f", "a/../../work-too/f", "~/f"):
        refused(agent, WRITERS | READERS | DELETER, path, "outside the workspace")
    for path in ("link", "dangling"):
        refused(agent, WRITERS | READERS, path, "outside the workspace")
    refused(agent, WRITERS | READERS | DELETER, "loop/../door/f", "")
    assert agent("search_files", pattern="kept") == "No matches."
    assert agent("delete_file", path="link") == "Deleted link."
    assert [(file.name, file.read_text()) for file in outside.iterdir()] == [("f", "kept")]


def test_a_skills_folder_can_be_read_but_not_written(agent, work, make):
    skill = work.with_name("skill")
    make({"notes.md": "kept"}, skill)
    agent.configure(readable=(skill,))
    assert agent("read_file", path=f"{skill}/notes.md") == "1\tkept"
    assert agent("list_files", path=str(skill)) == f"{skill}/notes.md"
    refused(agent, WRITERS | DELETER, f"{skill}/notes.md", "outside the workspace")


@pytest.mark.parametrize("path", [".git/config", ".GIT/hooks/x", "sub/.git", "alias/config"])
def test_git_is_never_written(agent, work, make, path):
    make({".git/config": "kept", "sub/.git": "kept", ".gitignore": "kept"})
    (work / "alias").symlink_to(".git")
    refused(agent, WRITERS | DELETER, path, "under .git")
    assert agent("write_file", path=".gitignore", content="x").startswith("Wrote")


def test_the_definition_and_protected_files_are_never_written(agent, work, make):
    make({"flow.yaml": "kept", "skill/skill.md": "kept", "tests/a.py": "kept"})
    (work / "alias").symlink_to("tests/a.py")
    definition = frozenset({work / "flow.yaml", work / "skill/skill.md"})
    agent.configure(definition=definition, protect=("tests/**",))
    for path in ("flow.yaml", "./skill/../skill/skill.md"):
        refused(agent, WRITERS | DELETER, path, "flow's definition")
    refused(agent, WRITERS | DELETER, "tests/a.py", "protected")
    refused(agent, WRITERS, "tests/new.py", "protected")
    refused(agent, WRITERS, "alias", "protected")
    assert agent("read_file", path="tests/a.py") == "1\tkept"
    assert agent("write_file", path="skill/out.txt", content="x").startswith("Wrote")


def test_saages_home_inside_the_workspace_is_hidden(agent, home, make):
    make({".saage/credentials.toml": "kept", "mine.txt": "kept"}, home)
    agent.configure(workspace=home)
    refused(agent, WRITERS | READERS | DELETER, ".saage/credentials.toml", "belongs to saage")
    assert agent("list_files") == "mine.txt"
    assert agent("search_files", pattern="kept") == "mine.txt:1:kept"


def test_a_workspace_inside_saages_home_is_usable(agent, home, make):
    make({"a.txt": "kept"}, home / ".saage/worktrees/1")
    agent.configure(workspace=home / ".saage/worktrees/1")
    assert (
        agent("edit_file", path="a.txt", old="kept", new="new") == "Edited a.txt at line 1:\n1\tnew"
    )
    assert agent("search_files", pattern="new") == "a.txt:1:new"


def test_a_fifo_hangs_nothing(agent, work):
    os.mkfifo(work / "pipe")
    os.mkfifo(work / ".gitignore")
    refused(agent, WRITERS | READERS, "pipe", "not a regular file")
    assert agent("search_files", pattern="x") == "No matches."
    assert agent("delete_file", path="pipe") == "Deleted pipe."


@pytest.mark.parametrize("path", ["a\0b", "\ud800", "x" * 5000, "file/inner", "loop"])
def test_an_impossible_path_is_an_error(agent, work, make, path):
    make({"file": "kept"})
    (work / "loop").symlink_to("loop")
    refused(agent, WRITERS | READERS, path, "")
    assert sorted(os.listdir(work)) == ["file", "loop"]
