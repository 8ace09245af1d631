"""The checks that need more than one value: ids, names, order, tools and schemas."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from msgspec import Struct, field

from saage.documents.nodes import Node
from saage.documents.parse_context import Mark, MarkedValue, ParseContext
from saage.spec import field_types, json_schemas, members, templates
from saage.spec.flow import Flow, FlowFile, Skill
from saage.spec.skills import SkillFile
from saage.spec.steps import (
    Agent,
    Chat,
    Commit,
    HillClimb,
    Parallel,
    Step,
    SubFlow,
    shared_writes,
    walk,
)
from saage.spec.templates import is_template
from saage.spec.tool_allow_lists import check_tool, widens
from saage.values import head_and_tail

BUILT_IN = ("results", "step_metrics", "workspace", "flow_dir", "venv", "python", "run")
_NAME_READERS = {
    field_types.TEMPLATE: templates.template_names,
    field_types.COMMAND: templates.command_names,
    field_types.EXPRESSION: templates.expression_names,
}
_CHECKED = frozenset((*_NAME_READERS, field_types.TOOL, field_types.SCHEMA))
_SKILL_TEXT = "this skill (a template, unless its step has template: false)"

LocalNames = tuple[Collection[str], ...]  # what each enclosing step adds, such as `iteration`


class Loader(Protocol):
    """Loads what a flow's steps name, and reports at `node` what it cannot."""

    subflows: dict[str, Flow]  # those loaded so far

    def skill(self, name: str, node: Node) -> SkillFile | None: ...

    def subflow(self, step: SubFlow, node: Node, depth: int) -> None: ...


