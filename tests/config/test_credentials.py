"""What counts as a credential. The tables are model-labelled, and every value is made up."""

import os
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from saage.config import Credentials
from saage.masking import Masker, check_value, fits
from saage.secret_detection import credentials_in
from saage.shell.environment import Environments

KEY = "q7Zr2Lx9Vb4Nm8Kd3Wf6Ht1Y"
PEM = f"-----BEGIN RSA PRIVATE KEY-----\n{KEY}\n-----END RSA PRIVATE KEY-----"
NAMES = """
    GITHUB_TOKEN DB_PASS GITHUB_PAT MYSQL_PWD PGPASSWORD SSHPASS GITHUB_TOKEN_2 DB_PASSWORD_PROD
    AWS_SECRET_ACCESS_KEY SECRET_KEY_BASE npm_config__authToken apiKey client.secret REDIS_AUTH
    TF_TOKEN_app_terraform_io AZURE_CREDENTIALS WANDB_KEY OPENAI_API_KEYS AWS_BEARER_TOKEN_BEDROCK
"""


@pytest.mark.parametrize("name", NAMES.split())
def test_by_name(name):
    assert credentials_in(name, KEY) == [KEY]


@pytest.mark.parametrize(
    ("name", "value", "parts"),
    [
        ("DB_PASS", "Summer2024", ["Summer2024"]),
        ("DB_PASS", "80412957", ["80412957"]),
        ("DB_PASS", "$ecret-99", ["$ecret-99"]),
        ("AWS_SECRET_ACCESS_KEY", f"/{KEY}", [f"/{KEY}"]),
        ("DATABASE_URL", "postgres://app:p%40ss-word@db/x", ["p%40ss-word", "p@ss-word"]),
        ("ANY", "redis://:w0/rd@cache:6379/0", ["w0/rd"]),
        ("ANY", "mysql://me@corp:w0rd@db/x", ["w0rd"]),
        ("ANY", "mongodb://u:pa@55@db/x?by=a@b", ["pa@55"]),
        ("ANY", "http://a:8080,http://u:one@b https://u:two@c", ["one", "two"]),
        ("ANY", "Server=db;Uid=sa;Pwd=Tr0ub4dor;", ["Tr0ub4dor"]),
        ("ANY", "host=db password='two words' user=me", ["two words"]),
        ("ANY", "jdbc:mysql://db/x?user=me&password=Tr0ub4dor&ssl=true", ["Tr0ub4dor"]),
        ("JAVA_OPTS", "-Xmx1g -Ddb.password=Tr0ub4dor", ["Tr0ub4dor"]),
        ("ANY", f"AccountName=me;AccountKey={KEY}==", [f"{KEY}=="]),
        ("SENTRY_DSN", f"https://{KEY}@o1.ingest.example/2", [KEY]),
        ("REMOTE", f"https://{KEY}:x-oauth-basic@git.example/r", ["x-oauth-basic", KEY]),
        ("HEADERS", f"Authorization: Bearer {KEY}", [KEY]),
        ("GH", f"ghp_{KEY}", [f"ghp_{KEY}"]),
        ("DEPLOY", PEM, [PEM]),
        ("CHAT_WEBHOOK", f"https://chat.example/in/{KEY}", [f"https://chat.example/in/{KEY}"]),
    ],
)
def test_by_value(name, value, parts):
    assert credentials_in(name, value) == parts


ORDINARY = f"""
    PWD=/home/me/sk-{KEY} OLDPWD=/tmp/{KEY} TOKENIZERS_PARALLELISM=false MAX_TOKENS=10000000
    PAD_TOKEN=<pad> EOS_TOKEN=endoftext IMAGE_TOKEN=[IMG] SORT_KEY=created_at S3_KEY=data/train.csv
    METRIC_KEY=val_top1_acc DB_PASSWORD_FILE=/run/secrets/db SSH_AUTH_SOCK=/tmp/ssh-{KEY}/agent.1
    GOOGLE_APPLICATION_CREDENTIALS=/etc/keys/sa.json PRIVATE_KEY=keys/id.pem SSH_PUBLIC_KEY={KEY}
    AWS_ACCESS_KEY_ID={KEY} API_KEY=${{OTHER_KEY}} DB_PASS=$OTHER USE_AUTH=true FIRST_PASS=no
    DATABASE_URL=postgres://app:${{DB_PASS}}@db/x REGISTRY=http://host:4873/@scope/name
    TOKEN_URL=https://id.example/oauth2/token REMOTE=ssh://git@host:22/r.git GIT_SHA={KEY}
    WEBHOOK_URL=http://localhost:3000/hooks/github SECRET_NAME=prod-db-7f3a9 PASSWORD_MIN_LENGTH=12
    GIT_AUTHOR_NAME=Someone HF_CACHE=hf_datasets_cache_folder API_KEY=your-api-key-here
    METRIC_KEY=f1score S3_KEY=runs/a1b2c3d4/model.pt PASSWORD_HASHER=argon2 ONE_PASS_LIMIT=80
    AUTH_METHOD=oauth2 GIT_ASKPASS=/usr/bin/true BUCKET=https://{KEY}.example:443/x
"""


