"""Loads a flow with its skills, schemas and sub-flows, and reports every problem in one pass."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_args

from msgspec import Struct, field
from msgspec.structs import replace

from saage.documents.nodes import MAX_NESTING, TOO_DEEP, Node, node_of
from saage.documents.parse_context import ParseContext
from saage.documents.parser import parse
from saage.documents.shapes import Field, record_of, shape_of
from saage.documents.text import decode, read_bytes
from saage.errors import InvalidFile, Problem, UsageError
from saage.spec import catalog, field_types, json_schemas
from saage.spec.checks import Checker, NameChecker, mappings_in, texts_in
from saage.spec.flow import Flow, FlowFile
from saage.spec.knobs import required_inputs, unknown_knob
from saage.spec.skills import SkillFile, find_skill, read_skill, skill_names
from saage.spec.steps import Step, SubFlow
from saage.spec.templates import is_template
from saage.values import plain

# Where the skills, schemas and sub-flows of a flow are: by its folder, then by kind and name.
Found = dict[str, dict[str, str]]
P = TypeVar("P", bound=Path | None)

_KNOB = re.compile(r"\{\{\s*(\w+)\s*\}\}")
_STEP_RECORDS = {record.tag: record for record in map(record_of, get_args(Step))}


def load_flow(
    source: str | Path | Mapping[str, Any],
    *,
    given: Collection[str] = (),
    folder: Path | None = None,
    extra_tools: Collection[str] = (),
    found: Found | None = None,
    kept: Mapping[Path, bytes] | None = None,
) -> Flow:
    """Load a file, a folder, a name or a dict (whose flow folder is `folder`).

    `given` is the names that the run will be given; as a mapping, its values can choose a step's
    `skill` or `uses`. `extra_tools` is the names of the caller's own tools.
    What `found` names is not searched for, and what is searched for is added to it.
    A file in `kept` is read from there, whatever is on the disk.
    Raises `UsageError`; an `InvalidFile` holds every problem, warnings included.
    """
    loader = _Loader(extra_tools, found, given, kept or {})
    if isinstance(source, Mapping):
        context = loader.new_context("<flow>")
        builder = _FlowBuilder(loader, context, Path(folder or "."), None)
        loaded = builder.finish(node_of(source, context.file), "")
    else:
        loaded = loader.flow(catalog.locate(source), 0)
    if loaded:
        loaded.names.report_undefined(given)
    problems = loader.problems()
    if loaded is None or not all(problem.warning for problem in problems):
        raise InvalidFile(problems)
    return replace(loaded.flow, warnings=tuple(problems))


class _Loaded(Struct):
    flow: Flow
    names: NameChecker
    height: int  # how deep its steps nest, through its sub-flows
    early_knobs: set[str]  # those that were read while it was loaded


class _Loader(Struct):
    """Loads a flow and its sub-flows, each file once, and gathers their problems."""

    extra_tools: Collection[str]
    found: Found | None
    given: Collection[str]
    kept: Mapping[Path, bytes]
    contexts: list[ParseContext] = field(default_factory=list)
    flows: dict[Path, _Loaded | None] = field(default_factory=dict)
    in_progress: list[Path] = field(default_factory=list)  # outermost first

    def new_context(self, file: str | Path) -> ParseContext:
        self.contexts.append(ParseContext(str(file)))
        return self.contexts[-1]

    def add_problems(self, error: InvalidFile) -> None:
        self.new_context("").problems.update(dict.fromkeys(error.problems))

    def problems(self) -> list[Problem]:
        found = dict.fromkeys(problem for context in self.contexts for problem in context.problems)
        rank = {file: i for i, file in enumerate(dict.fromkeys(c.file for c in self.contexts))}
        return sorted(found, key=lambda problem: (rank.get(problem.file, 0), problem))

    def flow(self, file: Path, depth: int) -> _Loaded | None:
        path = _absolute(file)
        if path not in self.flows:
            builder = _FlowBuilder(self, self.new_context(file), file.parent, path)
            builder.context.depth = depth
            self.in_progress.append(path)
            try:
                text = builder.read(file)
                if file.name == catalog.WORKFLOW_FILE:
                    from saage.spec import workflow_md

                    self.flows[path] = builder.finish(workflow_md.expand(text, builder), "")
                else:
                    root = parse(text, builder.context)
                    self.flows[path] = builder.finish(root, _first_comment(text))
            except InvalidFile as error:
                self.add_problems(error)
                self.flows[path] = None
            finally:
                self.in_progress.pop()
        return self.flows[path]


class _FlowBuilder(Struct):
    """One flow while it is being loaded."""

    loader: _Loader
    context: ParseContext
    folder: Path  # as the user would write it, for messages
    path: Path | None
    files: dict[Path, bytes] = field(default_factory=dict)
    skills: dict[str, SkillFile | None] = field(default_factory=dict)
    schemas: dict[str, Any] = field(default_factory=dict)
    subflows: dict[str, Flow] = field(default_factory=dict)
    height: int = 0
    early_knobs: set[str] = field(default_factory=set)

    def read(self, file: Path) -> str:
        path = _absolute(file)
        data = self.files[path] = self.loader.kept.get(path) or read_bytes(file)
        return decode(data, str(file))

    def find(self, what: str, search: Callable[[], P]) -> P | Path:
        if self.loader.found is None:
            return search()
        known = self.loader.found.setdefault(str(self.folder.resolve()), {})
        if what in known and (os.path.isfile(known[what]) or Path(known[what]) in self.loader.kept):
            return Path(known[what])
        if (file := search()) is not None:
            known[what] = str(_absolute(file))
        return file

    def finish(self, root: Node, comment: str) -> _Loaded | None:
        spec = self._convert(root)
        if spec is None:
            return None
        names = NameChecker(spec, root, self.context)
        checker = Checker(self.context, names, self, self.loader.extra_tools, self.loader.given)
        checker.check(spec)
        skills = {name: found.skill for name, found in self.skills.items() if found}
        folder = self.folder.resolve()
        is_named = self.path is not None and self.path.name not in catalog.FLOW_FILES
        flow = Flow(
            name="flow" if self.path is None else self.path.stem if is_named else folder.name,
            folder=folder,
            path=self.path,
            spec=replace(spec, description=spec.description.strip() or comment),
            skills={
                name: replace(skill, is_template=True) if skill in checker.templated else skill
                for name, skill in skills.items()
            },
            subflows=self.subflows,
            files=self.files,
            warnings=(),
            mentions=frozenset(names.mentions),
        )
        return _Loaded(flow, names, max(self.height, checker.deepest), self.early_knobs)

    def _convert(self, root: Node) -> FlowFile | None:
        expanders = self.context.expanders
        expanders[field_types.SCHEMA] = self._schema
        expanders[field_types.STEPS] = partial(
            _expand_steps,
            defaults=_read_defaults(root, self.context),
            choose=partial(self._with_choices, root),
        )
        try:
            spec: FlowFile | None = record_of(FlowFile).convert(root, self.context)
        except RecursionError:
            self.context.refuse(root.line, TOO_DEEP)
        return spec

    def _with_choices(self, root: Node, step: Node) -> Node:
        """A `skill` or `uses` that is `{{ knob }}` is filled in now, so that it gets checked."""
        for key in ("skill", "uses"):
            if not ((node := step.get(key)) and (knob := _KNOB.fullmatch(node.text or ""))):
                continue
            entries = {name: entry for name, entry in step.value.items() if name != key}
            if text := self._knob(root, knob[1], node):
                try:
                    is_acp = key == "uses" and text not in ("claude", "codex")
                    value = {"acp": shlex.split(text)} if is_acp else text
                    entries[key] = node_of(value, self.context.file, node.line)
                except ValueError as error:
                    self.context.report(node.line, f"{knob[1]} is not a command: {error}")
            step = replace(step, value=entries)
        return step

    def _knob(self, root: Node, name: str, node: Node) -> str:
        self.early_knobs.add(name)
        given, declared = self.loader.given, root.at("inputs").get(name)
        if not (root.get("inputs") and declared):
            self.context.report(
                node.line, f"{name!r} must be declared under inputs to be used here"
            )
            return ""
        if isinstance(given, Mapping) and name in given and len(self.loader.in_progress) <= 1:
            return str(given[name] or "").strip()
        return ((default := declared.get("default")) and default.text) or ""

    def _schema(self, node: Node) -> Node:
        """A path means the schema in that file."""
        name, read = "", partial(self._schema_file, node)
        if isinstance(node.value, str):
            name, schema = node.value, read(node.value)
        elif isinstance(node.value, dict) and any(map(_refers_elsewhere, mappings_in(node))):
            schema = plain(shape_of(dict[str, Any]).convert(node, self.context))
        else:
            return _plain_numbers(node)
        if not schema:
            return Node(None, node.line)
        return node_of(json_schemas.bundled(schema, name, read), self.context.file, node.line)

    def _schema_file(self, node: Node, name: str) -> Any:
        if name not in self.schemas:
            self.schemas[name] = self._read_schema(node, name)
        return self.schemas[name]

    def _read_schema(self, node: Node, name: str) -> Any:
        file = self.find(f"schema {name}", lambda: self.folder / os.path.expanduser(name))
        context = self.loader.new_context(os.path.normpath(file))
        try:
            return _parse_schema(file, self.read(file), context)
        except InvalidFile as error:
            self.loader.add_problems(error)
        except UsageError as error:
            self.context.report(node.line, f"{error}; a schema is a mapping, or a file with one")
        return None

    def skill(self, name: str, node: Node) -> SkillFile | None:
        if name not in self.skills:
            file = self.find(f"skill {name}", lambda: find_skill(name, self.folder))
            if file is None:
                hint = self.context.suggest(name, skill_names(self.folder))
                where = f"; there is no {self.folder / name / 'skill.md'}"
                self.context.report(node.line, f"missing skill {name!r}{hint or where}")
                return None
            self.skills[name] = self._read_skill(file, node)
        return self.skills[name]

    def _read_skill(self, file: Path, node: Node) -> SkillFile | None:
        try:
            return read_skill(
                file, self.read(file), self.loader.new_context(file), self.loader.extra_tools
            )
        except InvalidFile as error:
            self.loader.add_problems(error)
        except UsageError as error:
            self.context.report(node.line, str(error))
        return None

    def subflow(self, step: SubFlow, node: Node, depth: int) -> None:
        line = node.at("flow").line
        try:
            file = self.find(f"flow {step.flow}", lambda: catalog.locate(step.flow, self.folder))
            if (path := _absolute(file)) in self.loader.in_progress:
                cycle = [*self.loader.in_progress[self.loader.in_progress.index(path) :], path]
                shown = (os.path.join(link.parent.name, link.name) for link in cycle)
                raise UsageError(f"sub-flows form a cycle: {' -> '.join(shown)}")
            loaded = self.loader.flow(file, self.context.depth + depth)
        except UsageError as error:
            self.context.report(line, str(error))
            return
        if loaded is None:
            return
        self.height = max(self.height, depth + loaded.height)
        if self.context.depth + depth + loaded.height > MAX_NESTING:
            self.context.report(line, f"{TOO_DEEP}, counting sub-flows")
        if step.flow not in self.subflows:
            self.subflows[step.flow] = loaded.flow
            self.files.update(loaded.flow.files)
        loaded.names.report_undefined(step.knobs)
        self._check_knobs(step, node, loaded.flow)
        for key in loaded.early_knobs.intersection(step.knobs):
            message = f"{key!r} chooses a skill or a program, so it cannot be set for a sub-flow"
            self.context.report(node.at("with").at(key).line, message)

    def _check_knobs(self, step: SubFlow, node: Node, flow: Flow) -> None:
        for key in required_inputs(flow):
            if key not in step.knobs:
                message = f"flow {flow.name} requires the input {key!r}; give it under with"
                self.context.report(node.at("with").line, message)
        for key, value in step.knobs.items():
            place = node.at("with").at(key)
            if key not in flow.mentions:
                self.context.report(place.line, unknown_knob(flow, key))
            elif key in flow.spec.inputs and not _has_template(place):
                try:
                    flow.spec.inputs[key].accept(value)
                except ValueError as error:
                    self.context.report(place.line, f"input {key!r} {error}")


def _absolute(file: Path) -> Path:
    """Resolves only the folder, so that a linked file belongs to the folder that has the link."""
    return file.parent.resolve() / file.name


def _has_template(node: Node) -> bool:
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


def default_fields() -> dict[str, Field]:
    """The keys that `defaults` may hold."""
    fields: dict[str, Field] = {}
    for record in _STEP_RECORDS.values():
        for key, each in record.fields.items():
            # Steps differ on the least `max_iterations`; each checks its own again.
            if key not in ("id", "needs") and field_types.STEPS not in each.marks:
                fields[key] = each
    return fields


def _read_defaults(root: Node, context: ParseContext) -> dict[str, Node]:
    """The valid defaults that steps inherit. The engine applies `on_failure`, by its own rules."""
    written = root.get("defaults")
    if written is None or not isinstance(written.value, dict):
        return {}
    fields, defaults = default_fields(), {}
    for key, node in written.value.items():
        if key not in fields:
            context.report(node.line, f"{key!r} cannot be a default{context.suggest(key, fields)}")
        elif key == "worktree" and node.get("verify"):
            context.report(node.line, "a default cannot contain steps; put verify on each step")
        else:
            trial = replace(context, key=key, marked=[], skipped=0)
            fields[key].shape.convert(node, trial)
            if not trial.skipped and key != "on_failure":
                defaults[key] = node
    return defaults


def _expand_steps(node: Node, defaults: dict[str, Node], choose: Callable[[Node], Node]) -> Node:
    """Fill in `defaults`, and make each nested list a sequence."""
    if node.value is None:
        return node
    items = node.value if isinstance(node.value, list) else [node]
    return Node([_expand_step(choose(item), defaults) for item in items], node.line)


def _expand_step(node: Node, defaults: dict[str, Node]) -> Node:
    if isinstance(node.value, list):
        name = _sequence_id(node)
        entries = {
            "id": Node(name, node.line, name),
            "type": Node("sequence", node.line, "sequence"),
        }
        return Node(entries | {"body": node}, node.line)
    if not defaults or not node.get("type") or node.at("type").text not in _STEP_RECORDS:
        return node
    fields = _STEP_RECORDS[node.at("type").text].fields
    inherited = {key: value for key, value in defaults.items() if key in fields}
    if _overrides_model(node.get("provider"), defaults.get("provider")):
        inherited.pop("model", None)
    for key in _inapplicable_defaults(node, defaults):
        inherited.pop(key, None)
    return replace(node, value=inherited | node.value)


def _inapplicable_defaults(node: Node, defaults: dict[str, Node]) -> tuple[str, ...]:
    """The defaults to leave out, since the step chooses another program or provider."""
    uses, provider, default = node.get("uses"), node.get("provider"), defaults.get("uses")
    if uses and (uses.text is None or uses.text != (default and default.text)):
        return ("provider", "model") if uses.value or default else ()
    return ("uses",) if provider and provider.at("type").text else ()


def _overrides_model(own: Node | None, default: Node | None) -> bool:
    """A default model gives way to a step's own, and never carries over to another provider."""
    if own is None:
        return False
    own_type = own.at("type").text
    return bool(
        own.get("model") or (own_type and own_type != (default and default.at("type").text))
    )