class Checker(Struct):
    context: ParseContext
    names: NameChecker
    loader: Loader
    extra_tools: Collection[str]
    given: Collection[str]  # the names that the run is given
    deepest: int = 0
    templated: set[Skill] = field(default_factory=set)  # published skills that use flow names
    _id_lines: dict[str, int] = field(default_factory=dict)
    _schema_errors: dict[str, list[tuple[list[Any], str]]] = field(default_factory=dict)

    def check(self, spec: FlowFile) -> None:
        for marked in self.context.marked:
            self._value(marked, ())
        self._steps((*spec.workflow, *spec.cleanup), None, (), 1)
        no_snapshots = "in a flow with `snapshots: false`; remove that line"
        self._commits(spec.workflow + spec.cleanup, no_snapshots if spec.snapshots is False else "")

    def _commits(self, steps: Iterable[Step], obstacle: str) -> None:
        """A `commit` step works from the snapshots, which are of the workspace alone."""
        for step in steps:
            inner = obstacle
            if step.worktree or isinstance(step, HillClimb):
                inner = f"in a worktree; put it after {step.id!r}, when the changes are merged"
            subflow = isinstance(step, SubFlow) and self.loader.subflows.get(step.flow)
            commits = subflow.commits if subflow else isinstance(step, Commit)
            if commits and (step.worktree or obstacle):
                why = obstacle or "with `worktree`; remove that key"
                line = self.context.origins[id(step)].node.line
                self.context.report(line, f"{step.id!r} cannot commit {why}")
            self._commits(step.children(), inner)

    def _steps(
        self, steps: tuple[Step, ...], parent: Step | None, local: LocalNames, depth: int
    ) -> None:
        self.deepest = max(self.deepest, depth)
        for step in steps:
            _, node, values = self.context.origins[id(step)]
            self._id(step, node)
            if step.needs and not isinstance(parent, Parallel):
                self.context.report(node.at("needs").line, "needs works only in a parallel's body")
            for marked in values:
                if marked.mark in _CHECKED:
                    self._value(marked, (*local, step.local_names(marked.key)))
            self._step_rules(step, node, local, depth)
            if isinstance(step, Agent) and not isinstance(parent, Chat) and _has_no_task(step):
                self.context.report(node.line, f"agent {step.id!r} needs a skill or a prompt")
            for key, part in step.parts().items():
                private = () if step.shares_writes() else frozenset(shared_writes(part))
                inner = (*local, *filter(None, (step.local_names(key), private)))
                self._steps(part, step, inner, depth + 1)

    def _id(self, step: Step, node: Node) -> None:
        line = node.at("id").line
        if step.id not in self._id_lines:
            self._id_lines[step.id] = line
        elif step.id:
            first = self._id_lines[step.id]
            self.context.report(
                line, f"duplicate step id {step.id!r}; the first is on line {first}"
            )

    def _value(self, marked: MarkedValue, local: LocalNames) -> None:
        mark, value, node, key = marked
        if mark is field_types.TOOL and (problem := check_tool(value, self.extra_tools)):
            self.context.report(node.line, problem)
        elif mark is field_types.SCHEMA:
            self._schema(value, node)
        elif mark in _NAME_READERS and isinstance(value, str):
            self.names.check(mark, node, repr(key), self.context, local)
        elif mark is field_types.TEMPLATE:
            for text in texts_in(node):
                self.names.check(mark, text, repr(key), self.context, local)

    def _schema(self, schema: dict[str, Any], node: Node) -> None:
        key = repr(schema)
        if key not in self._schema_errors:
            self._schema_errors[key] = json_schemas.schema_errors(schema)
        for path, message in self._schema_errors[key]:
            place = node
            for part in path:
                place = place.at(part)
            where = f" at {'.'.join(map(str, path))}" if path else ""
            self.context.report(place.line, f"invalid schema{where}: {message}")

    def _step_rules(self, step: Step, node: Node, local: LocalNames, depth: int) -> None:
        """The rules that involve several keys of a step."""
        match step:
            case Agent():
                self._agent(step, node, local)
            case Chat() if step.agent:
                if problem := _chat_problem(step):
                    self.context.report(node.at("agent").line, problem)
            case Parallel():
                _check_branches(step.body, self.context)
            case SubFlow() if step.flow:
                self.loader.subflow(step, node, depth)
            case HillClimb() if step.metric and step.evaluate:
                written = set(shared_writes(step.evaluate))
                if step.metric not in written:
                    hint = self.context.suggest(step.metric, written)
                    message = f"no step under evaluate sets the metric {step.metric!r}{hint}"
                    self.context.report(node.at("metric").line, message)

    def _agent(self, step: Agent, node: Node, local: LocalNames) -> None:
        if step.uses and step.provider and step.provider.type not in (None, step.uses):
            message = "`uses` and the type of `provider` both choose who runs this step; remove one"
            self.context.report(node.at("uses").line, message)
        if step.continues and step.continues not in self.names.agent_ids:
            hint = self.context.suggest(step.continues, self.names.agent_ids)
            message = f"no agent step of this flow has the id {step.continues!r}{hint}"
            self.context.report(node.at("continues").line, message)
        for name in filter(None, step.skills):
            self.loader.skill(name, node.at("skills"))
        own = self.loader.skill(step.skill, node.at("skill")) if step.skill else None
        delegates = self._members(step, node)
        for used in filter(None, [own, *delegates]):
            self._skill_texts(step, used, local)
        known = [tool for tool in step.tools or () if not check_tool(tool, self.extra_tools)]
        if own and (wider := widens(known, own.skill.tools)):
            message = f"skill {step.skill!r} does not allow {', '.join(wider)}"
            self.context.report(
                node.at("tools").line, f"{message}; a step can only narrow its tools"
            )

    def _members(self, step: Agent, node: Node) -> list[SkillFile]:
        """Check the step's team, and load its members' skills."""
        place = node.at("agents")
        named = {m.skill: self.loader.skill(m.skill, place) for m in step.agents if m.skill}
        skills = {name: file.skill for name, file in named.items() if file}
        for problem in members.problems(step.agents, skills):
            self.context.report(place.line, problem)
        if step.member and not step.team:
            names = [members.name_of(member, skills) for member in step.agents]
            if not names or not (is_template(step.member) or step.member in names):
                hint = self.context.suggest(step.member, names)
                message = f"'member' must name one of the step's agents, or of its team{hint}"
                self.context.report(node.at("member").line, message)
        return list(filter(None, named.values()))

    def _skill_texts(self, step: Agent, used: SkillFile, local: LocalNames) -> None:
        if self._is_template(used, local) if step.template is None else step.template:
            for text in used.texts:
                self.names.check(field_types.TEMPLATE, text, _SKILL_TEXT, used.context, local)

    def _is_template(self, used: SkillFile, local: LocalNames) -> bool:
        """A published skill's braces are JSX or the like, unless they all read the flow's names."""
        whole = "\n".join(text.text or "" for text in used.texts)
        if used.skill.is_template or not is_template(whole):
            return used.skill.is_template
        known = self.names.defined.union(self.names.written, self.given, *local)
        with suppress(templates.TemplateProblem):
            if (
                templates.template_names(whole) <= known
                and templates.mentioned_names(whole) & known
            ):
                self.templated.add(used.skill)
                return True
        if meant := known.intersection(re.findall(r"(?<!\$)\{\{-?\s*(\w+)", whole)):
            message = (
                f"{{{{ {min(meant)} }}}} is left as text, because this skill also has braces that"
                " are not for this flow; set template: true on its step to fill it in,"
                " or template: false to keep it"
            )
            used.context.report(used.texts[0].line, message, warning=True)
        return False


