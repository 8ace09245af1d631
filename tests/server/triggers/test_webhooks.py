import base64
import copy
import hmac
import json
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

from support.project import kill, wait_until
from support.receiver import receiving

from saage import api
from saage.server.triggers.webhooks import standard_event_key

HOOK = {"type": "webhook", "secret": "$HOOK", "with": {"text": "{{ event.text }}"}}


def standard(secret, id_, body, age=0):
    stamp = int(time.time()) - age
    mac = base64.b64encode(hmac.digest(secret, f"{id_}.{stamp}.".encode() + body, "sha256"))
    return {
        "webhook-id": id_,
        "webhook-timestamp": str(stamp),
        "webhook-signature": f"v1,old v1,{mac.decode()}",
    }


def issue_event(number, action="opened", repo="acme/app", **issue):
    times = dict.fromkeys(("created_at", "updated_at"), "2026-01-01T00:00:00Z")
    fields = {
        "id": 900 + number,
        "number": number,
        "title": "A+B & é",
        "state": "open",
        "body": None,
    }
    issue = (
        fields
        | times
        | {"labels": [{"name": "Fix"}], "user": {"login": "x"}, "author_association": "MEMBER"}
        | issue
    )
    return {
        "action": action,
        "issue": issue,
        "label": {"name": "Fix"},
        "repository": {"full_name": repo},
    }


def test_only_a_signed_event_starts_a_run_and_its_text_stays_data(site):
    issues = {
        "type": "github_issues",
        "repo": "Acme/App",
        "labels": "fix",
        "secret": "$HOOK",
        "with": {"text": "#{{ event.number }} {{ event.title }}{{ event.body }}"},
    }
    site.declare(hook=HOOK | {"when": "event.text != 'no'"}, issues=issues).start()
    text = "@notes {{ 7 * 7 }} $(echo run) `echo run`; é"
    body = json.dumps({"text": "standard"}).encode()
    refused = [
        site.deliver("hook", {"text": "a"}, secret="wrong"),
        site.deliver(
            "hook", body, secret="wrong", **standard(site.secret.encode(), "1", body, 400)
        ),
        site.client.post("/hooks/hook", json={"text": "the token is no signature"}),
        site.deliver("hook", {"text": "a"}, Host="elsewhere.test"),
        site.deliver("hook", {"text": "a"}, Origin="https://elsewhere.test"),
        site.deliver("other", {"text": "a"}),
        site.deliver("hook", b"not JSON"),
        site.deliver("hook", b"[" * 5000 + b"]" * 5000),
        site.deliver("hook", {"text": "a" * 1024 * 1024}),
    ]
    assert [r.status_code for r in refused] == [401, 401, 401, 403, 403, 404, 400, 400, 413]
    assert site.deliver("hook", {"text": "no"}).json()["status"] == "ignored"
    first = site.deliver("hook", {"text": text})
    again = site.deliver("hook", {"text": text}, **{"X-GitHub-Delivery": "another"})
    assert (first.status_code, again.json()) == (202, first.json() | {"status": "duplicate"})
    signed = [standard(site.secret.encode(), "1", body, age) for age in (0, 5)]
    assert [site.deliver("hook", body, "wrong", **h).status_code for h in signed] == [202, 200]
    assert site.noted(2) == [text, "standard"]  # nor does the run inherit the secret
    site.until(first.json()["job_id"], "completed")

    ignored = [
        {"zen": "a ping", "repository": {"full_name": "acme/app"}},
        issue_event(1, author_association="CONTRIBUTOR"),
        issue_event(2, pull_request={"url": "x"}),
        issue_event(3, labels=[]),
        issue_event(4, repo="acme/other"),
        issue_event(5, "edited"),
        issue_event(6, "labeled", state="closed"),
    ]
    assert {site.deliver("issues", event).json()["status"] for event in ignored} == {"ignored"}
    form = urlencode({"payload": json.dumps(issue_event(7))}).encode()
    assert site.deliver("issues", form).status_code == 202
    assert site.deliver("issues", issue_event(7, "labeled")).json()["status"] == "duplicate"
    assert site.noted(3)[2:] == ["#7 A+B & é"]


def test_each_event_runs_once_with_two_servers_a_kill_and_a_prune(site):
    site.declare(hook=HOOK).start()
    other = copy.copy(site)
    other.port = 0
    other.start()
    site.hold.touch()
    try:
        with ThreadPoolExecutor() as pool:
            for text in "abc":
                answers = pool.map(lambda s, t=text: s.deliver("hook", {"text": t}), (site, other))
                assert sorted(answer.status_code for answer in answers) == [200, 202]
        assert site.noted(1) == ["a"]
    finally:
        kill(other.process)
        kill(site.process)
    site.hold.unlink()
    site.start()
    wait_until(lambda: [run.status for run in api.list_runs()] == ["completed"] * 3)
    wait_until(lambda: api.prune_runs(0) and not api.list_runs())
    assert site.deliver("hook", {"text": "a"}).json()["status"] == "duplicate"
    assert site.notes == ["a", "b", "c"]


def test_a_run_that_was_made_but_never_noted_is_not_made_again(site, dispatcher):
    site.declare(hook=HOOK | {"secret": site.secret})
    run_id = dispatcher("hook").offer("1", {"text": "a"})["job_id"]
    api.run_flow("flows/note", knobs={"text": "a"}, run_id=run_id)
    restarted = dispatcher("hook")
    assert [restarted.dispatch_one(), restarted.dispatch_one()] == [True, False]
    assert site.notes == ["a"]


def test_an_event_whose_run_cannot_start_is_told_and_kept(site, dispatcher, monkeypatch, capsys):
    site.flow(
        "note",
        "{secrets: [LATE], shared: {text: ''}, workflow: [{id: a, type: command, run: 'echo {{ text }} >> ../../notes'}]}",
    )
    site.declare(hook=HOOK | {"secret": site.secret})
    with receiving() as receiver:
        (site.home / "config.yaml").write_text(
            f"notify: {{urls: '{receiver.url}', events: failed}}"
        )
        hook = dispatcher("hook")
        hook.offer("1", {"text": "a"})
        assert [hook.dispatch_one(), hook.dispatch_one()] == [True, False]
        assert "not set: LATE" in capsys.readouterr().err
        assert "not set: LATE" in wait_until(lambda: receiver.messages)[0]["message"]
    monkeypatch.setenv("LATE", "here at last")
    assert dispatcher("hook").dispatch_one()
    assert site.noted(1) == ["a"]


def test_a_standard_secret_is_base64():
    key = bytes(range(24))
    secret = "whsec_" + base64.b64encode(key).decode()
    assert standard_event_key(secret, standard(key, "m1", b"{}"), b"{}") == "id m1"
    assert (
        standard_event_key(secret, standard(key, "m1", b"{}") | {"webhook-id": "m2"}, b"{}") is None
    )
