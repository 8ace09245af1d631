"""The point at which a run is forked, and the ledger that the fork starts with."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator
from functools import partial
from itertools import islice

from msgspec import UNSET
from msgspec.structs import replace

from saage.errors import UsageError
from saage.files import read_chunks, write_whole
from saage.masking import Masker
from saage.runs import effect_kinds, paths
from saage.runs.codec import Codec
from saage.runs.folder import RunFolder
from saage.runs.history import History, StepState
from saage.runs.large_values import LargeRecord, whole
from saage.runs.ledger import LedgerReader
from saage.runs.messages import Usage
from saage.runs.output import DATA_BYTES
from saage.runs.records import (
    Abandoned,
    Effect,
    EffectRecord,
    Intent,
    Record,
    Retired,
    RunCreated,
    RunEnded,
    RunOpened,
    Settings,
    StepFinished,
    StepStarted,
)
from saage.runs.rewind import find_place

_LOG = re.compile(rb'"log":"([\w.-]+)","size":(\d+)')


class ForkPoint:
    """Reads the original run (`first`), which may still be running, and never writes to it."""

    def __init__(self, first: RunFolder, name: str) -> None:
        self.first, self.whole, self.before = first, History(), History()
        reader = LedgerReader(first)
        self._records = list(self.whole.follow(reader))
        place = find_place(self.whole.require_started(first), name)
        self.place = place if "/turn[" in place else self._first_step_in(place)
        self.step = self.whole.step_at(self.place)
        self.lines = self._lines_before()  # how many ledger lines the fork inherits
        self._later = self._records[self.lines :]
        self.at = self._later[0].at
        for record in islice(LedgerReader(first), self.lines):
            self.before.apply(record)
        self._open = {p: s for p, s in self.before.steps.items() if s.finished is None}
        self._refuse_unforkable()
        # Parallel branches whose unfinished work is in a process or folder of the original run.
        self.restarted = tuple(p for p, state in self._open.items() if _cannot_be_forked(state))

    @property
    def usage(self) -> Usage:
        """What the replies before the place have cost, whichever run paid for them."""
        effects = (each for each in self._records[: self.lines] if isinstance(each, Effect))
        return sum(map(_cost_of, effects), Usage())

    @property
    def acts_later(self) -> bool:
        """Whether the original run later did anything that could change a file."""
        records = (*self.before.intents.values(), *self._later)
        return any(isinstance(r, Intent) and r.kind not in effect_kinds.WAITS for r in records)

    @property
    def next_pause(self) -> int:
        """The line at which the original run next stopped, or waited for a person."""
        for line, record in enumerate(self._later, self.lines + 1):
            is_question = isinstance(record, Intent) and record.kind == effect_kinds.QUESTION
            if is_question or isinstance(record, (RunOpened, RunEnded)):
                return line
        return len(self._records) + 1

    def is_done_again(self, work: str, line: int) -> bool:
        """Whether the fork repeats the command or call that was running at that line."""
        step = self.before.step_at(work)
        if (state := self.before.steps[step]).line > line:
            return False  # that was an earlier run of the step
        if paths.within_any(step, self.restarted):
            return True
        is_call = state.started.type == "agent" and state.finished is None
        # A background command keeps running after its call returns, and is never repeated.
        return is_call and work[len(step) + 1 :].removesuffix("/command") not in state.effects

    def was_a_result(self, value: str) -> bool:
        """Whether `value` was a step's result before the fork point."""
        earlier = islice(self._records, self.lines)
        return any(isinstance(each, StepFinished) and each.result == value for each in earlier)

    def advice(self, place: str) -> str:
        return f"saage fork {self.first.id} {shlex.quote(place)}"

    def ledger(self, fork: RunFolder, created: RunCreated, settings: Settings) -> Iterator[bytes]:
        """Yield the fork's first lines, and copy the logs that they refer to.

        Each record keeps its line number, because large values and snapshots refer to lines.
        """
        history, codec, unmasked = History(), Codec(fork.logs), Masker({})
        move = _Move(self.first, fork, self.before.opened.settings.workspace, settings.workspace)
        for record in self._inherited(created, settings):
            line = codec.encode(record)
            if isinstance(record, (Effect, StepFinished)):
                line = move.line(line)
            if isinstance(record := codec.decode(line), StepFinished):
                line = codec.encode(history.versions.shortened(record, unmasked, codec))
            history.apply(codec.decode(line))
            yield line

    def _inherited(self, created: RunCreated, settings: Settings) -> Iterator[Record]:
        at, clock = self.before.at, self.before.clock
        for line, record in enumerate(self._records[: self.lines], 1):
            match record:
                case RunCreated():
                    record = created
                case RunOpened():
                    record = replace(record, settings=settings, hourly_usd=0.0)
                case RunEnded():
                    record = replace(record, usage=Usage())
                case StepStarted(path=paths.ROOT):
                    record = replace(record, clock=clock)  # a budget counts the fork's own time
                case StepFinished():
                    record = whole(record) if isinstance(record, LargeRecord) else record
                    result = record.result if record.result_of is None else UNSET
                    record = replace(record, result=result)
                case Effect() if self._is_void(record, line):
                    record = _abandoned(record, record.at, record.clock)
                case Effect():
                    record = replace(record, usage=None)  # the first run paid for it
            yield record
        yield from (_abandoned(intent, at, clock) for intent in self.before.intents.values())
        # A fan-out of worktrees began from a commit that only the first run has.
        reopened = tuple(
            path
            for path, state in self._open.items()
            if _has(state, "snapshot") and not paths.within_any(path, self.restarted)
        )
        if self.restarted or reopened:
            since = self.lines + 1
            yield Retired(at=at, clock=clock, steps=self.restarted, reopened=reopened, since=since)

    def _is_void(self, effect: Effect, line: int) -> bool:
        if effect.step not in self._open or line < self._open[effect.step].line:
            return False
        if paths.within(effect.part, "protect"):  # redone if the original's copies are deleted
            return not self.first.protected.exists()
        call = effect.path.rpartition("/")[0]
        return effect.kind == effect_kinds.COMMAND and self.is_done_again(call, line)

    def _first_step_in(self, place: str) -> str:
        return next(path for path in self.whole.steps if paths.within(path, place))

    def _lines_before(self) -> int:
        began = self.whole.steps[self.step].line
        if self.place == self.step:
            return began - 1
        for line, record in enumerate(self._records[began:], began):
            if isinstance(record, EffectRecord) and paths.within(record.path, self.place):
                return line
        raise UsageError(
            f"run {self.first.id} never reached {self.place}.",
            cli=f" To see its turns: saage logs {self.first.id} {shlex.quote(self.step)}",
        )

    def _refuse_unforkable(self) -> None:
        for path in paths.enclosing(self.place):
            if path in self._open and _cannot_be_forked(state := self._open[path]):
                why = "an agent program keeps its own conversation"
                if not _has(state, "uses"):
                    why = f"the worktrees of {path} have no snapshots"
                raise UsageError(
                    f"a fork cannot start at {self.place}, because {why}. Fork at the whole step: ",
                    cli=self.advice(path),
                    web=path,
                )
        finished = self.whole.steps[self.step].finished
        failure = finished.failure if finished and self.place != self.step else None
        if failure and failure.kind == "protected":
            raise UsageError(
                f"{self.step} changed protected files, and an earlier turn may have done it. "
                "Fork at the whole step: ",
                cli=self.advice(self.step),
                web=self.step,
            )


