"""A machine that runs out of open files or processes halts the run, and fails no step."""

import sys

import pytest
from support.project import finish
from support.steps import save, sh, step

resource = pytest.importorskip("resource")
ITEMS = 60


def run_under(project, soft, hard):
    work = sh("work", "echo {{ item }} $(ulimit -Sn) >> marks; sleep 0.3")
    wide = {"max_concurrency": ITEMS, "max_failures": ITEMS}
    save(project, step("for_each", "each", over=f"range({ITEMS}) | list", body=work, **wide))
    limit = (resource.RLIMIT_NOFILE, (soft, hard))
    return finish(project.spawn(*project.run_args(), preexec_fn=lambda: resource.setrlimit(*limit)))


def test_the_soft_limit_is_raised_but_not_for_commands(project):
    outcome = run_under(project, 32, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    assert (outcome.code, outcome.json["tolerated"]) == (0, [])
    assert sorted(project.lines("marks")) == sorted(f"{n} 32" for n in range(ITEMS))


@pytest.mark.parametrize("limit", [12, 20, 48])
def test_too_few_open_files_are_a_halt(project, limit):
    outcome = run_under(project, limit, limit)
    assert (outcome.code, outcome.error["kind"], outcome.json["tolerated"]) == (1, "storage", [])
    assert "ulimit -Hn" in outcome.stderr and "Traceback" not in outcome.stderr
    assert project.resume().json["tolerated"] == []
    assert sorted(int(line.split()[0]) for line in project.lines("marks")) == list(range(ITEMS))


def test_a_shell_that_cannot_fork_is_a_halt(project, monkeypatch):
    monkeypatch.setenv(
        "SAAGE_SHELL", str(shell := project.write("shell", "#!/bin/sh\nread x; exit 254"))
    )
    shell.chmod(0o755)
    save(project, sh("c", "echo ran >> marks", on_failure="continue"))
    assert project.run(code=1).error["kind"] == "storage"
    monkeypatch.delenv("SAAGE_SHELL")
    project.resume()
    assert project.lines("marks") == ["ran"]


def test_macos_syncs_to_the_disk_itself(tmp_path, monkeypatch):
    import fcntl

    from saage.files import write_whole

    calls = []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: calls.append(command))
    write_whole(tmp_path / "file", b"data")
    assert calls == [51]
