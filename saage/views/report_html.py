"""A report as one HTML page that loads nothing and runs no script."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from jinja2 import Environment, PackageLoader, StrictUndefined

from saage.runs.narration import spending
from saage.values import printable
from saage.views.chart import Plot
from saage.views.climb import Climb, Experiment
from saage.views.report import TOTALS_HEADER, Report, total_cells
from saage.views.transcript import pretty, values_on_screen


def environment() -> Environment:
    """The server's pages use it too, with the macros in `parts.html`."""
    templates = Environment(
        loader=PackageLoader("saage.views"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        text=lambda value: printable(pretty(value)).rstrip("\n"),
        on_screen=values_on_screen,
        spending=spending,
        plot=Plot,
        cells=total_cells,
        quoted=shlex.quote,
    )
    templates.globals.update(anchor=anchor, totals_header=TOTALS_HEADER)
    return templates


def report_page(report: Report, download: str = "") -> Iterator[str]:
    """`download` is the address of this page as a file, if it is being served."""
    template = environment().get_template("report.html")
    return template.generate(run=report.overview, trace=report.trace(), download=download)


def anchor(climb: Climb, experiment: Experiment) -> str:
    """The id of the element that the experiment's point links to."""
    return f"experiment-{climb.path}-{experiment.number}"
