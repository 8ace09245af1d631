"""The user's server.yaml, with the command line's flags over it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from cronsim import CronSim, CronSimError
from msgspec import field
from msgspec.structs import replace

from saage import documents
from saage.config import (
    Address,
    Frozen,
    ProviderSpec,
    Zone,
    load_credentials,
    matching,
    saage_home,
    secret_value,
    variable_in,
)
from saage.config.provider import PROVIDER
from saage.documents.parse_context import Mark, ParseContext
from saage.documents.parser import parse
from saage.documents.text import decode, read_bytes
from saage.errors import InvalidFile, Problem, UsageError, did_you_mean
from saage.runs.budget import parse_budget
from saage.spec import catalog
from saage.spec.field_types import CONDITION, FILLED
from saage.spec.templates import TemplateProblem, expression_names, template_names
from saage.values import seconds

Overlap = Literal["skip", "queue", "allow"]
Mistake = tuple[tuple[str, ...], str]  # the keys that lead to it, and what is wrong

_PORT = Mark(check=lambda port: None if 0 <= port <= 65535 else "must be from 0 to 65535")


def _reads_only_event(names_in: Callable[[str], frozenset[str]]) -> Mark:
    """Checks that a template compiles, and reads no name but `event`."""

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
    knobs: dict[str, Annotated[Any, _reads_only_event(template_names)]] = field(
        name="with", default_factory=dict
    )
    when: Annotated[str, CONDITION, _reads_only_event(expression_names)] | None = None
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

_SlackUser = Annotated[str, matching(r"[UW][A-Z0-9]+", "a member ID, such as U012AB3CD")]
_FeishuUser = Annotated[str, matching(r"ou_\w+", "an open_id, which starts with ou_")]


class Slack(Frozen, frozen=True):
    bot_token: Annotated[str, FILLED]
    app_token: Annotated[str, FILLED]
    channel: Annotated[str, matching(r"[CG][A-Z0-9]+", "a channel's ID, such as C012AB3CD")]
    users: Annotated[tuple[_SlackUser, ...], FILLED]
    base_url: Address = "https://slack.com/api"


class Feishu(Frozen, frozen=True):
    app_id: Annotated[str, matching(r"cli_\w+", "an App ID, which starts with cli_")]
    app_secret: Annotated[str, FILLED]
    channel: Annotated[str, matching(r"oc_\w+", "a group's chat_id, which starts with oc_")]
    users: Annotated[tuple[_FeishuUser, ...], FILLED]
    base_url: Address = "https://open.feishu.cn"


class ChatApps(Frozen, frozen=True):
    slack: Slack | None = None
    feishu: Feishu | None = None


class Settings(Frozen, frozen=True):
    flow_paths: tuple[str, ...] = ()
    host: Annotated[str, FILLED] = "127.0.0.1"
    port: Annotated[int, _PORT] = 8321
    allowed_hosts: tuple[str, ...] = ()  # names that it is reached by, as through a proxy
    parser_provider: Annotated[ProviderSpec | None, PROVIDER] = None
    triggers: dict[str, Trigger] = field(default_factory=dict)
    chat_apps: ChatApps = ChatApps()

    @property
    def address(self) -> str:
        host = "127.0.0.1" if self.host in ("0.0.0.0", "::") else self.host
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}"

    def flow_files(self) -> dict[str, Path]:
        """By name. Of two flows with one name, that in the earlier place wins."""
        places = [*(Path(path).expanduser() for path in self.flow_paths), *catalog.places()]
        # Built-in flows are listed only for new users: a trigger must not run one by mistake.
        if not (self.flow_paths or self.triggers or catalog.flows_in(catalog.PROJECT_PLACES)):
            return catalog.flows_in(place.absolute() for place in places)
        always = {
            name: file for name, file in catalog.flows_in(places[-1:]).items() if name == "chat"
        }
        return always | catalog.flows_in(place.absolute() for place in places[:-1])


def load_settings(
    flow_paths: Sequence[str] = (), host: str | None = None, port: int | None = None
) -> Settings:
    file = saage_home() / "server.yaml"
    saved = documents.load(file, Settings) if documents.is_there(file) else Settings()
    settings = replace(
        saved,
        flow_paths=(*flow_paths, *saved.flow_paths),
        host=host or saved.host,
        port=saved.port if port is None else port,
    )
    for place in map(os.path.expanduser, settings.flow_paths):
        if not os.path.isdir(place):
            raise UsageError(f"the flow path {os.path.abspath(place)} is not a folder")
    return settings


def secret_problem(key: str, written: str) -> str | None:
    if not (value := secret_value(written, load_credentials)):
        return f"{variable_in(written) or key} is not set, in the environment or under [secrets]"
    if not (value.isascii() and value.isprintable()):
        return f"its {key} contains a line break or a non-ASCII character; copy it again"
    return None


def report_mistakes(mistakes: Iterable[Mistake]) -> None:
    """Report, with line numbers, the errors that are found only after server.yaml is loaded."""
    if not (found := list(mistakes)):
        return
    file = saage_home() / "server.yaml"
    root, problems = parse(decode(read_bytes(file), str(file)), ParseContext(str(file))), []
    for keys, message in found:
        node = root
        for key in keys:
            node = node.at(key)
        problems.append(Problem(str(file), node.line, message))
    raise InvalidFile(sorted(problems))
