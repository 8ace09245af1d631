"""The manual and the command line agree with each other."""

import os
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

import saage
from saage.cli import cli

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[fc]*/*/README.md")]
BLOCK = re.compile(r"^(?:[^\n]*`(\S+)`:\n\n)?```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def shell(project, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")

    def run(command, **variables):
        return subprocess.run(
            command,
            shell=True,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )

    return run


def commands(group=cli, path=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if not command.hidden:
            yield (*path, name)
            if isinstance(command, click.Group):
                yield from commands(command, (*path, name))


def test_the_tutorial_works_as_written(project, shell):
    for file, language, text in BLOCK.findall((ROOT / "docs/tutorial.md").read_text("utf-8")):
        if file:
            project.write(file, text)
        for line in text.splitlines() * (language == "sh"):
            done = shell(line)
            assert done.returncode == (3 if line.startswith("saage run ") else 0), done.stderr
    assert project.lines("note/work/RELEASES.md") == ["Uploads resume after a lost connection."]
    assert "Shortened." in project.read("report.html")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [p.name for p in ROOT.glob("docs/*.md") if f"(docs/{p.name})" not in readme] == []


def test_every_command_gives_an_example(project):
    for path in commands():
        assert re.search(r"Examples?:\n.*saage ", project.saage(*path, "--help", code=0).stdout), (
            path
        )


def test_version(project):
    assert saage.__version__ in project.saage("--version", code=0).stdout
    assert f"## {saage.__version__}" in (ROOT / "CHANGELOG.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("res", "resume"),
        ("run --prov", "--provider"),
        ("run story", "story_writer"),
        ("logs ", "r"),
    ],
)
def test_completion(project, shell, typed, offered):
    project.flow("workflow: [{id: a, type: command, run: 'true'}]").run()
    words = {"COMP_WORDS": f"saage {typed}", "COMP_CWORD": str(typed.count(" ") + 1)}
    assert shell("saage", _SAAGE_COMPLETE="bash_complete", **words).stdout == f"plain,{offered}\n"
