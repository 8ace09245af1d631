"""The `executors` that a command names with `runs_on`."""

# ruff: noqa: RUF012  (msgspec copies an empty default for each instance)

from __future__ import annotations

import re
from typing import Annotated

from saage.config.base import Frozen, wait_problem
from saage.documents.problems import Mark


def _time_problem(value: object) -> str | None:
    return None if re.fullmatch(SLURM_TIME, str(value)) else wait_problem(value)


def _option_problem(option: str) -> str | None:
    if not re.match(r"--[a-z][\w-]*(=|$)", option):
        return f"must be written as --name or --name=value, not {option!r}"
    if re.match(r"--(array|clusters?|test-only|wait|wrap)(=|$)", option):
        return f"cannot hold {option}: saage follows one job a command, on the default cluster"
    return None


def _address_problem(address: str) -> str | None:
    if re.fullmatch(r"https?://(\[[\w:]+\]|[\w.-]+)(:\d+)?(/[\w./:~%-]*)?", address, re.ASCII):
        return None
    return "must be the URL of Ray's dashboard, such as http://127.0.0.1:8265, with no password"


SLURM_TIME = r"\d+-\d+(:\d+){0,2}|\d+(:\d+){1,2}"
_Duration = Annotated[float | str, Mark(check=wait_problem)]
_Count = Annotated[int, Mark(check=lambda count: None if count >= 0 else "must be 0 or more")]


class _Executor(Frozen, frozen=True, kw_only=True, tag_field="type"):
    poll: _Duration = 5  # between two queries of the scheduler
    lag: _Duration = 90  # how long the output of a job that has ended may take to arrive
    reruns: _Count = 5  # of a job that was pre-empted, or lost with its node
    cpus: _Count = 1


class SlurmSpec(_Executor, frozen=True, kw_only=True, tag="slurm"):
    partition: str | None = None
    account: str | None = None
    time: Annotated[float | str, Mark(check=_time_problem)] | None = None
    mem: str | None = None
    gpu_type: str | None = None
    options: tuple[Annotated[str, Mark(check=_option_problem)], ...] = ()


class RaySpec(_Executor, frozen=True, kw_only=True, tag="ray"):
    address: Annotated[str, Mark(check=_address_problem)]
    shared: bool = False  # whether the nodes see the workspace at the same path
    keep: tuple[str, ...] = ()
    resources: dict[str, float] = {}


ExecutorSpec = SlurmSpec | RaySpec
