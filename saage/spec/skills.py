"""Finding and reading skills, published Claude skills included."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from saage.config import Frozen
from saage.documents.nodes import Node
from saage.documents.parse_context import ParseContext
from saage.documents.parser import parse
from saage.documents.shapes import record_of
from saage.errors import InvalidFile
from saage.spec.catalog import WORKFLOW_FILE, list_folder
from saage.spec.field_types import TOOL
from saage.spec.flow import Skill
from saage.spec.steps import Tools
from saage.spec.tool_allow_lists import check_tool

SKILL_FILES = ("skill.md", "SKILL.md")
_SKILL_FOLDERS = (".claude/skills", ".agents/skills")
_TOOL_KEYS = {"tools": "tools", "allowedtools": "allowed-tools"}
# Prose that Claude reads as text though YAML does not: `description: Use when: ...`. An indented
# `tools:` below it is never taken as more prose, since it would then restrict nothing.
_PROSE = (
    r"(?im)^(?!(?:allowed.?)?tools)([\w-]+:[ \t]+)"
    r"((?:\{[{%]|(?<=argument-hint: )\[|[^\s\[{'\"|>&#]).*"
    r"(?:\n[ \t]+(?![ \t]|(?:allowed.?)?tools\s*:).*)*)"
)
# A description as sub-agent files have it: unindented lines of prose and of dialogue. It ends at
# the last such line before a setting, above all before anything that looks like a limit.
_SETTING = (
    r"[ \t'\"]*[\w -]{0,12}tools?\W*[:=\[]|(?:name|model|colou?r|skills|hooks|metadata|secrets"
    r"|permission.?mode|max.?(?:turns|steps)|mcp.?servers|allowed.?agents)\s*:"
)
_NOT_KEYS = ("assistant", "Context", "Examples")  # such prose that happens to be YAML too
_LONG_DESCRIPTION = (
    rf"(?m)^description:[ \t]*(?![ \t'\"])(?:[|>][+-]?$)?(.*(?:\n(?!(?i:{_SETTING})).*)*"
    rf"\n(?!(?i:{_SETTING}))(?:user:|assistant:|(?![a-z][\w-]*:)[^\s#]).*)"
)
# An allow-list in frontmatter that does not open the file, and so would restrict nothing.
_STRAY_TOOLS = r"(?m)^(?:allowed.?[Tt]|t)ools:.*\n(?:.+\n)*?[-\u2013\u2014]+ *$"


class Frontmatter(Frozen, frozen=True):
    name: str = ""
    description: str = ""
    tools: Tools = None


class SkillFile(NamedTuple):
    skill: Skill
    context: ParseContext
    texts: tuple[Node, ...]  # those that may be templates


def find_skill(name: str, flow_folder: Path) -> Path | None:
    path = Path(os.path.expanduser(name))
    if path.suffix == ".md" and os.path.isfile(flow_folder / path):
        return flow_folder / path
    return next(filter(None, (skill_file(place / path) for place in _places(flow_folder))), None)


def skill_names(flow_folder: Path) -> Iterator[str]:
    for place in _places(flow_folder):
        yield from (name for name in list_folder(place) if skill_file(place / name))


def read_skill(
    path: Path, text: str, context: ParseContext, extra_tools: Collection[str]
) -> SkillFile:
    if not text.strip():
        context.refuse(1, "the skill is empty")
    header, body = read_frontmatter(text, context)
    known = _known_keys(header, context)
    front = record_of(Frontmatter).convert(known, context)
    for marked in context.marked:
        if marked.mark is TOOL and (problem := check_tool(marked.value, extra_tools)):
            context.report(marked.node.line, problem)
    folder = path.parent.resolve()
    name = front.name or (folder.name if path.name in (*SKILL_FILES, WORKFLOW_FILE) else path.stem)
    is_own = not _looks_published(path, front)
    description = front.description.strip()
    skill = Skill(name, folder / path.name, folder, description, body.value, front.tools, is_own)
    return SkillFile(skill, context, (body, *filter(None, [known.get("description")])))


def read_frontmatter(text: str, context: ParseContext) -> tuple[Node, Node]:
    """The frontmatter, which is a mapping, and the body."""
    header, body = _split(text, context)
    root = _parse_header(header, context)
    if not isinstance(root.value, dict):
        context.refuse(root.line, f"the frontmatter must be a mapping, not {root}")
    return root, body


def _looks_published(path: Path, front: Frontmatter) -> bool:
    """Whether it is in a Claude skills folder, or has the form of a Claude skill or sub-agent."""
    if path.absolute().parent.parent.as_posix().endswith(_SKILL_FOLDERS):
        return True
    # The listing, since some file systems ignore case.
    is_ours = path.name == "skill.md" and path.name in list_folder(path.parent)
    return bool(front.name) and not is_ours


def _places(flow_folder: Path) -> Iterator[Path]:
    yield flow_folder
    for root in (*_project(flow_folder.resolve()), *_project(Path.cwd()), Path.home()):
        yield from (root / folder for folder in _SKILL_FOLDERS)


def _project(folder: Path) -> list[Path]:
    """`folder` and those above it in its repository. Beyond that, folders may be other people's."""
    chain = [folder, *folder.parents]
    top = next((i for i, above in enumerate(chain) if os.path.exists(above / ".git")), 0)
    return chain[: top + 1]


