"""Bedrock, Vertex, Foundry, Azure and Gemini, through the real SDKs and credential libraries."""

import json
import os
import socket
import sys
from functools import cache

import pytest
from click.testing import CliRunner
from support.standin import Events, Fail, Say, call
from support.standin_clouds import Clouds, frame

from saage.cli import cli
from saage.config import Config, Credentials, ProviderSpec, load_config, load_credentials
from saage.harness.external import claude
from saage.providers.catalog import url_of
from saage.providers.pool import Providers
from saage.remote.secrets import Needs

KEY, SECRET, SESSION = "made-up-key-0123", "made-up-aws-secret-4567", "made-up-session-8901"
MODELS = {
    "anthropic": "claude-sonnet-5-6",
    "bedrock": "us.anthropic.claude-haiku-4-5-20251001-v1:0",
    "vertex": "claude-opus-4-5@20251101",
    "foundry": "claude-sonnet-5-6",
    "azure": "gpt-6.2-sol",
    "gemini": "gemini-3.8-flash",
    "local": "m",
}
ASK = "workflow: [{id: a, type: agent, prompt: Hi}]"
LOOK = """
    budget: {usd: 5}
    workflow: [{id: a, type: agent, prompt: Hi, tools: [run_command]}]
"""


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    look_up, others = socket.getaddrinfo, []

    def guarded(host, *args, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise OSError(f"a test looked for {host}")
        return look_up(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "AzureCliCredential")  # no managed identity
    yield
    assert not others


@pytest.fixture
def server():
    with Clouds() as server:
        yield server
    assert not server.rejections


@pytest.fixture
def export(monkeypatch):
    return lambda **variables: [monkeypatch.setenv(*pair) for pair in variables.items()]


@pytest.fixture
def use(server, project, home):
    """Saves a default provider at the stand-in."""

    def save(kind, **settings):
        retry = {"base_delay": 0.001}
        spec = {"type": kind, "model": MODELS[kind], "base_url": server.url(kind), "retry": retry}
        spec = {name: value for name, value in (spec | settings).items() if value}
        project.write(home / ".saage/config.yaml", json.dumps({"provider": spec}))

    return save


@pytest.fixture
def aws(server, export):
    server.aws_secrets["MADEUP"] = SECRET
    export(AWS_ACCESS_KEY_ID="MADEUP", AWS_SECRET_ACCESS_KEY=SECRET, AWS_SESSION_TOKEN=SESSION)
    export(AWS_REGION="eu-west-1")


@cache
def private_key():
    from cryptography.hazmat.primitives import serialization as s
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048)
    return key.private_bytes(s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption()).decode()


@pytest.fixture
def google(server, export, home):
    account = {
        "type": "service_account",
        "project_id": "its-project",
        "client_email": "someone@example.invalid",
        "private_key": private_key(),
        "token_uri": f"{server.url('anthropic')}/token",
    }
    (home / "account.json").write_text(json.dumps(account))
    export(GOOGLE_APPLICATION_CREDENTIALS=str(home / "account.json"), CLOUD_ML_REGION="global")
    return home / "account.json"


@pytest.fixture
def az(export, home):
    """Azure's command line, signed in."""
    if os.name != "posix":
        pytest.skip("a shell script")
    token = {"accessToken": "made-up-entra-token", "expires_on": 2**32}
    (home / "az").write_text(f"#!/bin/sh\necho \"$*\" >> {home}/az.log\necho '{json.dumps(token)}'")
    (home / "az").chmod(0o755)
    export(PATH=f"{home}{os.pathsep}{os.environ['PATH']}")
    return home / "az"


def look_around(project, server):
    """A run with a tool call and reasoning, under a budget that needs a price. What `env` gave."""
    server.queue(Say(calls=[("run_command", {"command": "env"})], thinking="Hm."), "Done.")
    assert project.flow(LOOK).run().shared["results"]["a"] == "Done."
    return server.requests[-1].tool_results[0]


