"""Parses a template with Jinja, finds the names that it reads, and compiles and runs it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from jinja2 import Template, TemplateSyntaxError, UndefinedError, nodes
from jinja2.parser import Parser
from jinja2.visitor import NodeTransformer
from msgspec import Struct, field

from saage.errors import StepError, did_you_mean
from saage.spec.templates.problems import TemplateProblem, failure
from saage.spec.templates.sandbox import (
    GUARD_FILTERS,
    Blank,
    MarkedBlank,
    RenderContext,
    sandbox,
    split_output,
)

T = TypeVar("T")
Names = Mapping[str, Any]
OnMissing = Callable[[str], None]

MAX_DEPTH = 64
STEP_TABLES = ("results", "step_metrics")
GUARD_TESTS = ("defined", "undefined")
Link = nodes.Getattr | nodes.Getitem | nodes.Filter | nodes.Call

_UNSUPPORTED: dict[type[nodes.Node], str] = {
    nodes.Extends: "extends",
    nodes.Include: "include",
    nodes.Import: "import",
    nodes.FromImport: "from",
    nodes.Block: "block",
    nodes.ScopedEvalContextModifier: "autoescape",
}
# Filters that take the name of a filter or a test, and the argument that holds it.
_NAMES_ANOTHER = {"map": 0, "select": 0, "reject": 0, "selectattr": 1, "rejectattr": 1}
_BRACES_INSIDE = "write an expression with no {{ }}, or with one pair around all of it"
_RESULT = "_saage_result"


class Reads(NamedTuple):
    """What a template reads from the store."""

    required: frozenset[str]  # The names that no `default` or `is defined` guards.
    mentioned: frozenset[str]
    step_ids: frozenset[str]


def _parse(text: str, is_expression: bool) -> nodes.Template:
    """A new tree. An expression's is a template that prints it."""
    try:
        return _parse_expression(text) if is_expression else sandbox().parse(text)
    except TemplateSyntaxError as error:
        message = error.message or "invalid syntax"
        raise TemplateProblem(message + _hint(text, is_expression), error.lineno) from None
    except RecursionError:
        raise TemplateProblem("nested too deeply", 1) from None
    except ValueError:
        raise TemplateProblem("a number is too long", 1) from None


def _hint(text: str, is_expression: bool) -> str:
    if is_expression:
        return "; the operators are and, or, not" if re.search(r"&&|\|\||!(?!=)", text) else ""
    meant_for_another_tool = re.search(r"\{\{[^}]*(?<![\w)\]'\"])\.[A-Za-z]|\{%[a-zA-Z]\W", text)
    return "; to keep braces as text, use {% raw %}" if meant_for_another_tool else ""


def _parse_expression(text: str) -> nodes.Template:
    if not text.strip():
        raise TemplateProblem("the expression is empty", 1)
    if text.lstrip().startswith("{{"):
        expression = _sole_expression(sandbox().parse(text))
        if expression is None:
            raise TemplateProblem(_BRACES_INSIDE, 1)
    elif re.search(r"\{\{.*\}\}", text):  # Even in a string, where it would compare as braces.
        raise TemplateProblem(_BRACES_INSIDE, 1)
    else:
        parser = Parser(sandbox(), text, state="variable")
        expression = parser.parse_tuple()
        if not parser.stream.eos:
            parser.fail(f"unexpected '{parser.stream.current.value}' after the expression")
    return nodes.Template([nodes.Output([expression])], lineno=1)


def _sole_expression(tree: nodes.Template) -> nodes.Expr | None:
    """The one `{{ }}` of a template that has nothing else but white space."""
    if len(tree.body) != 1 or not isinstance(tree.body[0], nodes.Output):
        return None
    parts = [
        part
        for part in tree.body[0].nodes
        if not (isinstance(part, nodes.TemplateData) and part.data.isspace())
    ]
    return parts[0] if len(parts) == 1 and not isinstance(parts[0], nodes.TemplateData) else None


def skeleton_of(text: str, hole: str) -> str | None:
    """`text` with `hole` for each `{{ a.b }}`; `None` if only running it can tell its shape."""
    match _parse(text, False).body:
        case [nodes.Output(nodes=parts)] if all(
            isinstance(part, (nodes.TemplateData, nodes.Name, nodes.Getattr)) for part in parts
        ):
            return "".join(p.data if isinstance(p, nodes.TemplateData) else hole for p in parts)
    return None


@functools.lru_cache(maxsize=4096)
def reads(text: str, is_expression: bool) -> Reads:
    """Only parses: compiling takes several times as long."""
    return _find_reads(_parse(text, is_expression))