@pytest.mark.parametrize(
    "setting",
    [
        "DB_PASS_ADMIN={}",
        "DB_PASSWORD_ADMIN={}",
        "BASIC_AUTH={}",
        "DSN=root:{}@tcp(db:3306)/app",
        'SETTINGS={{"user": "app", "password": "{}"}}',
    ],
)
def test_a_password_that_a_person_made_up(setting):
    assert credentials_in(*setting.format("Summer2024!").split("=", 1)) == ["Summer2024!"]


@pytest.mark.parametrize("setting", ORDINARY.split())
def test_what_is_no_credential(setting):
    assert credentials_in(*setting.split("=", 1)) == []


def test_what_agents_commands_get(monkeypatch):
    given = {
        "DB_PASS": "postgres",
        "DATABASE_URL": f"postgres://app:{KEY}@db/x",
        "HTTPS_PROXY": f"http://me:{KEY}@proxy:3128",
        "PIP_INDEX_URL": f"https://me:{KEY}@pypi.example/simple",
        "SSH_AUTH_SOCK": "/tmp/agent.1",
        "LISTED_URL": f"postgres://app:{KEY}@db/y",
    }
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    environments = Environments(["LISTED_URL"], [], Credentials)
    assert given.items() <= environments.for_step.items()
    assert {name: value for name, value in environments.for_agent.items() if name in given} == {
        "PIP_INDEX_URL": "https://me:@pypi.example/simple",
        "SSH_AUTH_SOCK": "/tmp/agent.1",
        "LISTED_URL": given["LISTED_URL"],
    }


@pytest.mark.parametrize(
    ("value", "is_masked"),
    [
        ("hunter2", True),
        ("p4ss!", False),
        ("monkey", False),
        ("1234567", False),
        ("Postgres", False),
    ],
)
def test_short_and_stock_values(value, is_masked):
    assert (Masker({"A": value}).text(value) != value) == is_masked


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
@pytest.mark.parametrize("middle", ["'", '"$`\\', " ", "é", "\n", "\t'", "é\\x41'\""])
def test_a_value_as_bash_quotes_it(middle, locale):
    value = f"Left1{middle}Right2"
    script = 'exec 2>&1; export -p; set -x; : "$V" "Bearer $V"; W=$V'
    env = {"V": value, "LC_ALL": locale, "PATH": os.environ["PATH"]}
    printed = subprocess.run(["bash", "-c", script], env=env, capture_output=True).stdout
    masked = b"".join(Masker({"V": value}).chunks([printed]))
    assert masked.count(b"[masked:V]") == 4 and b"Left1" not in masked


@given(st.lists(st.sampled_from(["ab-ab-ab", "ab-", "ab-ab-ab-cd", "c", "é"])), st.integers(1, 9))
def test_chunks_of_any_size_are_masked_as_the_whole_is(pieces, size):
    masker, data = Masker({"A": "ab-ab-ab", "B": "ab-ab-ab-cd"}), "".join(pieces).encode()
    chunks = (data[at : at + size] for at in range(0, len(data), size))
    assert b"".join(masker.chunks(chunks)).decode() == masker.text(data.decode())


def test_a_check_value_does_not_single_out_a_weak_password():
    guesses = [f"summer{n}" for n in range(1000)]
    checks = {check_value("summer24", run): run for run in "abcdef"}
    assert len(checks) == 1
    assert sum(fits(guess, "a", *checks) for guess in guesses) > 30