def test_bedrock_signs_each_request(project, server, use, aws, export):
    export(AWS_BEARER_TOKEN_BEDROCK="", ANTHROPIC_CUSTOM_HEADERS="X-Gateway: ambient")
    use("bedrock", base_url=f"{server.url('bedrock')}/?b=2&a=1", headers={"anthropic-beta": "new"})
    seen = look_around(project, server)
    assert "AWS_SECRET_ACCESS_KEY" not in seen and "AWS_SESSION_TOKEN" not in seen
    sent = server.requests[-1]
    assert "/eu-west-1/bedrock/aws4_request" in sent.headers["authorization"]
    assert sent.headers["x-amz-security-token"] == SESSION and "x-gateway" not in sent.headers
    assert sent.body["anthropic_beta"] == ["new"] and server.paths[0].endswith("?b=2&a=1")


def test_a_refused_signature_halts_with_advice_and_no_secret(project, server, use, aws):
    server.aws_secrets["MADEUP"] = "another"
    use("bedrock")
    message = project.flow(ASK).run(code=1).error["message"]
    assert "signature does not match" in message and "aws sso login" in message
    assert SESSION not in message and len(server.paths) == 1


def test_a_profile_that_is_renewed_in_mid_run_is_read_again(project, server, use, home, export):
    def sign_in(name):
        server.aws_secrets = {name: f"{SECRET}{name}"}
        keys = f"aws_access_key_id={name}\naws_secret_access_key={SECRET}{name}"
        project.write(home / ".aws/credentials", f"[work]\n{keys}\naws_session_token={SESSION}")

    def respond(request):
        sign_in("NEW")
        return "Done." if request.tool_results else call("list_files")

    project.write(home / ".aws/config", "[profile work]\nregion=ap-south-1")
    export(AWS_PROFILE="work")
    sign_in("OLD")
    server.respond = respond
    use("bedrock")
    project.flow(ASK).run()
    assert "=NEW/" in (signed := server.requests[-1].headers["authorization"])
    assert "/ap-south-1/" in signed

    server.queue(Fail(400, f"no {SESSION}"))
    failed = project.saage("run", "flow.yaml", code=1).stderr
    assert "no [masked:AWS_SESSION_TOKEN]" in failed


def test_bedrocks_faults_in_mid_stream(project, server, use, aws):
    def fault(name):
        return Events([frame({"message": name}, message_type="exception", exception_type=name)])

    use("bedrock")
    server.queue(fault("throttlingException"), Events([b"<html>not frames</html>"]), "Done.")
    project.flow(ASK).run()
    server.queue(fault("validationException"))
    assert "validationException" in project.saage("run", "flow.yaml", code=1).stderr
    assert len(server.requests) == 4


@pytest.mark.parametrize(("seconds", "tokens"), [(3600, 1), (1, 3)])
def test_vertex_renews_its_token_when_due(project, server, use, google, seconds, tokens):
    server.token_seconds = seconds
    use("vertex")
    look_around(project, server)
    assert server.paths[0].startswith("/v1/projects/its-project/locations/global/")
    assert server.requests[-1].headers["authorization"] == f"Bearer made-up-google-token-{tokens}"


def test_a_login_that_ends_in_the_night_halts_and_resumes(project, server, use, google):
    def revoke(request):
        server.token_failure = Fail(400, body={"error": "invalid_grant"})
        return call("list_files")

    server.token_seconds, server.respond = 1, revoke
    use("vertex", project="mine")
    message = project.flow(ASK).run(code=1).error["message"]
    assert "invalid_grant" in message and "gcloud auth application-default login" in message
    server.token_failure = None
    server.queue("Done.")
    assert project.resume().shared["results"]["a"] == "Done."
    assert "/projects/mine/" in server.paths[-1]


def test_a_token_service_that_is_down_is_an_outage(project, server, use, google, export):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = {"token_uri": f"http://127.0.0.1:{closed.getsockname()[1]}/token"}
        google.write_text(json.dumps(json.loads(google.read_text()) | down))
        use("vertex", fallback=[{"type": "local", "model": "m", "base_url": server.url()}])
        server.queue("Done.")
        assert "cannot sign in" in project.flow(ASK).run().stderr


def test_a_refusal_does_not_count_toward_the_context_window(project, server, use):
    use("local", context_window=10_000, fallback=[{"model": "spare"}])
    half = (5000, 10)
    look = Say(calls=[("list_files", {})], usage=half)
    server.queue(Say("No.", stop="refused", usage=half), look, "Done.")
    assert project.flow(ASK).run().shared["results"]["a"] == "Done."
    assert server.requests[-1].tool_results