def _has_no_task(step: Agent) -> bool:
    return step.skill is None and not (step.prompt or "").strip()


def _chat_problem(chat: Chat) -> str | None:
    agent = chat.agent[0]
    if len(chat.agent) > 1 or not isinstance(agent, Agent):
        return "a chat's 'agent' must be one agent step"
    if agent.worktree or agent.when is not None or agent.continues:
        return "a chat's agent cannot have worktree, when or continues"
    return None


def texts_in(node: Node) -> Iterator[Node]:
    if isinstance(node.value, str):
        yield node
    elif isinstance(node.value, (list, dict)):
        for part in node.value.values() if isinstance(node.value, dict) else node.value:
            yield from texts_in(part)


class _ParsedText(Struct):
    required: dict[str, int]  # each with its line in the text
    step_ids: dict[str, int]
    problem: templates.TemplateProblem | None = None


class _UndefinedUse(NamedTuple):
    context: ParseContext
    line: int
    is_expression: bool


class NameChecker:
    """Parses a flow's templates and expressions, and finds the names that nothing defines."""

    def __init__(self, spec: FlowFile, root: Node, context: ParseContext) -> None:
        top = (*spec.workflow, *spec.cleanup)
        steps = list(walk(top))
        self.step_ids = {step.id for step in steps}
        self.agent_ids = {step.id for step in steps if isinstance(step, Agent)}
        self.written = {name for step in steps for name in step.writes()}
        self.defined = {*BUILT_IN, *spec.shared, *spec.inputs, *shared_writes(top)}
        self.mentions = {*spec.shared, *spec.inputs, *self.written}
        self._undefined: dict[str, dict[tuple[str, int], _UndefinedUse]] = {}
        self._parsed: dict[tuple[Mark, str], _ParsedText] = {}
        if context.skipped:
            self._assume_skipped_steps(root)

    def check(
        self,
        mark: Mark,
        node: Node,
        what: str,
        context: ParseContext,
        local: LocalNames,
    ) -> None:
        """Check the text of `node`, where the names in `local` are defined too."""
        text = node.text or ""
        if mark is field_types.TEMPLATE and not is_template(text):
            return
        if (mark, text) not in self._parsed:
            self._parsed[mark, text] = self._parse(mark, text)
        parsed = self._parsed[mark, text]
        if problem := parsed.problem:
            context.report(
                node.line_of(problem.line), f"{what} does not compile: {problem.message}"
            )
        for name, line in parsed.required.items():
            if name not in self.defined and not any(name in names for names in local):
                use = _UndefinedUse(context, node.line_of(line), mark is field_types.EXPRESSION)
                self._undefined.setdefault(name, {})[context.file, use.line] = use
        for step_id, line in parsed.step_ids.items():
            if step_id not in self.step_ids:
                message = f"no step has the id {step_id!r}{self._suggest_id(step_id, context)}"
                context.report(
                    node.line_of(line), message, warning=mark is not field_types.EXPRESSION
                )

    def report_undefined(self, given: Collection[str]) -> None:
        """`given` is what one caller gives. A name is reported once, however many omit it."""
        for name in [name for name in self._undefined if name not in given]:
            for context, line, is_expression in self._undefined.pop(name).values():
                if name in self.written:
                    message = f"{name!r} is set only inside a for_each, whose store is private"
                    context.report(line, f"{message}; read its results instead", warning=True)
                else:
                    hint = context.suggest(name, self.defined) or "; declare it under shared"
                    message = f"nothing defines {name!r} here{hint}"
                    context.report(line, message, warning=not is_expression)

    def _parse(self, mark: Mark, text: str) -> _ParsedText:
        try:
            required = _NAME_READERS[mark](text)
        except templates.TemplateProblem as problem:
            return _ParsedText({}, {}, problem)
        template = "{{" + text + "}}" if mark is field_types.EXPRESSION else text
        if not is_template(template):
            return _ParsedText({}, {})
        mentioned = templates.mentioned_names(template)
        self.mentions |= mentioned | required
        reads_steps = "results" in mentioned or "step_metrics" in mentioned
        step_ids = templates.step_ids_read(template) if reads_steps else ()
        lines = _first_lines(text) if "\n" in text else {}
        return _ParsedText(
            {name: lines.get(name, 1) for name in required},
            {name: lines.get(name, 1) for name in step_ids},
        )

    def _suggest_id(self, step_id: str, context: ParseContext) -> str:
        hint = context.suggest(step_id, self.step_ids)
        return f"{hint} An id with a - is read as results['a-b']" if "-" in hint else hint

    def _assume_skipped_steps(self, root: Node) -> None:
        """A step of unknown type is reported once, and not again by each reader of its names."""
        for step in mappings_in(root):
            self.step_ids.add(step.at("id").text or "")
            for written in filter(None, (step.get("set"), step.get("values"))):
                self.defined.update(written.value if isinstance(written.value, dict) else ())


