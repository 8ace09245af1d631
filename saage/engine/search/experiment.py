"""The stages of an experiment, each in a worktree: propose a change, score it, and verify it.

Nothing here knows which experiment is the best, or which to run next: that is policy.py.
"""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from saage.engine import climbed_skills, verdicts
from saage.engine.node import Body, Part, result_of_part
from saage.engine.outcome import Outcome, StepFailed
from saage.engine.protect import stop_leftovers
from saage.engine.scope import Scope
from saage.engine.search.access import FileAccess
from saage.engine.search.guard import Guard
from saage.engine.search.slots import EvaluationSlots
from saage.engine.search.trial import Trial
from saage.engine.search.versions import Versions
from saage.engine.store import Store
from saage.engine.worktrees.merge_target import COMMIT, MergeTarget, in_thread, once, worktree_name
from saage.errors import FailureKind
from saage.runs.effect_kinds import Kind
from saage.runs.effects import Effects
from saage.runs.output import CommandResult
from saage.runs.records import StepFinished
from saage.shell.pipefail import without_notes
from saage.spec import steps
from saage.values import as_text, head_and_tail, listed
from saage.workspace.worktree import Worktree

_SUMMARY_CHARS, _OUTPUT_CHARS, _METRIC_CHARS, _ERROR_CHARS = 20_000, 2000, 200, 4000
_FIX_PROMPT = (
    "This change is in the files, but its evaluation crashed. Fix the cause and keep the idea. "
    "This is its last chance. Begin your final answer with what the whole change is."
    "\n\nThe change: {}\n\nThe error: {}"
)
_DISCARDED = "this experiment is discarded, and the run continues"
_FIXED = "the proposer gets one chance to fix this experiment"

_SUMMARY = Kind("proposal", str)
_SAVED: Kind[list[Any]] = Kind("saved_trial", list)  # the commit, the files kept and those dropped

# Given the files' fingerprint and the path about to evaluate them: the experiment that did first.
FindTwin = Callable[[str, str], int | None]


class Setup(NamedTuple):
    """What all the experiments of a climb have in common."""

    target: MergeTarget
    propose: Body
    evaluate: Body
    verify: Body
    metric: str
    repeats: int
    protect: list[str]
    keep: Sequence[str]
    access: FileAccess


class _Discarded(Exception):
    def __init__(
        self, trial: Trial, kind: FailureKind, reason: str, trail: Sequence[StepFinished] = ()
    ) -> None:
        super().__init__(reason)
        self.trial, self.kind, self.trail = replace(trial, reason=reason), kind, trail