def _find_reads(tree: nodes.Template) -> Reads:
    """Also raises for what Jinja would find only on compiling or running the tree."""
    found = _NameFinder()
    found.visit(tree, set())
    return Reads(
        frozenset(found.unguarded - found.tested), frozenset(found.names), frozenset(found.steps)
    )


class _NameFinder(Struct):
    names: set[str] = field(default_factory=set)
    unguarded: set[str] = field(default_factory=set)
    tested: set[str] = field(default_factory=set)
    steps: set[str] = field(default_factory=set)
    depth: int = 0

    def visit(self, node: nodes.Node, local: set[str], guard: str = "") -> None:
        """`local` has the template's own names; `guard` is what protects `node`, if anything."""
        _check(node, local)
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise TemplateProblem(f"nested more than {MAX_DEPTH} deep", node.lineno or 1)
        if isinstance(node, nodes.Name):
            self._name(node, local, guard)
        elif isinstance(node, (Link, nodes.Test)):
            self._link(node, local, guard)
        elif isinstance(node, (nodes.Assign, nodes.AssignBlock)):
            self._children(node, set(local), exclude=("target",))
            self.visit(node.target, local)
        elif isinstance(node, nodes.For):
            self.visit(node.iter, local)
            self._children(node, local | {"loop"}, exclude=("iter",))
        elif isinstance(node, nodes.With):
            self._children(node, local, exclude=("targets", "body"))
            self._children(node, set(local), exclude=("values",))
        elif isinstance(node, (nodes.Macro, nodes.CallBlock)):
            if isinstance(node, nodes.Macro):
                local.add(node.name)
            self._children(node, local | {"caller", "varargs", "kwargs"})
        else:
            self._children(node, local)
        self.depth -= 1

    def _children(self, node: nodes.Node, local: set[str], exclude: tuple[str, ...] = ()) -> None:
        for child in node.iter_child_nodes(exclude=exclude):
            self.visit(child, local)

    def _name(self, node: nodes.Name, local: set[str], guard: str) -> None:
        if node.ctx != "load":
            local.add(node.name)
        elif node.name not in local:
            self.names.add(node.name)
            if guard != "default":
                (self.tested if guard else self.unguarded).add(node.name)

    def _link(self, node: Link | nodes.Test, local: set[str], guard: str) -> None:
        subject, outer_guard = node.node, guard
        if isinstance(node, nodes.Test):
            guard = "test" if node.name in GUARD_TESTS else ""
        elif isinstance(node, nodes.Filter) and node.name in GUARD_FILTERS:
            guard = "default"
        elif isinstance(node, nodes.Call) and isinstance(subject, nodes.Name):
            subject = None
        elif isinstance(node, nodes.Call) and isinstance(subject, nodes.Getattr):
            self._step(subject.node, node.args[0] if subject.attr == "get" and node.args else None)
            subject = subject.node
        elif isinstance(node, (nodes.Getattr, nodes.Getitem)):
            self._step(subject, node.attr if isinstance(node, nodes.Getattr) else node.arg)
        if subject is not None:
            self.visit(subject, local, guard)
        is_fallback = isinstance(node, nodes.Filter) and node.name in GUARD_FILTERS
        for argument in node.iter_child_nodes(exclude=("node",)):
            self.visit(argument, local, outer_guard if is_fallback else "")

    def _step(self, table: nodes.Node | None, key: object) -> None:
        key = key.value if isinstance(key, nodes.Const) else key
        if isinstance(table, nodes.Name) and table.name in STEP_TABLES and isinstance(key, str):
            self.steps.add(key)


def _check(node: nodes.Node, local: set[str]) -> None:
    if type(node) in _UNSUPPORTED:
        raise TemplateProblem(f"{{% {_UNSUPPORTED[type(node)]} %}} is not available", node.lineno)
    if isinstance(node, nodes.AssignBlock) and isinstance(node.target, nodes.NSRef):
        # Jinja does not check here that the target is a namespace, so it could write the store.
        raise TemplateProblem("a {% set %} block can only set a plain name", node.lineno)
    if isinstance(node, nodes.Test):
        _check_known("test", node.name, node.lineno)
    elif isinstance(node, nodes.Filter):
        _check_known("filter", node.name, node.lineno)
        at = _NAMES_ANOTHER.get(node.name, len(node.args))
        if at < len(node.args) and isinstance(other := node.args[at], nodes.Const):
            _check_known("filter" if node.name == "map" else "test", str(other.value), node.lineno)
    elif isinstance(node, nodes.Call) and isinstance(node.node, nodes.Name):
        if node.node.name not in local:
            _check_known("function", node.node.name, node.lineno)
    elif isinstance(node, nodes.For):
        targets = [node.target, *node.target.find_all(nodes.Name)]
        if any(isinstance(name, nodes.Name) and name.name == "loop" for name in targets):
            raise TemplateProblem("'loop' cannot be the name of a loop's item", node.lineno)


