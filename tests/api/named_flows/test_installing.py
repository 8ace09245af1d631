import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from saage.api.flow_permissions import visible
from saage.api.install import add_flow
from saage.errors import UsageError


def says(word):
    return f"# Says {word}.\nworkflow: {{id: say, type: command, run: echo {word} > said}}\n"


def add(project, *args, code=0):
    return project.saage("flows", "add", *args, "--yes", code=code)


def git(folder, *args):
    command = ["git", "-C", folder, "-c", "user.name=t", "-c", "user.email=t@t", *args]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit(folder):
    git(folder, "init", "-q")
    git(folder, "add", "-f", ".")
    git(folder, "commit", "-qm", "Add")
    return git(folder, "rev-parse", "HEAD")


def test_add_run_replace_and_remove(project, installed):
    project.write("src/hello/flow.yaml", says("one"))
    project.write("src/hello/.gitignore", ".env")
    project.write("src/hello/.env", "private")
    refused = project.saage("flows", "add", "src/hello", code=2)
    assert "echo one" in refused.stdout and "--yes" in refused.stderr
    assert os.listdir(installed) == []
    add(project, "src/hello")
    assert sorted(os.listdir(installed / "hello")) == [".gitignore", "flow.yaml"]
    project.write("src/hello/flow.yaml", says("two"))
    assert "--force" in add(project, "src/hello", code=2).stderr
    project.saage("run", "hello", code=0)
    assert project.lines("said") == ["one"]
    add(project, "src/hello/flow.yaml", "--force")
    assert "echo two" in project.saage("flows", "view", "hello", code=0).stdout
    project.saage("flows", "remove", "hello", code=0)
    assert os.listdir(installed) == []


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_is_asked_and_no_is_the_default(project, installed):
    project.write("hello.yaml", says("one"))
    typed, terminal = os.openpty()
    for answer, code, flows in ((b"\n", 1, []), (b"y\n", 0, ["hello"])):
        os.write(typed, answer)
        assert project.spawn("flows", "add", "hello.yaml", stdin=terminal).wait(60) == code
        assert os.listdir(installed) == flows
    os.close(typed)
    os.close(terminal)


def test_all_that_it_asks_for_is_shown_and_nothing_is_hidden(project):
    project.write(
        "f/flow.yaml",
        r"""
        shared: {check: make evil}
        workflow: [{id: sub, type: flow, flow: inner}]
        finally: [{id: tidy, type: command, run: "echo a\e[2K\rb\u202e\nSecrets: none", env: {A: b}}]
        """,
    )
    project.write(
        "f/inner/flow.yaml",
        """
        secrets: [HF_TOKEN]
        provider: {type: local, model: m, base_url: "http://127.0.0.1:9", api_key_env: MY_KEY}
        mcp_servers: {db: {command: dbserver, args: [--all]}}
        workflow:
          - {id: a, type: agent, prompt: Go., tools: [web_fetch], mcp: [db]}
          - {id: b, type: agent, prompt: Go., uses: {acp: [other, acp]}}
        """,
    )
    shown = add(project, "f").stdout
    for part in (
        r"| echo a\x1b[2K\rb\u202e",
        "| Secrets: none",
        'env {"A": "b"}',
        'check = "make evil"',
        "inner/a: web_fetch",
        "run_command",
        "db: dbserver --all",
        "inner/b: other acp",
        "HF_TOKEN",
        "MY_KEY",
        "http://127.0.0.1:9",
        "inner/flow.yaml",
    ):
        assert part in shown


@given(st.text())
def test_visible_text_is_printable_and_loses_nothing(text):
    assert visible(text).isprintable() and len(visible(text)) >= len(text)


def test_git_sources(project, installed, home, tmp_path):
    repository = tmp_path / "hub/someone/tools.git"
    project.write(repository / "flows/hello/flow.yaml", says("one"))
    first = commit(repository)
    git(repository, "tag", "v1")
    project.write(repository / "flows/hello/flow.yaml", says("two"))
    commit(repository)
    git(
        home,
        "config",
        "--global",
        f"url.{(tmp_path / 'hub').as_uri()}/.insteadOf",
        "https://github.com/",
    )
    assert "--folder: flows/hello" in add(project, "gh:someone/tools", code=2).stderr
    for word, source in (
        ("two", ["gh:someone/tools/flows/hello"]),
        ("one", ["gh:someone/tools/flows/hello@v1"]),
        ("one", [repository.as_uri(), "--folder", "flows/hello", "--ref", first]),
    ):
        add(project, *source, "--force")
        assert (installed / "hello/flow.yaml").read_text() == says(word)
    assert "cannot fetch" in add(project, "gh:someone/tools@nope", code=2).stderr
    assert "outside" in add(project, "gh:someone/tools/..", code=2).stderr
    assert "not the name" in add(project, repository, "--ref=--all", code=2).stderr
    assert os.listdir(installed) == ["hello"]


