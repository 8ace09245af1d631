"""Lists the commands that a line would run, without running any."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

from saage.harness.policy import programs
from saage.harness.policy.parsed_command import UNSEEN, Command

if TYPE_CHECKING:
    from tree_sitter import Node


MOST_CHARACTERS = 1_000_000  # of a line, with all the text that it hands to other shells
_LONGEST_VALUE = 4096
_BREAK = "\0"  # between the words that one unquoted expansion becomes
_SIMPLE = ("command", "declaration_command", "unset_command", "test_command", "variable_assignment")
_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_WORDS = ("word", "string", "concatenation", "command_substitution", "expansion", "regex")
_HEREDOC_PARTS = ("heredoc_start", "heredoc_body", "heredoc_end", *_REDIRECTS)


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


class TooLong(Exception):
    pass


class Reader:
    """Reads one line into `commands`.

    With `guess`, it also follows variables, substitutions and other hosts as far as the line shows
    them, which suits a denylist. Without, words stay as written, which suits an allow-list.

    Methods that walk a statement take a `context`, a wordless command that holds its stdin and
    launcher, and return what the statement is known to print.
    """

    def __init__(self, *, guess: bool) -> None:
        self.commands: list[Command] = []
        self.plain = True  # false once any part may mean something else to a shell
        self._guess = guess
        self._variables = {"IFS": " "}
        self._folder = ""
        self._characters = 0

    def read(self, line: str, context: Command | None = None, *, whole: bool = True) -> str:
        self._spend(len(line))
        root = parse(line)
        if not self._guess:
            self.plain &= is_plain(root) and not re.search(r"[\0-\x08\x0b-\x1f]", line)
        output = self._walk(root, context or Command())
        if root.has_error and whole and self._guess:
            for piece in pieces(line):
                self.read(piece, context, whole=False)
        return output

    def _spend(self, characters: int) -> None:
        self._characters += characters
        if self._characters > MOST_CHARACTERS:
            raise TooLong

    def _walk(self, node: Node, context: Command, redirects: Sequence[Node] = ()) -> str:
        kind = node.type
        if kind == "redirected_statement" and (body := node.child_by_field_name("body")):
            own = [child for child in node.named_children if child.type in _REDIRECTS]
            return self._walk(body, context, [*own, *redirects])
        if kind in ("list", "pipeline", "negated_command"):
            return self._chain(node, context, redirects)
        if kind in _SIMPLE or kind in _REDIRECTS or redirects:
            return self._redirected(node, context, redirects)
        if kind in _WORDS:
            return self._value(node)
        if kind == "for_statement" and (variable := node.child_by_field_name("variable")):
            values = self._words(node.children_by_field_name("value"))
            self._remember(text(variable), " ".join(values))
            return "".join(self._walk(b, context) for b in node.children_by_field_name("body"))
        if forks_forever(node):
            self.commands.append(Command((text(node),), forks_forever=True))
        folder = self._folder
        outputs = [self._walk(child, context) for child in node.named_children]
        if kind == "subshell":
            self._folder = folder
        return "\n".join(filter(None, outputs))

    def _chain(self, node: Node, context: Command, redirects: Sequence[Node]) -> str:
        parts = node.named_children[::-1]
        while parts and parts[-1].type == node.type:  # `a && b && c` nests to the left
            parts += parts.pop().named_children[::-1]
        parts = [part for part in reversed(parts) if part.type != "comment"]
        outputs = []
        for part in parts:
            # The grammar attaches the last command's redirections to the whole chain.
            outputs.append(self._walk(part, context, redirects if part is parts[-1] else ()))
            if node.type == "pipeline":
                context = replace(context, stdin=outputs[-1])
        return "\n".join(filter(None, outputs[-1:] if node.type == "pipeline" else outputs))

    def _redirected(self, node: Node, context: Command, outer: Sequence[Node]) -> str:
        parts = [node] if node.type in ("variable_assignment", *_REDIRECTS) else node.children
        parts = parts if node.type in _SIMPLE + _REDIRECTS else []
        redirects = [*(part for part in parts if part.type in _REDIRECTS), *outer]
        redirects += [r for outside in redirects for r in outside.children if r.type in _REDIRECTS]
        command, more_words = context, []
        for redirect in redirects:
            command, words = self._redirect(redirect, command)
            more_words += words
        if parts:
            own = self._words(p for p in parts if p.type not in (*_REDIRECTS, "comment"))
            output = self._run(command, own + more_words)
        else:
            self._run(command, more_words)
            output = self._walk(node, replace(context, stdin=command.stdin))
        for redirect in redirects:
            for rest in _after_heredoc(redirect):
                piped = replace(context, stdin=output if rest.type == "pipeline" else "")
                output = self._walk(rest, piped)
        return output

    def _redirect(self, node: Node, command: Command) -> tuple[Command, list[str]]:
        """The command with this redirection, and the arguments that were written after it."""
        if node.type == "heredoc_redirect":
            arguments = self._words(node.children_by_field_name("argument"))
            return replace(command, stdin=self._heredoc(node)), arguments
        operator = next((child.type for child in node.children if not child.is_named), "")
        words = self._words(c for c in node.named_children if c.type != "file_descriptor")
        if operator.endswith("&-") or not words:
            return command, words
        target, *arguments = words
        if operator == "<<<" or target.startswith("<("):
            command = replace(command, stdin=programs.piped_text(target) or target)
        elif operator == "<":
            command = replace(command, reads=(*command.reads, target))
        elif not (operator.endswith("&") and target.isdigit()):
            command = replace(command, writes=(*command.writes, target))
            if ">>" not in operator and target != "/dev/null":
                command = replace(command, overwrites=(*command.overwrites, target))
        return command, arguments

    def _heredoc(self, node: Node) -> str:
        parts = {child.type: text(child) for child in node.children}
        body = parts.get("heredoc_body", "")
        if re.search(r"""['"\\]""", parts.get("heredoc_start", "")):
            return body
        self._read_substitutions(body)
        return re.sub(r"\\([\\`$])", r"\1", body)

    def _run(self, context: Command, words: Sequence[str]) -> str:
        self._spend(len(words))
        assignments, words = programs.split_assignments(words)
        command = replace(context, words=words, assignments=assignments, folder=self._folder)
        self.commands.append(command)
        self._follow(command)
        output = programs.printed(command)
        launches = list(programs.launched(command))
        if self._guess:
            launches += programs.delegated(command)
        for launch in filter(None, launches):
            inner = Command(
                stdin="" if launch == command.stdin else command.stdin, launcher=command
            )
            if isinstance(launch, str):
                # An expansion in this text is read as code by the second shell.
                self.plain &= not re.search(r"[$`]", launch)
                output = self.read(launch, inner) or output
                self._folder = command.folder
            else:
                output = self._run(inner, launch) or output
        return output

    def _follow(self, command: Command) -> None:
        if command.name in ("cd", "pushd", "popd"):
            goes_home = command.words == ("cd",)
            no_operand = "~" if goes_home else ""
            target = command.operands[0] if command.operands else no_operand
            absolute = not target or re.match(r"[/~$%]|\w:", target)
            self._folder = target if absolute else posixpath.join(self._folder, target)
            self._folder = self._folder[:_LONGEST_VALUE]
        declares = command.name in ("export", "local", "declare", "readonly")
        for assignment in command.operands if declares else command.assignments:
            name, equals, value = assignment.partition("=")
            if equals:
                self._remember(name, value)

    def _remember(self, name: str, value: str) -> None:
        if self._guess and name != "IFS":
            self._variables[name] = value[:_LONGEST_VALUE]

    def _words(self, nodes: Iterable[Node]) -> list[str]:
        joined, end = [], -1
        for node in nodes:
            # The grammar ends a word at a backslash-newline; a shell does not.
            gap = node.start_byte - end
            continued = gap == 0 or (gap == 2 and _before(node).endswith("\\\n"))
            joined += [_BREAK * (not continued), self._value(node)]
            end = node.end_byte
        return "".join(joined).split(_BREAK)[1:]

    def _value(self, node: Node) -> str:
        kind = node.type
        if kind == "raw_string":
            return text(node)[1:-1]
        if kind == "ansi_c_string":
            return _unescape_c(text(node)[2:-1])
        if kind in ("string", "variable_assignment"):
            value = self._quoted(node)
            return value if text(node).endswith('[@]}"') else value.replace(_BREAK, " ")
        if kind in ("simple_expansion", "expansion"):
            return self._expansion(node)
        if kind in ("command_substitution", "process_substitution", "subshell"):
            return self._substitution(node)
        if kind == "array":
            return " ".join(self._words(node.named_children))
        if not node.children:
            self._read_substitutions(text(node))
            return re.sub(r"\\(.)", r"\1", text(node))
        value = "".join(map(self._value, node.children))
        braces = re.fullmatch(r"([^{]*)\{([^{},]*,[^{}]*)\}(.*)", value[:_LONGEST_VALUE])
        if braces and self._guess and any(text(child) == "{" for child in node.children):
            return _BREAK.join(braces[1] + item + braces[3] for item in braces[2].split(","))
        return value

    def _quoted(self, node: Node) -> str:
        whole, parts, end = node.text or b"", [], 0
        for child in node.children:
            parts.append(whole[end : child.start_byte - node.start_byte].decode(errors="replace"))
            end = child.end_byte - node.start_byte
            if child.type == "string_content":
                self._read_substitutions(text(child))
                parts.append(re.sub(r'\\([\\`$"])|\\\n', r"\1", text(child)))
            else:
                parts.append(text(child)[:-1] if child.type == '"' else self._value(child))
        return "".join(parts)

    def _expansion(self, node: Node) -> str:
        written = text(node)
        for child in node.named_children:
            self._value(child)  # it may hold a substitution
        found = re.fullmatch(r"(\s*)\$\{?(\w+)(?:\[[@*]\]|:?\?[^}]*|:?-([^}]*))?\}?", written)
        if found is None or not self._guess:
            return written
        value = self._variables.get(found[2]) or found[3] or f"${found[2]}"
        self._spend(len(value))
        return found[1] + value.replace(" ", _BREAK)

    def _substitution(self, node: Node) -> str:
        written, folder = text(node), self._folder
        if written.lstrip().startswith("`"):  # the grammar does not see nested backquotes
            output = self._read_substitutions(written)
        else:
            context = Command(stdin=UNSEEN if node.children[0].type == ">(" else "")
            output = "\n".join(self._walk(child, context) for child in node.named_children).strip()
        self._folder = folder
        if not self._guess or not output:
            return written
        self._spend(len(output))
        if node.type == "process_substitution":
            return f"<({output})"
        return written[: len(written) - len(written.lstrip())] + re.sub(" +", _BREAK, output)

    def _read_substitutions(self, quoted: str) -> str:
        return "".join(self.read(script) for script in substitutions(quoted))


def _after_heredoc(redirect: Node) -> list[Node]:
    """The `| more` or `&& more` that the grammar puts under a here-document."""
    if redirect.type != "heredoc_redirect":
        return []
    arguments = redirect.children_by_field_name("argument")
    return [
        c for c in redirect.named_children if c.type not in _HEREDOC_PARTS and c not in arguments
    ]


def _before(node: Node) -> str:
    parent = node.parent or node
    return text(parent, max(node.start_byte - 2, parent.start_byte), node.start_byte)


def _unescape_c(quoted: str) -> str:
    def character(found: re.Match[str]) -> str:
        if found[3]:
            return {"n": "\n", "t": "\t"}.get(found[3], found[3])
        return chr(int(found[1], 16) if found[1] else int(found[2], 8))

    return re.sub(r"\\(?:[xu]0*([0-9a-fA-F]{1,2})|([0-7]{1,3})|(.))", character, quoted)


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
