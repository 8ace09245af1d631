"""The default sandbox. Tests live under /tmp, so here only one folder of theirs counts as temp."""

import os
import signal
import subprocess
import sys

import pytest
from support.standin import call
from support.steps import agent, save, sh

from saage.harness import writable_paths, write_sandbox

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or bool(write_sandbox.problem(os.curdir)), reason="needs Landlock"
)
COMMIT = "git -c user.name=t -c user.email=t@example.com commit -q --allow-empty -m"
NOTE = "`sandbox.writable`"


@pytest.fixture(autouse=True)
def small_temp(monkeypatch, tmp_path):
    monkeypatch.setattr(writable_paths, "_SYSTEM", ("/dev", "/proc"))
    (tmp_path / "temp").mkdir()
    for name in (
        "TMP",
        "TEMP",
        "VIRTUAL_ENV",
        *filter(writable_paths._CACHE_VARIABLES.fullmatch, os.environ),
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))


@pytest.fixture
def do(project, model):
    """Agents run each command; None ends a step. Gives what they were told, and the warnings."""

    def do(*commands, steps=None, args=(), config="{}", **keys):
        project.write("engine.yaml", config)
        for command in commands:
            model.queue(call("run_command", command=command) if command else "Done.")
        model.queue("Done.")
        save(project, *steps or [agent()], **keys).run("--config", "engine.yaml", *args)
        told = [model.requests[n + 1].last for n, command in enumerate(commands) if command]
        return told, [
            r["text"] for r in project.ledger() if r["t"] == "notice" and r.get("warning", True)
        ]

    return do


def shell(script, folder):
    return subprocess.check_output(script, shell=True, cwd=folder, text=True)


def test_no_kind_of_write_reaches_outside(project, home, do):
    shell("mkdir -p notes/empty; echo mine > notes/a", home)
    project.write("cut.py", "import os; os.truncate(os.path.expanduser('~/notes/a'), 0)")
    scripts = [
        "echo x > ~/notes/a",
        "echo x >> ~/notes/a",
        "rm ~/notes/a",
        "rmdir ~/notes/empty",
        "mv ~/notes/a here",
        "mkdir ~/notes/new",
        "ln -s a ~/notes/new",
        "mkfifo ~/notes/new",
        "ln -s ~/notes link; touch link/new",
        "touch ../new",
        '"$SAAGE_PYTHON" -S cut.py',
        "echo x >> ~/.saage/runs/r/ledger.jsonl",
    ]
    told, warnings = do(*scripts, config="command_policy: {use_defaults: false}")
    assert [s for s, text in zip(scripts, told, strict=True) if NOTE not in text] == []
    assert shell("ls . empty; cat a", home / "notes").split() == [
        ".:",
        "a",
        "empty",
        "empty:",
        "mine",
    ]
    [warning] = warnings
    assert f"{home}/notes/a" in warning
    assert "sandbox: {writable: [PATH]}" in warning


def test_ordinary_work_goes_on(project, do):
    scripts = [
        "echo a >/dev/stderr; echo b >/dev/null; echo c > >(tee log)",
        'mkdir a b; touch a/f; mv a/f b; ln b/f a/g; ln b/f "$TMPDIR"; mktemp',
        "echo named > /proc/self/comm",
        f"git init -q && git add log && {COMMIT} first",
        "sleep 60 >/dev/null 2>&1 & echo $! > pid",
        "readlink /proc/$(cat pid)/fd/1 && kill $(cat pid)",
        'cat ~/.saage/config.yaml; echo "$PWD/a: Permission denied"',
    ]
    told, warnings = do(*scripts)
    assert [text for text in told if not text.startswith("exit code: 0") or NOTE in text] == []
    assert (project.read("log"), warnings) == ("c\n", [])


def test_command_steps_are_not_confined_and_lend_no_shell(home, do):
    steps = [sh("before", "echo > ~/before"), agent(), sh("after", "echo > ~/after")]
    do("echo > ~/agent", steps=steps)
    assert [path.name for path in sorted(home.glob("[a-z]*")) if path.is_file()] == [
        "after",
        "before",
    ]


def test_mode_none_sets_no_limit(home, do):
    do("touch ~/x", config="sandbox: none")
    assert (home / "x").exists()