def _check_known(kind: str, name: str, line: int) -> None:
    env = sandbox()
    known = env.filters if kind == "filter" else env.tests if kind == "test" else env.globals
    if name not in known or " " in name:
        hint = did_you_mean(name, (other for other in known if " " not in other))
        raise TemplateProblem(f"unknown {kind} '{name}'{hint}", line)


def text_of(text: str, names: Names, on_missing: OnMissing) -> str:
    return _run(text, False, names, on_missing, lambda _, pieces: "".join(["", *pieces]))


def marked_text_of(text: str, names: Names) -> str:
    return _run(text, False, names, lambda _: None, lambda _, pieces: "".join(pieces), MarkedBlank)


def pieces_of(text: str, names: Names, on_missing: OnMissing) -> list[tuple[bool, Any]]:
    """In order, `(True, the template's own text)` and `(False, a value)`."""
    return _run(text, False, names, on_missing, lambda _, pieces: list(split_output(pieces)))


def value_of(expression: str, names: Names, on_missing: OnMissing) -> Any:
    return _run(expression, True, names, on_missing, _result)


@functools.lru_cache(maxsize=4096)
def is_one_expression(text: str) -> bool:
    try:
        return text.lstrip().startswith("{{") and _sole_expression(_parse(text, False)) is not None
    except Exception as error:
        raise failure(text, error) from error


def _result(context: RenderContext, pieces: Iterator[str]) -> Any:
    next(pieces, None)
    return context.to_value(context.vars[_RESULT])


def _run(
    text: str,
    is_expression: bool,
    names: Names,
    on_missing: OnMissing,
    collect: Callable[[RenderContext, Iterator[str]], T],
    blank: type[Blank] = Blank,
) -> T:
    # `Template.render` would copy the store, and copy it again to decorate a traceback.
    try:
        template = _compile(text, is_expression)
        context = RenderContext(template.environment, cast("dict[str, Any]", names), None, {})
        context.on_missing, context.blank = on_missing, blank
        return collect(context, template.root_render_func(context))
    except StepError:
        raise
    except Exception as error:
        if isinstance(error, UndefinedError):
            on_missing(_missing_name(error))
        raise failure(text, error) from error


def _missing_name(error: UndefinedError) -> str:
    """The name that Jinja's own complaint about a missing value ends with."""
    quoted = str(error).split("'")
    return quoted[-2] if len(quoted) > 2 else str(error)


@functools.lru_cache(maxsize=4096)
def _compile(text: str, is_expression: bool) -> Template:
    tree = _parse(text, is_expression)
    _find_reads(tree)
    rewriter = _Rewriter({macro.name for macro in tree.find_all(nodes.Macro)})
    if is_expression:
        value = rewriter.visit(_sole_expression(tree))
        tree.body = [nodes.Assign(nodes.Name(_RESULT, "store"), value)]
    else:
        rewriter.visit(tree)
    if "self" in text:
        # Jinja binds `self` to the template, unless the template assigns to it first.
        tree.body.insert(0, nodes.Assign(nodes.Name("self", "store"), nodes.Name("self", "load")))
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
            return chain if source is None else _filter("the read", chain, source)
        if isinstance(node, nodes.Test) and node.name in GUARD_TESTS:
            return self._link(node, self._chain(node.node))
        if isinstance(node, nodes.Output):
            node.nodes = [self._output(part) for part in node.nodes]
            return node
        if isinstance(node, nodes.Concat):
            node.nodes = [_filter("string", self.visit(part)) for part in node.nodes]
            return node
        if isinstance(node, nodes.CallBlock):
            call, node.call = self._chain(node.call), None  # type: ignore[assignment]
            self.generic_visit(node)
            node.call = call
            return node
        return self.generic_visit(node)

    def _output(self, part: nodes.Expr) -> nodes.Expr:
        if isinstance(part, nodes.TemplateData):
            return _filter("the source", nodes.Const(part.data))
        return _filter("the output", self.visit(part))

    def _chain(self, node: Any) -> Any:
        """Rewrite `a.b[c] | f`, along which a missing value travels without being read."""
        if node is None or isinstance(node, nodes.Name):
            return node
        if not isinstance(node, Link):
            return self.visit(node)
        subject = node.node
        if isinstance(node, nodes.Call) and isinstance(subject, nodes.Getattr):
            return self._link(node, _filter("the method", self._chain(subject.node), subject.attr))
        if isinstance(node, nodes.Call) and self._is_function(subject):
            # So that `max(max, 1)` works: the store has no functions, and only they are called.
            name = nodes.Const(cast(nodes.Name, subject).name)
            return self._link(node, _filter("the function", name))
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


def _filter(name: str, node: nodes.Expr, *args: str) -> nodes.Expr:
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
