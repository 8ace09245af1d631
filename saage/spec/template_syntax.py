"""Parses templates and expressions, and finds what they read without compiling them."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field

from jinja2 import TemplateSyntaxError, nodes
from jinja2.parser import Parser

from saage.errors import did_you_mean
from saage.spec.template_paths import STEP_TABLES, Reads, TemplateProblem
from saage.spec.template_sandbox import GUARD_FILTERS, sandbox

MAX_DEPTH = 64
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
_BRACES_INSIDE = "write an expression with no {{ }}, or with one pair round all of it"


def parse(text: str, is_expression: bool) -> nodes.Template:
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
        expression = sole_expression(sandbox().parse(text))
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


def sole_expression(tree: nodes.Template) -> nodes.Expr | None:
    """The one `{{ }}` of a template that has nothing else but white space."""
    if len(tree.body) != 1 or not isinstance(tree.body[0], nodes.Output):
        return None
    parts = [
        part
        for part in tree.body[0].nodes
        if not (isinstance(part, nodes.TemplateData) and part.data.isspace())
    ]
    return parts[0] if len(parts) == 1 and not isinstance(parts[0], nodes.TemplateData) else None


@functools.lru_cache(maxsize=4096)
def reads(text: str, is_expression: bool) -> Reads:
    return survey(parse(text, is_expression))


def survey(tree: nodes.Template) -> Reads:
    """Check a tree for what only compiling or running it would otherwise find."""
    found = _Survey()
    found.visit(tree, set())
    return Reads(
        frozenset(found.unguarded - found.tested), frozenset(found.names), frozenset(found.steps)
    )


@dataclass
class _Survey:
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
