"""A report in each format, piece by piece, so that none has to fit in memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import msgspec

from saage.runs.messages import Usage
from saage.views import outline
from saage.views.report import Report

Format = Literal["text", "markdown", "json", "jsonl", "html"]

_NO_USAGE = msgspec.structs.asdict(Usage())


def render(report: Report, format_: Format) -> Iterator[str]:
    if format_ == "html":
        from saage.views.page import page

        return page(report)
    if format_ in ("json", "jsonl"):
        return _as_json(report) if format_ == "json" else _as_json_lines(report)
    return map(outline.as_plain if format_ == "text" else outline.as_markdown, outline.of(report))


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
