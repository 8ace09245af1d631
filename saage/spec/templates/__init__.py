"""Templates and expressions: one sandboxed language over the store.

`names` is only ever looked up in, never copied or iterated. Jinja is slow to import, so the rest
of this package is imported only for a text that has a template in it, or is an expression.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from saage.errors import StepError
from saage.spec.templates.problems import UNSET as UNSET
from saage.spec.templates.problems import TemplateProblem as TemplateProblem
from saage.spec.templates.problems import failure

if TYPE_CHECKING:
    from saage.spec.templates.compiler import Reads

Names = Mapping[str, Any]
Warn = Callable[[str], None]


class RenderedCommand(NamedTuple):
    script: str  # What the shell runs.
    shown: str  # The same command with its values in place, for people and for the denylist.
    unset: tuple[str, ...]  # The names that it read, and that were not set.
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


def is_template(value: object) -> bool:
    return isinstance(value, str) and ("{{" in value or "{%" in value)


def render(text: str, names: Names, warn: Warn) -> str:
    return render_noting(text, names, warn)[0]


def render_noting(text: str, names: Names, warn: Warn) -> tuple[str, tuple[str, ...]]:
    """The text, and the names that it read and that were not set."""
    if not is_template(text):
        return text, ()
    from saage.spec.templates.compiler import text_of

    blanks = _Blanks(warn)
    return text_of(text, names, blanks), blanks.seen


def with_unset_marked(text: str, names: Names) -> str:
    """The text with a match of `UNSET` wherever a name that is not set renders as nothing."""
    if not is_template(text):
        return text
    from saage.spec.templates.compiler import marked_text_of

    return marked_text_of(text, names)


def render_value(value: Any, names: Names, warn: Warn) -> Any:
    """Render every string in `value`. One that is nothing but a `{{ }}` keeps its type."""
    if isinstance(value, Mapping):
        return {key: render_value(item, names, warn) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [render_value(item, names, warn) for item in value]
    if not is_template(value):
        return value
    from saage.spec.templates.compiler import is_one_expression, value_of

    if not is_one_expression(value):
        return render(value, names, warn)
    result = value_of(value, names, _Blanks(warn))
    if isinstance(result, str) and value != value.strip():
        # Text keeps the white space around its braces; a number or a list drops it.
        return render(value, names, lambda _: None)
    return result


def evaluate(expression: str, names: Names) -> Any:
    from saage.spec.templates.compiler import value_of

    def refuse(name: str) -> None:
        raise _Unset(name, expression)

    return value_of(expression, names, refuse)


def holds(expression: str, names: Names, warn: Warn) -> bool:
    """A condition, which is false as a whole if it reads something that is not set."""
    try:
        return bool(evaluate(expression, names))
    except _Unset as error:
        warn(f"a condition counts as false because {error}")
        return False


def render_command(text: str, names: Names, warn: Warn) -> RenderedCommand:
    if not is_template(text) and "\0" not in text:
        return RenderedCommand(text, text, (), [])
    from saage.spec.templates.compiler import pieces_of
    from saage.spec.templates.quoting import quote
    from saage.spec.templates.shell_scanner import HOLE, Unquotable

    blanks = _Blanks(warn)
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
    return _reads(text).required if is_template(text) else frozenset()


def command_names(text: str) -> frozenset[str]:
    """Like `template_names`, but also refuses a `{{ }}` in a place where no value can go."""
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise TemplateProblem("a command cannot contain a NUL character", line)
    if is_template(text) and ("<<" in text or "${" in text):
        from saage.spec.templates.compiler import skeleton_of
        from saage.spec.templates.quoting import scan
        from saage.spec.templates.shell_scanner import HOLE, Unquotable

        skeleton = skeleton_of(text, HOLE)
        try:
            if skeleton and HOLE in skeleton:
                scan(skeleton)
        except Unquotable as error:
            raise TemplateProblem(str(error), 1) from None
    return template_names(text)


def expression_names(text: str) -> frozenset[str]:
    return _reads(text, is_expression=True).required


def mentioned_names(text: str) -> frozenset[str]:
    """Every name that a template reads, guarded or not; none if it does not compile."""
    reads = _reads_if_valid(text)
    return reads.mentioned if reads else frozenset()


def step_ids_read(text: str) -> frozenset[str]:
    """The ids that a template reads from `results` or `step_metrics`."""
    reads = _reads_if_valid(text)
    return reads.step_ids if reads else frozenset()


def _reads(text: str, is_expression: bool = False) -> Reads:
    from saage.spec.templates.compiler import reads

    return reads(text, is_expression)


def _reads_if_valid(text: str) -> Reads | None:
    if not is_template(text):
        return None
    with contextlib.suppress(TemplateProblem):
        return _reads(text)
    with contextlib.suppress(TemplateProblem):  # An expression that had its own braces already.
        if text.startswith("{{") and text.endswith("}}"):
            return _reads(text[2:-2], is_expression=True)
    return None