def test_a_fallback_whose_login_has_ended_does_not_end_the_wait(project, server, use, aws):
    server.aws_secrets["MADEUP"] = "another"
    spare = {"type": "bedrock", "model": "m", "base_url": server.url("bedrock")}
    use("local", retry={"max_attempts": 1, "base_delay": 0.001}, fallback=[spare])
    server.queue(Fail(529), Fail(529), "Done.")
    done = project.flow(ASK).run()
    assert done.shared["results"]["a"] == "Done." and "signature does not match" in done.stderr


@pytest.mark.parametrize("kind", ["foundry", "azure"])
def test_entra_gives_one_token_for_many_calls(project, server, use, az, kind, export):
    export(ANTHROPIC_API_KEY=KEY, OPENAI_API_KEY=KEY)
    use(kind)
    look_around(project, server)
    headers = server.requests[-1].headers
    assert headers["authorization"] == "Bearer made-up-entra-token"
    assert not {"api-key", "x-api-key"} & headers.keys()
    [asked] = az.with_name("az.log").read_text().splitlines()
    assert "https://cognitiveservices.azure.com" in asked


@pytest.mark.parametrize(
    ("kind", "variable", "carriers"),
    [
        ("anthropic", "ANTHROPIC_AUTH_TOKEN", {"authorization"}),
        ("bedrock", "AWS_BEARER_TOKEN_BEDROCK", {"authorization"}),
        ("foundry", "ANTHROPIC_FOUNDRY_API_KEY", {"api-key", "x-api-key"}),
        ("foundry", "ANTHROPIC_FOUNDRY_AUTH_TOKEN", {"authorization"}),
        ("azure", "AZURE_OPENAI_API_KEY", {"api-key"}),
        ("azure", "AZURE_OPENAI_AD_TOKEN", {"authorization"}),
        ("gemini", "GEMINI_API_KEY", {"authorization"}),
    ],
)
def test_each_key_goes_in_its_own_header(project, server, use, export, kind, variable, carriers):
    export(**{variable: KEY}, AWS_REGION="us-east-1")
    use(kind)
    assert f"{variable}=" not in look_around(project, server)
    headers = server.requests[-1].headers
    assert {"authorization", "api-key", "x-api-key"} & headers.keys() == carriers
    assert {headers[name].removeprefix("Bearer ") for name in carriers} == {KEY}


@pytest.mark.parametrize("kind", ["anthropic", "bedrock"])
def test_the_api_version_does_not_follow_the_sdk(project, server, use, aws, kind, monkeypatch):
    for module in ("anthropic._client", "anthropic._cloud_clients.bedrock._client"):
        monkeypatch.setattr(f"{module}.ANTHROPIC_API_VERSION", "2099-01-01")
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    use(kind)
    server.queue("Done.")
    project.flow(ASK).run()
    assert server.requests[0].headers["anthropic-version"] == "2026-10-21"


@pytest.mark.parametrize(
    ("kind", "written", "path"),
    [
        ("local", "/v1/?team=a%2Fb", "/v1/chat/completions?team=a%2Fb"),
        ("anthropic", "/v1?team=a", "/v1/messages?team=a"),
        ("azure", "/", "/openai/v1/responses?api-version=v1"),
        ("azure", "/openai/v1/?api-version=preview", "/openai/v1/responses?api-version=preview"),
        (
            "azure",
            "/openai/responses?api-version=2025-04-01",
            "/openai/responses?api-version=2025-04-01",
        ),
    ],
)
def test_a_base_url_may_have_a_query(project, server, use, export, kind, written, path):
    export(ANTHROPIC_API_KEY=KEY, AZURE_OPENAI_API_KEY=KEY)
    use(kind, base_url=server.url("anthropic") + written)
    server.queue("Done.")
    project.flow(ASK).run()
    assert server.paths == [path]


def test_a_headers_variable_is_kept_like_a_key(project, server, use, export):
    use("local", headers={"X-Gateway": "Pass ${GATEWAY}", "X-Team": "a"})
    project.flow("""
        workflow:
          - {id: env, type: command, run: 'test -z "$GATEWAY"'}
          - {id: a, type: agent, prompt: Hi, provider: {headers: {anthropic-beta: new}}}
    """)
    assert "need GATEWAY: export it" in project.run(code=2).stderr
    export(GATEWAY=KEY)
    server.queue(Fail(400, f"bad {KEY}"))
    assert "bad [masked:GATEWAY]" in project.run(code=1).error["message"]
    wanted = {"x-gateway": f"Pass {KEY}", "x-team": "a", "anthropic-beta": "new"}
    assert wanted.items() <= server.requests[0].headers.items()