def test_writable_paths_add_up_and_may_be_files_or_missing(home, do):
    with (home / ".saage/config.yaml").open("a") as file:
        file.write("sandbox: {writable: [~/new/deep]}")
    (home / "one").write_text("old")
    told, _ = do(
        "touch ~/new/deep/x && echo new > ~/one",
        "touch ~/new/x",
        config="sandbox: {writable: [~/one]}",
    )
    assert ["denied" in text for text in told] == [False, True]
    assert (home / "one").read_text() == "new\n"


@pytest.mark.parametrize("path", ["data", "$SCRATCH/x", "''"])
def test_a_writable_path_must_be_whole(project, model, path):
    project.write("engine.yaml", f"sandbox: {{writable: [{path}]}}")
    assert (
        "starts with / or ~" in save(project, agent()).run("--config", "engine.yaml", code=2).stderr
    )


def test_caches_and_environments_are_writable_before_they_exist(project, home, do, monkeypatch):
    project.write("bin/gradle", "").chmod(0o755)
    shell("mkdir -p .cache disk conda; ln -s ../disk .cache/big", home)
    monkeypatch.setenv("PATH", f"{project.folder}/bin:{os.environ['PATH']}")
    moved = {"HF_HOME": "hf", "npm_config_cache": "n/p", "GOPATH": "g:/", "CONDA_PREFIX": "conda"}
    for name, value in moved.items():
        monkeypatch.setenv(name, f"{home}/{value}")
    folders = ".cache/pip .cache/big/x .gradle/x hf/hub n/p/x g/pkg/mod conda/lib env/bin"
    told, warnings = do(
        f"cd; mkdir -p {folders}", "mkdir -p ~/nltk_data/x", "mkdir -p ~/nltk_data/x", venv="~/env"
    )
    assert (told[0], told[2], warnings) == ("exit code: 0", "exit code: 0", [])
    assert "Try again" in told[1]
    assert not (home / ".keras").exists()


def test_a_folder_that_is_made_anew_stays_writable(home, do):
    steps = [agent("a"), sh("renew", "rm -r ~/env; mkdir ~/env"), agent("b")]
    do(": > ~/env/a", None, ": > ~/env/b", steps=steps, venv="~/env")
    assert os.listdir(home / "env") == ["b"]


@pytest.mark.parametrize("workspace", ["repo/inner", "linked"])
def test_a_workspace_can_commit_to_its_repository(home, do, workspace):
    shell(
        f"git init -q repo; cd repo; mkdir inner; {COMMIT} a; git worktree add -q ../linked", home
    )
    told, _ = do(
        f"touch f && git add f && {COMMIT} b",
        "touch ~/repo/x",
        args=("--workspace", home / workspace),
    )
    assert ["denied" in text for text in told] == [False, True]
    assert shell("git log --format=%s", home / workspace) == "b\na\n"


def test_a_worktree_reaches_its_links_and_not_the_workspace_or_the_run(project, do):
    project.write("data/old", "")
    told, _ = do(
        f"touch f data/new && git add f && {COMMIT} b",
        f"touch {project.folder}/stray",
        f"touch {project.run_folder()}/stray",
        steps=[agent(worktree={"link": ["data"]})],
    )
    assert ["denied" in text for text in told] == [False, True, True]
    assert (project.read("f"), project.read("data/new")) == ("", "")
    assert not (project.folder / ".venv").exists()


def test_it_holds_under_nohup(home, do):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        [told], _ = do("touch ~/x; sh -c 'kill -HUP $$'")
    finally:
        signal.signal(signal.SIGHUP, before)
    assert told.startswith("exit code: 129")
    assert NOTE in told


def test_where_it_cannot_be_enforced_the_run_says_so_once(project, home, do, monkeypatch):
    monkeypatch.setattr("saage.shell.landlock._version", lambda: 1)
    _, [warning] = do("touch ~/x", None, "touch ~/y", steps=[agent("a"), agent("b")])
    assert "Linux 5.19" in warning
    assert (home / "y").exists()
    assert "Linux 5.19" in project.saage("doctor").stdout


def test_closing_the_network_takes_the_strict_mode(do):
    _, [warning] = do("true", config="sandbox: {network: false}")
    assert "mode: workspace" in warning
