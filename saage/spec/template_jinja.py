"""Compiles and runs the templates and expressions that need Jinja."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

from jinja2 import Template, nodes
from jinja2.exceptions import UndefinedError
from jinja2.visitor import NodeTransformer

from saage.errors import StepError
from saage.spec.template_paths import failure
from saage.spec.template_sandbox import GUARD_FILTERS, sandbox
from saage.spec.template_syntax import GUARD_TESTS, Link, parse, sole_expression, survey
from saage.spec.template_values import Blank, Marked, Scope, flatten, name_in

T = TypeVar("T")
Names = Mapping[str, Any]
OnMissing = Callable[[str], None]
_RESULT = "_saage_result"


def text_of(text: str, names: Names, on_missing: OnMissing) -> str:
    return _run(text, False, names, on_missing, lambda _, pieces: "".join(["", *pieces]))


def marked_text_of(text: str, names: Names) -> str:
    return _run(text, False, names, lambda _: None, lambda _, pieces: "".join(pieces), Marked)


def pieces_of(text: str, names: Names, on_missing: OnMissing) -> list[tuple[bool, Any]]:
    """In order, `(True, the template's own text)` and `(False, a value)`."""
    return _run(text, False, names, on_missing, lambda _, pieces: list(flatten(pieces)))


def value_of(expression: str, names: Names, on_missing: OnMissing) -> Any:
    return _run(expression, True, names, on_missing, _result)


@functools.lru_cache(maxsize=4096)
def is_one_expression(text: str) -> bool:
    try:
        return text.lstrip().startswith("{{") and sole_expression(parse(text, False)) is not None
    except Exception as error:
        raise failure(text, error) from error


def _result(scope: Scope, pieces: Iterator[str]) -> Any:
    next(pieces, None)
    return scope.settle(scope.vars[_RESULT])


def _run(
    text: str,
    is_expression: bool,
    names: Names,
    on_missing: OnMissing,
    collect: Callable[[Scope, Iterator[str]], T],
    blank: type[Blank] = Blank,
) -> T:
    # `Template.render` would copy the store, and copy it again to decorate a traceback.
    try:
        template = _compile(text, is_expression)
        scope = Scope(template.environment, cast("dict[str, Any]", names), None, {})
        scope.on_missing, scope.blank = on_missing, blank
        return collect(scope, template.root_render_func(scope))
    except StepError:
        raise
    except Exception as error:
        if isinstance(error, UndefinedError):
            on_missing(name_in(error))
        raise failure(text, error) from error


@functools.lru_cache(maxsize=4096)
def _compile(text: str, is_expression: bool) -> Template:
    tree = parse(text, is_expression)
    survey(tree)
    rewriter = _Rewriter({macro.name for macro in tree.find_all(nodes.Macro)})
    if is_expression:
        value = rewriter.visit(sole_expression(tree))
        tree.body = [nodes.Assign(nodes.Name(_RESULT, "store"), value)]
    else:
        rewriter.visit(tree)
    tree.set_lineno(1).set_environment(sandbox())
    return sandbox().from_string(tree)


class _Rewriter(NodeTransformer):
    """Routes each unguarded read, each method and each piece of output through the sandbox."""

    def __init__(self, macros: set[str]) -> None:
        self._macros = macros

    def visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(node, Link) or (isinstance(node, nodes.Name) and node.ctx == "load"):
            source = _source(node)
            chain = self._chain(node)
            return chain if source is None else _through("the read", chain, source)
        if isinstance(node, nodes.Test) and node.name in GUARD_TESTS:
            return self._link(node, self._chain(node.node))
        if isinstance(node, nodes.Output):
            node.nodes = [self._output(part) for part in node.nodes]
            return node
        if isinstance(node, nodes.Concat):
            node.nodes = [_through("string", self.visit(part)) for part in node.nodes]
            return node
        if isinstance(node, nodes.CallBlock):
            call, node.call = self._chain(node.call), None  # type: ignore[assignment]
            self.generic_visit(node)
            node.call = call
            return node
        return self.generic_visit(node)

    def _output(self, part: nodes.Expr) -> nodes.Expr:
        if isinstance(part, nodes.TemplateData):
            return _through("the source", nodes.Const(part.data))
        return _through("the output", self.visit(part))

    def _chain(self, node: Any) -> Any:
        """Rewrite `a.b[c] | f`, along which a missing value travels without being read."""
        if node is None or isinstance(node, nodes.Name):
            return node
        if not isinstance(node, Link):
            return self.visit(node)
        subject = node.node
        if isinstance(node, nodes.Call) and isinstance(subject, nodes.Getattr):
            return self._link(node, _through("the method", self._chain(subject.node), subject.attr))
        if isinstance(node, nodes.Call) and self._is_function(subject):
            # So that `max(max, 1)` works: the store has no functions, and only they are called.
            name = nodes.Const(cast(nodes.Name, subject).name)
            return self._link(node, _through("the function", name))
        if isinstance(node, nodes.Filter) and node.name in GUARD_FILTERS and node.args:
            # The fallback is read only if it is used.
            fallback = self._chain(node.args.pop(0))
            self._link(node, self._chain(subject)).args.insert(0, fallback)
            return node
        return self._link(node, self._chain(subject))

    def _is_function(self, node: nodes.Node | None) -> bool:
        name = node.name if isinstance(node, nodes.Name) else ""
        return name in sandbox().globals and name not in self._macros

    def _link(self, node: Any, subject: nodes.Node | None) -> Any:
        node.node = None
        self.generic_visit(node)
        node.node = subject
        return node


def _through(name: str, node: nodes.Expr, *args: str) -> nodes.Expr:
    return nodes.Filter(node, name, [nodes.Const(arg) for arg in args], [], None, None)


def _source(node: nodes.Node | None) -> str | None:
    """A chain as a warning names it; `None` for the filter of a block, which has no subject."""
    if node is None:
        return None
    if isinstance(node, nodes.Name):
        return node.name
    if isinstance(node, nodes.Const):
        return repr(node.value)
    if not isinstance(node, Link):
        return "..."
    subject = _source(node.node)
    if subject is None:
        return None
    if isinstance(node, nodes.Getattr):
        return f"{subject}.{node.attr}"
    if isinstance(node, nodes.Getitem):
        return f"{subject}[{_source(node.arg)}]"
    picks = isinstance(node, nodes.Filter) and node.name in ("first", "last", "min", "max")
    return f"{subject} | {cast(nodes.Filter, node).name}" if picks else subject