def skill_file(folder: Path) -> Path | None:
    return next((folder / name for name in SKILL_FILES if os.path.isfile(folder / name)), None)


def _split(text: str, context: ParseContext) -> tuple[str, Node]:
    """The frontmatter, padded so that its lines are the file's, and the body."""
    from frontmatter.default_handlers import YAMLHandler

    handler, rest, header = YAMLHandler(), text.lstrip(), ""
    if handler.detect(rest):
        try:
            header, body = handler.split(rest)
        except ValueError:
            context.refuse(1, "the frontmatter has no closing ---")
        header = "\n" * text.count("\n", 0, text.index(header)) + header
        rest = body.lstrip("\n")
    elif re.match(r"---|\+\+\+", rest):
        context.refuse(1, "frontmatter is YAML between two lines that contain only ---")
    elif stray := re.search(_STRAY_TOOLS, text[:10_000]):
        context.refuse(
            text.count("\n", 0, stray.start()) + 1,
            "this tools list would be ignored: the file must start with ---, with no"
            " title, comment, fence or invisible character before it",
        )
    line = text.count("\n", 0, len(text) - len(rest)) + 1
    return header, Node(rest.rstrip(), line, rest.rstrip(), line)


def _parse_header(header: str, context: ParseContext) -> Node:
    for text in (header, _quoted(header)):
        with suppress(InvalidFile):
            root = parse(text, strict := ParseContext(context.file))
            if not strict.problems and not any(map(root.get, _NOT_KEYS)):
                return root
    return parse(_quoted(re.sub(_LONG_DESCRIPTION, _on_one_line, header, count=1)), context)


def _quoted(header: str) -> str:
    return re.sub(_PROSE, lambda m: m[1] + "'" + m[2].rstrip().replace("'", "''") + "'", header)


def _on_one_line(description: re.Match[str]) -> str:
    """Padded, so that the keys below keep their lines."""
    text = description[1]
    return f"description: {json.dumps(text, ensure_ascii=False)}" + "\n" * text.count("\n")


def _known_keys(root: Node, context: ParseContext) -> Node:
    known = {key: root.value[key] for key in ("name", "description") if key in root.value}
    for key, node in root.value.items():
        bare = re.sub(r"[-_\s]", "", key[:100].lower())
        if bare in _TOOL_KEYS:
            if known.setdefault("tools", node) is not node:
                context.report(node.line, "give tools or allowed-tools, not both")
        elif bare == "disallowedtools":
            message = f"{key!r} is ignored; only tools or allowed-tools limits the tools"
            context.report(node.line, message, warning=True)
        elif near := get_close_matches(bare, _TOOL_KEYS, 1, 0.85):
            # Ignoring a misspelled allow-list would grant every default tool.
            hint = f"did you mean {_TOOL_KEYS[near[0]]!r}?"
            context.report(node.line, f"unknown key {key!r}; {hint}")
    return Node(known, root.line)
