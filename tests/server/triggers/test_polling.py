import asyncio
import hashlib
import json
import time
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
from support.receiver import Handler, serving

from saage.errors import UsageError
from saage.server.triggers import event_store
from saage.server.triggers.github_poller import Poller


def stamp(seconds_ago=0):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - seconds_ago))


class GitHub(Handler):
    """The list of a repository's issues, two to a page."""

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        assert (url.path, self.headers["Authorization"]) == (
            "/repos/acme/app/issues",
            "Bearer made-up",
        )
        fitting = [
            issue
            for issue in sorted(server.issues.values(), key=lambda i: i["updated_at"], reverse=True)
            if issue["updated_at"] >= query.get("since", "")
            and query["state"] in ("all", issue["state"])
            and ("labels" not in query or {"name": query["labels"]} in issue["labels"])
        ]
        page = int(query.get("page", 1))
        body = json.dumps(fitting[2 * page - 2 : 2 * page]).encode()
        status, headers = 200, {"ETag": f'W/"{hashlib.sha256(body).hexdigest()}"'}
        if fitting[2 * page :]:
            following = urlencode(query | {"page": page + 1})
            headers["Link"] = f'<{server.links_to}{url.path}?{following}>; rel="next"'
        if page in server.faults:
            (status, headers), body = server.faults.pop(page), b"{}"
        elif self.headers["If-None-Match"] == headers["ETag"]:
            status, body = 304, b""
        server.answers.append((status, time.time()))
        self.reply(status, body, headers)


@pytest.fixture
def github(site):
    with serving(GitHub) as server:
        server.issues, server.faults, server.answers = {}, {}, []
        url = server.links_to = f"http://127.0.0.1:{server.server_port}"

        def put(number, age=0, changed=None, labels=(), **fields):
            server.issues[number] = {
                "id": 900 + number, "number": number, "title": "t", "state": "open",
                "created_at": stamp(age), "updated_at": stamp(age if changed is None else changed),
                "labels": [{"name": name} for name in labels],
                "user": {"login": "Ada"}, "author_association": "OWNER", **fields,
            }  # fmt: skip

        def watch(**keys):
            trigger = {
                "type": "github_issues",
                "repo": "acme/app",
                "poll": 1,
                "token": "made-up",
                "api_url": url,
            }
            site.declare(issues=trigger | {"with": {"text": "{{ event.number }}"}} | keys)

        server.put, server.watch = put, watch
        yield server


@pytest.fixture
def poller(dispatcher):
    def start():
        issues = dispatcher("issues")
        return Poller(issues, issues.trigger)

    return start


def poll(poller):
    asyncio.run(poller.poll())
    numbers = []
    while event := event_store.next_pending("issues"):
        numbers.append(json.loads(event.knobs)["text"])
        event_store.settle(event.run_id, "started")
    return numbers


def test_only_new_issues_of_trusted_people_are_events_and_only_once(github, poller):
    github.watch()
    github.put(1, age=9000)
    first = poller()
    assert poll(first) == []
    github.put(1, age=9000, changed=0)
    for number in (2, 3, 4):
        github.put(number)
    github.put(5, pull_request={"url": "x"})
    github.put(6, author_association="NONE")
    github.put(7, state="closed")
    assert poll(first) == [2, 3, 4]
    assert poll(first) == [] and github.answers[-1][0] == 304
    github.put(8)
    assert poll(poller()) == [8]


def test_a_label_counts_when_it_is_new(github, poller):
    github.watch(labels="fix", authors="ada")
    for number in (1, 2, 3):
        github.put(number, age=9000, labels=["fix"])
    github.put(4, age=9000)
    first = poller()
    assert poll(first) == []
    github.put(3, age=9000, changed=0, labels=["fix"])  # a comment
    github.put(4, age=9000, changed=0, labels=["fix"], author_association="NONE")
    github.put(5, labels=["fix"], user={"login": "other"})
    github.put(6)
    assert poll(first) == [4]


def test_faults_between_pages_lose_nothing(github, poller):
    github.watch()
    first = poller()
    for number in (1, 2, 3):
        github.put(number)
    github.faults[2] = (502, {})
    with pytest.raises(UsageError, match="502"):
        poll(first)
    own, github.links_to = github.links_to, github.links_to.replace("127.0.0.1", "localhost")
    with pytest.raises(UsageError, match="another host"):
        poll(first)
    github.links_to, reset = own, int(time.time()) + 1
    github.faults[2] = (403, {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": reset})
    assert poll(first) == [1, 2, 3]
    assert github.answers[-2][0] == 403 and github.answers[-1][1] >= reset


def test_a_server_polls_on_after_a_fault(github, site):
    github.watch()
    github.faults[1] = (401, {})
    del site.env["HOOK"]
    site.start()
    github.put(1)
    assert site.noted(1) == ["1"]
    assert "GitHub answered 401; check `repo` and `token`" in site.output
