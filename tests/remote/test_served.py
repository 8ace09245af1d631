import pytest
from support.marks import slow
from support.project import wait_until
from support.served import Served

from saage.config import saage_home


@pytest.fixture
def server(laptop, tmp_path):
    server = Served(tmp_path / "served", SAAGE_HOME=str(saage_home())).start()
    yield server
    server.stop()
    assert "Traceback" not in server.output


@slow
def test_a_handed_run_is_followed_and_steered_from_its_page(laptop, server):
    box = laptop.box()
    laptop.flow("""
        workflow:
          - {id: work, type: command, run: 'until [ -e go ]; do sleep 0.02; done; seq 99999'}
          - {id: gate, type: gate, prompt: "Go on?"}
          - {id: hold, type: command, run: sleep 100}
    """)
    laptop.handoff()
    box.file(laptop.folder / "go").touch()
    wait_until(lambda: "Waiting for you" in server.client.get("/jobs/r").text)  # it has looked
    assert "not on this machine" in server.client.get("/jobs/r/log.txt").text
    first = server.until("r", "waiting")["gates"][0]
    assert first["if_rejected"] == "If you reject, the run fails."
    server.post("/api/jobs/r/reject", gate=first["id"], note="not yet")
    assert server.until("r", "failed")["error"]["message"] == "it was rejected: not yet"
    laptop.wait_for_engine_to_leave(box)
    server.post("/api/jobs/r/resume")
    second = server.until("r", "waiting")["gates"][0]
    stale = server.post("/api/jobs/r/approve", 409, gate=first["id"])
    assert "no longer waits" in stale["detail"]
    server.post("/api/jobs/r/approve", gate=second["id"])
    server.post("/api/jobs/r/reject", 409, gate=second["id"])
    assert server.get("/jobs/r/receipt", gate=first["id"]) == {"approved": False}
    server.until("r", "running")
    with server.stream("/api/jobs/r/logs") as events:
        assert any("sleep 100" in str(event.data) for event in events)
    assert server.post("/api/jobs/r/cancel")["status"] == "cancelled"

    laptop.wait_for_engine_to_leave(box)
    server.post("/api/jobs/r/resume")
    box.close()
    wait_until(lambda: "as it was last seen" in server.client.get("/jobs/r").text)
    assert "no connection" in server.post("/api/jobs/r/cancel", 502)["detail"]