def _sequence_id(node: Node) -> str:
    """Named after its first step, so that edits elsewhere leave its path in the ledger alone."""
    prefix = ""
    while isinstance(node.value, list) and node.value:
        prefix, node = prefix + "_seq_", node.value[0]
    name = node.at("id").text if node.get("id") else None
    return prefix + (name if name and name.replace("-", "_").isidentifier() else f"_{node.line}")


def _refers_elsewhere(schema: Node) -> bool:
    ref = schema.get("$ref")
    return ref is not None and not (ref.text or "#").startswith("#")


def _parse_schema(file: Path, text: str, context: ParseContext) -> Any:
    # JSON spells an emoji as two escapes, which libyaml refuses.
    root = _parse_json(text, context) if file.suffix == ".json" else parse(text, context)
    if not root.value:
        context.report(root.line, "the schema is empty")
    return plain(shape_of(dict[str, Any]).convert(root, context))


def _plain_numbers(node: Node) -> Node:
    """A schema is sent on as JSON, whose encoders take no number that keeps its spelling."""
    if isinstance(node.value, dict):
        return replace(node, value={key: _plain_numbers(part) for key, part in node.value.items()})
    if isinstance(node.value, list):
        return replace(node, value=list(map(_plain_numbers, node.value)))
    return replace(node, value=plain(node.value)) if isinstance(node.value, float) else node


def _parse_json(text: str, context: ParseContext) -> Node:
    try:
        return node_of(json.loads(text), context.file)
    except RecursionError:
        context.refuse(1, TOO_DEEP)
    except ValueError as error:
        context.refuse(getattr(error, "lineno", 1), f"invalid JSON: {error}")
