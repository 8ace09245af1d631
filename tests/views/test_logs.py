import os
import tempfile
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.project import finish, wait_until

from saage import api
from saage.masking import Masker
from saage.runs.folder import RunFolder
from saage.runs.output import Stream
from saage.shell.base import Launch
from saage.values import printable
from saage.views.log import Output, RunLog, Tail

SECRET = "made-up-s3cret-value"
HOLD = "touch started; until test -f go; do sleep 0.02; done"


@pytest.fixture
def holding(project):
    """Starts a run whose command prints `before`, waits for the file `go`, and prints `after`."""

    def start(before, after="", top=""):
        project.write("job.sh", f"{before}\n{HOLD}\n{after}\n")
        project.flow(f"{top}\nworkflow: [{{id: job, type: command, run: sh job.sh}}]")
        engine = project.spawn(*project.run_args())
        wait_until((project.folder / "started").exists)
        return engine

    yield start
    project.write("go", "")


def printed(text, margin="|"):
    return [line[6:] for line in text.splitlines() if line.startswith(f"    {margin} ")]


def test_whole_output_and_one_step_by_id_or_path(project):
    project.flow("""
        workflow:
          - {id: counted, type: command, run: "seq 30000; printf '\\\\033[31mred\\\\377' >&2"}
          - id: loop
            type: counting_loop
            max_iterations: 11
            body: [{id: count, type: command, run: "echo pass {{ iteration }}"}]
    """).run()
    everything = project.saage("logs", code=0).stdout
    passes = [f"pass {n}" for n in range(1, 12)]
    assert printed(everything) == [*map(str, range(1, 30001)), *passes]
    assert printed(everything, "!") == ["red\ufffd"]
    assert everything.endswith("run r completed\n")
    assert printed(project.saage("logs", "r", "count").stdout) == passes
    assert printed(project.saage("logs", "r", "loop").stdout) == passes
    assert printed(project.saage("logs", "r", "loop[1]", "-f").stdout) == ["pass 1"]
    assert "did you mean 'count" in project.saage("logs", "r", "cuont", code=2).stderr

    for log in (project.run_folder() / "logs").iterdir():
        log.unlink()
    assert "no longer in the run's logs" in project.saage("logs", "r", code=0).stdout


def test_no_run_is_an_error(project):
    assert "no runs yet" in project.saage("logs", code=2).stderr


def test_an_agents_words_calls_and_commands(project):
    project.flow(
        "workflow: [{id: work, type: agent, prompt: Count.}]",
        "replies: {work: [{text: Counting., calls: [{run_command: {command: seq 20000}}]}, Done.]}",
    ).run()
    text = project.saage("logs", "r").stdout
    assert printed(text, ":") == ["Counting.", "Done."]
    assert "work: run_command(seq 20000)" in text
    assert printed(text) == [*map(str, range(1, 20001)), "exit code: 0"]


def test_following_masks_and_shows_each_line_once(project, holding, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    engine = holding(
        f"seq 2000; echo $HF_TOKEN; printf 'half {SECRET[:9]}'",
        f"echo {SECRET[9:]}; echo end",
        top="secrets: [HF_TOKEN]",
    )
    early = [*map(str, range(1, 2001)), "[masked:HF_TOKEN]"]
    assert printed(project.saage("logs", "r", code=0).stdout) == [*early, "half "]

    follower, seen = project.spawn("logs", "-f"), b""
    while b"half " not in seen:
        seen += os.read(follower.stdout.fileno(), 65536)
    project.write("go", "")
    outcome = finish(follower)
    assert (outcome.code, finish(engine).code) == (0, 0)
    assert printed(seen.decode() + outcome.stdout) == [*early, "half [masked:HF_TOKEN]", "end"]


def test_output_is_held_back_while_a_secret_is_unknown(project, holding, monkeypatch, home):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    engine = holding("echo is $HF_TOKEN", top="secrets: [HF_TOKEN]")
    monkeypatch.delenv("HF_TOKEN")
    engine.kill()
    engine.wait()
    project.write("go", "")
    wait_until(lambda: "still running" not in project.saage("logs", "r").stdout)
    text = project.saage("logs", "r", code=0).stdout
    assert printed(text) == []
    assert "held back" in text and "HF_TOKEN" in text

    credentials = home / ".saage" / "credentials.toml"
    credentials.touch(0o600)
    credentials.write_text(f'[secrets]\nHF_TOKEN = "{SECRET}"\n')
    assert printed(project.saage("logs", "r").stdout) == ["is [masked:HF_TOKEN]"]


def test_an_interrupted_commands_output_is_kept_masked(project, holding, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    engine = holding("echo is $HF_TOKEN", top="secrets: [HF_TOKEN]")
    monkeypatch.delenv("HF_TOKEN")
    engine.terminate()
    assert finish(engine).code == 143
    text = project.saage("logs", "r").stdout
    assert printed(text) == ["is [masked:HF_TOKEN]"]
    assert "cut short" in text


def test_a_command_is_followed_after_its_engine_has_died(project, holding):
    engine = holding("echo before", "echo after")
    engine.kill()
    engine.wait()
    log = RunLog(api.find_run("r"))
    first = list(log.read())
    assert Output("job", "stdout", "before\n") in first
    assert "a command is still running" in first[-1].text
    assert not log.is_over

    project.write("go", "")
    assert [entry for batch in log.follow() for entry in batch] == [
        Output("job", "stdout", "after\n")
    ]
    project.resume()
    assert [entry for entry in log.read() if isinstance(entry, Output)] == []


def test_a_closed_pipe_ends_it_quietly(project, holding):
    holding("seq 200000")
    for args in (("logs", "r"), ("logs", "r", "nothing_yet", "-f"), ("report", "r")):
        reader = project.spawn(*args)
        reader.stdout.close()
        assert (reader.wait(60), reader.stderr.read()) == (0, "")


def test_long_output_is_never_held_whole(project):
    project.flow("workflow: [{id: big, type: command, run: yes | head -c 30000000}]").run()
    tracemalloc.start()
    try:
        entries = RunLog(api.find_run()).read()
        size = sum(len(e.text) for e in entries if getattr(e, "source", "") == "stdout")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size == 30_000_000
    assert peak < 5_000_000


PIECES = [SECRET.encode(), SECRET[:7].encode(), b"x", b"\r\n", b"\xff", b"\x1b[31m", "é€".encode()]


@settings(max_examples=100)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map(b"".join), st.data())
def test_the_hand_over_loses_and_repeats_nothing(raw, data):
    masker = Masker({"TOKEN": SECRET})
    masked = b"".join(masker.chunks([raw]))
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch))
        folder.spool.mkdir()
        folder.logs.mkdir()
        tail, pieces = Tail("job", Launch("", "", "", 0, "", "t"), folder), []
        for size in sorted(data.draw(st.lists(st.integers(0, len(raw)), max_size=6))):
            (folder.spool / "t.out").write_bytes(raw[:size])
            pieces += tail.so_far(masker, has_ended=size == len(raw))
        (folder.logs / "t.out").write_bytes(masked)
        pieces += tail.rest([Stream(log="t.out", size=len(masked)), Stream()])
    shown = "".join(printable(piece.text) for piece in pieces)
    assert shown == printable(masked.decode(errors="replace"))
