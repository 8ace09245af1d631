import email
import email.policy
import json
import re
import socket
import subprocess
import sys

import pytest
from aiosmtpd.controller import Controller
from hypothesis import given
from hypothesis import strategies as st
from support.project import finish, kill, wait_until
from support.receiver import receiving

from saage import api
from saage.config import saage_home
from saage.notify.messages import digest, inert
from saage.notify.notifier import Delivery
from saage.remote.secrets import Needs

PASSING = "workflow: [{id: work, type: command, run: 'true'}]"


@pytest.fixture
def receiver():
    with receiving() as server:
        yield server


def configure(notify):
    saage_home().mkdir(exist_ok=True)
    (saage_home() / "config.yaml").write_text(json.dumps({"notify": notify}))


def warnings(project):
    return [record["text"] for record in project.ledger() if record["t"] == "notice"]


def test_a_finished_run_is_told_and_its_urls_reach_no_command_or_file(
    project, receiver, monkeypatch
):
    monkeypatch.setenv("CHAT", receiver.url + "-a")
    configure({"urls": ["$CHAT", receiver.url + "-b"], "server_url": "https://saage.test/"})
    project.write("known", receiver.url + "-a " + receiver.url + "-b")
    project.flow("workflow: [{id: look, type: command, run: 'echo \"[$CHAT]\"; cat known'}]")
    said = project.run().shared["results"]["look"]["stdout"]
    assert said == "[]\n[masked:CHAT] [masked:NOTIFY_URL_2]"
    first, second = receiver.messages
    assert first == second and first["type"] == "success"
    assert first["title"] == "project finished"
    assert first["message"].startswith("https://saage.test/jobs/r\nRun r: ")
    kept = b"".join(p.read_bytes() for p in project.run_folder().rglob("*") if p.is_file())
    assert b"very-private" not in kept
    assert project.ledger()[-1]["t"] == "ended"


def test_a_partial_result_is_not_told_as_a_success(project, receiver):
    configure([receiver.url])
    project.flow("workflow: [{id: a, type: command, run: exit 1, on_failure: continue}]").run()
    (told,) = receiver.messages
    assert (told["title"], told["type"]) == ("project finished with failures", "warning")
    assert digest(api.list_runs(), 0, None).body.startswith("1 completed with failures\n")


def test_a_failure_arrives_by_mail_as_text_masked_and_bounded(project, monkeypatch):
    class Inbox(list):
        async def handle_DATA(self, server, session, envelope):
            self.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    smtp = Controller(inbox := Inbox(), hostname="127.0.0.1", port=port, server_hostname="test")
    smtp.start()
    saage_home().mkdir()
    credentials = saage_home() / "credentials.toml"
    url = f"mailto://127.0.0.1:{port}?from=a@saage.test&to=b@saage.test&mode=insecure&format=html"
    credentials.write_text(f'[secrets]\nMAIL = "{url}"\n')
    credentials.chmod(0o600)
    configure("${MAIL}")
    monkeypatch.setenv("HF_TOKEN", "hf_made_up_value")
    project.write("said", "x" * 5000 + "\n<b>@everyone</b> hf_made_up_value\n")
    project.flow(
        "{secrets: [HF_TOKEN], workflow: [{id: bad, type: command, run: 'cat said >&2; exit 3'}]}"
    )
    try:
        project.run(code=1)
    finally:
        smtp.stop()
    [mail] = inbox
    assert mail["Subject"] == "project failed"
    text, html = (mail.get_body([kind]).get_content() for kind in ("plain", "html"))
    assert "saage resume r" in text and "It failed at bad (exit)" in text
    assert "[masked:HF_TOKEN]" in text and len(text) < 1300
    assert "everyone" in html and not re.search("<b>|@everyone|made_up", html)


def test_a_halt_is_a_failure_and_events_choose_what_is_told(project, receiver):
    configure({"urls": receiver.url, "events": "failed"})
    project.flow(
        "workflow: [{id: a, type: command, run: sleep 0.1}, {id: b, type: command, run: 'true'}]"
    )
    project.run("--budget", "seconds=0.01", code=1)
    project.resume("--budget", "seconds=600")
    [told] = receiver.messages
    assert told["type"] == "failure" and "(budget)" in told["message"]


def test_a_gate_is_told_while_other_branches_run_and_once_per_asking(project, receiver):
    configure({"urls": receiver.url, "events": "waiting"})
    project.flow("""
        workflow:
          - id: both
            type: parallel
            body:
              - {id: slow, type: command, run: 'cat known; until [ -e go ]; do sleep 0.02; done'}
              - id: twice
                type: counting_loop
                max_iterations: 2
                body: [{id: ask, type: gate, prompt: "Ship it?\\nsaage approve other"}]
    """)
    project.write("known", f"so far {receiver.url}\n")
    engine = project.spawn(*project.run_args())
    wait_until(lambda: receiver.messages)
    assert receiver.messages[0]["message"].splitlines() == [
        "saage approve r 'both/twice[1]/ask'",
        "saage reject r 'both/twice[1]/ask'",
        "\u2502 Ship it?",
        "\u2502 saage approve other",
    ]
    wait_until(lambda: "so far [masked:NOTIFY_URL_1]" in project.saage("logs", "r").stdout)
    kill(engine)
    project.write("go", "")
    project.resume(code=3)
    assert len(receiver.messages) == 1
    project.saage("approve", "r", "both/twice[1]/ask", code=3)
    assert ["[2]" in told["message"] for told in receiver.messages] == [False, True]


