"""Compiles a flow's templates and expressions, and finds the names that nothing can define."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from saage.documents.nodes import Node
from saage.documents.problems import Mark, Reading
from saage.spec import templates
from saage.spec.flow import FlowFile
from saage.spec.marks import COMMAND, EXPRESSION, TEMPLATE
from saage.spec.steps import shared_writes, walk
from saage.spec.templates import is_template

BUILT_IN = ("results", "step_metrics", "workspace", "flow_dir", "venv", "python", "run")
COMPILERS = {
    TEMPLATE: templates.template_names,
    COMMAND: templates.command_names,
    EXPRESSION: templates.expression_names,
}


class Compiled(NamedTuple):
    required: dict[str, int]  # each with its line in the text
    step_ids: dict[str, int]
    problem: templates.TemplateProblem | None = None


class Read(NamedTuple):
    reading: Reading
    line: int
    is_expression: bool


class Names:
    def __init__(self, spec: FlowFile, root: Node, reading: Reading) -> None:
        top = (*spec.workflow, *spec.cleanup)
        steps = list(walk(top))
        self.step_ids = {step.id for step in steps}
        self.written = {name for step in steps for name in step.writes()}
        self.defined = {*BUILT_IN, *spec.shared, *spec.inputs, *shared_writes(top)}
        self.mentions = {*spec.shared, *spec.inputs, *self.written}
        self._undefined: dict[str, dict[tuple[str, int], Read]] = {}
        self._compiled: dict[tuple[Mark, str], Compiled] = {}
        if reading.skipped:
            self._trust_unread_steps(root)

    def check(
        self,
        mark: Mark,
        node: Node,
        what: str,
        reading: Reading,
        scope: Collection[Collection[str]],
    ) -> None:
        """Check the text of `node`, where the names in `scope` are defined too."""
        text = node.text or ""
        if mark is TEMPLATE and not is_template(text):
            return
        if (mark, text) not in self._compiled:
            self._compiled[mark, text] = self._compile(mark, text)
        required, step_ids, problem = self._compiled[mark, text]
        if problem:
            reading.report(
                node.line_of(problem.line), f"{what} does not compile: {problem.message}"
            )
        for name, line in required.items():
            if name not in self.defined and not any(name in names for names in scope):
                read = Read(reading, node.line_of(line), mark is EXPRESSION)
                self._undefined.setdefault(name, {})[reading.file, read.line] = read
        for step_id, line in step_ids.items():
            if step_id not in self.step_ids:
                message = f"no step has the id {step_id!r}{self._suggest_id(step_id, reading)}"
                reading.report(node.line_of(line), message, warning=mark is not EXPRESSION)

    def report_undefined(self, given: Collection[str]) -> None:
        """`given` is what one caller gives. A name is reported once, however many omit it."""
        for name in [name for name in self._undefined if name not in given]:
            for reading, line, is_expression in self._undefined.pop(name).values():
                if name in self.written:
                    message = f"{name!r} is set only inside a for_each, whose store is private"
                    reading.report(line, f"{message}; read its results instead", warning=True)
                else:
                    hint = reading.suggest(name, self.defined) or "; declare it under shared"
                    message = f"nothing defines {name!r} here{hint}"
                    reading.report(line, message, warning=not is_expression)

    def _compile(self, mark: Mark, text: str) -> Compiled:
        try:
            required = COMPILERS[mark](text)
        except templates.TemplateProblem as problem:
            return Compiled({}, {}, problem)
        template = "{{" + text + "}}" if mark is EXPRESSION else text
        if not is_template(template):
            return Compiled({}, {})
        mentioned = templates.mentioned_names(template)
        self.mentions |= mentioned | required
        reads_steps = "results" in mentioned or "step_metrics" in mentioned
        step_ids = templates.step_ids_read(template) if reads_steps else ()
        lines = _first_lines(text) if "\n" in text else {}
        return Compiled(
            {name: lines.get(name, 1) for name in required},
            {name: lines.get(name, 1) for name in step_ids},
        )

    def _suggest_id(self, step_id: str, reading: Reading) -> str:
        hint = reading.suggest(step_id, self.step_ids)
        return f"{hint} An id with a - is read as results['a-b']" if "-" in hint else hint

    def _trust_unread_steps(self, root: Node) -> None:
        """A step of unknown type is reported once, and not again by each reader of its names."""
        for step in _mappings(root):
            self.step_ids.add(step.at("id").text or "")
            for written in filter(None, (step.get("set"), step.get("values"))):
                self.defined.update(written.value if isinstance(written.value, dict) else ())


def _mappings(node: Node) -> Iterator[Node]:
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
