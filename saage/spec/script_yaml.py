"""script.yaml: what a scripted model says, and what a test of the flow expects."""

# ruff: noqa: RUF012  (msgspec copies an empty default for each instance)

from __future__ import annotations

from typing import Annotated, Any, Literal

from saage.config import Frozen
from saage.config.field_types import REGEX, text_under
from saage.documents.nodes import Node
from saage.documents.parse_context import Mark

SCRIPT_FILE = "script.yaml"


def _text_alone(node: Node) -> Node:
    """A reply may be only its text, also `ACTION: pass`, which YAML reads as a mapping."""
    if isinstance(node.value, dict) and len(node.value) == 1:
        [(key, word)] = node.value.items()
        if key.upper().endswith("ACTION") and word.text:
            text = f"{key}: {word.text}"
            node = Node(text, node.line, text)
    return text_under("text")(node)


_TEXT_ALONE = Mark(expand=_text_alone)
_ONE_OR_MANY = Mark(
    expand=lambda node: node if isinstance(node.value, list) else Node([node], node.line)
)
_ONE_TOOL = Mark(
    expand=lambda node: (
        node if node.text is None else Node({node.text: Node({}, node.line)}, node.line)
    ),
    check=lambda call: (
        None if len(call) == 1 else "must name one tool, as in {read_file: {path: x}}"
    ),
)

_Regex = Annotated[str, REGEX]
Call = Annotated[dict[str, dict[str, Any] | None], _ONE_TOOL]


class ScriptedUsage(Frozen, frozen=True):
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float = 0.0


class ScriptedReply(Frozen, frozen=True):
    text: str = ""
    json: Any = ...  # an answer for a step with a schema
    calls: Annotated[tuple[Call, ...], _ONE_OR_MANY] = ()
    stop: Literal["end", "pause", "truncated", "refused", "malformed", "empty", "off_schema"] = (
        "end"
    )
    usage: ScriptedUsage = ScriptedUsage()


class ScriptedAnswer(Frozen, frozen=True):
    approved: bool
    note: str = ""


class ExpectedError(Frozen, frozen=True):
    kind: str | None = None
    step: str | None = None  # an id or a path
    message: _Regex | None = None


class Expect(Frozen, frozen=True):
    status: Literal["completed", "failed", "waiting"] | None = None  # completed, unless `error`
    shared: dict[str, Any] = {}
    outputs: dict[str, Any] = {}
    files: dict[str, _Regex | None] = {}  # path: a regex found in it, or null if it must not exist
    error: ExpectedError | None = None


class Script(Frozen, frozen=True):
    replies: dict[
        str, Annotated[tuple[Annotated[ScriptedReply, _TEXT_ALONE], ...], _ONE_OR_MANY]
    ] = {}
    gates: dict[str, Annotated[tuple[ScriptedAnswer, ...], _ONE_OR_MANY]] = {}
    answers: Annotated[tuple[str, ...], _ONE_OR_MANY] = ()  # to `ask_user`, in order
    set: dict[str, Any] = {}
    workspace: str | None = None  # a folder, from the script's, whose copy a test starts in
    mode: Literal["plan", "edit", "full"] | None = None
    expect: Expect = Expect()


def keys_for(path: str) -> list[str]:
    """The keys that can refer to the step at `path`, from the full path to its id."""
    segments = path.split("/")
    return ["/".join(segments[start:]) for start in range(len(segments))]
