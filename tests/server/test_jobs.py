import re
import shutil
import subprocess

import psutil
import pytest
from support.project import SAAGE, wait_until
from support.standin import Fail, StandIn

from saage import api
from saage.config import saage_home
from saage.server import run_cache
from saage.server.run_list import RunList


def test_flows_are_listed_with_their_knobs_or_their_errors(served):
    flows = {flow["name"]: flow for flow in served.get("/api/flows")}
    assert flows["greet"]["description"] == "Say hello."
    assert [knob["name"] for knob in flows["greet"]["knobs"]] == [
        "name",
        "tone",
        "times",
        "loud",
        "extra",
    ]
    assert "did you mean 'command'" in flows["broken"]["errors"][0]


def test_the_list_follows_edits_to_a_flows_skills(served):
    skill = (
        served.flow("edited", "workflow: [{id: a, type: agent, skill: write}]") / "write/skill.md"
    )
    skill.parent.mkdir()
    for tool, is_broken in (("read_file", False), ("no_such_tool", True), ("read_file", False)):
        skill.write_text(f"---\ndescription: Write.\ntools: [{tool}]\n---\nWrite.")
        (flow,) = (flow for flow in served.get("/api/flows") if flow["name"] == "edited")
        assert bool(flow["errors"]) == is_broken


def test_overrides_are_values_of_the_knobs_types(served):
    (served.folder / "private.txt").write_text("not for a flow")
    job = served.launch("greet", name="@private.txt", times="2.5", loud="yes", extra="7")
    job = served.until(job, "completed")
    assert job["knobs"] == {
        "name": "@private.txt",
        "tone": "warm",
        "times": 2.5,
        "loud": True,
        "extra": "7",
    }
    assert job["outputs"]["said"].startswith("hello @private.txt warm 2.5")


@pytest.mark.parametrize(
    ("body", "code", "why"),
    [
        ({"flow": "gret"}, 404, "did you mean 'greet'"),
        ({"flow": "flows/greet"}, 404, "no flow"),
        ({"flow": "../flows/greet"}, 404, "no flow"),
        ({"flow": "story_writer"}, 404, "no flow"),  # built in, but not listed
        ({"flow": "broken"}, 422, "flow.yaml:1"),
        ({"flow": "greet", "overrides": {"nme": "x"}}, 422, "did you mean 'name'"),
        ({"flow": "greet", "overrides": {"times": "many"}}, 422, "must be a number"),
        ({"flow": "greet", "overrides": {"tone": "cold"}}, 422, "one of warm, dry"),
        ({"flow": "greet", "budget": {"usd": "lots"}}, 422, "usd"),
        ({"flow": "greet", "workspace": "."}, 422, "workspace"),
    ],
)
def test_a_bad_launch_starts_nothing(served, body, code, why):
    before = served.client.get("/api/jobs").headers["x-total-count"]
    assert why in served.post("/api/jobs", code, **body)["detail"]
    assert served.client.get("/api/jobs").headers["x-total-count"] == before


@pytest.mark.parametrize("job", ["none", "%2e%2e", "a%00", "..%5c..", "x" * 300])
def test_an_unknown_job_is_not_found(served, job):
    for part in ("", "/logs", "/ledger", "/graph"):
        assert served.client.get(f"/api/jobs/{job}{part}").status_code == 404
    served.post(f"/api/jobs/{job}/cancel", 404)


def test_a_gate_is_rejected_resumed_and_approved(served):
    job = served.launch("gated")
    at = f"/api/jobs/{job}"
    (gate,) = served.until(job, "waiting")["gates"]
    assert (gate["kind"], gate["path"], gate["prompt"]) == ("gate", "sign_off", "Ship it?")
    assert "sign_off" in served.post(f"{at}/approve", 409, gate="other")["detail"]
    assert served.post(f"{at}/reject", note="not yet")["gates"] == []
    assert served.until(job, "failed")["error"]["message"] == "it was rejected: not yet"
    assert "not waiting" in served.post(f"{at}/approve", 409)["detail"]
    assert served.client.post(f"{at}/resume").status_code == 200  # with no body at all
    served.until(job, "waiting")
    served.post(f"{at}/approve", note="love")
    served.until(job, "completed")
    assert served.get(f"{at}/step", path="ship")["entries"][-1]["text"] == "shipped with love\n"
    assert (served.folder / f"flows/gated/{job}.builds").read_text() == "x\n"


