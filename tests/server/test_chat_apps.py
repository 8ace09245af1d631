"""Slack and Feishu: the real SDKs, through a real `saage serve`, against loopback stand-ins."""

import json
import subprocess
import sys
from unittest import mock

import pytest
from support.chat_apps import Feishu, Slack
from support.marks import slow
from support.project import wait_until
from support.served import Served
from support.standin import StandIn, call

FLOWS = {
    "deploy": """
        inputs: {target: {default: staging}}
        shared: {dry_run: true, question: Ship it?}
        workflow:
          - {id: look, type: command, run: "echo started >> {{ run.id }}.starts; env > {{ run.id }}.env"}
          - {id: sign_off, type: gate, prompt: "{{ question }}"}
        outputs: {sent_to: target}
    """,
    "rework": """
        workflow:
          - id: again
            type: retry_loop
            max_iterations: 3
            action: {id: build, type: command, run: echo built}
            check: {id: review, type: gate, prompt: "{{ question }}"}
        shared: {question: Good?}
    """,
    "asks": "workflow: [{id: a, type: agent, prompt: Go., tools: [ask_user]}]",
    "wide": """
        workflow:
          - id: all
            type: for_each
            over: range(500) | list
            max_concurrency: 500
            body: [{id: ok, type: gate, prompt: "Item {{ item }}?"}]
    """,
}
# Feishu's SDK takes seconds to import, in every server.
SERVICES = [pytest.param(Slack, id="slack"), pytest.param(Feishu, id="feishu", marks=slow)]
APPS = pytest.mark.parametrize("service", SERVICES)


def server_for(folder, app, **variables):
    server = Served(folder, **dict(app.SECRETS) | variables)
    for name, text in FLOWS.items():
        server.flow(name, text)
    (server.home / "server.yaml").write_text(json.dumps({"chat_apps": {app.NAME: app.settings()}}))
    return server


def started(server):
    hurried = f"""if True:
        from saage.cli import main
        from saage.server.chat_apps.slack import Slack
        Slack.rate = Slack.rate[0], Slack.rate[1] / {Slack.HURRY}
        main()
    """
    with mock.patch("support.served.SAAGE", [sys.executable, "-c", hurried]):
        return server.start()


def assert_clean(server, app):
    assert not app.rejections and "Traceback" not in server.output
    assert "made-up" not in server.output + "".join(json.dumps(c.content) for c in app.shown)


@pytest.fixture(scope="module", params=SERVICES)
def channel(request, tmp_path_factory):
    with request.param() as app, StandIn() as model:
        server = started(server_for(tmp_path_factory.mktemp("apps"), app))
        with server.using(model):
            yield server, app, model
        server.close()
        assert_clean(server, app)


def proposing(flow, **knobs):
    pairs = [{"name": name, "value": value} for name, value in knobs.items()]
    return json.dumps({"flow": flow, "knobs": pairs, "note": ""})


def test_a_card_answers_its_own_asking_once_and_only_for_listed_users(channel):
    server, app, _ = channel
    odd = '<!channel> <at id=all></at> [x](y) *&* \u202e"' + "\u5b57" * 20_000
    secret = dict(app.SECRETS)["SECRET"]
    job = server.launch("rework", question=f"{secret} {odd}")
    first = app.card(job)
    assert "[masked:" in first.text and '<!channel> <at id=all></at> [x](y) *&* "' in first.text
    assert "<" not in first.markup and "rework waits" in first.text and not first.thread
    assert f"{server.url}/jobs/{job}" in first.text and server.token not in first.text
    approve, reject = first.buttons["Approve"], first.buttons["Reject"]

    app.click(first, approve, user=app.STRANGER)
    assert f"ignored {app.STRANGER}" in server.output
    app.limits_next_post = True
    app.deliver(app.click(first, reject, "too <slow> & dull"))
    app.click(first, reject, "too <slow> & dull")
    assert app.card("rework: rejected") is first and not first.buttons and not first.has_box
    assert "Note: too <slow> & dull" in first.text and app.ADA in first.text
    second = app.card("rework waits")

    app.click(first, approve, user=app.BOB)
    app.card("no longer waits for this answer", first.id)
    [gate] = server.until(job, "waiting")["gates"]
    assert gate["path"] == "again[2]/review"

    server.post(f"/api/jobs/{job}/approve", note="from the page")
    assert app.card("rework: approved") is second and not second.buttons
    assert "from the page" in second.text and app.ADA not in second.text
    app.card("rework: completed", second.id)
    assert len(app.cards(thread=first.id)) == 1


