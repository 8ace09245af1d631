import os
import re

import pytest
from support.project import kill, wait_until
from support.repos import git
from support.steps import after, agent, assign, failure, gate, save, sh, use

from saage.masking import check_value

SECRET = "m4de-up-s3cret-va1ue"
MASK = "[masked:DB_PASS]"


def stored(project):
    files = (file for file in project.run_folder().rglob("*") if file.is_file())
    return "".join(file.read_text(errors="replace") for file in files)


def printed(project, command, **keys):
    return save(project, sh("c", command), **keys).run().shared["results"]["c"]["stdout"]


def results(project):
    return [record["value"] for record in project.ledger() if record.get("kind") == "tool"]


def test_unlisted_variables_are_masked_and_kept_from_agents(project, monkeypatch):
    monkeypatch.setenv("DB_PASS", SECRET)
    monkeypatch.setenv("DATABASE_URL", "postgres://app:p%40ss-9word@db/x")
    steps = sh("c", 'set -x; echo "$DB_PASS" "$DATABASE_URL"; cat plain'), agent()
    project.write("plain", "p@ss-9word")
    replies = {"a": [use("run_command", command="env"), "Done."]}
    outcome = save(project, *steps, replies=replies).run()
    assert outcome.shared["results"]["c"]["stdout"] == (
        f"{MASK} postgres://app:[masked:DATABASE_URL]@db/x\n[masked:DATABASE_URL]"
    )
    everything = stored(project) + outcome.stderr + project.saage("report", "r").stdout
    assert SECRET not in everything and "9word" not in everything
    [listing] = results(project)
    assert "PATH=" in listing and "DB_PASS" not in listing and "DATABASE_URL" not in listing


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        (".env", "DB_PASS={}\r\nPORT=80808080\r\n", "utf-8-sig"),
        (".env.local", "export DB_PASS='{}' # ours\nPORT=80808080", "utf-8"),
        ("api/prod.env", 'PORT=80808080\nDB_PASS = "{}"', "utf-16"),
        ("a/b/.envrc", "use nix\n# DB_PASS={}\nexport PORT=80808080", "utf-8"),
        (".env", "# é\nDB_PASS={}\nDB_PASS=another-1\nPORT=80808080", "latin-1"),
    ],
)
def test_env_files_as_people_save_them(project, name, text, encoding):
    project.write(name, "").write_bytes(text.format(SECRET).encode(encoding))
    project.write("copy", f"{SECRET} 80808080")
    assert printed(project, "cat copy") == f"{MASK} 80808080"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".npmrc", "port=80808080\n//registry.example.com/:_authToken=%s\n"),
        (".pypirc", "[pypi]\nusername = 80808080\npassword = %s\n"),
        (".yarnrc.yml", 'port: 80808080\nnpmAuthToken: "%s"  # ours\n'),
        ("pip.conf", "[global]\nindex-url = https://80808080:%s@example.com/simple\n"),
        (".streamlit/secrets.toml", '[db]\nport = 80808080\npassword = "%s"\n'),
        ("config/secrets.yaml", "db:\n  port: 80808080\n  password: %s\n"),
        ("credentials.json", '{\n  "api_key": "%s",\n  "port": "80808080"\n}\n'),
        ("client_secret_1.json", '{"web":{"port":"80808080","client_secret":"%s"}}'),
        ("service-account.json", '{"token": "%s", "port": "80808080"}'),
        ("prod.tfvars", 'port = 80808080\ndb_password = "%s"\n'),
    ],
)
def test_other_tools_credential_files_are_masked(project, name, text):
    project.write(name, text % SECRET)
    project.write("copy", f"{SECRET} 80808080")
    assert re.fullmatch(r"\[masked:\w+\] 80808080", printed(project, "cat copy"))


def test_a_credential_file_that_the_first_search_skips_is_masked_once_it_is_named(project):
    project.write("node_modules/pkg/.npmrc", f"_authToken={SECRET}\n")
    assert printed(project, "cat node_modules/pkg/.npmrc") == "_authToken=[masked:_authToken]\n"


def test_an_envrc_that_starts_with_a_brace_is_not_only_json(project):
    project.write(".envrc", f"{{ use nix; }}\nexport DB_PASS='{SECRET}'\n")
    project.write("copy", SECRET)
    assert printed(project, "cat copy") == MASK


