import json
from concurrent.futures import ThreadPoolExecutor

from support.project import wait_until


def text(events, source=None):
    entries = (entry for event in events if event.name == "message" for entry in event.data)
    return "".join(entry["text"] for entry in entries if source in (None, entry["source"]))


def read_until(events, condition):
    seen = []
    for event in events:
        seen.append(event)
        if condition(seen):
            return seen
    raise AssertionError(f"the stream ended: {seen}")


def test_the_ledger_streams_whole_and_from_any_id(served):
    job = served.launch("greet")
    address = f"/api/jobs/{job}/ledger"
    *records, end = served.events(address)
    lines = (served.home / "runs" / job / "ledger.jsonl").read_bytes().splitlines()
    assert [record.data for record in records] == list(map(json.loads, lines))
    assert (end.name, end.data) == ("end", {"status": "completed"})
    assert served.events(address, records[3].id) == [*records[4:], end]
    for stream in ("ledger", "logs"):
        for bad in ("1", "-1", "99999999", "word"):
            answer = served.client.get(f"/api/jobs/{job}/{stream}", headers={"Last-Event-ID": bad})
            assert answer.status_code == 422


def test_a_long_log_comes_whole_from_any_id_and_its_tail_is_short(served):
    served.flow(
        "chatty",
        """
        workflow:
          - id: both
            type: parallel
            body:
              - {id: out, type: command, run: "seq 150000 | sed s/^/é/"}
              - {id: err, type: command, run: "seq 50000 >&2"}
        """,
    )
    address = f"/api/jobs/{served.launch('chatty')}/logs"
    wanted = {
        "stdout": "".join(f"é{n + 1}\n" for n in range(150_000)),
        "stderr": "".join(f"{n + 1}\n" for n in range(50_000)),
    }
    live = served.events(address)
    wanted["saage"] = text(live, "saage")
    for cut in {0, 1, len(live) // 2, len(live) - 1}:
        events = live[:cut] + served.events(address, live[cut - 1].id if cut else None)
        assert [source for source in wanted if text(events, source) != wanted[source]] == []
    tail = text(served.events(f"{address}?tail=true"))
    assert tail.startswith("[earlier lines are left out]") and tail.endswith("completed\n")
    assert len(tail) < 600_000


def test_the_log_goes_on_while_a_cancelled_job_cleans_up(served):
    folder = served.flow(
        "slow_to_stop",
        """
        workflow: [{id: work, type: command, run: "echo working; sleep 100"}]
        finally: [{id: tidy, type: command, run: "echo tidying; until [ -e go ]; do sleep 0.05; done"}]
        """,
    )
    at = f"/api/jobs/{served.launch('slow_to_stop')}"
    with served.stream(f"{at}/logs") as events, ThreadPoolExecutor() as thread:
        read_until(events, lambda seen: text(seen, "stdout"))
        thread.submit(served.post, f"{at}/cancel")
        read_until(events, lambda seen: text(seen, "stdout") == "tidying\n")
        (folder / "go").touch()
        assert list(events)[-1].data == {"status": "cancelled"}


def test_a_secret_is_masked_while_its_command_still_runs(served):
    folder = served.flow(
        "leaky",
        """
        secrets: [DEPLOY_TOKEN]
        workflow: [{id: leak, type: command, run: "echo key $DEPLOY_TOKEN ok; until [ -e go ]; do sleep 0.05; done"}]
        """,
    )
    job = served.launch("leaky")
    with served.stream(f"/api/jobs/{job}/logs") as events:
        seen = read_until(events, lambda seen: "ok" in text(seen, "stdout"))
        assert text(seen, "stdout") == "key [masked:DEPLOY_TOKEN] ok\n"
        assert "key [masked:DEPLOY_TOKEN] ok" in served.client.get(f"/jobs/{job}?step=leak").text
        assert "made-up-secret" not in served.client.get(f"/jobs/{job}/log.txt").text
        (folder / "go").touch()
        assert "made-up-secret" not in text(events)


def test_a_restart_under_a_live_job_loses_and_repeats_nothing(own_server):
    server = own_server.start()
    job, token = server.launch("held"), server.token
    at, folder = f"/api/jobs/{job}", server.folder / "flows/held"
    with server.stream(f"{at}/logs") as log, server.stream(f"{at}/ledger") as ledger:
        lines = read_until(log, lambda seen: text(seen, "stdout") and text(seen, "stderr"))
        records = read_until(ledger, lambda seen: seen[-1].data["t"] == "intent")
        server.process.terminate()
        assert list(log) == list(ledger) == []  # closed with no `end`, so a browser comes back
    server.stop()
    assert "Traceback" not in server.output
    server.start()
    assert (server.token, server.get(at)["status"]) == (token, "running")
    with server.stream(f"{at}/logs?tail=true", lines[-1].id) as log:  # as the page asks
        (folder / f"{job}.go").touch()
        lines += log
    assert text(lines, "stdout") == "first hälf, second half\ndone\n"
    assert (text(lines, "stderr"), text(lines).count("flow held")) == ("warm\n", 1)
    assert records + server.events(f"{at}/ledger", records[-1].id) == server.events(f"{at}/ledger")
    assert wait_until(lambda: server.get(at)["status"] == "completed")
    assert (folder / f"{job}.starts").read_text() == "x\n"
