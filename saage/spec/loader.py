"""Loads a flow with its skills, schemas and sub-flows, and reports every problem in one pass."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec import structs

from saage.documents.nodes import MAX_NESTING, TOO_DEEP, Node, node_of
from saage.documents.parser import parse
from saage.documents.problems import Reading
from saage.documents.records import record_of
from saage.documents.text import decode, read_bytes
from saage.errors import InvalidFile, Problem, UsageError
from saage.spec import catalog, marks, workflow_md
from saage.spec.checks import Checker, texts_in
from saage.spec.flow import Flow, FlowFile
from saage.spec.knobs import required_inputs, unknown_knob
from saage.spec.names import Names
from saage.spec.result_schemas import parse_schema, plain_numbers
from saage.spec.short_forms import expand_steps, read_defaults
from saage.spec.skills import SkillFile, find_skill, read_skill, skill_names
from saage.spec.steps import SubFlow
from saage.spec.templates import is_template

# Where the skills, schemas and sub-flows of a flow are: by its folder, then by kind and name.
Found = dict[str, dict[str, str]]
P = TypeVar("P", bound=Path | None)


def load_flow(
    source: str | Path | Mapping[str, Any],
    *,
    given: Collection[str] = (),
    folder: Path | None = None,
    extra_tools: Collection[str] = (),
    found: Found | None = None,
) -> Flow:
    """Load a file, a folder, a name or a dict (whose flow folder is `folder`).

    `given` is the names that the run will be given, and `extra_tools` those of the caller's own
    tools. What `found` names is not searched for, and what is searched for is added to it.
    Raises `UsageError`; an `InvalidFile` holds every problem, warnings included.
    """
    load = _Load(extra_tools, found)
    if isinstance(source, Mapping):
        reading = load.reading("<flow>")
        draft = _Draft(load, reading, Path(folder or "."), None)
        loaded = draft.finish(node_of(source, reading.file), "")
    else:
        loaded = load.flow(catalog.locate(source), 0)
    if loaded:
        loaded.names.report_undefined(given)
    problems = load.problems()
    if loaded is None or not all(problem.warning for problem in problems):
        raise InvalidFile(problems)
    return replace(loaded.flow, warnings=tuple(problems))


class _Loaded(NamedTuple):
    flow: Flow
    names: Names
    height: int  # of its steps, through its sub-flows


@dataclass
class _Load:
    """What the flows of one load share."""

    extra_tools: Collection[str]
    found: Found | None
    readings: list[Reading] = field(default_factory=list)
    flows: dict[Path, _Loaded | None] = field(default_factory=dict)
    opening: list[Path] = field(default_factory=list)

    def reading(self, file: str | Path) -> Reading:
        self.readings.append(Reading(str(file)))
        return self.readings[-1]

    def keep(self, error: InvalidFile) -> None:
        self.reading("").problems.update(dict.fromkeys(error.problems))

    def problems(self) -> list[Problem]:
        found = dict.fromkeys(problem for reading in self.readings for problem in reading.problems)
        rank = {file: i for i, file in enumerate(dict.fromkeys(r.file for r in self.readings))}
        return sorted(found, key=lambda problem: (rank.get(problem.file, 0), problem))

    def flow(self, file: Path, depth: int) -> _Loaded | None:
        path = _settled(file)
        if path not in self.flows:
            draft = _Draft(self, self.reading(file), file.parent, path)
            draft.reading.depth = depth
            self.opening.append(path)
            try:
                text = draft.read(file)
                if file.name == catalog.WORKFLOW_FILE:
                    self.flows[path] = draft.finish(workflow_md.expand(text, draft), "")
                else:
                    root = parse(text, draft.reading)
                    self.flows[path] = draft.finish(root, _first_comment(text))
            except InvalidFile as error:
                self.keep(error)
                self.flows[path] = None
            finally:
                self.opening.pop()
        return self.flows[path]


@dataclass
class _Draft:
    """One flow while it is being loaded."""

    load: _Load
    reading: Reading
    folder: Path  # as the user would write it, for messages
    path: Path | None
    files: dict[Path, bytes] = field(default_factory=dict)
    skills: dict[str, SkillFile | None] = field(default_factory=dict)
    schemas: dict[str, Any] = field(default_factory=dict)
    subflows: dict[str, Flow] = field(default_factory=dict)
    height: int = 0

    def read(self, file: Path) -> str:
        data = self.files[_settled(file)] = read_bytes(file)
        return decode(data, str(file))

    def find(self, what: str, search: Callable[[], P]) -> P | Path:
        if self.load.found is None:
            return search()
        known = self.load.found.setdefault(str(self.folder.resolve()), {})
        if what in known and os.path.isfile(known[what]):
            return Path(known[what])
        if (file := search()) is not None:
            known[what] = str(_settled(file))
        return file

    def finish(self, root: Node, comment: str) -> _Loaded | None:
        spec = self._convert(root)
        if spec is None:
            return None
        names = Names(spec, root, self.reading)
        checker = Checker(self.reading, names, self, self.load.extra_tools)
        checker.check(spec)
        folder = self.folder.resolve()
        is_named = self.path is not None and self.path.name not in catalog.FLOW_FILES
        flow = Flow(
            name="flow" if self.path is None else self.path.stem if is_named else folder.name,
            folder=folder,
            path=self.path,
            spec=structs.replace(spec, description=spec.description.strip() or comment),
            skills={name: found.skill for name, found in self.skills.items() if found},
            subflows=self.subflows,
            files=self.files,
            warnings=(),
            mentions=frozenset(names.mentions),
        )
        return _Loaded(flow, names, max(self.height, checker.deepest))

    def _convert(self, root: Node) -> FlowFile | None:
        expanders = self.reading.expanders
        expanders[marks.SCHEMA] = self._schema
        expanders[marks.STEPS] = partial(expand_steps, defaults=read_defaults(root, self.reading))
        try:
            spec: FlowFile | None = record_of(FlowFile).convert(root, self.reading)
        except RecursionError:
            self.reading.refuse(root.line, TOO_DEEP)
        return spec

    def _schema(self, node: Node) -> Node:
        """A path stands for the schema in that file."""
        if not isinstance(node.value, str):
            return plain_numbers(node)
        if node.value not in self.schemas:
            self.schemas[node.value] = self._read_schema(node)
        schema = self.schemas[node.value]
        return node_of(schema, self.reading.file, node.line) if schema else Node(None, node.line)

    def _read_schema(self, node: Node) -> Any:
        name = node.value
        file = self.find(f"schema {name}", lambda: self.folder / os.path.expanduser(name))
        reading = self.load.reading(os.path.normpath(file))
        try:
            return parse_schema(file, self.read(file), reading)
        except InvalidFile as error:
            self.load.keep(error)
        except UsageError as error:
            self.reading.report(node.line, f"{error}; a schema is a mapping, or a file with one")
        return None

    def skill(self, name: str, node: Node) -> SkillFile | None:
        if name not in self.skills:
            file = self.find(f"skill {name}", lambda: find_skill(name, self.folder))
            if file is None:
                hint = self.reading.suggest(name, skill_names(self.folder))
                where = f"; there is no {self.folder / name / 'skill.md'}"
                self.reading.report(node.line, f"missing skill {name!r}{hint or where}")
                return None
            self.skills[name] = self._read_skill(file, node)
        return self.skills[name]

    def _read_skill(self, file: Path, node: Node) -> SkillFile | None:
        try:
            return read_skill(file, self.read(file), self.load.reading(file), self.load.extra_tools)
        except InvalidFile as error:
            self.load.keep(error)
        except UsageError as error:
            self.reading.report(node.line, str(error))
        return None

    def subflow(self, step: SubFlow, node: Node, depth: int) -> None:
        line = node.at("flow").line
        try:
            file = self.find(f"flow {step.flow}", lambda: catalog.locate(step.flow, self.folder))
            if (path := _settled(file)) in self.load.opening:
                cycle = [*self.load.opening[self.load.opening.index(path) :], path]
                shown = (os.path.join(link.parent.name, link.name) for link in cycle)
                raise UsageError(f"sub-flows form a cycle: {' -> '.join(shown)}")
            loaded = self.load.flow(file, self.reading.depth + depth)
        except UsageError as error:
            self.reading.report(line, str(error))
            return
        if loaded is None:
            return
        self.height = max(self.height, depth + loaded.height)
        if self.reading.depth + depth + loaded.height > MAX_NESTING:
            self.reading.report(line, f"{TOO_DEEP}, counting sub-flows")
        if step.flow not in self.subflows:
            self.subflows[step.flow] = loaded.flow
            self.files.update(loaded.flow.files)
        loaded.names.report_undefined(step.knobs)
        self._check_knobs(step, node, loaded.flow)

    def _check_knobs(self, step: SubFlow, node: Node, flow: Flow) -> None:
        for key in required_inputs(flow):
            if key not in step.knobs:
                message = f"flow {flow.name} requires the input {key!r}; give it under with"
                self.reading.report(node.at("with").line, message)
        for key, value in step.knobs.items():
            place = node.at("with").at(key)
            if key not in flow.mentions:
                self.reading.report(place.line, unknown_knob(flow, key))
            elif key in flow.spec.inputs and not _holds_template(place):
                try:
                    flow.spec.inputs[key].accept(value)
                except ValueError as error:
                    self.reading.report(place.line, f"input {key!r} {error}")


def _settled(file: Path) -> Path:
    """A linked file stays in the folder that links to it."""
    return file.parent.resolve() / file.name


def _holds_template(node: Node) -> bool:
    return any(is_template(text.value) for text in texts_in(node))


def _first_comment(text: str) -> str:
    """The first comment above the content that is meant for people."""
    for match in re.finditer(r"[^\n]+", text):
        line = match[0].strip()
        if line and not line.startswith(("#", "---", "%")):
            break
        if re.match(r"#(?!!|\s*(yaml-language-server|yamllint|-\*-))\W*\w", line):
            return line.lstrip("#").strip()
    return ""