def test_an_agents_question_is_shown_and_cannot_be_approved(served, tmp_path):
    (tmp_path / "flow.yaml").write_text(
        "workflow: [{id: a, type: agent, prompt: Go., tools: ask_user}]"
    )
    (tmp_path / "script.yaml").write_text("replies: {a: {calls: [{ask_user: {prompt: 'Who?'}}]}}")
    ran = served.saage("run", tmp_path, "--provider", "scripted", "--run-id", "asks")
    assert ran.returncode == 3, ran.stderr
    command = served.until("asks", "waiting")["gates"][0]["command"]
    assert command in served.post("/api/jobs/asks/approve", 409)["detail"]
    page = served.client.get("/jobs/asks").text
    assert command in page and "Who?" in page and ">Approve<" not in page
    assert command in served.client.get("/").text
    served.post("/api/jobs/asks/cancel")


def test_the_page_says_that_a_run_waits_for_its_provider(served, tmp_path):
    with StandIn(lambda request: Fail(529, "Overloaded")) as server:
        provider = (
            f"{{type: local, model: m, base_url: '{server.url()}', retry: {{max_attempts: 1}}}}"
        )
        (tmp_path / "flow.yaml").write_text(
            f"workflow: [{{id: a, type: agent, prompt: Go., provider: {provider}}}]"
        )
        served.saage("run", tmp_path, "--run-id", "down", "--detach")
        wait_until(lambda: "Overloaded" in (served.until("down", "running")["outage"] or ""))
        assert "Waiting for the provider" in served.client.get("/jobs/down").text
        served.post("/api/jobs/down/cancel")
        assert served.until("down", "cancelled")["outage"] is None


def test_cancelling_a_parked_job_cleans_up_in_a_process_of_its_own(served):
    job = served.launch("gated")
    served.until(job, "waiting")
    served.post(f"/api/jobs/{job}/cancel")
    assert served.until(job, "cancelled")["gates"] == []
    assert (served.folder / f"flows/gated/{job}.tidied").read_text() == "cancelled\n"
    records = [event.data for event in served.events(f"/api/jobs/{job}/ledger")]
    assert [r["pid"] for r in records if r.get("t") == "opened"][-1] != served.process.pid


def test_a_job_whose_engine_died_is_interrupted_and_resumes(served):
    job = served.launch("held")
    wait_until((served.folder / f"flows/held/{job}.starts").exists)
    assert "another process" in served.post(f"/api/jobs/{job}/resume", 409)["detail"]
    with served.stream(f"/api/jobs/{job}/ledger") as events:
        pids = (event.data.get("pid") for event in events if event.data.get("t") == "opened")
        psutil.Process(next(pid for pid in pids if pid != served.process.pid)).kill()
        assert list(events)[-1].data == {"status": "interrupted"}
    assert job in [one["job_id"] for one in served.get("/api/jobs", status="interrupted")]
    (served.folder / f"flows/held/{job}.go").touch()
    served.post(f"/api/jobs/{job}/resume")
    served.until(job, "completed")
    assert (served.folder / f"flows/held/{job}.starts").read_text() == "x\n"


def test_runs_from_elsewhere_are_listed_paged_and_dropped(served):
    served.flow("listed", "workflow: [{id: a, type: assign, values: {n: 1}}]")
    for name in ("listed-1", "listed-2"):
        assert served.saage("run", "listed", "--run-id", name).returncode == 0

    def ids(**query):
        return [job["job_id"] for job in served.get("/api/jobs", flow="listed", **query)]

    assert ids() == ["listed-2", "listed-1"]
    assert ids(limit=1, offset=1) == ids(q="TED-1") == ["listed-1"]
    assert ids(status="failed") == []
    assert served.get("/api/jobs/listed-1")["status"] == "completed"
    (remote := served.home / "runs/listed-2/remote").mkdir()
    (remote / "target").write_text("box")
    (served.home / "runs/listed-2/ledger.jsonl").touch()
    assert "handoff is damaged" in served.post("/api/jobs/listed-2/cancel", 409)["detail"]
    with (served.home / "runs/listed-1/ledger.jsonl").open("a") as ledger:
        ledger.write("no record\nnor this\n")
    assert "damaged" in served.client.get("/api/jobs/listed-1").json()["detail"]
    assert served.events("/api/jobs/listed-2/logs")[-1].data == {"status": "completed"}
    assert served.client.get("/").status_code == served.client.get("/history").status_code == 200
    for name in ("listed-1", "listed-2"):
        shutil.rmtree(served.home / "runs" / name)
    assert ids() == []


