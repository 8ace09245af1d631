"""Asks GitHub for issues, for a server that GitHub cannot reach."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator

import httpx2
import msgspec

from saage import __version__
from saage.config import load_credentials, secret_value
from saage.errors import StepError, UsageError
from saage.server.settings import GitHubIssues
from saage.server.triggers import event_store
from saage.server.triggers.dispatch import Dispatcher
from saage.server.triggers.github_issue_filter import Issue, offer_issue

_LAG_SECONDS = 300  # a change may be listed after a later one is
_LONGEST_WAIT = 3600


class Poller:
    def __init__(self, dispatcher: Dispatcher, trigger: GitHubIssues) -> None:
        self._dispatcher, self._trigger = dispatcher, trigger
        self._url = httpx2.URL(f"{trigger.api_url.rstrip('/')}/repos/{trigger.repo}/issues")
        self._headers = {
            "Accept": "application/vnd.github+json",
            "User-Agent": f"saage/{__version__}",
            "X-GitHub-Api-Version": "2022-11-28",
        }
        if trigger.token:
            token = secret_value(trigger.token, load_credentials)
            self._headers["Authorization"] = f"Bearer {token}"
        watch = f"{dispatcher.name} {self._url} {sorted(trigger.labels)}"
        self._start = event_store.mark(f"start {watch}", int(time.time()))
        self._cursor = f"cursor {watch}"  # the latest change that was dealt with; 0 at first
        self._etags: dict[str, str] = {}  # that of the last listing, by its address
        self._not_before = 0.0

    async def poll(self) -> None:
        cursor = await asyncio.to_thread(event_store.mark, self._cursor, 0)
        async with httpx2.AsyncClient(
            headers=self._headers, follow_redirects=True, timeout=30
        ) as client:
            if not cursor and self._trigger.labels:
                await self._skip_old(client)
            await self._take_changes(client, max(self._start, cursor - _LAG_SECONDS))

    async def _skip_old(self, client: httpx2.AsyncClient) -> None:
        """Skip old issues, or a new comment on one would look like a new label."""
        query = {"state": "open", "labels": ",".join(self._trigger.labels)}
        async for _, page in self._pages(client, self._listing(query)):
            for issue in page:
                if issue.updated_at.timestamp() < self._start:
                    await asyncio.to_thread(self._dispatcher.skip, issue.key)

    async def _take_changes(self, client: httpx2.AsyncClient, since: float) -> None:
        # Unfiltered and latest first: a change between two pages then repeats an issue, or moves
        # it past the new cursor, and hides none.
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(since))
        url = self._listing(
            {"state": "all", "sort": "updated", "direction": "desc", "since": stamp}
        )
        if pages := [page async for page in self._pages(client, url)]:
            etag, first = pages[0]
            await asyncio.to_thread(self._offer, [issue for _, page in pages for issue in page])
            latest = max((issue.updated_at.timestamp() for issue in first), default=since)
            await asyncio.to_thread(event_store.advance, self._cursor, latest)
            self._etags = {str(url): etag} if etag else {}

    def _offer(self, issues: list[Issue]) -> None:
        for issue in sorted(issues, key=lambda issue: issue.number):
            if self._trigger.labels or issue.created_at.timestamp() >= self._start:
                try:
                    offer_issue(self._dispatcher, self._trigger, issue)
                except StepError as error:
                    self._dispatcher.log(f"ignored issue {issue.number}: {error}")

    def _listing(self, query: dict[str, str]) -> httpx2.URL:
        return self._url.copy_merge_params(query | {"per_page": "100"})

    async def _pages(
        self, client: httpx2.AsyncClient, url: httpx2.URL
    ) -> AsyncIterator[tuple[str | None, list[Issue]]]:
        """Yields each page with its ETag, or nothing if the listing has not changed."""
        while (response := await self._get(client, url)).status_code != 304:
            if response.status_code != 200:
                hint = "; check `repo` and `token`" if response.is_client_error else ""
                raise UsageError(f"GitHub answered {response.status_code}{hint}")
            issues = msgspec.json.decode(response.content, type=list[Issue])
            yield response.headers.get("etag"), issues
            if "next" not in response.links:
                return
            url = url.join(response.links["next"]["url"])
            if (url.scheme, url.netloc) != (self._url.scheme, self._url.netloc):
                raise UsageError("the next page is on another host, which must not get the token")

    async def _get(self, client: httpx2.AsyncClient, url: httpx2.URL) -> httpx2.Response:
        """Waits out a rate limit, so that a long listing continues from where it was."""
        etag, backoff = self._etags.get(str(url)), 60.0
        while True:
            await asyncio.sleep(max(self._not_before - time.time(), 0))
            response = await client.get(url, headers={"If-None-Match": etag} if etag else {})
            wait = _wait_asked(response)
            is_limited = response.status_code == 429 or (
                response.status_code == 403 and (wait or "rate limit" in response.text.lower())
            )
            if is_limited and not wait:
                wait, backoff = backoff, backoff * 2
            self._not_before = time.time() + min(wait, _LONGEST_WAIT)
            if not is_limited:
                return response
            self._dispatcher.log(f"GitHub's rate limit is reached; waiting {wait:.0f} s")


def _wait_asked(response: httpx2.Response) -> float:
    headers = response.headers
    if (after := headers.get("retry-after", "")).isdecimal():
        return max(float(after), 1)
    reset = headers.get("x-ratelimit-reset", "")
    if headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return max(float(reset) - time.time(), 1)
    return 0
