"""The manual and the command line agree with each other."""

import re
from pathlib import Path

import click
import pytest

import saage
from saage.cli import cli

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("[fc]*/*/README.md")]


def commands(group=cli, path=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if not command.hidden:
            yield (*path, name)
            if isinstance(command, click.Group):
                yield from commands(command, (*path, name))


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
    pages = [page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")]
    assert [page for page in pages if f"({page})" not in readme] == []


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
