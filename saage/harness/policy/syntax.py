"""tree-sitter's reading of a line, mended where it is known to differ from a shell's."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node

_ON_ONE_LINE = (
    "command",
    "declaration_command",
    "unset_command",
    "file_redirect",
    "redirected_statement",
    "simple_expansion",
)
_NEWLINE = re.compile(rb"(?<!\\)\n|#.*\n")  # a backslash does not continue a comment
_OPENING = re.compile(r"\\.|`((?:\\.|[^`\\])*)`?|\$\((?!\()", re.DOTALL)
_PARENTHESIS = re.compile(r"[()]")
_PIECE = re.compile(r"""(?:"[^"\n]*"|'[^'\n]*'|[^;&\n()`])+""")


def parse(line: str) -> Node:
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    parser = Parser(Language(tree_sitter_bash.language()))
    source = line.encode(errors="replace")
    root = parser.parse(source).root_node
    # After a long pipe, or before a backslash, the grammar can run two lines into one command.
    ends = sorted(_missed_ends(root, source)) if b"\n" in source else []
    if not ends:
        return root
    parts = (source[start:end] for start, end in pairwise([0, *ends, len(source)]))
    return parser.parse(b";".join(parts)).root_node


def text(node: Node, start: int | None = None, end: int | None = None) -> str:
    """The node's text, or the part of it between two offsets in the line."""
    begin = node.start_byte
    part = slice(start and start - begin, end and end - begin)
    return (node.text or b"")[part].decode(errors="replace")


def descendants(root: Node) -> Iterator[Node]:
    waiting = [root]
    while waiting:
        node = waiting.pop()
        yield node
        waiting += node.children


def substitutions(quoted: str) -> Iterator[str]:
    """The commands substituted in text that the grammar leaves unread, like a here-document."""
    position = 0
    while found := _OPENING.search(quoted, position):
        position = found.end()
        if found[1] is not None:
            yield re.sub(r"\\([\\`$])", r"\1", found[1])
        elif found[0] == "$(":
            position = _closing(quoted, position)
            yield quoted[found.end() : position]


def pieces(line: str) -> list[str]:
    """A line that does not parse as a whole, cut into parts that may."""
    return [re.sub(r"(?<!\S)\{|[,}\\]", " ", piece) for piece in _PIECE.findall(line)]


def forks_forever(node: Node) -> bool:
    """A function that starts copies of itself, or an endless loop of background jobs."""
    if node.type not in ("function_definition", "while_statement"):
        return False
    head, body = text(node.named_children[0]), node.named_children[-1]
    if node.type == "while_statement":
        held_back = re.search(r"\b(wait|sleep|break|exit)\b", text(body))
        return head in ("true", ":") and not held_back and any(c.type == "&" for c in body.children)
    call = rf"(?<![\w./-]){re.escape(head)}\s*"
    return re.search(rf"{call}(\|\s*{call}(?!\w)|&(?![&>]))", text(body)) is not None


def is_plain(root: Node) -> bool:
    """Whether bash and dash surely read the line as the tree says, with no name redefined."""
    source = b" " * root.start_byte + (root.text or b"")
    if root.has_error or any(_missed_ends(root, source)):
        return False
    return all(_is_plain(node, source) for node in descendants(root))


def _is_plain(node: Node, source: bytes) -> bool:
    kind = node.type
    if kind == "comment":
        before = source[max(node.start_byte - 2, 0) : node.start_byte]
        return not before or (before[-1:].isspace() and not before.startswith(b"\\"))
    if kind == "heredoc_redirect":
        return _ends_as_parsed(node, source)
    if kind == "ansi_c_string":
        return "\\'" not in text(node)
    if kind in ("expansion", "simple_expansion"):
        return re.fullmatch(r" *\$(\w+|[?@*$!]|\{\w+(:?-[\w./ -]*)?\})", text(node)) is not None
    if kind == "for_statement":  # `for PATH in ...` would change what a name runs
        return re.match(r"for\s+[a-z_][a-z0-9_]*\s", text(node)) is not None
    if kind == "file_redirect" and text(node).startswith("&>"):  # dash ends the command at `&`
        return node.named_child_count == 1
    return kind not in ("function_definition", "((", "$((", "$[", "[[")


def _ends_as_parsed(heredoc: Node, source: bytes) -> bool:
    parts = {child.type: child for child in heredoc.children}
    if "heredoc_end" not in parts or "heredoc_start" not in parts:
        return False
    start, end = parts["heredoc_start"], parts["heredoc_end"]
    delimiter = re.fullmatch(r"""(['"]?)(\w+)\1""", text(start))
    if delimiter is None or (not delimiter[1] and re.search(r"\$[(\[]\(|\\\n", text(heredoc))):
        return False
    indent = r"\t*" if "<<-" in parts else ""
    last_line = re.compile(rf"\n{indent}{delimiter[2]}(?=\n|\Z)".encode())
    found = last_line.search(source, start.end_byte)
    return found is not None and found.end() == end.end_byte


def _missed_ends(root: Node, source: bytes) -> Iterator[int]:
    for node in descendants(root):
        if node.type in _ON_ONE_LINE:
            children = [child for child in node.children if child.type != "comment"]
            for left, right in pairwise(children):
                if _NEWLINE.search(source[left.end_byte : right.start_byte + 1]):
                    yield left.end_byte


def _closing(quoted: str, position: int) -> int:
    depth = 1
    for found in _PARENTHESIS.finditer(quoted, position):
        depth += 1 if found[0] == "(" else -1
        if depth == 0:
            return found.start()
    return len(quoted)