@pytest.mark.parametrize("workspace", [".", "linked"])
def test_a_token_in_a_git_remote_is_masked(project, workspace):
    git("init", "-q")
    git("-c", "user.name=a", "-c", "user.email=a@b", "commit", "--allow-empty", "-m", "first")
    git("worktree", "add", "--detach", "linked")
    git("remote", "add", "origin", f"https://me:{SECRET}@example.com/x.git")
    outcome = save(project, sh("c", "git remote get-url origin")).run("--workspace", workspace)
    url = outcome.shared["results"]["c"]["stdout"].strip()
    assert url == "https://me:[masked:GIT_CONFIG]@example.com/x.git"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\\n"])
def test_a_value_of_several_lines(project, ending):
    lines = ["-----BEGIN PRIVATE KEY-----", SECRET, "-----END PRIVATE KEY-----"]
    project.write(".env", "").write_bytes(f'PEM="{ending.join(lines)}"'.encode())
    assert printed(project, "cat .env") == 'PEM="[masked:PEM]"'


@pytest.mark.skipif(os.name != "posix", reason="needs a FIFO")
def test_what_is_not_read(project):
    os.mkfifo(project.folder / ".env")
    os.symlink("nowhere", project.folder / ".env.gone")
    project.write("venv/pyvenv.cfg", "")
    for name in (".env.example", "node_modules/x/.env", "venv/.env", "a/.env/lib", "copy"):
        project.write(name, f"DB_PASS={SECRET}")
    assert printed(project, "cat copy") == f"DB_PASS={SECRET}"


def test_a_file_that_a_step_makes_is_masked_also_after_it_is_gone(project):
    project.write("make.sh", f"echo DB_PASS={SECRET} > $1; cat $1")
    save(
        project,
        sh("make", "mkdir api; sh make.sh api/.env"),
        sh("remove", "rm api/.env"),
        gate(),
        sh("write", "echo {{ results.make.stdout }} > out"),
    ).run(code=3)
    assert SECRET not in stored(project)
    assert failure(project.saage("approve", "r", "--json", code=1)) == ("expression", "write")


@pytest.mark.parametrize(
    "call",
    [
        use("read_file", path="node_modules/x/.env"),
        use("search_files", pattern="DB_", path="node_modules/x"),
        use("run_command", command="cat node_modules/x/.env"),
    ],
)
def test_a_file_beyond_the_search_that_a_tool_reads(project, call):
    project.write("node_modules/x/.env", f"DB_PASS={SECRET}")
    save(project, agent(), replies={"a": [call, "Done."]}).run()
    assert f"DB_PASS={MASK}" in results(project)[0]


def test_ordinary_words_stay(project, monkeypatch):
    for name, value in {
        "A": "postgres",
        "B": "inventory",
        "C": "marzipan",
        "D": "app_user",
    }.items():
        monkeypatch.setenv(f"{name}_PASSWORD", value)
    project.write("src/models.py", "inventory = app_user")
    command = "echo $A_PASSWORD $B_PASSWORD $C_PASSWORD $D_PASSWORD"
    assert printed(project, command, secrets=["A_PASSWORD"]) == (
        "postgres inventory [masked:C_PASSWORD] app_user\n"
    )


@pytest.fixture
def secret(monkeypatch):
    monkeypatch.setenv("DB_PASS", SECRET)


READ = sh("read", "echo pass $DB_PASS", set={"tail": r"(\w+)\W*\Z", "head": r"pass (.{3})"})


@pytest.mark.parametrize(
    "value",
    [
        "out",
        "out | raw",
        "out | lower",
        "out | urlencode",
        "out | split(':')",
        "out | split(':') | first",
        "out | split(':') | last",
        "out | truncate(18, true, leeway=0)",
        "{'a': [out]}",
        "results.read",
        "head",
        "tail",
    ],
)
def test_a_command_never_gets_a_mask(project, secret, value):
    text = f"{{{{ {value} }}}}"
    write = sh("run", f"echo > made {text}", on_failure="continue")
    steps = READ, assign("a", out="results.read.stdout"), write, sh("env", ">made", env={"V": text})
    outcome = save(project, *steps).run(code=1)
    assert failure(outcome) == ("expression", "env") and "[mask" in outcome.error["message"]
    assert not (project.folder / "made").exists()