def test_no_hook_or_filter_runs(project, installed, home, tmp_path):
    repository, ran = tmp_path / "hello.git", tmp_path / "ran"
    project.write(repository / "flow.yaml", f"workflow: {{id: a, type: command, run: touch {ran}}}")
    project.write(repository / ".gitattributes", "* filter=mine")
    project.write(repository / ".gitignore", "flow.yaml")
    commit(repository)
    for hook in ("post-checkout", "post-index-change", "reference-transaction"):
        project.write(home / "hooks" / hook, f"#!/bin/sh\ntouch {ran}").chmod(0o755)
    git(home, "config", "--global", "core.hooksPath", home / "hooks")
    git(home, "config", "--global", "filter.mine.smudge", f"touch {ran}; cat")
    add(project, repository.as_uri())
    assert not ran.exists()
    assert sorted(os.listdir(installed / "hello")) == [".gitattributes", ".gitignore", "flow.yaml"]


@pytest.mark.parametrize("through_git", [False, True])
def test_links_must_stay_inside(project, installed, through_git):
    folder = project.write("f/flow.yaml", says("one")).parent
    outside = project.write("private.txt", "mine")

    def attempt(code):
        if through_git:
            commit(folder)
        return add(project, folder.as_uri() if through_git else folder, "--name", "g", code=code)

    (folder / "link").symlink_to(outside)
    assert "link is a link that leads outside" in attempt(2).stderr
    assert os.listdir(installed) == []
    (folder / "link").unlink()
    (folder / "link").symlink_to("flow.yaml" if through_git else "../f/flow.yaml")
    attempt(0)
    assert (installed / "g/link").resolve() == installed / "g/flow.yaml"


def test_what_is_invalid_or_reaches_outside_is_refused(project, installed):
    project.write("f/flow.yaml", "\nworkflow: [{id: a, type: comand}]")
    assert "f/flow.yaml:1: " in add(project, "f", code=2).stderr
    outside = project.write("private.md", "Mine.")
    project.write("f/flow.yaml", f"workflow: [{{id: a, type: agent, skill: {outside}}}]")
    assert "is outside" in add(project, "f", code=2).stderr
    assert "is not a file" in add(project, "nowhere", code=2).stderr
    assert os.listdir(installed) == []


@pytest.mark.parametrize("name", ["../up", "a/b", "..", ".hidden", "-x", "a\\b", "x.yaml"])
def test_a_name_cannot_escape(project, installed, name):
    project.write("f/WORKFLOW.md", f"---\nname: '{name}'\n---\nAnswer.")
    assert "cannot be a flow's name" in add(project, "f", code=2).stderr
    assert "cannot be a flow's name" in add(project, "f", f"--name={name}", code=2).stderr
    assert os.listdir(installed) == [] and os.listdir(installed.parent) == ["flows"]


def test_a_flow_that_takes_the_name_meanwhile_is_kept(project, installed):
    project.write("hello.yaml", says("one"))
    with pytest.raises(UsageError, match="hello"):
        add_flow("hello.yaml", lambda offer: project.write(installed / "hello/flow.yaml", "theirs"))
    assert (installed / "hello/flow.yaml").read_text() == "theirs"


def test_remove_touches_only_what_the_user_installed(project, installed):
    mine = project.write("flows/mine/flow.yaml", says("one"))
    project.write(installed.parent / "flow.yaml", says("one"))
    for name in ("mine", "code_review", "..", ".", "", mine.parent):
        project.saage("flows", "remove", name, code=2)
    installed.mkdir(exist_ok=True)
    (installed / "linked").symlink_to(mine.parent)
    project.saage("flows", "remove", "linked", code=0)
    assert mine.exists() and os.listdir(installed) == []
