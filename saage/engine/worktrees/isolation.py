"""`worktree` on a step: run it on a copy of the workspace, then merge, verify and land."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from typing import Any, NamedTuple, cast

from msgspec import UNSET, Struct
from msgspec.structs import replace

from saage.engine import verdicts
from saage.engine.discard import retire
from saage.engine.node import Body, Hydrate, StepNode, fail
from saage.engine.parts import run_part
from saage.engine.scope import Scope
from saage.engine.worktrees.site import (
    Merge,
    Site,
    in_thread,
    once,
    tell,
    tell_dropped,
    worktree_name,
)
from saage.errors import StepError
from saage.runs.effects import Effects, TimeUp
from saage.runs.narration import listed
from saage.runs.records import Failure, Retired, StepFinished
from saage.spec import steps
from saage.workspace.worktree import Published, Worktree, publish, whereabouts

MERGES = 3  # how often to merge again because the files changed in between


class Queue(NamedTuple):
    """How an item of a fan-out stands to the others."""

    base: str | None  # the snapshot that all start from
    links: dict[str, str]
    wait: Callable[[Scope], Awaitable[None]]  # for the earlier items, which merge first


class Attempt(Struct, frozen=True):
    name: str  # of its worktree
    base: str
    reopenings: int  # of the step, when this began
    feedback: str


class Saved(Struct, frozen=True):
    base: str
    commit: str
    kept: list[str]
    dropped: list[str]


class Setback(NamedTuple):
    failure: Failure
    feedback: str


class Isolated(StepNode[steps.BaseStep, int]):
    """Stands in the place of the node that it wraps, so that a first attempt adds no path."""

    def __init__(
        self, inner: StepNode[Any, Any], hydrate: Hydrate, queue: Queue | None = None
    ) -> None:
        super().__init__(inner.step, hydrate)
        self.inner, self.queue, self.concurrent = inner, queue, inner.concurrent
        self.firm = inner.firm  # type: ignore[misc]
        self.options = options = cast(steps.Worktree, inner.step.worktree)
        if isinstance(climb := inner.step, steps.HillClimb):  # its own must reach through this one
            self.options = replace(
                options, link=options.link + climb.link, keep=options.keep + climb.keep
            )
        self.verify = Body(self.options.verify, hydrate) if self.options.verify else None
        self._to_close: dict[str, Worktree] = {}  # by the path of the visit

    def render(self, scope: Scope) -> int:
        return scope.count("rework", self.options.rework)

    async def perform(self, scope: Scope, reworks: int) -> None:
        visit = _Visit(self, scope, await Site.of(scope))
        try:
            await visit.run(reworks)
        except (StepError, TimeUp):
            await visit.leave_on_ref()
            raise
        finally:
            if visit.worktree is not None:
                self._to_close[scope.effects.step] = visit.worktree
        if failure := scope.outcome.failure:
            message = failure.message + await visit.leave_on_ref()
            scope.outcome.failure = replace(failure, message=message)

    async def exec_async(self, visit: Any) -> StepFinished:
        """The worktree outlasts the step's record, since a replay up to there may look at it."""
        record = await super().exec_async(visit)
        if worktree := self._to_close.pop(record.path, None):
            effects = visit.scope.effects
            await effects.recorder.sync()
            await in_thread(effects, worktree.put_away if record.failure else worktree.close)
        return record