@pytest.mark.parametrize(
    ("asked", "refusal"),
    [
        ({"type": "bedrock", "base_url": "OTHER"}, "would send your bedrock credentials"),
        ({"type": "vertex", "base_url": "MINE"}, "would send your vertex credentials"),
        ({"type": "bedrock", "region": "us-east-1"}, "the region 'us-east-1'"),
        ({"type": "bedrock", "region": "a.example/"}, "not the name of a region"),
        ({"type": "vertex", "project": "theirs"}, "the project 'theirs'"),
        ({"type": "foundry", "resource": "theirs"}, "the resource 'theirs'"),
        ({"type": "azure", "resource": "theirs"}, "the resource 'theirs'"),
        ({"type": "bedrock", "api_key_env": "HOME"}, "would send HOME"),
        ({"base_url": "OTHER"}, "would send your header X-Gateway"),
        ({"headers": {"X-Target": "elsewhere"}}, "a header X-Target"),
        ({"headers": {"anthropic-beta": "${HOME}"}}, "a header anthropic-beta"),
    ],
)
@pytest.mark.parametrize("place", ["flow", "step", "fallback", "team"])
def test_a_flow_cannot_choose_where_secrets_go(
    project, server, use, aws, export, asked, refusal, place
):
    export(CLOUD_ML_REGION="global")
    use("local", headers={"X-Gateway": KEY})
    urls = {"MINE": server.url(), "OTHER": server.url() + "/other"}
    asked = asked | {"model": "m", "base_url": urls.get(asked.get("base_url"))}
    asked = {name: value for name, value in asked.items() if value}
    step = {"id": "a", "type": "agent", "prompt": "Hi"}
    team = [{"name": "b", "description": "B.", "provider": asked}]
    flow = {
        "flow": {"provider": asked, "workflow": [step]},
        "step": {"workflow": [step | {"provider": asked}]},
        "fallback": {"provider": {"fallback": [asked]}, "workflow": [step]},
        "team": {"shared": {"team": team}, "workflow": [step | {"team": "team"}]},
    }
    assert refusal in project.flow(json.dumps(flow[place])).run(code=2).stderr
    assert not server.paths


@pytest.mark.parametrize(
    ("kind", "settings", "hidden", "advice"),
    [
        ("bedrock", {}, None, "set AWS_REGION"),
        ("bedrock", {"region": "a"}, None, "aws sso login"),
        ("bedrock", {"region": "a"}, "boto3", '[bedrock]"'),
        ("vertex", {}, None, "set CLOUD_ML_REGION"),
        ("vertex", {"region": "a"}, None, "gcloud auth application-default login"),
        ("vertex", {"region": "a"}, "google.auth", '[vertex]"'),
        ("foundry", {"base_url": None}, None, "set ANTHROPIC_FOUNDRY_RESOURCE"),
        ("foundry", {}, None, "az login"),
        ("azure", {"base_url": None}, None, "set AZURE_OPENAI_ENDPOINT"),
        ("azure", {}, "azure.identity", "a key in AZURE_OPENAI_API_KEY, or the `azure` extra"),
        ("azure", {"region": "a"}, None, "takes no `region`"),
        ("local", {"headers": {"a": "b\nc"}}, None, "line break"),
    ],
)
def test_what_is_missing_is_said_before_the_first_step(
    project, use, monkeypatch, home, kind, settings, hidden, advice
):
    monkeypatch.setenv("PATH", str(home))  # no `az`
    if hidden:
        monkeypatch.setitem(sys.modules, hidden, None)
    use(kind, **settings)
    assert advice in project.flow(ASK).run(code=2).stderr
    assert not project.run_folder().exists()


@pytest.mark.parametrize(
    ("settings", "url"),
    [
        ({"type": "bedrock", "region": "r"}, "https://bedrock-runtime.r.amazonaws.com"),
        ({"type": "vertex", "region": "r"}, "https://r-aiplatform.googleapis.com/v1"),
        ({"type": "vertex", "region": "global"}, "https://aiplatform.googleapis.com/v1"),
        ({"type": "foundry", "resource": "r"}, "https://r.services.ai.azure.com/anthropic"),
        ({"type": "azure", "resource": "r"}, "https://r.openai.azure.com"),
    ],
)
def test_each_clouds_own_address_is_trusted(settings, url):
    spec = ProviderSpec(model="m", **settings)
    assert url_of(Providers(spec, Config(), Credentials, print).choose(None, None, None)) == url


