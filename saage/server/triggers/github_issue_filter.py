"""Decides which GitHub issues start a run, for both the webhook and the poller."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from msgspec import Struct

from saage.server.settings import GitHubIssues
from saage.server.triggers.dispatch import Dispatcher

_TRUSTED = ("OWNER", "MEMBER", "COLLABORATOR")


class User(Struct):
    login: str = ""


class Label(Struct):
    name: str = ""


class Issue(Struct):
    id: int
    number: int
    title: str
    state: str
    created_at: datetime
    updated_at: datetime
    html_url: str = ""
    body: str | None = None
    user: User | None = None  # None once the account is deleted
    author_association: str = "NONE"
    labels: list[Label | str] = []
    pull_request: Any = None  # to this API, a pull request is an issue

    @property
    def key(self) -> str:
        """An issue counts as one event, however often and by whichever route it arrives."""
        return f"issue {self.id}"

    @property
    def author(self) -> str:
        return self.user.login if self.user else ""

    @property
    def label_names(self) -> list[str]:
        return [label if isinstance(label, str) else label.name for label in self.labels]


class Repository(Struct):
    full_name: str


class Payload(Struct):
    """A webhook's body, in part. Its headers are not signed, so they decide nothing."""

    action: str = ""
    issue: Issue | None = None
    label: Label | None = None
    repository: Repository | None = None


def offer_payload(
    dispatcher: Dispatcher, trigger: GitHubIssues, payload: Payload
) -> dict[str, str]:
    if not (payload.issue and _is_new_work(trigger, payload)):
        return {"status": "ignored", "reason": "no issue was opened or given a wanted label"}
    if not payload.repository or payload.repository.full_name.lower() != trigger.repo.lower():
        return {"status": "ignored", "reason": "it is about another repository"}
    return offer_issue(dispatcher, trigger, payload.issue)


def offer_issue(dispatcher: Dispatcher, trigger: GitHubIssues, issue: Issue) -> dict[str, str]:
    if issue.pull_request is not None or issue.state != "open":
        return {"status": "ignored", "reason": "it is not an open issue"}
    if not _lower(trigger.labels) <= _lower(issue.label_names):
        return {"status": "ignored", "reason": "it lacks a label"}
    if not _is_trusted(trigger, issue):
        reason = f"its author, {issue.author} ({issue.author_association}), is not among `authors`"
        dispatcher.log(f"ignored issue {issue.number}: {reason}")
        return {"status": "ignored", "reason": reason}
    event = {
        "repo": trigger.repo,
        "number": issue.number,
        "title": issue.title,
        "body": issue.body or "",
        "author": issue.author,
        "labels": issue.label_names,
        "url": issue.html_url,
    }
    return dispatcher.offer(issue.key, event)


def _is_new_work(trigger: GitHubIssues, payload: Payload) -> bool:
    if payload.action == "labeled":
        return payload.label is not None and payload.label.name.lower() in _lower(trigger.labels)
    return payload.action == "opened" or (payload.action == "reopened" and bool(trigger.labels))


def _is_trusted(trigger: GitHubIssues, issue: Issue) -> bool:
    if trigger.authors is None:
        return issue.author_association in _TRUSTED
    return "*" in trigger.authors or issue.author.lower() in _lower(trigger.authors)


def _lower(names: tuple[str, ...] | list[str]) -> set[str]:
    return {name.lower() for name in names}
