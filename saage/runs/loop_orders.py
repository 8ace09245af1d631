"""Orders to a loop, from `saage finish` or `--more`. The latest order applies."""

from __future__ import annotations

from itertools import count, takewhile

import msgspec

from saage.errors import UsageError
from saage.runs import paths
from saage.runs.effect_kinds import ORDER, Order
from saage.runs.effects import Effects
from saage.runs.history import History
from saage.runs.inbox import Finish
from saage.runs.recorder import Recorder
from saage.runs.records import Effect, Retired
from saage.values import listed

_CLIMB = "hill_climb"
_LOOPS = (_CLIMB, "counting_loop", "chat")


def orders_of(loop: Effects) -> list[tuple[Effects, Order]]:
    """With their places, oldest first."""
    places = takewhile(lambda place: place.effect, (loop.at(f"order[{n}]") for n in count(1)))
    return [(place, place.recorded(ORDER) or Order()) for place in places]


def _next_part(history: History, loop: str) -> str:
    return f"order[{sum(each.step == loop for each in history.orders) + 1}]"


# Finishing


def loops_to_finish(history: History, name: str, retired: Retired | None = None) -> tuple[str, ...]:
    """The outermost running loops, or those called `name`, and the climbs running inside them.

    `retired` is what a resume is about to reopen.
    """
    retired = retired or Retired()
    loops = [
        path
        for path, state in history.steps.items()
        if state.started.type in _LOOPS
        and history.is_open(path, retired.reopened)
        and not paths.within_any(path, retired.steps)
    ]
    run = history.created.run_id
    if not loops:
        raise UsageError(f"run {run} has no running climb or counting loop to finish")
    named = [path for path in loops if not name or _is_called(history, path, name)]
    if not named:
        raise UsageError(f"run {run} has no running loop '{name}'; it has {listed(loops)}")
    chosen = [path for path in named if not _is_inside(history, path, named)]
    climbs = [p for p in loops if history.steps[p].started.type == _CLIMB]
    climbs = [path for path in climbs if paths.within_any(path, chosen)]
    chosen += [path for path in climbs if not _is_inside(history, path, climbs)]
    return tuple(dict.fromkeys(chosen))


def record_finish(recorder: Recorder, finish: Finish) -> None:
    """Skips a loop that has ended, restarted or received an order since `finish` was sent."""
    history = recorder.history
    for path in filter(history.is_open, finish.loops):
        state = history.steps[path]
        ordered = (line for line, effect in state.effects.values() if effect.kind == ORDER)
        if max(state.line, state.reopened_on, *ordered) <= finish.line:
            place = Effects(recorder, path, _next_part(history, path))
            place.record(ORDER, Order(is_stopped=finish.is_stopped))


# Adding rounds


def last_climb(history: History) -> str | None:
    """The last climb that reached its baseline and is not inside another climb."""
    climbs = [path for path in history.paths_of(_CLIMB) if history.steps[path].has_children]
    return next((p for p in reversed(climbs) if not _is_inside(history, p, climbs)), None)


def with_more_rounds(history: History, rounds: int) -> Retired:
    """The order for the last climb, in one record with all that must be reopened for it."""
    from saage.runs.rewind import from_step

    if (climb := last_climb(history)) is None:
        lack = f"run {history.created.run_id} has not started one"
        raise UsageError(
            cli=f"--more continues a `hill_climb`, and {lack}",
            web=f"more rounds are for a `hill_climb`, and {lack}",
        )
    value = msgspec.Raw(msgspec.json.encode(Order(more=rounds)))
    order = Effect(step=climb, part=_next_part(history, climb), kind=ORDER.tag, value=value)
    if history.is_open(climb):
        return Retired(then=order)
    redone = from_step(history, f"/{climb}")
    return Retired(
        steps=tuple(path for path in redone.steps if path != climb),
        reopened=(climb, *redone.reopened),
        since=history.lines + 1,  # so they lose no effect, and get their time again
        then=order,
    )


def _is_called(history: History, path: str, name: str) -> bool:
    return name.removeprefix("/") == path or name == history.steps[path].started.id


def _is_inside(history: History, path: str, loops: list[str]) -> bool:
    """Whether it is inside one of `loops`. A loop's rework in a worktree counts as that loop."""
    parent = history.parent(path)
    if history.steps[parent].started.id == history.steps[path].started.id and parent in loops:
        return _is_inside(history, parent, loops)
    return paths.within_any(parent, loops)
