"""Which runs Home and the lists count as waiting."""

from support.marks import slow
from support.project import wait_until


@slow
def test_a_card_on_the_page_outlasts_newer_ones_and_links_to_changes(own_server):
    server = own_server.start()
    server.flow(
        "edits",
        """
        workflow:
          - {id: write, type: agent, prompt: Write., tools: write_file}
          - {id: review, type: gate, prompt: "Good?"}
        """,
        "replies: {write: [{calls: [{write_file: {path: a.txt, content: hi}}]}, Done.]}",
    )
    old = server.post("/api/jobs", 201, flow="edits", provider="scripted")["job_id"]
    assert server.until(old, "waiting")["gates"][0]["has_changes"]
    assert f"/jobs/{old}/changes?gate=review%40" in server.client.get("/").text

    server.until(new := server.launch("gated"), "waiting")
    for number in range(20):
        (copy := server.home / "runs" / f"copy{number}").mkdir()
        (copy / "ledger.jsonl").write_bytes((copy.with_name(new) / "ledger.jsonl").read_bytes())
    wait_until(lambda: "2 more waiting" in server.client.get("/").text)
    assert f'data-job="{old}"' not in server.client.get("/").text
    kept = server.client.get("/", headers={"Saage-Have": f"gates-{old}"}).text
    assert f'data-job="{old}"' in kept and "1 more waiting" in kept


def test_an_idle_chat_waits_for_nobody(served):
    job = served.post(
        "/api/jobs", 201, flow="chat", provider="scripted", overrides={"prompt": "Hi"}
    )["job_id"]
    assert wait_until(lambda: served.get(f"/api/jobs/{job}")["gates"])[0]["kind"] == "message"
    served.until(job, "waiting")
    assert served.get("/api/jobs", status="waiting", q=job) == []
    assert job not in served.client.get("/").text
    assert 'class="card waiting gate"' not in served.client.get(f"/jobs/{job}").text
    assert f'href="/chat/{job}"' in served.client.get("/history?status=idle").text


def test_a_chat_in_the_users_own_flow_has_a_page(own_server):
    server = own_server.start()
    server.flow(
        "talk",
        "workflow: [{id: talk, type: chat, prompt: Hi, agent: {id: a, type: agent, prompt: Talk.}}]",
        "replies: {a: [Hello there.]}",
    )
    job = server.post("/api/jobs", 201, flow="talk", provider="scripted")["job_id"]
    server.until(job, "waiting")
    assert "Hello there." in server.client.get(f"/chat/{job}").text