def test_text_that_is_no_mask_of_this_run_is_data(project, secret):
    text = "[masked:OTHER] masked = DB_PASS"
    command = f"echo {{{{ text | trim }}}} '{MASK}'"
    assert printed(project, command, shared={"text": text}) == f"{text} {MASK}\n"


def test_a_model_cannot_conjure_a_secret(project, secret):
    calls = [
        use("run_command", command=f"echo {MASK} > made"),
        use("write_file", path="made", content=MASK),
        use("git_branch", name=MASK),
    ]
    steps = agent(), sh("c", "echo {{ results.a }} > made")
    assert failure(save(project, *steps, replies={"a": [*calls, MASK]}).run(code=1))[1] == "c"
    assert [text[:23] for text in results(project)] == [f"ERROR: {MASK}"] * 3
    assert not (project.folder / "made").exists()


def test_a_mask_is_known_to_a_resume_that_lacks_the_secret(project, secret, monkeypatch):
    save(project, READ, gate("one"), gate("two"), sh("c", "echo {{ results.read.stdout }}"))
    project.run(code=3)
    monkeypatch.delenv("DB_PASS")
    project.saage("approve", "r", code=3)
    assert failure(project.saage("approve", "r", "--json", code=1)) == ("expression", "c")


def test_a_knob_cannot_hold_one(project):
    project.write(".env", f"DB_PASS={SECRET}")
    refusal = save(project, sh("c", "echo {{ k }}")).run("--set", f"k={SECRET}", code=2).stderr
    assert MASK in refusal and SECRET not in refusal


@pytest.fixture
def engine(project):
    """A run, begun in another terminal, whose command has printed secrets and waits for `go`."""
    project.write(".env", "API_TOKEN=fr0m-a-file\n")
    save(project, sh("c", f"echo $DB_PASS $DB_URL; cat .env; touch started; {after('go')}"))
    env = os.environ | {"DB_PASS": SECRET, "DB_URL": f"redis://:{SECRET[::-1]}@db"}
    engine = project.spawn(*project.run_args(), env=env)
    wait_until((project.folder / "started").exists)
    yield engine
    project.write("go", "")


def shows_masks(project):
    text = project.saage("logs", "r", code=0).stdout
    return f"{MASK} redis://:[masked:DB_URL]@db" in text and "=[masked:API_TOKEN]" in text


def test_live_output_in_another_terminal(project, engine, monkeypatch):
    monkeypatch.setenv("DB_PASS", "another-1")
    assert shows_masks(project)
    kill(engine)
    assert shows_masks(project)


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_resume_from_another_terminal_masks_what_it_adopts(project, engine, has_ended):
    kill(engine)
    if has_ended:
        project.write("go", "")
        wait_until(lambda: "held back" in project.saage("logs", "r").stdout)
    resumed = project.spawn("resume", "r")
    wait_until(lambda: [record["t"] for record in project.ledger()].count("opened") == 2)
    project.write("go", "")
    assert resumed.wait(60) == 0
    assert shows_masks(project) and SECRET not in stored(project)


def test_a_resume_that_cannot_mask_a_short_secret_is_refused(project, monkeypatch):
    save(project, sh("c", f"echo $DB_PASS; touch started; {after('go')}"))
    engine = project.spawn(*project.run_args(), env=os.environ | {"DB_PASS": "sh0rt-one"})
    wait_until((project.folder / "started").exists)
    kill(engine)
    project.write("go", "")
    wait_until(lambda: "held back" in project.saage("logs", "r").stdout)
    assert "may contain DB_PASS" in project.resume(code=2).stderr
    monkeypatch.setenv("DB_PASS", "sh0rt-one")
    assert project.resume().shared["results"]["c"]["stdout"] == f"{MASK}\n"


def test_a_cancel_with_no_flow_keeps_masked_output(project, engine):
    kill(engine)
    (project.folder / "flow.yaml").unlink()
    project.saage("cancel", "r")
    assert shows_masks(project) and SECRET not in stored(project)


def test_the_ledger_has_no_check_value_of_a_files_secret(project, secret):
    project.write(".env", "API_TOKEN=fr0m-a-file")
    printed(project, "true")
    masked = project.ledger()[1]["masked"]
    assert (masked["DB_PASS"], masked["API_TOKEN"]) == (check_value(SECRET, "r"), "")