def mappings_in(node: Node) -> Iterator[Node]:
    pending = [node]
    while pending:
        node = pending.pop()
        if isinstance(node.value, dict):
            yield node
            pending.extend(node.value.values())
        elif isinstance(node.value, list):
            pending.extend(node.value)


def _first_lines(text: str) -> dict[str, int]:
    lines: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if is_template(line):
            for word in re.findall(r"\w+", line[line.index("{") :]):
                lines.setdefault(word, number)
    return lines


def _check_branches(branches: tuple[Step, ...], context: ParseContext) -> None:
    """`needs` must name siblings, form no cycle, and order any that write the same name."""
    steps = {step.id: step for step in branches}

    def report(step_id: str, key: str, message: str) -> None:
        context.report(context.origins[id(steps[step_id])].node.at(key).line, message)

    needs = {name: [n for n in step.needs if n in steps] for name, step in steps.items()}
    for name, step in steps.items():
        for unknown in (need for need in step.needs if need not in steps):
            hint = context.suggest(unknown, steps)
            report(name, "needs", f"{name!r} needs {unknown!r}, which is not its sibling{hint}")
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        cycle = error.args[1][::-1]
        report(cycle[0], "needs", f"needs form a cycle: {head_and_tail(' -> '.join(cycle), 300)}")
        return
    writers = defaultdict(list)
    for name in order:
        for written in dict.fromkeys(shared_writes([steps[name]])):
            writers[written].append(name)
    for written, first, second in _unordered(writers, order, needs):
        message = f"{first!r} and {second!r} both write {written!r} in parallel"
        report(second, "id", f"{message}; order them with needs, or use two names")


def _unordered(
    writers: dict[str, list[str]], order: list[str], needs: dict[str, list[str]]
) -> Iterator[tuple[str, str, str]]:
    """A name's writers cannot overlap if each waits for the one before it in `order`."""
    pairs = [(name, a, b) for name, ids in writers.items() for a, b in pairwise(ids)]
    doubtful = [(name, a, b) for name, a, b in pairs if a not in needs[b]]
    bit = {step: i for i, step in enumerate(dict.fromkeys(a for _, a, _ in doubtful))}
    waits_for: dict[str, int] = {}  # a bit set, so that a long chain stays small
    for step in order:
        waits_for[step] = 0
        for need in needs[step]:
            waits_for[step] |= waits_for[need] | (1 << bit[need] if need in bit else 0)
    return ((name, a, b) for name, a, b in doubtful if not waits_for[b] >> bit[a] & 1)
