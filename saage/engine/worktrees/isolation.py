"""`worktree` on a step: run it on a copy of the workspace, then verify and merge its changes."""

from __future__ import annotations

from itertools import chain, count
from typing import Any, cast

from msgspec import Struct, field
from msgspec.structs import replace

from saage.engine import verdicts
from saage.engine.node import Body, Hydrate, StepNode, run_part
from saage.engine.outcome import Outcome, StepFailed, failed, kept_on_failure
from saage.engine.scope import Scope
from saage.engine.worktrees.merge_target import (
    PUBLISHED,
    Merge,
    MergeTarget,
    conflict_message,
    in_thread,
    notice_once,
    once,
    report_dropped,
    report_left_out,
    wait_while,
    worktree_name,
)
from saage.errors import StepError
from saage.runs.effect_kinds import Kind
from saage.runs.effects import Effects, TimeUp
from saage.runs.records import Failure, StepFinished
from saage.spec import steps
from saage.values import listed
from saage.workspace.publish import Published, location_of, publish
from saage.workspace.worktree import Worktree


class Attempt(Struct, frozen=True):
    """The step's first run or one of its reworks. Each has its own worktree."""

    name: str  # of its worktree
    base: str
    try_number: int = field(name="reopenings")
    feedback: str


class Saved(Struct, frozen=True, omit_defaults=True):
    base: str
    commit: str
    kept: list[str]
    dropped: list[str]
    clashes: tuple[str, ...] = ()
    restored: tuple[str, ...] = ()


ATTEMPT, _SAVED = Kind("worktree", Attempt), Kind("saved", Saved)
_CAUGHT_UP = Kind("caught_up", bool)
_UNFINISHED: Kind[list[str]] = Kind("unfinished", list)  # a failed step's base and last commit
_REFUSED = Kind("refused", int)  # the try whose allowance the attempt used
_VERIFY_PLACE: Kind[list[str]] = Kind("verify_place", list)  # its prefix and its worktree's name


class _Refused(Exception):
    """An attempt cannot be merged, because of a conflict or a failed `verify`."""

    def __init__(self, message: str, feedback: str = "", failure: Failure | None = None) -> None:
        super().__init__(message)
        self.feedback, self.failure = feedback or message, failure


class MergeQueue:
    """`for_each` with `worktree`.

    Items start from one snapshot and merge in order, so the result does not depend on timing.
    """

    def __init__(
        self, item: StepNode[Any, Any], hydrate: Hydrate, base: str | None, links: dict[str, str]
    ) -> None:
        self.base, self.links = base, links
        self._node = Isolated(item, hydrate, self)
        self._running: dict[str, None] = {}  # paths, in the order that they began
        self._stops: list[BaseException] = []

    @classmethod
    async def of(
        cls, scope: Scope, item: StepNode[Any, Any], hydrate: Hydrate, at_once: int
    ) -> MergeQueue:
        target = await MergeTarget.of(scope)
        links = target.links(scope, item.step.worktree.link)
        if at_once == 1:  # one at a time, each starts from what the last one left
            return cls(item, hydrate, None, links)
        return cls(item, hydrate, await target.snapshot(scope.this_try("base"), links), links)

    async def run_in(self, scope: Scope) -> StepFinished:
        self._running[scope.prefix] = None
        try:
            record = await self._node.run_in(scope)
        except BaseException as stop:
            self._stops.append(stop)  # it keeps its place, for when the run is resumed
            raise
        del self._running[scope.prefix]
        return record

    async def wait_for_earlier_items(self, scope: Scope) -> None:
        def is_behind() -> bool:
            return next(iter(self._running)) != scope.prefix

        await wait_while(scope, lambda: is_behind() and not self._stops)
        if is_behind():
            raise self._stops[0]


class Isolated(StepNode[steps.BaseStep, int]):
    """Replaces the node that it wraps, so that the step has the same path as without a worktree."""

    makes_worktree = True

    def __init__(
        self, inner: StepNode[Any, Any], hydrate: Hydrate, queue: MergeQueue | None = None
    ) -> None:
        super().__init__(inner.step, hydrate)
        self.inner, self.queue, self.concurrent = inner, queue, inner.concurrent
        self.never_tolerated = inner.never_tolerated
        self.options = options = cast(steps.Worktree, inner.step.worktree)
        if isinstance(climb := inner.step, steps.HillClimb):
            # The climb's worktrees are made from this one, so it needs their links and kept files.
            self.options = replace(
                options, link=options.link + climb.link, keep=options.keep + climb.keep
            )
        self.verify = Body(self.options.verify, hydrate) if self.options.verify else None
        self._to_close: dict[str, Worktree] = {}  # by the path of the visit

    def render(self, scope: Scope) -> int:
        return scope.count("rework", self.options.rework)

    async def perform(self, scope: Scope, reworks: int) -> Outcome:
        visit = _Visit(self, scope, await MergeTarget.of(scope))
        try:
            outcome = await visit.run(reworks)
        except StepError as error:
            outcome = failed(scope.path, error)
        except TimeUp:
            await visit.save_on_ref()
            raise
        finally:
            if visit.worktree is not None:
                self._to_close[scope.path] = visit.worktree
        if failure := outcome.failure:
            outcome.failure = replace(failure, message=failure.message + await visit.save_on_ref())
        return outcome

    async def exec_async(self, visit: Any) -> StepFinished:
        """Close the worktree once the step's record is durable: until then a resume needs it."""
        record = await super().exec_async(visit)
        if worktree := self._to_close.pop(record.path, None):
            effects = visit.scope.effects
            await effects.recorder.sync()
            await in_thread(effects, worktree.suspend if record.failure else worktree.close)
        return record