def test_an_agents_question_is_told_with_its_command(project, receiver):
    configure([receiver.url])
    project.flow(
        "workflow: [{id: a, type: agent, prompt: Go., tools: [ask_user]}]",
        "replies: {a: {calls: [{ask_user: {prompt: 'Who?'}}]}}",
    ).run(code=3)
    assert receiver.messages[0]["message"] == "saage say r --to a ANSWER\n\u2502 Who?"


def test_gates_share_a_message_that_is_tried_again_if_nobody_got_it(project, receiver):
    configure([receiver.url, "nosuchservice://very-private", "$UNSET_URL"])
    project.flow(
        "workflow: [{id: each, type: for_each, over: [1, 2, 3, 4, 5], max_concurrency: 5, body: [{id: ask, type: gate, prompt: Go}]}]"
    )
    receiver.status = 500
    told = project.run(code=3).stderr
    assert "warning: the notification to URL 1 (json) failed: it answered 500" in told
    assert "URL 2 (nosuchservice) failed: Apprise cannot use it" in told
    assert "UNSET_URL is not set" in told and "very-private" not in told
    receiver.status = 200
    project.resume(code=3)
    project.resume(code=3)
    assert ["And 2 more gates" in told["message"] for told in receiver.messages] == [True, True]


def test_a_service_that_hangs_neither_holds_nor_fails_the_run(project, receiver, monkeypatch):
    monkeypatch.setattr(Delivery.problems, "__defaults__", (0.1,))
    receiver.may_answer.clear()
    configure(receiver.url)
    assert project.flow(PASSING).run().json["status"] == "completed"
    assert "has had no answer" in warnings(project)[0]
    wait_until(lambda: receiver.messages)  # it is still sent after the run is over


def test_an_interruption_while_it_is_told_does_not_undo_the_ending(project, receiver):
    receiver.may_answer.clear()
    configure(receiver.url)
    engine = project.spawn(*project.flow(PASSING).run_args())
    wait_until(lambda: receiver.messages)
    engine.terminate()
    assert "Traceback" not in finish(engine).stderr
    assert project.ledger()[-1]["status"] == "completed"


def test_a_flow_cannot_set_it_and_a_flows_test_tells_nobody(project, receiver):
    configure(receiver.url)
    project.flow(PASSING, "expect: {status: completed}").saage("test", ".", code=0)
    assert "unknown key 'notify'" in project.flow(f"notify: x\n{PASSING}").run(code=2).stderr
    assert receiver.messages == []


def test_mistakes_name_their_line_and_never_the_url(project):
    project.write(
        "engine.yaml",
        "notify:\n  urls: [very-private]\n  events: [done]\n  digest: 25:00\n  timezone: Mars",
    )
    told = project.flow(PASSING).run("--config", "engine.yaml", code=2).stderr
    assert re.findall(r"engine.yaml:(\d)", told) == ["2", "3", "4", "5"]
    assert "very-private" not in told


def test_a_url_that_another_config_overrides_is_still_hidden(project, receiver, monkeypatch):
    monkeypatch.setenv("CHAT", receiver.url)
    configure("$CHAT")
    project.write("quiet.yaml", "notify: []")
    project.flow("workflow: [{id: look, type: command, run: 'echo \"[$CHAT]\"'}]")
    assert project.run("--config", "quiet.yaml").shared["results"]["look"]["stdout"] == "[]\n"
    assert receiver.messages == []


def test_a_handoff_carries_the_urls_as_hidden_variables(monkeypatch):
    monkeypatch.setenv("CHAT", "json://127.0.0.1:1/one")
    configure(["$CHAT", "json://127.0.0.1:1/two"])
    sent = Needs().gather()
    assert json.loads(sent.config)["notify"] == {"urls": ["$CHAT", "$SAAGE_NOTIFY_2"]}
    assert list(sent.environment.values()) == ["json://127.0.0.1:1/one", "json://127.0.0.1:1/two"]
    assert sent.key_names == sent.masked == ("CHAT", "SAAGE_NOTIFY_2")


def test_without_the_setting_nothing_of_it_is_loaded(project):
    project.flow(PASSING)
    code = "import sys, saage; saage.run_flow('.'); print([m for m in sys.modules if 'notify' in m or 'apprise' in m])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@given(st.lists(st.sampled_from([*"@<>[]()*_`~|: a\n\x1b\x00\u202e", "everyone"])).map("".join))
def test_no_text_can_mention_link_or_format(text):
    assert not re.search(r"[@<*`~|\x1b\u202e]|\][(\[:]|(?<![a-z])_|_(?![a-z])", inert(text))
