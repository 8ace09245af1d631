"""Templates and expressions: one sandboxed language over the store.

`names` is only ever looked up in, never copied or iterated. Jinja is imported when a text does
more than look names up.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from saage.errors import StepError
from saage.spec.quoting import quote, scan
from saage.spec.quoting_scan import HOLE, Unquotable
from saage.spec.template_paths import Reads, TemplateProblem, failure, has_syntax, lookups
from saage.spec.template_text import UNSET, as_text

__all__ = [
    "UNSET",
    "RenderedCommand",
    "TemplateProblem",
    "command_names",
    "evaluate",
    "expression_names",
    "holds",
    "mentioned_names",
    "render",
    "render_command",
    "render_noting",
    "render_value",
    "step_ids_read",
    "template_names",
    "with_unset_marked",
]

Names = Mapping[str, Any]
Warn = Callable[[str], None]


class RenderedCommand(NamedTuple):
    script: str  # What the shell runs.
    shown: str  # The same command with its values in place, for people and for the denylist.
    unset: tuple[str, ...]  # The names that it read in vain.
    inserted: list[Any]  # All that is not the template's own text.


class _Unset(StepError):
    def __init__(self, name: str, expression: str) -> None:
        super().__init__("expression", str(failure(expression, f"'{name}' is undefined")))


class _Blanks:
    """Warns once of each undefined name in a template."""

    def __init__(self, warn: Warn) -> None:
        self.seen: tuple[str, ...] = ()
        self._warn = warn

    def __call__(self, name: str) -> None:
        if name not in self.seen:
            self.seen += (name,)
            self._warn(f"'{name}' is undefined, so it renders as \"\"")


def render(text: str, names: Names, warn: Warn) -> str:
    return _render(text, names, _Blanks(warn))


def render_noting(text: str, names: Names, warn: Warn) -> tuple[str, tuple[str, ...]]:
    """The text, and the names that it read in vain."""
    blanks = _Blanks(warn)
    return _render(text, names, blanks), blanks.seen


def with_unset_marked(text: str, names: Names) -> str:
    """The text with a match of `UNSET` wherever a name that is not set renders as nothing."""
    from saage.spec.template_jinja import marked_text_of

    return marked_text_of(text, names)


def _render(text: str, names: Names, blanks: _Blanks) -> str:
    if not has_syntax(text):
        return text
    if (plain := lookups(text)) and (values := plain.values(names)):
        pairs = zip(map(as_text, values), plain.texts[1:], strict=True)
        return "".join([plain.texts[0], *(part for pair in pairs for part in pair)])
    from saage.spec.template_jinja import text_of

    return text_of(text, names, blanks)


def render_value(value: Any, names: Names, warn: Warn) -> Any:
    """Render every string in `value`. One that is nothing but a `{{ }}` keeps its type."""
    if isinstance(value, Mapping):
        return {key: render_value(item, names, warn) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [render_value(item, names, warn) for item in value]
    if not isinstance(value, str) or not has_syntax(value):
        return value
    if not _is_one_expression(value):
        return render(value, names, warn)
    result = _value(value, names, _Blanks(warn))
    # White space round the braces is part of a text, but no reason to make a number one.
    return render(value, names, lambda _: None) if _is_padded(value, result) else result


def evaluate(expression: str, names: Names) -> Any:
    def refuse(name: str) -> None:
        raise _Unset(name, expression)

    return _value(expression, names, refuse)


def holds(expression: str, names: Names, warn: Warn) -> bool:
    """A condition, which is false as a whole if it reads something that is not set."""
    try:
        return bool(evaluate(expression, names))
    except _Unset as error:
        warn(f"a condition counts as false because {error}")
        return False


def render_command(text: str, names: Names, warn: Warn) -> RenderedCommand:
    blanks = _Blanks(warn)
    if (plain := lookups(text)) and (values := plain.values(names)) is not None:
        skeleton, inserted = HOLE.join(plain.texts), values
    else:
        from saage.spec.template_jinja import pieces_of

        pieces = pieces_of(text, names, blanks)
        skeleton = "".join(["", *(piece if is_shell else HOLE for is_shell, piece in pieces)])
        values = [piece for is_shell, piece in pieces if not is_shell]
        inserted = [piece for is_shell, piece in pieces if not is_shell or piece not in text]
    try:
        return RenderedCommand(*quote(skeleton, values), blanks.seen, inserted)
    except Unquotable as error:
        raise failure(text, error) from None


def template_names(text: str) -> frozenset[str]:
    """The names that `text` reads, less those that `default` or `is defined` guards."""
    return _reads(text).required


def command_names(text: str) -> frozenset[str]:
    """As `template_names`, and refuses a `{{ }}` that stands where no value could."""
    if HOLE in text:
        line = text.count("\n", 0, text.index(HOLE)) + 1
        raise TemplateProblem("a command cannot contain a NUL character", line)
    if ("<<" in text or "${" in text) and (plain := lookups(text)) and plain.paths:
        try:
            scan(HOLE.join(plain.texts))
        except Unquotable as error:
            raise TemplateProblem(str(error), 1) from None
    return template_names(text)


def expression_names(text: str) -> frozenset[str]:
    return _reads(text, is_expression=True).required


def mentioned_names(text: str) -> frozenset[str]:
    """Every name that a template reads, guarded or not; none if it does not compile."""
    return _lenient_reads(text).mentioned


def step_ids_read(text: str) -> frozenset[str]:
    """The ids that a template reads from `results` or `step_metrics`."""
    return _lenient_reads(text).step_ids


def _value(expression: str, names: Names, on_missing: Warn) -> Any:
    if (plain := lookups(expression, True)) and (values := plain.values(names)):
        return list(values[0]) if isinstance(values[0], tuple) else values[0]
    from saage.spec.template_jinja import value_of

    return value_of(expression, names, on_missing)


def _is_one_expression(text: str) -> bool:
    if plain := lookups(text):
        return len(plain.paths) == 1 and not "".join(plain.texts).strip()
    from saage.spec.template_jinja import is_one_expression

    return is_one_expression(text)


def _is_padded(text: str, result: Any) -> bool:
    return isinstance(result, str) and text != text.strip()


def _reads(text: str, is_expression: bool = False) -> Reads:
    if plain := lookups(text, is_expression):
        return plain.reads()
    from saage.spec.template_syntax import reads

    return reads(text, is_expression)


def _lenient_reads(text: str) -> Reads:
    with contextlib.suppress(TemplateProblem):
        return _reads(text)
    with contextlib.suppress(TemplateProblem):  # An expression that had its own braces already.
        if text.startswith("{{") and text.endswith("}}"):
            return _reads(text[2:-2], is_expression=True)
    return Reads(frozenset(), frozenset(), frozenset())
