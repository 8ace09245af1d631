"""A report in each format, piece by piece, so that none has to fit in memory."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from saage.runs.messages import Usage
from saage.runs.records import Failure
from saage.runs.result import OpenQuestion
from saage.values import printable
from saage.views.chart import text_chart
from saage.views.climb import Climb
from saage.views.report import TOTALS_HEADER, Overview, Report, StepDetail, total_cells
from saage.views.transcript import pretty, values_on_screen

Format = Literal["text", "markdown", "json", "jsonl", "html", "csv"]

_NO_USAGE = msgspec.structs.asdict(Usage())


def render(report: Report, format_: Format) -> Iterator[str]:
    if format_ == "html":
        from saage.views.report_html import report_page

        return report_page(report)
    if format_ == "csv":
        from saage.views.climb_csv import as_csv

        return iter([as_csv(report.overview.run_id, report.overview.climbs)])
    if format_ in ("json", "jsonl"):
        return _as_json(report) if format_ == "json" else _as_json_lines(report)
    return map(as_plain if format_ == "text" else as_markdown, _blocks(report))


def _as_json(report: Report) -> Iterator[str]:
    yield _json(report.overview).removesuffix("}") + ',"steps":['
    for number, step in enumerate(report.trace()):
        yield f"{',' if number else ''}\n{_json(step)}"
    yield "]}\n"


def _as_json_lines(report: Report) -> Iterator[str]:
    yield _json(report.overview) + "\n"
    for step in report.trace():
        yield _json(step) + "\n"


def _json(value: msgspec.Struct) -> str:
    fields = msgspec.to_builtins(value)
    # The ledger leaves out a zero, which a reader could not tell from a cost that is unknown.
    for holder in (fields, *fields.get("totals", ()), *fields.get("entries", ())):
        if "usage" in holder:
            holder["usage"] = _NO_USAGE | holder["usage"]
    return msgspec.json.encode(fields).decode()


class Verbatim(str):
    """Text from a flow, a model or a command, which must never be read as markup."""


class Paragraph(NamedTuple):
    parts: tuple[str, ...]
    heading: int = 0  # its level, if it is one


class Quote(NamedTuple):
    text: str
    title: tuple[str, ...] = ()
    language: str = "text"


class Table(NamedTuple):
    rows: list[tuple[str, ...]]  # the header first


Block = Paragraph | Quote | Table


def _blocks(report: Report) -> Iterator[Block]:
    """The headings, tables and quotations that plain text and Markdown are both made from."""
    overview = report.overview
    yield from _conclusions(overview)
    for climb in overview.climbs:
        yield from _climb(climb)
    if overview.totals:
        yield Paragraph(("Time and cost",), 2)
        width = len(TOTALS_HEADER) if overview.usage.tokens else 4
        rows = ((Verbatim(total.name), *total_cells(total)) for total in overview.totals)
        yield Table([row[:width] for row in (TOTALS_HEADER, *rows)])
    yield from _values("Knobs", overview.knobs)
    if overview.files:
        more = ", and maybe others" if overview.more_files else ""
        yield Paragraph((f"Files written{more}",), 2)
        yield Quote("\n".join(overview.files))
    if overview.deleted:
        yield Paragraph(("Files deleted",), 2)
        yield Quote("\n".join(overview.deleted))
    yield Paragraph(("Trace",), 2)
    for step in report.trace():
        yield from _step(step)


def _conclusions(overview: Overview) -> Iterator[Block]:
    run = overview.run_id
    yield Paragraph((Verbatim(overview.flow), ", run ", Verbatim(run), f": {overview.label}"), 1)
    if overview.caveat:
        yield Paragraph((overview.caveat,))
    if overview.error:
        yield Paragraph(("Error",), 2)
        yield _failure(overview.error)
    for sentence, facts in (climb.stop for climb in overview.climbs if climb.unlanded):
        yield Paragraph(("Unfinished climb",), 2)
        yield Paragraph((Verbatim(sentence),))
        yield from (Paragraph((f"{title}: ", Verbatim(fact))) for title, fact in facts.items())
    if overview.gates:
        yield Paragraph(("Waiting for an answer",), 2)
    for gate in overview.gates:
        step, command = gate.path, f"saage approve {run} {shlex.quote(gate.path)}"
        if isinstance(gate, OpenQuestion):
            step, command = gate.step, gate.command
        yield Quote(gate.prompt, (Verbatim(step), " asks"))
        yield Paragraph((Verbatim(command),))
    if overview.tolerated:
        yield Paragraph(("Tolerated failures",), 2)
        yield from map(_failure, overview.tolerated)
    yield from _values("Outputs", values_on_screen(overview.outputs))
    if overview.warnings:
        yield Paragraph(("Warnings",), 2)
        yield Quote("\n".join(overview.warnings))
    yield Paragraph(("Run",), 2)
    yield Table([("", ""), *((name, Verbatim(fact)) for name, fact in overview.facts.items())])


def _failure(failure: Failure) -> Quote:
    place = Verbatim(failure.step) if failure.step else "the flow"
    return Quote(failure.message, (place, f" failed as {failure.kind}"))


def _values(title: str, values: Mapping[str, Any]) -> Iterator[Block]:
    if values:
        yield Paragraph((title,), 2)
        yield from (Quote(pretty(value), (Verbatim(name),)) for name, value in values.items())


def _climb(climb: Climb) -> Iterator[Block]:
    yield Paragraph(("Experiments of ", Verbatim(climb.path)), 2)
    yield Quote("\n".join(text_chart(climb, rows=10)), (Verbatim(climb.headline),))
    yield from (Paragraph((f"{title}: ", Verbatim(fact))) for title, fact in climb.facts.items())
    shown = climb.shown
    for one in climb.experiments:
        heading = f"Experiment {one.number}, round {one.round}: {shown[one.score]}, {one.outcome}"
        yield Paragraph((heading,), 3)
        yield from (Quote(text, (title,)) for title, text in one.facts.items())
        if one.diff:
            yield Quote(one.diff, ("diff",), "diff")


def _step(step: StepDetail) -> Iterator[Block]:
    yield Paragraph(
        (Verbatim(step.path), f": {step.label} (", Verbatim(", ".join(step.facts)), ")"), 3
    )
    for entry in step.entries:
        if entry.text or entry.kind != "reply":
            yield Quote(entry.text, (Verbatim(entry.title) if entry.tool else entry.title,))
    for name, value in step.writes.items():
        yield Quote(pretty(value), ("set ", Verbatim(name)))
    if step.result not in (None, {}):
        yield Quote(pretty(step.result), ("result",))
    if failure := step.own_failure:
        yield Quote(failure.message, ("failure",))


def as_plain(block: Block) -> str:
    if isinstance(block, Table):
        rows = [[_without_breaks(cell) for cell in row] for row in block.rows if any(row)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "".join(
            f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() + "\n" for row in rows
        )
    if isinstance(block, Quote):
        text, title = printable(block.text).rstrip("\n"), _without_breaks("".join(block.title))
        if title and len(text) < 80 and "\n" not in text:
            return f"  {title}: {text}".rstrip() + "\n"
        heading = f"  {title}:\n" if title else ""
        return heading + "    | " + text.replace("\n", "\n    | ") + "\n"
    text = _without_breaks("".join(block.parts))
    underlined = {1: f"{text}\n{'=' * len(text)}\n", 2: f"\n{text}\n{'-' * len(text)}\n"}
    return underlined.get(block.heading, f"{text}\n" if block.heading else f"  {text}\n")


def as_markdown(block: Block) -> str:
    if isinstance(block, Table):
        header, *rows = (
            [_inline((cell,)).replace("|", "\\|") for cell in row] for row in block.rows
        )
        rule = ["---"] * len(header)
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows)) + "\n"
    if isinstance(block, Quote):
        text, title = printable(block.text).rstrip("\n"), _inline(block.title)
        if title and 0 < len(text) < 80 and "\n" not in text:
            return f"{title}: {_inline((Verbatim(text),))}\n\n"
        fence = _ticks(text, least=3)
        heading = f"{title}:\n\n" if title else ""
        return f"{heading}{fence}{block.language}\n{text}\n{fence}\n\n"
    return f"{'#' * block.heading} {_inline(block.parts)}".lstrip() + "\n\n"


def _inline(parts: tuple[str, ...]) -> str:
    return "".join(_code(part) if isinstance(part, Verbatim) else part for part in parts)


def _code(text: str) -> str:
    text = _without_breaks(text) or " "
    ticks = _ticks(text, least=1)
    return f"`{text}`" if ticks == "`" else f"{ticks} {text} {ticks}"


def _ticks(text: str, least: int) -> str:
    """More backticks than any run of them in `text`, which therefore cannot end them."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _without_breaks(text: str) -> str:
    return printable(text).replace("\n", " ")