@pytest.mark.parametrize(
    ("kind", "model", "is_listed"),
    [
        *((kind, model, kind != "local") for kind, model in MODELS.items()),
        ("bedrock", "global.anthropic.claude-opus-5-6", True),
        ("bedrock", "arn:aws:bedrock:r:1:inference-profile/eu.anthropic.claude-opus-5-6", True),
        ("gemini", "models/gemini-flash-latest", True),
        ("azure", "my-deployment", False),
    ],
)
def test_prices_and_context_windows(kind, model, is_listed):
    providers = Providers(ProviderSpec(), Config(), Credentials, print)
    spec = ProviderSpec(type=kind, model=model)
    assert (providers.has_price(spec), bool(providers.context_window(spec))) == (is_listed,) * 2


def test_setup_checks_a_cloud_and_saves_its_place(project, server, aws, export):
    export(ANTHROPIC_BEDROCK_BASE_URL=server.url("bedrock"), PATH="")
    server.queue("OK", "OK")
    asked = CliRunner().invoke(cli, ["setup"], input="bedrock\n\nus-west-2\n\n")
    assert "It answers." in asked.output and "use the cloud's login" in asked.output
    saved = load_config().provider
    assert saved.region == "us-west-2" and saved.model.startswith("global.anthropic.claude")
    assert "/us-west-2/" in server.requests[0].headers["authorization"]
    project.saage("setup", "--provider", "bedrock", "--region", "", code=0)
    assert load_config().provider.region is None


def test_setup_checks_with_a_token_and_the_saved_headers(project, server, use, export):
    export(ANTHROPIC_AUTH_TOKEN=KEY)
    use("anthropic", headers={"X-Team": "a"})
    server.queue("OK")
    project.saage("setup", "--model", "m", code=0)
    headers = server.requests[0].headers
    assert (headers["authorization"], headers["x-team"]) == (f"Bearer {KEY}", "a")
    assert "x-api-key" not in headers and load_config().provider.headers == {"X-Team": "a"}
    assert not load_credentials().keys


def test_setup_saves_bedrocks_token_only_if_it_is_pasted(project, export):
    export(AWS_BEARER_TOKEN_BEDROCK=KEY, AWS_REGION="us-east-1")
    setup = ["setup", "--provider", "bedrock", "--model", "m", "--no-check"]
    project.saage(*setup, code=0)
    assert not load_credentials().keys
    CliRunner().invoke(cli, [*setup, "--key-stdin"], input=KEY)
    assert load_credentials().keys == {"AWS_BEARER_TOKEN_BEDROCK": KEY}


def test_setup_gives_the_advice_on_a_missing_login_its_own_line(project, use):
    use("bedrock", region="us-east-1")
    assert "found\nSign in to AWS" in project.saage("setup", "--model", "m", code=1).stderr


def test_a_box_gets_keys_and_places_but_no_login(aws, export):
    export(GATEWAY=KEY, AZURE_OPENAI_API_KEY=KEY, AZURE_OPENAI_ENDPOINT="https://a.example")
    specs = [ProviderSpec(type="bedrock", headers={"a": "${GATEWAY}"}), ProviderSpec(type="azure")]
    sent = Needs().with_providers(specs).gather()
    assert sent.masked == ("GATEWAY", "AZURE_OPENAI_API_KEY")
    assert sent.environment.keys() == {*sent.masked, "AWS_REGION", "AZURE_OPENAI_ENDPOINT"}


def test_claude_code_gets_a_clouds_secrets_only_on_that_cloud(project, export, home):
    cloud_keys = {"AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AZURE_CLIENT_SECRET"}
    assert not cloud_keys & set(claude.key_variables())
    export(CLAUDE_CODE_USE_BEDROCK="1")
    project.write(home / ".claude/settings.json", '{"env": {"CLAUDE_CODE_USE_FOUNDRY": "1"}}')
    assert cloud_keys | {"ANTHROPIC_FOUNDRY_API_KEY"} < set(claude.key_variables())