def test_the_graph_shows_one_pass_and_counts_the_rest(served):
    served.flow("inner", "workflow: [{id: last, type: assign, values: {n: 2}}]")
    served.flow(
        "nested",
        """
        workflow:
          - {id: last, type: assign, values: {n: 1}}
          - {id: sub, type: flow, flow: ../inner}
          - id: fan
            type: for_each
            over: range(250) | list
            max_failures: 1
            body:
              - {id: bad, type: command, when: "item in (7, 120)", run: exit 1}
              - {id: good, type: assign, values: {m: item}}
          - {id: never, type: command, run: "true"}
        """,
    )
    job = served.launch("nested")
    served.until(job, "failed")
    at = f"/api/jobs/{job}"
    _, sub, fan, never = served.get(f"{at}/graph")
    assert (sub["inside"][0]["path"], never["status"]) == ("sub/last", "pending")
    assert [(n["id"], n["status"]) for n in fan["inside"]] == [
        ("bad", "failed"),
        ("good", "pending"),
    ]
    (passes,) = fan["passes"]
    assert (passes["counts"], passes["failed"]) == ({"ok": 119, "failed": 2}, [7, 120])
    fan = served.get(f"{at}/graph", step="fan[101]/good")[2]
    assert fan["inside"][1]["path"] == "fan[101]/good"
    window = fan["passes"][0]["window"]
    assert (len(window), window["119"], window["120"], window["199"]) == (
        100,
        "ok",
        "failed",
        "pending",
    )
    assert served.get(f"{at}/step", path="last")["writes"] == {"n": 1}  # not the sub-flow's
    assert served.client.get(f"{at}/step", params={"path": "never"}).status_code == 404
    for query in (
        "",
        "step=fan[249]",
        "step=fan[7]/bad",
        "step=fan",
        "step=none",
        "tab=details",
        "tab=climb",
    ):
        assert served.client.get(f"/jobs/{job}?{query}").status_code == 200
    assert "fan[120]/bad" in served.client.get(f"/jobs/{job}/report").text


def test_a_run_that_tolerated_a_failure_is_never_listed_as_plainly_completed(served):
    served.flow("flawed", "workflow: [{id: a, type: command, run: exit 1, on_failure: continue}]")
    job = served.launch("flawed")
    served.until(job, "completed")
    (row,) = served.get("/api/jobs", flow="flawed")
    assert (row["status"], row["tolerated_count"]) == ("completed", 1)
    for address in ("/", "/history?flow=flawed", f"/jobs/{job}", f"/jobs/{job}/log.txt"):
        assert "completed with failures" in served.client.get(address).text
    assert f"{job}  completed with failures" in re.sub("  +", "  ", served.saage("runs").stdout)


def test_a_fan_out_that_let_an_item_fail_is_marked_and_opens_at_that_item(served):
    served.flow(
        "lenient",
        """
        workflow:
          - id: fan
            type: for_each
            over: "[0, 1, 0]"
            max_failures: 1
            body: [{id: a, type: command, run: "exit {{ item }}"}]
        """,
    )
    job = served.until(served.launch("lenient"), "completed")
    (fan,) = served.get(f"/api/jobs/{job['job_id']}/graph")
    assert fan["tolerated"] and fan["inside"][0]["path"] == "fan[1]/a"


def test_a_scripted_run_says_so_on_its_page(served):
    served.flow("played", "workflow: [{id: a, type: agent, prompt: Hi}]", "replies: {a: [Hello.]}")
    job = served.post("/api/jobs", 201, flow="played", provider="scripted")["job_id"]
    served.until(job, "completed")
    assert "no real model" in served.client.get(f"/jobs/{job}").text


