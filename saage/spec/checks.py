"""The checks that need more than one value: ids, names, order, tools and schemas."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from saage.documents.nodes import Node
from saage.documents.problems import Reading, Site
from saage.spec import marks
from saage.spec.flow import FlowFile
from saage.spec.names import COMPILERS, Names
from saage.spec.needs import check_branches
from saage.spec.result_schemas import schema_faults
from saage.spec.skills import SkillFile
from saage.spec.steps import Agent, HillClimb, Parallel, Step, SubFlow, shared_writes
from saage.spec.tools import check_tool, widens

Scope = tuple[Collection[str], ...]


class Links(Protocol):
    """Loads what a flow's steps name, and reports at `node` what it cannot."""

    def skill(self, name: str, node: Node) -> SkillFile | None: ...

    def subflow(self, step: SubFlow, node: Node, depth: int) -> None: ...


@dataclass
class Checker:
    reading: Reading
    names: Names
    links: Links
    extra_tools: Collection[str]
    deepest: int = 0
    _id_lines: dict[str, int] = field(default_factory=dict)
    _faults: dict[str, list[tuple[list[Any], str]]] = field(default_factory=dict)

    def check(self, spec: FlowFile) -> None:
        for site in self.reading.sites:
            self._site(site, ())
        self._steps((*spec.workflow, *spec.cleanup), None, (), 1)

    def _steps(
        self, steps: tuple[Step, ...], parent: Step | None, scope: Scope, depth: int
    ) -> None:
        self.deepest = max(self.deepest, depth)
        for step in steps:
            _, node, sites = self.reading.origins[id(step)]
            self._id(step, node)
            if step.needs and not isinstance(parent, Parallel):
                self.reading.report(node.at("needs").line, "needs works only in a parallel's body")
            for site in sites:
                if site.mark in _CHECKED:
                    self._site(site, (*scope, step.local_names(site.key)))
            self._own_rules(step, node, scope, depth)
            for key, part in step.parts().items():
                private = () if step.shares_writes() else frozenset(shared_writes(part))
                inner = (*scope, *filter(None, (step.local_names(key), private)))
                self._steps(part, step, inner, depth + 1)

    def _id(self, step: Step, node: Node) -> None:
        line = node.at("id").line
        if step.id not in self._id_lines:
            self._id_lines[step.id] = line
        elif step.id:
            first = self._id_lines[step.id]
            self.reading.report(
                line, f"duplicate step id {step.id!r}; the first is on line {first}"
            )

    def _site(self, site: Site, scope: Scope) -> None:
        mark, value, node, key = site
        if mark is marks.TOOL and (problem := check_tool(value, self.extra_tools)):
            self.reading.report(node.line, problem)
        elif mark is marks.SCHEMA:
            self._schema(value, node)
        elif mark in COMPILERS and isinstance(value, str):
            self.names.check(mark, node, repr(key), self.reading, scope)
        elif mark is marks.TEMPLATE:
            for text in texts_in(node):
                self.names.check(mark, text, repr(key), self.reading, scope)

    def _schema(self, schema: dict[str, Any], node: Node) -> None:
        key = repr(schema)
        if key not in self._faults:
            self._faults[key] = schema_faults(schema)
        for path, message in self._faults[key]:
            place = node
            for part in path:
                place = place.at(part)
            where = f" at {'.'.join(map(str, path))}" if path else ""
            self.reading.report(place.line, f"invalid schema{where}: {message}")

    def _own_rules(self, step: Step, node: Node, scope: Scope, depth: int) -> None:
        """The rules that tie one key of a step to another, and so fit no mark."""
        match step:
            case Agent():
                self._agent(step, node, scope)
            case Parallel():
                check_branches(step.body, self.reading)
            case SubFlow() if step.flow:
                self.links.subflow(step, node, depth)
            case HillClimb() if step.metric and step.evaluate:
                written = set(shared_writes(step.evaluate))
                if step.metric not in written:
                    hint = self.reading.suggest(step.metric, written)
                    message = f"no step under evaluate sets the metric {step.metric!r}{hint}"
                    self.reading.report(node.at("metric").line, message)

    def _agent(self, step: Agent, node: Node, scope: Scope) -> None:
        if step.skill is None and not (step.prompt or "").strip():
            self.reading.report(node.line, f"agent {step.id!r} needs a skill or a prompt")
        if step.uses and step.provider and step.provider.type not in (None, step.uses):
            message = "`uses` and the type of `provider` both say who does this step; keep one"
            self.reading.report(node.at("uses").line, message)
        for name in filter(None, step.skills):
            self.links.skill(name, node.at("skills"))
        own = self.links.skill(step.skill, node.at("skill")) if step.skill else None
        delegates = [self.links.skill(name, node.at("agents")) for name in step.agents if name]
        for used in filter(None, [own, *delegates] if step.template else []):
            for text in used.texts:
                self.names.check(marks.TEMPLATE, text, _SKILL_TEXT, used.reading, scope)
        known = [tool for tool in step.tools or () if not check_tool(tool, self.extra_tools)]
        if own and (wider := widens(known, own.skill.tools)):
            message = f"skill {step.skill!r} does not allow {', '.join(wider)}"
            self.reading.report(
                node.at("tools").line, f"{message}; a step can only narrow its tools"
            )


def texts_in(node: Node) -> Iterator[Node]:
    if isinstance(node.value, str):
        yield node
    elif isinstance(node.value, (list, dict)):
        for part in node.value.values() if isinstance(node.value, dict) else node.value:
            yield from texts_in(part)


_CHECKED = frozenset((*COMPILERS, marks.TOOL, marks.SCHEMA))
_SKILL_TEXT = "this skill (a template, unless its step has template: false)"