class Experimenter:
    """Each stage runs in its own part of the climb's step, and returns the updated trial."""

    def __init__(
        self, setup: Setup, versions: Versions, guard: Guard, slots: EvaluationSlots
    ) -> None:
        self.setup, self.versions, self.guard, self.slots = setup, versions, guard, slots

    def new_trial(self, scope: Scope, commit: str, **known: Any) -> Trial:
        return Trial(worktree_name(scope.path, scope.start_line), commit, proposal=commit, **known)

    async def score_origin(self, scope: Scope) -> Outcome:
        """The result is the baseline's trial."""
        trial = self.new_trial(scope, self.versions.origin, summary="the baseline")
        try:
            inside = replace(await self._enter(scope, trial), rejection=scope.rejection)
            trial = await self._evaluate(inside, trial, self.setup.repeats)
        except _Discarded as discarded:
            outcome = verdicts.outcome_of(scope, discarded.trail)
            if outcome.failure:
                return outcome
            outcome.causes = tuple(record.path for record in discarded.trail)
            message = f"the baseline was not scored: {discarded}"
            raise StepFailed(discarded.kind, message, outcome) from None
        return Outcome(result=trial.stored())

    async def propose(self, scope: Scope, proposer: Scope, trial: Trial, find: FindTwin) -> Trial:
        """Propose a change, and evaluate it once. `proposer` has what only the proposer gets."""
        trial = await self._propose_and_evaluate(scope, proposer, trial, find)
        if not (trial.crashed and has_agent(self.setup.propose)):
            return trial
        prefix = scope.segment("fix", 1, Part(id="", kind="fix"))
        note = _FIX_PROMPT.format(trial.summary, head_and_tail(trial.reason, _ERROR_CHARS))
        again = replace(
            proposer, prompt_notes=(*proposer.prompt_notes, note), redone=(prefix, scope.prefix)
        )

        async def fix(part: Scope) -> dict[str, Any]:
            crashed = replace(trial, reason="", crashed=False)
            return (await self._propose_and_evaluate(part, again, crashed, find)).stored()

        fixed = Trial.read(await result_of_part(replace(scope, prefix=prefix), "fix", fix))
        return fixed if fixed.scores or fixed.crashed else trial

    async def score(self, scope: Scope, trial: Trial, repeats: int, base: str = "") -> Trial:
        """Evaluate it until it has that many scores. A new worktree's HEAD is at `base`."""
        try:
            return await self._evaluate(await self._enter(scope, trial, base), trial, repeats)
        except _Discarded as discarded:
            return discarded.trial

    async def verify(self, scope: Scope, trial: Trial, base: str, note: str) -> Trial:
        """Runs in a copy, so that a test which trains a model cannot replace the `keep` files."""
        copy = replace(trial, worktree=self.new_trial(scope, base).worktree)
        inside = (await self._enter(scope, copy, base)).layered(repeat=len(trial.scores))
        if not _has_begun(scope, self.setup.verify):
            await in_thread(scope.effects, self._fill, copy, trial)
        inside = replace(inside, prompt_notes=(*scope.prompt_notes, note)).asked_for("check")
        inside.rejection = inside.rejection.instead(_DISCARDED)
        trail = await self.setup.verify.run(inside)
        trial = _with_writes(trial, inside.store)
        if not verdicts.passes(trail):
            trial = replace(
                trial, reason=f"`verify` did not pass: {verdicts.feedback(trail, trail[-1:])}"
            )
        try:
            await self._check(scope.this_try().at("verify"), inside, copy, "`verify`")
        except _Discarded as discarded:
            trial = replace(trial, reason=str(discarded))
        await scope.effects.recorder.sync()
        await in_thread(scope.effects, self.worktree(copy).close)
        return replace(trial, verified=True)

    def _fill(self, copy: Trial, trial: Trial) -> None:
        source, target = self.worktree(trial).top, self.worktree(copy)
        target.reset(trial.commit)
        for name in (name for name in trial.kept if os.path.lexists(source / name)):
            (target.top / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source / name, target.top / name, follow_symlinks=False)

    def worktree(self, trial: Trial) -> Worktree:
        return Worktree(self.setup.target.repository, trial.worktree)

    async def _enter(self, scope: Scope, trial: Trial, base: str = "") -> Scope:
        setup = self.setup
        own = replace(scope.layered(), role=None, proposes=False, evaluates=False, redone=None)
        own.restore(trial.writes, trial.inner)
        own.rejection = own.rejection.instead("").judged()  # the policy judges later scores
        inside = await setup.target.enter(
            setup.access.limited(own),
            self.worktree(trial),
            base or trial.commit,
            setup.access.links,
        )
        return self.guard.marked(inside)

    async def _propose_and_evaluate(
        self, scope: Scope, proposer: Scope, trial: Trial, find: FindTwin
    ) -> Trial:
        inside = await self._enter(scope, trial)
        own = {name: getattr(proposer, name) for name in ("prompt_notes", "tools", "redone")}
        own["rejection"] = inside.rejection.instead(_DISCARDED)
        may_fix = has_agent(self.setup.propose) and not proposer.redone
        inside.rejection = inside.rejection.instead(_FIXED if may_fix else _DISCARDED)
        try:
            trial = await self._propose(replace(inside, proposes=True, **own), trial)
            if not _has_begun(scope, self.setup.evaluate):
                trial = await self.unless_repeated(scope, trial, find)
            return trial if trial.reason else await self._evaluate(inside, trial, 1)
        except _Discarded as discarded:
            return discarded.trial

    async def unless_repeated(self, scope: Scope, trial: Trial, find: FindTwin) -> Trial:
        """Discards it if the same files have been evaluated before."""
        files = await in_thread(scope.effects, self.versions.fingerprint, trial.proposal)
        if (twin := find(files, scope.path)) is None:
            return trial
        other = f"experiment {twin}" if twin else "the baseline"
        return replace(trial, twin=twin, reason=f"it has the same files as {other}")

    async def _propose(self, scope: Scope, trial: Trial) -> Trial:
        effects, worktree = scope.latest_try("try", "proposal"), self.worktree(trial)
        if scope.try_number and not _has_begun(scope, self.setup.propose):  # after `--from`
            await in_thread(effects, worktree.reset, trial.proposal)
        trail = await self.setup.propose.run(scope)
        if self.setup.protect and effects.effect is None:
            await stop_leftovers(scope)  # what is saved must be what is compared
        commit = await once(effects, COMMIT, lambda: self.versions.clean(worktree.save()))
        trial = replace(_with_writes(trial, scope.store), commit=commit, proposal=commit)
        summary = await once(effects.at("summary"), _SUMMARY, self._summary, scope, trial)
        trial = replace(trial, summary=summary)
        await self._check(effects, scope, trial, "the proposal", trail)
        if failure := _failure(trail):
            raise _Discarded(trial, "exit", f"the proposal {failure}", trail)
        if await in_thread(effects, worktree.repository.is_same, commit, trial.start):
            but = "" if worktree.state.saved == commit else " except the evaluation's own outputs"
            raise _Discarded(trial, "expression", f"it changed nothing{but}")
        if objection := await climbed_skills.objection(scope, trial.start, commit):
            raise _Discarded(trial, "protected", objection)
        return trial

    async def _evaluate(self, scope: Scope, trial: Trial, repeats: int) -> Trial:
        setup, worktree = self.setup, self.worktree(trial)
        scope = replace(scope, strict=True, judged=True, evaluates=True)
        for repeat in range(len(trial.scores) + 1, repeats + 1):
            own = scope
            if repeat > 1:
                own = replace(
                    scope, prefix=scope.segment("repeat", repeat, setup.evaluate.steps[0])
                )
            has_begun, is_first = _has_begun(own, setup.evaluate), repeat == 1 and not trial.parents
            inputs = await in_thread(scope.effects, self.versions.inputs, trial)
            async with self.slots.held(own, has_begun=has_begun, is_first=is_first) as own:
                if not has_begun:  # or it could score files that an earlier step left behind
                    await in_thread(scope.effects, worktree.reset, inputs)
                trial = await self._evaluate_once(own, trial, repeat)
            effects = scope.this_try().at(f"evaluation[{repeat}]")
            commit, kept, dropped = await once(effects, _SAVED, self._save, worktree, inputs)
            trial = replace(trial, commit=commit, kept=kept, dropped=dropped)
        return trial

    async def _evaluate_once(self, scope: Scope, trial: Trial, repeat: int) -> Trial:
        setup, store = self.setup, _store_for_repeat(scope.store, self.setup.metric, repeat)
        trail = await setup.evaluate.run(replace(scope, store=store))
        ran = [record for record in trail if record.status != "skipped"]
        output = "\n".join(filter(None, (printed(r, _OUTPUT_CHARS) for r in ran)))
        trial = replace(trial, evaluated=[r.path for r in ran], output=output[-_OUTPUT_CHARS:])
        effects = scope.this_try().at(f"evaluation[{repeat}]")
        await self._check(effects, scope, trial, "the evaluation", trail)
        if failure := _failure(trail):
            raise _Discarded(
                replace(trial, crashed=True), "exit", f"the evaluation {failure}", trail
            )
        if is_number(score := store.names.get(setup.metric)):
            trial = replace(_with_writes(trial, store), scores=[*trial.scores, score])
            writes = {**trial.writes, setup.metric: trial.score(setup.repeats)}
            trial = replace(trial, writes=writes, metrics=_metrics(trial, store, setup.metric))
        if against := [record for record in trail if record.verdict == "fail"]:
            reason = f"the evaluation's verdict was fail: {verdicts.feedback(against, ())}"
            raise _Discarded(trial, "exit", reason, against)
        if not is_number(score):
            found = f"is {str(score)[:80]}" if setup.metric in store.names else "was not set"
            reason = f"{setup.metric} {found}, and a score must be a finite number"
            raise _Discarded(replace(trial, crashed=True), "no_match", reason, trail)
        return trial

    async def _check(
        self,
        effects: Effects,
        scope: Scope,
        trial: Trial,
        what: str,
        trail: Sequence[StepFinished] = (),
    ) -> None:
        if changed := await self.guard.check(effects, scope, self.worktree(trial)):
            reason = f"{what} changed protected files: {listed(changed)}"
            raise _Discarded(trial, "protected", reason, [r for r in trail if not r.stops])
        if reason := await self.setup.access.objection(effects, self.worktree(trial)):
            raise _Discarded(trial, "protected", reason, [r for r in trail if not r.stops])

    def _save(self, worktree: Worktree, inputs: str) -> list[Any]:
        only = None if self.versions.evaluation_edits else worktree.files_of(inputs)
        return [worktree.save(only), *worktree.leftovers(self.setup.keep)]

    def _summary(self, scope: Scope, trial: Trial) -> str:
        """The proposer's answer, or else the files that it changed."""
        runs = ((record, scope.started(record.path)) for record in scope.store.latest.values())
        agents = [(run, start.clock) for run, start in runs if start and start.type == "agent"]
        # A critic gives a verdict; the proposer is the last one that gave none.
        for record, _ in sorted(agents, key=lambda a: (a[0].verdict is not None, -a[1])):
            if record.path.startswith(scope.prefix) and (text := _answer_text(record.result)):
                return head_and_tail(text, _SUMMARY_CHARS)
        changed = self.versions.repository.git.changes(trial.start, trial.commit)
        return f"changed {listed(changed)}" if changed else ""


