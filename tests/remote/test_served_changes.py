from support.marks import slow
from support.served import Served

from saage.config import saage_home


@slow
def test_a_handed_runs_changes_are_reviewed_and_undone_from_its_page(laptop, tmp_path):
    box = laptop.box()
    laptop.flow("""
        snapshots: true
        workflow:
          - {id: one, type: command, run: echo first > a}
          - id: apart
            type: sequence
            worktree: true
            body:
              - {id: two, type: command, run: echo second > b}
              - {id: ask, type: gate, prompt: Well}
    """)
    laptop.handoff()
    laptop.wait("waiting")
    laptop.wait_for_engine_to_leave(box)
    server = Served(tmp_path / "served", SAAGE_HOME=str(saage_home())).start()

    def page(**query):
        return server.client.get("/jobs/r/changes", params=query).text

    try:
        at_gate = page(gate=server.until("r", "waiting")["gates"][0]["id"])
        assert "+second" in at_gate and "+first" not in at_gate
        assert "+first" in page() and "Undo the changes" in page()
        assert server.post("/api/jobs/r/undo", redo=False)["files"] == ["a"]
        assert not box.file(laptop.folder / "a").exists() and "Restore" in page()
        assert "undone already" in server.post("/api/jobs/r/undo", 409, redo=False)["detail"]
        assert "saage " not in server.post("/api/jobs/r/apply", 409)["detail"]
        assert "cannot be compared" in server.client.get("/compare?a=r&b=r").text
        box.close()
        assert "no connection" in page(step="one")
    finally:
        server.stop()
    assert "Traceback" not in server.output
