"""YAML text to nodes.

The tree is built from libyaml's events, without recursion: PyYAML's own composer recurses in C,
so deep input would crash it before any limit could be checked.
"""

from __future__ import annotations

import re
from typing import Any

import yaml
from msgspec import Struct, field
from msgspec.structs import replace

from saage.documents.nodes import MAX_LEVELS, TOO_DEEP, Node
from saage.documents.parse_context import ParseContext
from saage.documents.text import MAX_BYTES, TOO_BIG
from saage.errors import InvalidFile
from saage.values import DECIMAL, number_or_text

_CORE = "tag:yaml.org,2002:"
_TAGS = {None, *(_CORE + name for name in ("str", "int", "float", "bool", "null", "seq", "map"))}
_QUOTE_BRACES = 'YAML reads an unquoted { as a mapping; put the value in quotes: "{{ x }}"'
_CAUSES = (  # a pattern in "the parser's complaint\nthe line", and what to say of it
    (r"^control characters", "remove it, or write it as an escape in double quotes"),
    (r"\n[ -]*\t", "a tab in the indentation; YAML indents with spaces"),
    (r"\n```", "a Markdown fence; remove the lines with ```"),
    (r"escape|hexdecimal", "in double quotes, \\ starts an escape; use single quotes"),
    (r"\n[^'\"]*\{[{%]", _QUOTE_BRACES),
    (r"mapping values.*\n.*: .*:( |$)", "a value that contains ': ' needs quotes"),
    (r"\n.*[:,\[-] *[*@`%]", "a value that starts with *, @, ` or % needs quotes"),
    (
        r"expected (key|alphabetic).*\n.*: ['\"[]",
        "put quotes round a whole value that starts with [ or a quote",
    ),
)
_WORDS: dict[str, bool | None] = {
    spelling: value
    for value, words in ((True, "true yes on"), (False, "false no off"), (None, "null ~"))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"": None}
_BASED = r"[-+]?0(?:x(?:_?[0-9a-fA-F]){1,800}|b(?:_?[01]){1,800})"
_GROUPED = r"[-+]?[1-9][0-9]*(?:_[0-9]+)+(?:\.[0-9_]*)?"
_DOTTED = r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)"


def parse(text: str, context: ParseContext) -> Node:
    """Raises `InvalidFile` if no tree can be built; lesser problems go to `context`."""
    try:
        return _Builder(context).build(yaml.CSafeLoader(text))
    except yaml.MarkedYAMLError as error:
        line, complaint = _locate(error)
    except yaml.reader.ReaderError as error:
        line, complaint = text.encode().count(b"\n", 0, error.position) + 1, error.reason
    except UnicodeError:
        line, complaint = 1, "invalid characters"
    if all(problem.line != line for problem in context.problems):
        context.report(line, f"invalid YAML: {complaint}{_cause(text, line, complaint)}")
    raise InvalidFile(sorted(context.problems))


def scalar(text: str) -> bool | int | float | str | None:
    """What an unquoted scalar means: PyYAML's rules, without octals, base 60 and dates."""
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789" or DECIMAL.fullmatch(text):
        return number_or_text(text)
    if re.fullmatch(_BASED, text):
        return int(text, 0)
    if re.fullmatch(_GROUPED, text):
        return number_or_text(text.replace("_", ""))
    if re.fullmatch(_DOTTED, text):
        return float(text.replace(".", ""))
    return text


def _cause(text: str, line: int, complaint: str) -> str:
    lines = text.split("\n")[:line]
    for number in range(max(len(lines) - 1, 1), len(lines) + 1):  # it can break the next line
        if re.search(r"^[ -]*\xa0|:\xa0", lines[number - 1]):
            return f" (line {number} has a no-break space where YAML needs a plain one)"
    evidence = f"{complaint}\n{lines[-1][:500]}"
    return next((f" ({say})" for pattern, say in _CAUSES if re.search(pattern, evidence)), "")


def _locate(error: yaml.MarkedYAMLError) -> tuple[int, str]:
    line, complaint = (error.problem_mark.line if error.problem_mark else 0) + 1, str(error.problem)
    if "nesting depth" in complaint:  # libyaml's own limit, met as it reads ahead
        return line, TOO_DEEP
    start = error.context_mark.line + 1 if error.context_mark else line
    if start < line and re.search("end of stream|expected '[:,]'", complaint):
        return start, f"{complaint} by line {line}"  # what is unfinished began earlier
    return line, complaint


class _OpenNode(Struct):
    """A list or mapping whose end has not come yet."""

    node: Node
    anchor: str | None = None
    size_before: int = 0
    height: int = 1
    key: Node | None = None
    merges: list[Node] = field(default_factory=list)