def test_the_graph_has_the_sub_flow_that_the_run_found_by_name(served):
    project = served.folder / "elsewhere"
    (project / "flows").mkdir(parents=True)
    (project / "flows/part.yaml").write_text(
        "workflow: [{id: ask, type: gate, prompt: Well}, {id: later, type: command, run: 'true'}]"
    )
    (project / "whole.yaml").write_text("workflow: [{id: sub, type: flow, flow: part}]")
    command = [*SAAGE, "run", "whole.yaml", "--run-id", "whole"]
    assert subprocess.run(command, cwd=project, env=served.env, capture_output=True).returncode == 3
    (project / "whole.yaml").unlink()
    (sub,) = served.get("/api/jobs/whole/graph")
    assert {node["id"]: node["status"] for node in sub["inside"]} == {
        "ask": "waiting",
        "later": "pending",
    }


def test_a_newcomer_is_offered_the_installed_and_the_built_in_flows(own_server):
    server = own_server
    (server.folder / "flows").rename(server.home / "flows")
    server.start()

    def names():
        return {flow["name"] for flow in server.get("/api/flows")}

    assert {"greet", "story_writer"} <= names()
    assert "built-in flows" in server.client.get("/").text
    server.flow("mine", "workflow: [{id: a, type: command, run: 'true'}]")
    assert {"greet", "mine"} <= names() and "story_writer" not in names()
    assert "built-in flows" not in server.client.get("/").text


def test_a_trigger_never_takes_a_built_in_flow_for_its_own(project):
    trigger = "triggers: {nightly: {type: cron, schedule: '0 0 * * *', flow: story_writer}}"
    project.write(saage_home() / "server.yaml", trigger)
    assert "no flow 'story_writer'" in project.saage("serve", "--port", 0, code=2).stderr


def test_only_long_ledgers_are_read_ahead_and_within_a_limit(project, monkeypatch):
    for name, items in (("old", 50), ("long", 50), ("short", 1)):
        body = [{"id": "a", "type": "assign", "values": {"n": 1}}]
        fan = {"id": "fan", "type": "for_each", "over": f"range({items}) | list", "body": body}
        api.run_flow({"workflow": [fan]}, run_id=name)
    size = (listing := RunList()).ledger_bytes("long")
    monkeypatch.setattr(run_cache, "QUICK_BYTES", size // 2)
    monkeypatch.setattr(run_cache, "_READ_AHEAD_BYTES", size * 3 // 2)
    (runs := run_cache.RunCache(listing)).read_ahead()
    assert [name for name in ("old", "long", "short") if runs.get(name).is_folded] == ["long"]


def test_plain_words_give_a_proposal_and_launch_nothing(served):
    before = served.client.get("/api/jobs").headers["x-total-count"]
    assert "parser_provider" in served.post("/api/parse", 503, text="greet Ada")["detail"]
    with StandIn() as model, served.using(model):
        knobs = '[{"name": "times", "value": "5"}, {"name": "pace", "value": "slow"}]'
        model.queue(f'{{"flow": "greet", "knobs": {knobs}, "note": ""}}')
        proposal = served.post("/api/parse", text="greet five times, slowly")
        assert (proposal["flow"], proposal["overrides"]) == ("greet", {"times": 5})
        assert "'pace'" in proposal["note"]
        assert "Whom to greet." in model.requests[0].system and not model.requests[0].tools
        model.queue('{"flow": "../x", "knobs": [], "note": "No such thing."}', "Sure!", Fail(401))
        assert "No such thing." in served.post("/api/parse", 422, text="bake")["detail"]
        assert "JSON" in served.post("/api/parse", 502, text="bake")["detail"]
        assert "did not answer" in served.post("/api/parse", 502, text="bake")["detail"]
    assert served.client.get("/api/jobs").headers["x-total-count"] == before


def test_the_run_page_lists_deleted_files(served):
    step = "{id: a, type: command, run: rm obsolete.txt}"
    folder = served.flow("tidy", f"{{snapshots: true, workspace: ., workflow: [{step}]}}")
    (folder / "obsolete.txt").write_text("")
    job = served.launch("tidy")
    served.until(job, "completed")
    page = served.client.get(f"/jobs/{job}?tab=details").text
    assert "obsolete.txt" in page.partition("Files deleted")[2]