class _Visit:
    def __init__(self, node: Isolated, scope: Scope, target: MergeTarget) -> None:
        self._keep = scope.texts(node.options.keep)
        scope = replace(scope, keep=(*scope.keep, *self._keep))
        self._node, self._scope, self._target = node, scope, target
        self._links = node.queue.links if node.queue else target.links(scope, node.options.link)
        self._common_base = node.queue.base if node.queue else None
        self._attempts: list[Attempt] = []
        self._rejection = scope.rejection  # of a gate in the latest attempt's `verify`
        self.worktree: Worktree | None = None
        while known := self._at(len(self._attempts) + 1).recorded(ATTEMPT):
            self._attempts.append(known)

    async def run(self, reworks: int) -> Outcome:
        scope = self._scope
        if not self._attempts:
            await self._begin("", self._common_base)
        outcome = await self._work(worktree := await self._prepare())
        while outcome.failure is None and self._node.options.merge:
            with kept_on_failure(scope.path, outcome):
                left = scope.allowance(1 + reworks, of=_REFUSED).cap - len(self._attempts)
                self._rejection = scope.rejection.in_verify(scope.step_id, left)
                try:
                    await self._merge(worktree)
                    break
                except _Refused as error:
                    refusal = error
                scope.spend(_REFUSED, on=self._at(len(self._attempts)))
                if left <= 0:
                    failure = refusal.failure or Failure("conflict", scope.path, str(refusal))
                    outcome = failed(scope.path, StepFailed("conflict", "", outcome))
                    return replace(outcome, failure=failure, feedback=refusal.feedback)
                await self._begin(refusal.feedback, None)
                await in_thread(scope.effects, worktree.close)
                scope.store.names.clear()
                scope.store.latest.clear()
                outcome = await self._work(worktree := await self._prepare())
        return outcome

    async def save_on_ref(self) -> str:
        """Keep a failed step's changes; returns a line that says where."""
        if (worktree := self.worktree) is None or not self._node.options.merge:
            return ""
        ref = f"refs/saage/{self._scope.run.run_id}/{worktree.name}"

        def keep() -> Published:
            commit, base = worktree.save_work().whole, worktree.state.base
            if not worktree.repository.git.changes(base, commit):
                return Published("", "")
            message = f"What {self._scope.path} had done when it failed"
            return publish(worktree, base, commit, ref, message, effects.recorder.masker)

        # Not `once`: if an enclosing step timed out, this try continues and changes more files.
        effects = self._now().at("ref")
        published = effects.record(PUBLISHED, await in_thread(effects, keep))
        if not published.commit:
            return ""
        self._scope.effects.at("unfinished").record(
            _UNFINISHED, [worktree.state.base, published.source]
        )
        line = f"its changes are kept on {location_of(worktree.repository, published)}"
        notice_once(effects.at("told"), f"{self._scope.path}: {line}")
        report_left_out(effects, published)
        return f"\n({line})"

    def _at(self, attempt: int) -> Effects:
        return self._scope.effects.at(f"attempt[{attempt}]")

    def _now(self) -> Effects:
        """Where the latest attempt records the effects that each try repeats."""
        return self._scope.this_try(f"attempt[{len(self._attempts)}]/try")

    async def _begin(self, feedback: str, base: str | None) -> None:
        scope, effects = self._scope, self._at(len(self._attempts) + 1)
        base = base or await self._target.snapshot(effects.at("base"), self._links)
        name = worktree_name(scope.path, scope.last_line)
        attempt = Attempt(name, base, scope.try_number, feedback)
        self._attempts.append(effects.record(ATTEMPT, attempt))

    async def _prepare(self) -> Worktree:
        """The latest attempt's worktree, with the user's edits since it failed."""
        attempt, now = self._attempts[-1], self._now()
        worktree = Worktree(self._target.repository, attempt.name)
        await in_thread(now, worktree.create, attempt.base, self._links)
        if len(self._attempts) == 1 and (edits := self._unfinished_edits()):
            await once(self._at(1).at("carried"), _CAUGHT_UP, worktree.take_over, *edits)
        if self._at(len(self._attempts)).is_from_earlier_try:
            base = self._common_base or await self._target.snapshot(now.at("base"), self._links)
            await once(now.at("caught_up"), _CAUGHT_UP, worktree.catch_up, base)
        return worktree

    def _unfinished_edits(self) -> list[str] | None:
        """An agent that a `retry_loop` continues after a failure needs the edits that it made."""
        scope, step = self._scope, self._node.inner.step
        if not isinstance(step, steps.Agent) or step.fresh:
            return None
        earlier = scope.previous_attempt()
        place = scope.effects.of_earlier_step(earlier.path) if earlier and earlier.failure else None
        if not place:
            return None
        with place.read_back():
            return place.at("unfinished").recorded(_UNFINISHED)

    async def _work(self, worktree: Worktree) -> Outcome:
        scope, inner, attempt = self._scope, self._node.inner, self._attempts[-1]
        inside = await self._target.enter(scope, worktree, attempt.base, self._links)
        self.worktree = worktree

        async def work(scope: Scope) -> Outcome:
            return await inner.perform(scope, inner.render(scope))

        reworks = len(self._attempts) - 1
        if reworks == 0:
            return await work(inside)
        note = (
            "This step was done once, but could not be merged. Do it again, on the files as they "
            f"are now. The merge failed for this reason:\n\n{attempt.feedback}"
        )
        prefix = scope.segment("rework", reworks, inner.step, self._node.options.verify)
        again = replace(inside, prefix=prefix, prompt_notes=(*scope.prompt_notes, note))
        record = await run_part(again, inner.step.type, work, id=inner.step.id)
        outcome = verdicts.outcome_of(scope, [record])
        outcome.metrics = {**record.metrics, "reworks": reworks}
        return outcome

    async def _merge(self, worktree: Worktree) -> None:
        scope, target, now = self._scope, self._target, self._now()
        saved = await once(now.at("saved"), _SAVED, self._save, worktree)
        if saved.clashes:
            raise _Refused(
                "it checked out older versions of files and edited them, which conflicts with "
                f"the workspace's versions: {listed(saved.clashes)}"
            )
        if saved.restored:
            text = "its git commands reverted files to older versions, which are not merged"
            notice_once(now.at("restored"), f"{scope.path}: {text}: {listed(saved.restored)}")
        if saved.commit != saved.base or saved.kept or self._node.verify:
            if self._node.queue:
                await self._node.queue.wait_for_earlier_items(scope)
            change = saved.base, saved.commit
            async with target.lock(scope):
                conflicts = await target.merge(
                    scope, now, change, self._links, worktree.top, saved.kept, self._verify
                )
            if conflicts:
                raise _Refused(conflict_message(conflicts))
            await in_thread(now, worktree.update_state, base=saved.commit, saved=saved.commit)
        report_dropped(now, saved.dropped)

    def _save(self, worktree: Worktree) -> Saved:
        work = worktree.save_work()
        kept, dropped = worktree.leftovers(self._keep)
        return Saved(worktree.state.base, work.commit, kept, dropped, work.clashes, work.restored)

    async def _verify(self, effects: Effects, merged: Merge) -> None:
        scope, body = self._scope, self._node.verify
        if body is None:
            return
        checks = self._node.options.verify
        later = (scope.segment("merge", number, checks[0], checks) for number in count(2))
        # Each `verify` needs paths of its own, and a sub-flow's steps may have the same ids.
        free = next(
            prefix
            for prefix in chain([scope.prefix], later)
            if not any(scope.started(f"{prefix}/{check.id}") for check in checks)
        )
        name = worktree_name(f"{scope.prefix}/verify", scope.last_line)
        prefix, name = effects.at("verify").remember(_VERIFY_PLACE, [free, name])
        worktree = Worktree(self._target.repository, name, since=merged.old)
        checking = replace(scope.layered(), prefix=prefix).asked_for("check")
        checking.rejection = self._rejection
        trail = await body.run(
            await self._target.enter(checking, worktree, merged.new, self._links)
        )
        scope.store.absorb(checking.store)
        await in_thread(effects, worktree.close)
        if not verdicts.passes(trail):
            feedback = verdicts.feedback(trail, trail[-1:])
            raise _Refused(
                f"`verify` did not pass on the merged result:\n{feedback[-1500:]}",
                f"The merged result did not pass:\n{feedback}",
                trail[-1].failure,
            )