class _Builder:
    def __init__(self, context: ParseContext) -> None:
        self.context = context
        self.stack = [_OpenNode(Node([], 1))]
        self.anchors: dict[str, tuple[Node, int, int]] = {}  # with expanded size and height
        self.merge_keys: set[Node] = set()  # each `<<` that has no quotes
        self.size = 0  # with aliases expanded

    def build(self, parser: Any) -> Node:
        handlers = {
            yaml.ScalarEvent: self._scalar,
            yaml.AliasEvent: self._alias,
            yaml.MappingStartEvent: self._open,
            yaml.SequenceStartEvent: self._open,
            yaml.MappingEndEvent: self._close,
            yaml.SequenceEndEvent: self._close,
        }
        for event in iter(parser.get_event, None):
            if handler := handlers.get(type(event)):
                handler(event)
        documents: list[Node] = [n for n in self.stack[0].node.value if n.value is not None]
        if len(documents) > 1:
            self.context.refuse(
                documents[1].line, "a second YAML document starts here; remove the ---"
            )
        return documents[0] if documents else Node({}, 1)

    def _scalar(self, event: Any) -> None:
        text, line = event.value, event.start_mark.line + 1
        is_text = event.style if event.tag is None else event.tag == _CORE + "str"
        value = text if is_text else scalar(text)
        node = Node(value, line, text, line + 1 if event.style == "|" else 0)
        self._check_tag(event, node)
        if text == "<<" and not is_text:
            self.merge_keys.add(node)
        self.size += len(text) + 1
        if event.anchor:
            self.anchors[event.anchor] = (node, len(text) + 1, 0)
        self._add(node)

    def _check_tag(self, event: Any, node: Node) -> None:
        # A bare `!` is a tag too: `run: ! grep x` would silently lose it, and mean the opposite.
        if event.tag not in _TAGS:
            node.broken = True
            tag = event.tag.replace(_CORE, "!!")
            self.context.report(node.line, f"YAML reads {tag} as a tag; put the value in quotes")

    def _alias(self, event: Any) -> None:
        line = event.start_mark.line + 1
        if event.anchor not in self.anchors:
            self.context.refuse(
                line, f"no finished anchor &{event.anchor} above; if this is text, quote it"
            )
        node, size, height = self.anchors[event.anchor]
        self.size += size
        if self.size > MAX_BYTES:
            self.context.refuse(line, f"{TOO_BIG}, once its aliases are expanded")
        if len(self.stack) + height > MAX_LEVELS:
            self.context.refuse(line, TOO_DEEP)
        self.stack[-1].height = max(self.stack[-1].height, height + 1)
        self._add(replace(node, line=line))

    def _open(self, event: Any) -> None:
        node = Node({} if type(event) is yaml.MappingStartEvent else [], event.start_mark.line + 1)
        if len(self.stack) > MAX_LEVELS:
            self.context.refuse(node.line, TOO_DEEP)
        self._check_tag(event, node)
        self.stack.append(_OpenNode(node, event.anchor, self.size))
        self.size += 2

    def _close(self, event: Any) -> None:
        done = self.stack.pop()
        if done.merges:
            self._merge(done.node, done.merges)
        if done.anchor:
            self.anchors[done.anchor] = (done.node, self.size - done.size_before, done.height)
        self.stack[-1].height = max(self.stack[-1].height, done.height + 1)
        self._add(done.node)

    def _merge(self, node: Node, merges: list[Node]) -> None:
        merged: dict[str, Node] = {}
        for merge in merges:
            for source in reversed(merge.value) if isinstance(merge.value, list) else [merge]:
                if isinstance(source.value, dict):
                    merged.update(source.value)
                else:
                    self.context.report(merge.line, "<< merges a mapping or a list of mappings")
        node.value = merged | node.value

    def _add(self, node: Node) -> None:
        parent = self.stack[-1]
        if parent.key is None and isinstance(parent.node.value, dict):
            parent.key = node
            return
        if node.value is None:
            node.text = None
        if parent.key is None:
            parent.node.value.append(node)
        else:
            self._pair(parent, parent.key, node)
            parent.key = None

    def _pair(self, parent: _OpenNode, key: Node, node: Node) -> None:
        entries = parent.node.value
        if key.text is None:
            parent.node.broken = True
            braces = isinstance(key.value, dict)
            self.context.report(key.line, _QUOTE_BRACES if braces else "a key must be text")
        elif key in self.merge_keys:
            parent.merges.append(node)
        elif key.text in entries:
            first = entries[key.text].line
            self.context.report(
                key.line, f"duplicate key {key.text!r}; the first is on line {first}"
            )
        else:
            node.line = key.line
            entries[key.text] = node