def test_a_reply_answers_the_question_of_its_thread_and_never_a_newer_one(channel):
    server, app, model = channel
    model.queue(call("ask_user", prompt="Colour?"), call("ask_user", prompt="Size?"), "Done.")
    job = server.launch("asks")
    first = app.card("Colour?")
    app.write("written before it asked", first.id, at=first.at - 1)
    app.card("It is not an answer", first.id)
    app.write("from a stranger", first.id, user=app.STRANGER)
    app.write("from a bot", first.id, how="bot")
    app.write("from an edit", first.id, how="edit", mention=True)
    app.write("a < b && c, as in https://example.com/?a=1&b=2\nplease", first.id, mention=True)
    app.card("Sent as the answer", first.id)
    second = app.card("Size?")
    assert (
        model.requests[-1]
        .tool_results[-1]
        .endswith("a < b && c, as in https://example.com/?a=1&b=2\nplease")
    )
    assert app.card("asks: answered") is first

    app.write("no, blue", first.id)
    wait_until(lambda: len(app.cards("It is not an answer", first.id)) == 2)
    assert [gate["prompt"] for gate in server.until(job, "waiting")["gates"]] == ["Size?"]
    app.click(second, second.buttons["Answer"], "large", user=app.BOB)
    server.until(job, "completed")
    heard = json.dumps(model.requests[-1].messages)
    assert model.requests[-1].tool_results[-1].endswith("large") and heard.count("no, blue") == 1
    assert "from a" not in heard and heard.count("please") == 1


def test_a_mention_proposes_a_launch_and_what_was_shown_runs_once(channel):
    server, app, model = channel
    calls = len(model.requests)
    model.queue(
        proposing("deploy", target="prod\nx"), proposing("deploy", target="moon", dry_run="maybe")
    )
    app.write("deploy", mention=True, user=app.STRANGER)
    app.write("deploy", mention=True, channel=app.OTHER_CHANNEL)
    app.write("people talk about a deploy")
    thread = app.write("deploy to prod", mention=True)
    stale = app.card("Launch deploy?", thread)
    assert 'target = "prod\\nx"\ndry_run = true' in stale.text
    assert [request.last for request in model.requests[calls:]] == ["deploy to prod"]

    server.flow("deploy", FLOWS["deploy"].replace("dry_run: true", "dry_run: false"))
    app.click(stale, stale.buttons["Launch"])
    proposal = app.card("dry_run = false", thread)
    assert app.card("Not launched") is stale and not server.get("/api/jobs", flow="deploy")
    launch = proposal.buttons["Launch"]
    app.deliver(app.click(proposal, launch))
    app.click(proposal, launch)
    gate = app.card("deploy waits", thread)
    [job] = (each["job_id"] for each in server.get("/api/jobs", flow="deploy"))
    assert app.card("deploy: launched") is proposal and job in proposal.text
    app.click(gate, gate.buttons["Approve"])
    assert "sent_to: prod\nx" in app.card("deploy: completed", thread).text
    assert next(server.folder.rglob(f"{job}.starts")).read_text() == "started\n"
    inherited = next(server.folder.rglob(f"{job}.env")).read_text()
    assert "PATH=" in inherited and "made-up" not in inherited and "BOT=" not in inherited

    other = app.card("moon", app.write("to the moon", mention=True))
    launch = other.buttons["Launch"]
    assert "dry_run: Not filled in" in other.text
    app.click(other, other.buttons["Dismiss"])
    app.click(other, launch)
    app.card("Dismissed")
    assert len(server.get("/api/jobs", flow="deploy")) == 1


