"""A report as one HTML page that loads nothing and runs no script, with a climb's chart as SVG."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from saage.runs.narration import spending
from saage.values import printable
from saage.views.climb import Climb, Experiment, Scale, figure
from saage.views.report import TOTALS_HEADER, Report, total_cells
from saage.views.transcript import as_text

_WIDTH, _HEIGHT = 860, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 84, 844, 16, 216
_NO_SCORE = 238
_GOOD, _BAD = "var(--good, #1a7f37)", "var(--bad, #cf222e)"

_FRAME = Markup(
    '<svg class="climb" viewBox="0 0 {} {}" role="img" aria-label="{}" '
    'font-size="12" fill="currentColor">{}</svg>'
)
_LABEL = Markup('<text x="{:.1f}" y="{:.1f}" text-anchor="{}" opacity=".7">{}</text>')
_RULE = Markup('<path d="M{} {:.1f}H{}" stroke="currentColor" opacity=".12"/>')
_BEST = Markup('<path d="M{}H{}" fill="none" stroke-width="2" opacity=".6" style="stroke:{}"/>')
_POINT = Markup(
    '<a href="#{}"><title>{}</title><path transform="translate({:.1f} {:.1f})" d="{}" '
    'stroke-width="1.5" style="{}"/></a>'
)
_DOT = "M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0"
_CROSS, _UP, _DOWN = "M-4-4L4 4M4-4L-4 4", "M-5 4H5L0-5Z", "M-5-4H5L0 5Z"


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
        text=lambda value: printable(as_text(value)).rstrip("\n"),
        figure=figure,
        spending=spending,
        chart=svg_chart,
        cells=total_cells,
        quoted=shlex.quote,
    )
    templates.globals.update(anchor=anchor, totals_header=TOTALS_HEADER)
    return templates


def report_page(report: Report) -> Iterator[str]:
    template = environment().get_template("report.html")
    return template.generate(run=report.overview, trace=report.trace())


def anchor(climb: Climb, experiment: Experiment) -> str:
    """The id of the element that the experiment's point links to."""
    return f"experiment-{climb.path}-{experiment.number}"


def svg_chart(climb: Climb) -> Markup:
    """It takes the page's text colour, and its `--good` and `--bad`."""
    scale = Scale.of(climb)
    points = (_point(climb, scale, experiment) for experiment in climb.experiments)
    parts = (*_axes(climb, scale), _best_so_far(climb, scale), *points)
    return _FRAME.format(_WIDTH, _HEIGHT, climb.headline, Markup().join(parts))


def _x(climb: Climb, number: int) -> float:
    return _LEFT + (_RIGHT - _LEFT) * (number + 0.5) / len(climb.experiments)


def _y(scale: Scale, score: float) -> float:
    return _BOTTOM - (_BOTTOM - _TOP) * scale.height(score)


def _axes(climb: Climb, scale: Scale) -> Iterator[Markup]:
    for score in sorted({scale.low, scale.low / 2 + scale.high / 2, scale.high}):
        yield _RULE.format(_LEFT, _y(scale, score), _RIGHT)
        yield _LABEL.format(_LEFT - 8, _y(scale, score) + 4, "end", figure(score))
    if any(experiment.score is None for experiment in climb.experiments):
        yield _LABEL.format(_LEFT - 8, _NO_SCORE + 4, "end", figure(None))
    count = len(climb.experiments)
    for number in range(0, count, 1 + count // 20):
        yield _LABEL.format(_x(climb, number), _HEIGHT - 18, "middle", number)
    yield _LABEL.format(_LEFT - 8, _HEIGHT - 18, "end", "experiment")


def _best_so_far(climb: Climb, scale: Scale) -> Markup:
    kept = (e for e in climb.experiments if e.counts)
    corners = [(_x(climb, e.number), _y(scale, e.score)) for e in kept if e.score is not None]
    if not corners:
        return Markup()
    stairs = "".join(f"H{x:.1f}V{y:.1f}" for x, y in corners[1:])
    return _BEST.format("{:.1f} {:.1f}".format(*corners[0]) + stairs, _RIGHT, _GOOD)


def _point(climb: Climb, scale: Scale, experiment: Experiment) -> Markup:
    score, style = experiment.score, "stroke:currentColor;fill:transparent;opacity:.6"
    if score is None:
        shape, y, style = _CROSS, float(_NO_SCORE), f"stroke:{_BAD}"
    else:
        shape = _DOT if scale.holds(score) else _UP if score > scale.high else _DOWN
        y = _y(scale, score)
    if experiment.counts:
        style = f"stroke:{_GOOD};fill:{_GOOD}"
    title = (
        f"{experiment.number}: {figure(score)}, {experiment.outcome}\n{experiment.summary[:200]}"
    )
    x = _x(climb, experiment.number)
    return _POINT.format(anchor(climb, experiment), printable(title), x, y, shape, style)