class _Visit:
    def __init__(self, node: Isolated, scope: Scope, site: Site) -> None:
        self._keep = scope.texts(node.options.keep)
        scope = replace(scope, keep=(*scope.keep, *self._keep))
        self._node, self._scope, self._site = node, scope, site
        self._links = node.queue.links if node.queue else site.links(scope, node.options.link)
        self._reopenings = scope.state.reopenings
        self._common_base = node.queue.base if node.queue else None
        self._attempts: list[Attempt] = []
        self.worktree: Worktree | None = None
        while known := self._at(len(self._attempts) + 1).recorded(Attempt):
            self._attempts.append(known)

    async def run(self, reworks: int) -> None:
        scope = self._scope
        if not self._attempts:
            if any(not part.startswith("attempt[") for part in scope.state.effects):
                # --force left turns on record whose worktree is not, so their edits are gone.
                started = scope.state.started
                await retire(scope.effects.recorder, Retired(steps=(started.path,)))
                scope.effects.recorder.append(started)
            await self._begin("", self._common_base)
        while True:
            worktree = await self._work()
            if scope.outcome.failure or not (setback := await self._deliver(worktree)):
                return
            # A resume gives a fresh allowance, of which work that was refused before uses none.
            refused = (
                self._at(len(self._attempts)).at("refused").remember("refused", self._reopenings)
            )
            is_fresh = [attempt.reopenings == self._reopenings for attempt in self._attempts]
            if sum(is_fresh) + (not is_fresh[-1] and refused == self._reopenings) > reworks:
                fail(scope, "conflict", "")
                scope.outcome.failure, scope.outcome.feedback = setback
                return
            await self._begin(setback.feedback, None)
            await in_thread(scope.effects, worktree.close)
            scope.store.names.clear()
            scope.store.latest.clear()

    async def leave_on_ref(self) -> str:
        """Keep a failed step's changes; returns a line that says where."""
        if (worktree := self.worktree) is None:
            return ""
        ref = f"refs/saage/{self._scope.history.created.run_id}/{worktree.name}"

        def keep() -> Published:
            commit, base = worktree.save(), worktree.state.base
            message = f"What {self._scope.effects.step} had done when it failed"
            return (
                Published("", "")
                if commit == base
                else publish(worktree, base, commit, ref, message)
            )

        # Not `once`: after the timeout of a step round it, the same try goes on and does more.
        effects = self._now().at("ref")
        published = effects.record("ref", await in_thread(effects, keep))
        if not published.commit:
            return ""
        line = f"its changes are kept on {whereabouts(worktree.repository, published)}"
        tell(effects.at("told"), f"{self._scope.effects.step}: {line}")
        return f"\n({line})"

    def _at(self, attempt: int) -> Effects:
        return self._scope.effects.at(f"attempt[{attempt}]")

    def _now(self) -> Effects:
        """For what the latest attempt does anew each time that the step is reopened."""
        return self._at(len(self._attempts)).at(f"try[{self._reopenings}]")

    async def _begin(self, feedback: str, base: str | None) -> None:
        effects = self._at(len(self._attempts) + 1)
        base = base or await self._site.snapshot(effects.at("base"), self._links)
        name = worktree_name(effects.step, self._scope.history.lines)
        attempt = Attempt(name, base, self._reopenings, feedback)
        self._attempts.append(effects.record("worktree", attempt))

    async def _work(self) -> Worktree:
        scope, site, inner = self._scope, self._site, self._node.inner
        attempt, now = self._attempts[-1], self._now()
        worktree = Worktree(site.repository, attempt.name)
        await in_thread(now, partial(worktree.create, attempt.base, self._links))
        if attempt.reopenings != self._reopenings:  # the user may have mended something
            base = self._common_base or await site.snapshot(now.at("base"), self._links)
            await once(now.at("caught_up"), "worktree", bool, partial(worktree.catch_up, base))
        inside = await site.enter(scope, worktree, attempt.base, self._links)
        self.worktree = worktree

        async def work(scope: Scope) -> None:
            await inner.perform(scope, inner.render(scope))

        if len(self._attempts) == 1:
            await work(inside)
            return worktree
        briefing = (
            "This step was done once, but could not be merged. Do it again, on the files as they "
            f"are now. What stood in the way:\n\n{attempt.feedback}"
        )
        prefix = f"{scope.prefix}/rework[{len(self._attempts) - 1}]"
        again = replace(inside, prefix=prefix, briefing=(*scope.briefing, briefing))
        record = await run_part(again, inner.step.type, work, id=inner.step.id)
        verdicts.conclude(scope, [record])
        scope.outcome.result, scope.outcome.receipts = UNSET, ()
        scope.outcome.metrics = {**record.metrics, "reworks": len(self._attempts) - 1}
        return worktree

    async def _deliver(self, worktree: Worktree) -> Setback | None:
        scope, site, now = self._scope, self._site, self._now()
        saved = await once(now.at("saved"), "commit", Saved, partial(self._save, worktree))
        if saved.commit != saved.base or saved.kept or self._node.verify:
            if self._node.queue:
                await self._node.queue.wait(scope)
            async with site.turn(scope):
                if setback := await self._merge(worktree, saved):
                    return setback
            await in_thread(now, partial(worktree.note, base=saved.commit))
        tell_dropped(now, saved.dropped)
        return None

    def _save(self, worktree: Worktree) -> Saved:
        commit = worktree.save()
        return Saved(worktree.state.base, commit, *worktree.leftovers(self._keep))

    async def _merge(self, worktree: Worktree, saved: Saved) -> Setback | None:
        for number in range(1, MERGES + 1):
            effects = self._now().at(f"merge[{number}]")
            merged = await self._site.merge(effects, saved.base, saved.commit, self._links)
            if conflicts := merged.conflicts:
                break
            if setback := await self._verify(effects, merged):
                return setback
            conflicts = await self._site.land(
                effects.at("landing"), merged, worktree.top, saved.kept
            )
            if not conflicts:
                return None
        message = conflict_message(conflicts)
        return Setback(Failure("conflict", self._scope.effects.step, message), message)

    async def _verify(self, effects: Effects, merged: Merge) -> Setback | None:
        scope, body = self._scope, self._node.verify
        if body is None:
            return None
        first = self._node.options.verify[0].id
        prefixes = (scope.prefix + f"/merge[{n}]" * (n > 1) for n in count(1))
        free = next(prefix for prefix in prefixes if f"{prefix}/{first}" not in scope.history.steps)
        name = worktree_name(f"{scope.prefix}/verify", scope.history.lines)
        prefix, name = effects.at("verify").remember("worktree", [free, name])
        worktree = Worktree(self._site.repository, name)
        checking = replace(scope.layered(), prefix=prefix).asked_for("check")
        trail = await body.run(await self._site.enter(checking, worktree, merged.new, self._links))
        scope.store.absorb(checking.store)
        await in_thread(effects, worktree.close)
        if verdicts.passes(trail):
            return None
        feedback = verdicts.feedback(trail, trail[-1:])
        message = f"`verify` did not pass on the merged result:\n{feedback[-1500:]}"
        own = Failure("conflict", scope.effects.step, message)
        return Setback(trail[-1].failure or own, f"The merged result did not pass:\n{feedback}")


def conflict_message(paths: list[str]) -> str:
    return f"its changes conflict with what is now in the workspace: {listed(tuple(paths))}"
