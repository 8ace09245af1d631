"""Draws the live area with rich."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby, islice

from rich.console import Console, Group, RenderableType
from rich.live_render import LiveRender
from rich.progress_bar import ProgressBar
from rich.segment import Segment, Segments
from rich.spinner import Spinner
from rich.style import Style
from rich.table import Table
from rich.text import Text

from saage.cli.output import COLOURS
from saage.runs.messages import Usage
from saage.runs.narration import Line, spending
from saage.values import duration, printable
from saage.views.tree import Activity, Count

_MOST_STEPS = 8
_MOST_BARS = 3


class LiveArea:
    """Unlike rich's `Live`, it never hides the cursor, which a `kill -9` would leave hidden."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._render = LiveRender("")
        self._spinner = Spinner("line" if self._console.options.ascii_only else "dots")
        self._styles = {tone: Style(color=colour) for tone, colour in COLOURS.items()}

    def draw(self, lines: list[Line], activity: Activity, usage: Usage, now: float) -> None:
        self._render.set_renderable(Group(*self._rows(activity, usage, now)))
        above = Segments(
            Segment(printable("".join(f"{line.text}\n" for line in run)), self._styles.get(tone))
            for tone, run in groupby(lines, lambda line: line.tone)
        )
        self._console.print(self._render.position_cursor(), above, self._render, crop=False)

    def erase(self) -> None:
        self._console.control(self._render.position_cursor())

    def _rows(self, activity: Activity, usage: Usage, now: float) -> Iterator[RenderableType]:
        frame, steps = str(self._spinner.render(now)), activity.innermost()
        yield Text()
        for path, step in islice(steps.items(), _MOST_STEPS):
            mark = ("?", "yellow") if step.waiting else (frame, "cyan")
            doing = "waiting for an answer" if step.waiting else _rounded(now - step.since)
            yield _row(mark, f" {path}  ", (doing, "dim"))
        if len(steps) > _MOST_STEPS:
            yield _row((f"  and {len(steps) - _MOST_STEPS:,} more", "dim"))
        if counts := activity.counts.copy():
            bars = Table.grid(padding=(0, 2))
            for path, count in islice(counts.items(), _MOST_BARS):
                width = min(30, self._console.width // 4)
                bar = ProgressBar(count.total, count.done, width, complete_style="cyan")
                bars.add_row(_row(f"  {path}"), bar, _row(_count_text(count, now)))
            yield bars
        spent = f", {spending(usage)}" if usage.tokens else ""
        yield _row((f"  {_rounded(now)} so far{spent}", "dim"))


def _row(*parts: str | tuple[str, str]) -> Text:
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


def _count_text(count: Count, now: float) -> str:
    left = 0.0 if count.ends_at is None else count.ends_at - now
    return f"{count.done:,}/{count.total:,}" + (
        f", about {_rounded(left)} left" if left >= 1 else ""
    )


def _rounded(seconds: float) -> str:
    return f"{max(int(seconds), 0)} s" if seconds < 60 else duration(seconds)
