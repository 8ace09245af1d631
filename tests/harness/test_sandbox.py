import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.project import is_alive

from saage.config import Sandbox
from saage.errors import UsageError
from saage.harness import sandbox
from saage.harness.sandbox import check_sandbox, sandbox_argv

CLOSED, OPEN = Sandbox("workspace"), Sandbox("workspace", network=True)
needs_bwrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
COMMIT = "git -c user.name=t -c user.email=t@example.com commit -q --allow-empty -m"


@pytest.fixture
def work(home):
    return put(home / "project/file").parent


def put(path, text="made-up-secret"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def run(script, workspace, sandbox=CLOSED, readable=()):
    argv = [*sandbox_argv(sandbox, workspace, readable), "sh", "-c", script]
    return subprocess.run(argv, cwd=workspace, input="", capture_output=True, text=True)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_no_sandbox_needs_nothing(monkeypatch, work):
    monkeypatch.setenv("PATH", "")
    check_sandbox(Sandbox())
    assert sandbox_argv(Sandbox(), work) == []
    with pytest.raises(UsageError, match="cannot be enforced"):
        check_sandbox(CLOSED)


@pytest.mark.skipif(sys.platform != "linux", reason="stands in for bubblewrap")
@pytest.mark.parametrize("body", ["echo no namespaces >&2; exit 1", "exit 0"])
def test_a_sandbox_that_does_not_work_is_refused(monkeypatch, work, body):
    put(work / "bwrap", f"#!/bin/sh\n{body}\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(work))
    with pytest.raises(UsageError, match=r"no namespaces|ran nothing"):
        check_sandbox(CLOSED)


@needs_bwrap
def test_only_the_workspace_and_temp_are_writable(home, work, tmp_path):
    check_sandbox(CLOSED)
    done = run(
        f"echo a > a; echo b > {tmp_path}/b; echo c > ~/c; ln -s ~/d d; echo d > d; exit 7", work
    )
    assert done.returncode == 7
    assert (work / "a").exists()
    assert (tmp_path / "b").exists()
    assert [path.name for path in home.iterdir()] == ["project"]
    assert run("test -w /usr || test -w /var/tmp", work).returncode == 1


@needs_bwrap
@pytest.mark.parametrize("place", ["project", ".", ".saage/runs/r/trees/t", ".saage"])
def test_credentials_are_hidden_wherever_the_workspace_lies(home, place):
    names = ".ssh/id .aws/credentials .netrc .config/gh/hosts.yml .saage/credentials.toml"
    secrets = [put(home / name) for name in (*names.split(), ".saage/runs/r/ledger.jsonl")]
    workspace = put(home / place / "mine", "visible").parent
    run("mv ~/.config ~/moved; echo gone > ~/.netrc; echo new > new", workspace)
    seen = run("find ~ -type f -exec cat {} +; cat ~/.netrc", workspace).stdout
    assert "visible" in seen
    assert "made-up-secret" not in seen
    assert (workspace / "new").exists()
    assert {path.read_text() for path in secrets} == {"made-up-secret"}


@needs_bwrap
def test_tools_and_named_folders_stay_usable(home, work):
    put(home / ".local/bin/tool", "#!/bin/sh\necho tool\n").chmod(0o755)
    skill = put(home / ".saage/flows/f/skill.md", "skill").parent
    script = f'~/.local/bin/tool; cat {skill}/*; mkdir -p "$UV_CACHE_DIR" && touch x {skill}/x'
    done = run(script, work, readable=[skill, work])
    assert done.stdout == "tool\nskill"
    assert (work / "x").exists()
    assert not (skill / "x").exists()


@needs_bwrap
def test_other_processes_are_out_of_sight(work):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"MINE": "made-up-secret"}) as other:
        script = f"cat /proc/{other.pid}/environ"
        assert "made-up-secret" in run(script, work, Sandbox()).stdout
        assert "made-up-secret" not in run(script, work).stdout


@needs_bwrap
def test_the_network_is_off_unless_allowed(work):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()}, 9)"
        script = f'{sys.executable} -Sc "{connect}"'
        assert "ConnectionRefusedError" in run(script, work).stderr
        assert run(script, work, OPEN).returncode == 0


@needs_bwrap
def test_a_worktree_can_commit_but_not_touch_its_repository(home, work):
    tree = home / ".saage/runs/r/tree"
    run(f"git init -q && {COMMIT} first && git worktree add -qb side {tree}", work, Sandbox())
    done = run(f"echo a > a && git add a && {COMMIT} second", tree)
    assert done.returncode == 0, done.stderr
    assert run("git log --format=%s side", work).stdout == "second\nfirst\n"
    for path in (work / "file", work / ".git/config", tree / ".git"):
        assert run(f"echo >> {path}", tree).returncode


@needs_bwrap
def test_a_repository_can_commit_but_not_gain_hooks(work):
    run("git init -q; mkdir -p .git/hooks", work, Sandbox())
    assert run(f"git add file && {COMMIT} first", work).returncode == 0
    for script in ("touch .git/hooks/pre-commit", "git config a.b c", "mv .git old"):
        assert run(script, work).returncode


@needs_bwrap
def test_a_sub_folder_can_commit_but_not_touch_the_rest(work, monkeypatch):
    # As if the repository were not under a temporary folder, where all is writable.
    monkeypatch.setattr(sandbox, "_temps", set)
    run("git init -q --template=", work, Sandbox())
    inner = put(work / "inner/a").parent
    done = run(f"git add a && {COMMIT} first && git checkout -qb side", inner)
    assert done.returncode == 0, done.stderr
    hook = "mkdir -p ../.git/hooks; touch ../.git/hooks/pre-commit"
    for script in (hook, "git config a.b c", "echo >> ../file"):
        assert run(script, inner).returncode


@needs_bwrap
def test_a_made_up_git_file_opens_nothing(home, work):
    other = put(home / "other/.git/worktrees/w/gitdir", "/elsewhere/.git").parent
    put(work / ".git", f"gitdir: {other}")
    assert run(f"touch {other}/x", work).returncode


@needs_bwrap
def test_a_command_outlives_its_starter_and_ends_with_its_group(work):
    script = "setsid sleep 600 & until [ -e go ]; do sleep 0.02; done; touch alive; wait"
    start = (
        "import subprocess as s, sys;"
        "print(s.Popen(sys.argv[1:], start_new_session=True, stdout=s.DEVNULL).pid)"
    )
    argv = [sys.executable, "-Sc", start, *sandbox_argv(CLOSED, work), "sh", "-c", script]
    group = int(subprocess.check_output(argv, cwd=work))
    try:
        (work / "go").touch()
        wait_for(Path(work, "alive").exists)
        family = psutil.Process(group).children(recursive=True)
    finally:
        os.killpg(group, signal.SIGKILL)
    assert len(family) >= 3
    wait_for(lambda: not any(map(is_alive, family)))


@needs_bwrap
def test_writable_opens_more_folders(home, work):
    (home / "data").mkdir()
    assert run("touch ~/data/x", work, Sandbox("workspace", writable=("~/data",))).returncode == 0
    assert run("touch ~/data/y", work).returncode