def has_agent(body: Body) -> bool:
    return any(step.type in ("agent", "flow") for step in steps.walk(body.steps))  # type: ignore[arg-type]


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and math.isfinite(value)


def printed(record: StepFinished, limit: int) -> str:
    """The end of a step's output or answer."""
    if isinstance(result := record.result, CommandResult):
        stderr = without_notes(result.output.stderr.tail(result.logs, limit // 2)).strip()
        stdout = result.output.stdout.tail(result.logs, limit - len(stderr)).strip()
        return "\n".join(filter(None, (stderr, stdout)))
    return "" if result is None or result is UNSET else as_text(result)[-limit:].strip()


def _has_begun(scope: Scope, body: Body) -> bool:
    """Whether these steps started before a resume, so that their files are still in use."""
    return any(scope.started(f"{scope.prefix}/{step.id}") for step in body.steps)


def _failure(trail: Sequence[StepFinished]) -> str:
    failure = trail[-1].failure if trail[-1].stops else None
    return f"failed as {failure.kind}: {failure.message}" if failure else ""


def _with_writes(trial: Trial, store: Store) -> Trial:
    inner = {**trial.inner, **{id_: run.path for id_, run in store.latest.items()}}
    return replace(trial, writes={**trial.writes, **store.names}, inner=inner)


def _metrics(trial: Trial, store: Store, metric: str) -> dict[str, list[Any]]:
    """The trial's metrics, plus the numbers and short texts that its latest repeat set."""
    new = {
        name: value
        for name, value in store.names.items()
        if is_number(value) or (isinstance(value, str) and len(value) <= _METRIC_CHARS)
    }
    earlier = [None] * (len(trial.scores) - 1)
    names: Iterable[str] = dict.fromkeys((*trial.metrics, *new))
    return {n: [*trial.metrics.get(n, earlier), new.get(n)] for n in names if n != metric}


def _store_for_repeat(store: Store, metric: str, repeat: int) -> Store:
    seen = Store(provided={**store.provided, "repeat": repeat})
    for layer in reversed(list(store.layers())):
        seen.absorb(layer)
    seen.names.pop(metric, None)
    return Store(seen)


def _answer_text(result: Any) -> str:
    if isinstance(result, dict):
        texts = [value for value in result.values() if isinstance(value, str)]
        result = "\n".join(sorted(texts, key=lambda text: text != result.get("summary")))
    return result.strip() if isinstance(result, str) else ""
