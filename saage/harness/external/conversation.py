"""A step's conversation with a program: as many starts as it takes to get a usable answer."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count

import msgspec

from saage.config import ProviderSpec
from saage.errors import Halt
from saage.harness.external.base import Files, Job, Limits, program, python_command
from saage.harness.external.launch import Launch, Outcome
from saage.harness.loop import Brief, Ending, Opening
from saage.providers.prices import Listing, cost_of
from saage.runs import paths
from saage.runs.effects import Effects
from saage.runs.messages import Usage, UserMessage
from saage.runs.reservations import Tariff
from saage.shell import commands

_CARRY_ON = (
    "You were interrupted. Carry on with your task from where you were; a tool call that has no "
    "result may have done all, some or none of its work."
)
_BEGUN = (
    "You have already worked on this task, but that conversation is lost. Look at what is done, "
    "and do not do it again."
)


@dataclass(frozen=True, kw_only=True)
class Commission(Brief):
    spec: ProviderSpec
    command: tuple[str, ...]
    limits: Limits


async def converse(effects: Effects, commission: Commission) -> Ending:
    opening = effects.at("opening").remember("opening", commission.opening)
    talk = _Talk(effects, commission, opening)
    for number in count(1):
        here = effects.at(f"{paths.PROGRAM}{number}]")
        outcome = here.recorded(Outcome)
        if outcome is None:
            outcome = await talk.start(here)
            if outcome.how == "fault":  # only when it is news; a resume goes on past it
                message = f"{commission.spec.type} failed: {outcome.message}"
                raise effects.halt(Halt("provider", message))
        if talk.is_over_after(outcome):
            break
    return talk.ending


class _Talk:
    def __init__(self, effects: Effects, commission: Commission, opening: Opening) -> None:
        self._effects, self._commission, self._opening = effects, commission, opening
        self._program = program(commission.spec.type)
        self.ending = Ending()
        self._session: str | None = None
        self._spent = Usage()  # in that session
        self._turns = self._steps = 0
        self._asked = opening.task  # the latest question, which is still to be answered
        self._has_heard = False  # whether the session shows work on that question

    async def start(self, here: Effects) -> Outcome:
        launch = Launch(self._effects, here, self._turns, self._commission.spec)
        if not launch.is_under_way:
            if launch.session is not None:  # it was stopped while no engine was there
                return launch.close()
            self._effects.check()
        async with self._effects.spending(self._tariff, is_under_way=launch.is_under_way):
            return await self._run(here, launch)

    def _tariff(self) -> Tariff:
        spec = self._commission.spec

        def price(usage: Usage) -> float:
            return cost_of(usage, spec, Listing()) or 0

        return Tariff(price=price if spec.price else None, is_program=True)

    async def _run(self, here: Effects, launch: Launch) -> Outcome:
        bench, recorder = self._commission.bench, here.recorder
        keys = {name: os.environ[name] for name in self._program.KEYS if os.environ.get(name)}
        file = recorder.folder.spool / f"{os.urandom(8).hex()}.job"
        try:
            file.write_bytes(msgspec.json.encode(self._job(keys)))
        except OSError as error:
            raise recorder.storage_halt(error) from None
        command = commands.Command(
            script=shlex.join(["exec", *python_command("driver"), str(file)]),
            shown=shlex.join(self._commission.command),
            cwd=bench.workspace,
            environment=bench.environment,
            variables=bench.variables() | keys,
            rerun_if_lost=False,
        )
        try:
            return await launch.run(command)
        finally:
            file.unlink(missing_ok=True)

    def is_over_after(self, outcome: Outcome) -> bool:
        ending, commission = self.ending, self._commission
        self._turns, self._steps = self._turns + outcome.turns, self._steps + outcome.steps
        self._session, self._spent = outcome.session or self._session, self._spent + outcome.usage
        self._has_heard |= outcome.turns > 0
        # A session in which nothing was said is not worth going on with.
        if outcome.how == "lost" or not self._turns:
            self._session, self._spent = None, Usage()
        if outcome.how == "truncated" or outcome.how == "refused":
            ending.failure = outcome.how, outcome.message or f"its answer was {outcome.how}"
        elif outcome.how == "max_steps" or self._steps >= commission.max_steps:
            ending.failure = commission.out_of_steps()
        if ending.failure or outcome.how == "end":
            ending.answers.append(outcome.answer)
            if ending.failure or not (follow_up := commission.follow_up(ending.answers)):
                return True
            asking = self._effects.at(f"turn[{self._turns}]/follow_up")
            self._asked = asking.remember("follow_up", UserMessage(follow_up)).text
            self._has_heard = False
        return False

    def _prompt(self) -> str:
        if self._session is not None:
            return _CARRY_ON if self._has_heard else self._asked
        parts = [self._opening.task, _BEGUN] if self._turns else [self._opening.task]
        if self.ending.answers:
            parts += [f"Your answer was:\n{self.ending.answers[-1]}", self._asked]
        return "\n\n".join(parts)

    def _job(self, keys: Mapping[str, str]) -> Job:
        commission, bench = self._commission, self._commission.bench
        return Job(
            program=str(commission.spec.type),
            spec=msgspec.structs.replace(commission.spec, type=None),
            command=commission.command,
            limits=commission.limits,
            files=Files(
                str(bench.workspace),
                tuple(map(str, bench.readable)),
                tuple(map(str, bench.definition)),
                bench.protect,
            ),
            hidden=tuple(name for name in keys if name not in bench.environment),
            system=self._opening.system,
            prompt=self._prompt(),
            session=self._session,
            spent=self._spent,
            max_steps=commission.max_steps - self._steps,
            usd=self._usd_left(),
        )

    def _usd_left(self) -> float | None:
        steps = self._effects.recorder.history.steps
        left = (
            budget.usd - steps[path].priced_usd
            for path, budget in self._effects.budgets
            if budget.usd is not None
        )
        return min(left, default=None)
