"""A report as one HTML page that loads nothing and runs no script."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from jinja2 import Environment, PackageLoader, StrictUndefined

from saage.runs.narration import printable, spending
from saage.views.climb import figure
from saage.views.climb_svg import anchor, svg_chart
from saage.views.outline import TOTALS_HEADER, total_cells
from saage.views.report import Report
from saage.views.transcript import as_text


def environment() -> Environment:
    """Another page can take its parts from here: `parts.html` has the macros."""
    templates = Environment(
        loader=PackageLoader("saage.views"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        text=lambda value: printable(as_text(value)).rstrip("\n"),
        figure=figure,
        spending=spending,
        chart=svg_chart,
        cells=total_cells,
        quoted=shlex.quote,
    )
    templates.globals.update(anchor=anchor, totals_header=TOTALS_HEADER)
    return templates


def page(report: Report) -> Iterator[str]:
    template = environment().get_template("report.html")
    return template.generate(run=report.overview, trace=report.trace())