def can_start_at(history: History, place: str) -> bool:
    """Whether nothing around the place is a climb or a worktree. This reads no ledger."""
    outers = filter(None, map(history.steps.get, paths.enclosing(place)))
    return not any(map(_cannot_be_forked, outers))


def _cannot_be_forked(state: StepState) -> bool:
    is_one_act = state.started.type in ("command", "commit", "hill_climb")
    return is_one_act or _has(state, "worktree") or _has(state, "uses")


def _has(state: StepState, kind: str) -> bool:
    return any(effect.kind == kind for _, effect in state.effects.values())


def _cost_of(effect: Effect) -> Usage:
    if effect.usage is None and effect.kind in effect_kinds.REPLIES:
        return effect_kinds.MODEL.read(effect).usage  # the first run is itself a fork
    return effect.usage or Usage()


def _abandoned(record: EffectRecord, at: float, clock: float) -> Abandoned:
    return Abandoned(at=at, clock=clock, step=record.step, part=record.part)


class _Move:
    """Rewrites paths into the original run's workspace, to keep the fork's steps out of it."""

    def __init__(self, first: RunFolder, fork: RunFolder, old: str, new: str) -> None:
        self._first, self._fork = first, fork
        whole_path = rb"(?:(?<![\w./~-])|(?<=\\[nt]))%b(?![\w-]|\.\w)" % re.escape(_in_json(old))
        self._moved = partial(re.compile(whole_path).sub, lambda _: _in_json(new))
        self._sizes: dict[str, int] = {}  # of the logs that are copied

    def line(self, line: bytes) -> bytes:
        return _LOG.sub(self._log, self._moved(line))

    def _log(self, found: re.Match[bytes]) -> bytes:
        name, size = found[1].decode(), int(found[2])
        source, target = self._first.logs / name, self._fork.logs / name
        if name not in self._sizes and source.is_file():
            with source.open("rb") as file:
                if size > DATA_BYTES:  # no step can read it
                    write_whole(target, read_chunks(source))
                else:
                    write_whole(target, text := self._moved(file.read(size)))
                    size = len(text)
            self._sizes[name] = size
        return b'"log":"%b","size":%d' % (found[1], self._sizes.get(name, size))


def _in_json(path: str) -> bytes:
    return json.dumps(path, ensure_ascii=False)[1:-1].encode(errors="replace")
