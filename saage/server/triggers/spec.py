"""`triggers` in server.yaml."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, Literal

from cronsim import CronSim, CronSimError
from msgspec import field

from saage.config import Address, Frozen, Zone, matching
from saage.documents.problems import Mark
from saage.errors import UsageError, did_you_mean
from saage.runs.budget import parse_budget
from saage.spec.marks import CONDITION, FILLED
from saage.spec.templates import TemplateProblem, expression_names, template_names
from saage.values import seconds

Overlap = Literal["skip", "queue", "allow"]


def _reading_event(names_in: Callable[[str], frozenset[str]]) -> Mark:
    def problem(value: object) -> str | None:
        if isinstance(value, (dict, list)):
            parts = value.values() if isinstance(value, dict) else value
            return next(filter(None, map(problem, parts)), None)
        try:
            unknown = sorted(names_in(value) - {"event"}) if isinstance(value, str) else []
        except TemplateProblem as error:
            return f"does not compile: {error}"
        hint = unknown and (did_you_mean(unknown[0], ["event"]) or "; there is only `event`")
        return f"reads {unknown[0]!r}{hint}" if unknown else None

    return Mark(check=problem)


def _cron_problem(schedule: str) -> str | None:
    try:
        next(CronSim(schedule, datetime.now()))
    except (CronSimError, StopIteration) as error:
        return (
            f"must be a schedule such as '30 2 * * 1-5': {str(error).lower() or 'it never comes'}"
        )
    return None


def _at_least(least: int) -> Mark:
    def problem(value: object) -> str | None:
        try:
            return None if seconds(value) >= least else f"must be {least} s or more"
        except ValueError:
            return f"must be a duration (seconds, or 90s, 15m or 2h), not {value!r}"

    return Mark(check=problem)


def _budget_problem(budget: dict[str, str]) -> str | None:
    try:
        parse_budget(f"{key}={limit}" for key, limit in budget.items())
    except UsageError as error:
        return f"cannot be read: {error}"
    return None


class _Trigger(Frozen, frozen=True, kw_only=True, tag_field="type"):
    flow: Annotated[str, FILLED]
    knobs: dict[str, Annotated[Any, _reading_event(template_names)]] = field(
        name="with", default_factory=dict
    )
    when: Annotated[str, CONDITION, _reading_event(expression_names)] | None = None
    budget: Annotated[dict[str, str], Mark(check=_budget_problem)] = field(default_factory=dict)
    overlap: Overlap = "queue"


class Cron(_Trigger, frozen=True, kw_only=True, tag="cron"):
    schedule: Annotated[str, Mark(check=_cron_problem)]
    timezone: Zone | None = None
    catch_up: Annotated[float | str, _at_least(0)] = "1h"
    overlap: Overlap = "skip"


class Webhook(_Trigger, frozen=True, kw_only=True, tag="webhook"):
    secret: Annotated[str, FILLED]


class GitHubIssues(_Trigger, frozen=True, kw_only=True, tag="github_issues"):
    repo: Annotated[str, matching(r"[\w-]+/(?!\.+$)[\w.-]+", "written as owner/name")]
    labels: tuple[str, ...] = ()
    authors: Annotated[tuple[str, ...], FILLED] | None = None
    secret: str | None = None
    poll: Annotated[float | str, _at_least(1)] | None = None
    token: str | None = None
    api_url: Address = "https://api.github.com"


Trigger = Cron | Webhook | GitHubIssues