def test_only_a_chat_that_was_launched_here_is_posted(channel):
    server, app, model = channel
    model.queue("For the page.", proposing("chat", prompt="Hello"), "For the thread.", "Again.")
    server.until(server.launch("chat", prompt="Hi"), "waiting")
    thread = app.write("say hello", mention=True)
    proposal = app.card("Launch chat?", thread)
    app.click(proposal, proposal.buttons["Launch"])
    assert not app.card("For the thread.", thread).buttons
    app.write("once more", thread)
    app.card("Again.", thread)
    assert model.requests[-1].last.endswith("once more") and not app.cards("For the page.")


@slow
@APPS
def test_cards_and_events_hold_across_outages_kills_and_two_servers(tmp_path, service):
    with service() as app:
        first = server_for(tmp_path, app)
        first.saage("run", "deploy", "--run-id", "old")
        app.is_down = True
        started(first)
        second = started(server_for(tmp_path / "second", app, SAAGE_HOME=str(first.home)))
        try:
            wait_until(lambda: "cannot be reached" in first.output)
            wait_until(lambda: "another saage server" in second.output)
            app.is_down = False
            app.card("with no card: 1 run")
            wait_until(lambda: app.connections)
            opened = app.opened
            app.hang_up()
            wait_until(lambda: app.opened > opened)

            job = first.launch("wide")
            app.card("495 more gates")
            cards = app.cards("wide waits")
            assert len(cards) == 5 and len(app.connections) == 1
            app.holds_next_post = True
            click = app.click(cards[0], cards[0].buttons["Approve"])
            wait_until(lambda: len(app.cards("Item")) == 6)
            first.process.kill()
            wait_until(lambda: app.opened > opened + 1)

            app.deliver(click)
            held = app.cards("Item")[5]
            app.click(held, held.buttons["Approve"])
            wait_until(lambda: "wide: approved" in held.text and app.cards("493 more gates"))
            wait_until(lambda: len(app.cards("wide waits")) == 5)
            assert len(second.until(job, "waiting")["gates"]) == 498
            assert len(app.shown) == 9 and not app.cards("Run old")
        finally:
            first.process.kill()
            first.stop()
            second.close()
        assert_clean(first, app)
        assert_clean(second, app)


@APPS
def test_a_refused_secret_is_logged_and_the_pages_go_on(tmp_path, service):
    with service() as app:
        server = server_for(tmp_path, app, SECRET="xapp-made-up-and-wrong").start()
        try:
            wait_until(lambda: "error:" in server.output)
            assert f"refused `{'app_token' if service is Slack else 'app_id'}`" in server.output
            assert server.get("/api/flows")
        finally:
            server.close()
        assert_clean(server, app)


def test_mistakes_in_the_settings_stop_the_server_with_their_lines(tmp_path):
    server = Served(tmp_path, WRONG="xoxb-made-up-bot-token")
    slack = "chat_apps:\n  slack:\n    bot_token: $UNSET\n    app_token: $WRONG\n    channel: C1\n"
    feishu = "  feishu: {app_id: cli_a, app_secret: s, channel: oc_a, users: [%s]}\n"
    (server.home / "server.yaml").write_text(slack + feishu % "")
    refused = server.saage("serve", "--port", 0)
    assert refused.returncode == 2 and refused.stderr.count("users") == 2

    (server.home / "server.yaml").write_text(slack + "    users: [U1]\n" + feishu % "ou_a")
    program = "import sys; sys.modules['lark_oapi'] = None; from saage.cli import main; main()"
    command = [sys.executable, "-c", program, "serve", "--port", "0"]
    said = subprocess.run(
        command, env=server.env, cwd=tmp_path, capture_output=True, text=True
    ).stderr
    assert "server.yaml:3: slack: UNSET is not set" in said and "made-up" not in said
    assert "server.yaml:4: slack: its app_token must be the one that starts with xapp-" in said
    assert "server.yaml:7: feishu: it needs the `feishu` extra" in said


def test_a_server_without_chat_apps_imports_neither_sdk(tmp_path):
    program = """if True:
        import sys
        from saage.server import app, settings
        app.ServerState(settings.load_settings())
        assert not {"slack_sdk", "lark_oapi"} & set(sys.modules)
    """
    subprocess.run(
        [sys.executable, "-c", program], env=Served(tmp_path).env, cwd=tmp_path, check=True
    )
