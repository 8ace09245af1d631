import asyncio
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.marks import slow

from saage.errors import Halt, StepError, UsageError
from saage.runs.output import INLINE_BYTES, CommandOutput, Stream
from saage.shell.commands import find_shell, run_command
from saage.shell.script import without_relay

SECRET = "hunter2-hunter2"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run_all(bench, *commands):
    async def main():
        return [await run_command(effects.at(str(n)), c) for n, c in enumerate(commands)]

    with bench.step() as effects:
        return asyncio.run(main())


def whole(bench, stream):
    with stream.open(bench.folder.logs) as file:
        return file.read()


def test_a_result_is_recorded_and_replayed(bench):
    expected = CommandOutput(3, Stream("out\n"), Stream("err\n"))
    for _ in range(2):
        assert bench.run("echo ran >>count; echo out; echo err >&2; exit 3") == expected
    assert bench.read("count") == "ran\n"
    assert not list(bench.folder.spool.iterdir())


def test_scripts_behave_as_under_sh_c(bench, any_shell):
    scripts = [
        "set -e; echo a; false; echo b",
        "trap 'echo bye' EXIT; exit 4",
        "exec echo replaced",
        "cat; read x; echo $? $#",
        "if",
        "echo 'unclosed",
        "no-such-program",
        "echo a >f; echo b >f; cat f # comment",
        "cat <<EOF\n$(echo a) }\nEOF",
        "sleep 0.01 & wait; echo $?",
        "test $$ = $(exec sh -c 'echo $PPID')",
        "echo 'kill $$' >die; echo a; kill -9 $$; echo b",
        "echo a; . ./die; echo b",
        "trap '' TERM; kill 0; exit 5",
        "echo a; echo b >/dev/stdout; echo c | tee /dev/stderr; exit 6",
        "trap 'cat; echo bye >/dev/stdout' EXIT; exit 4",
        "pwd; umask",
        "",
    ]
    for script, output in zip(scripts, run_all(bench, *map(bench.command, scripts)), strict=True):
        plain = subprocess.run(
            [find_shell(), "-c", script],
            cwd=bench.cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            start_new_session=True,
        )
        code = plain.returncode if plain.returncode >= 0 else 128 - plain.returncode
        if "syntax error" in plain.stderr:  # bash 3.2 gives 1 for that in `eval`, and 2 elsewhere
            code = output.exit or code
        assert (output.exit, output.stdout.text) == (code, plain.stdout), script
        assert bool(output.stderr.text) == bool(plain.stderr), script


def test_writing_to_dev_stderr_loses_nothing(bench, any_shell):
    output = bench.run("seq 50000 >&2; echo end >/dev/stderr")
    assert whole(bench, output.stderr).split() == [b"%d" % n for n in range(1, 50001)] + [b"end"]


REOPENS = "echo a; echo b >/dev/stdout; echo c | tee /dev/fd/2; echo d >/dev/stderr"


def test_a_script_that_reopens_its_output_erases_nothing(bench, any_shell):
    (bench.cwd / "reopen.sh").write_text(REOPENS)
    assert bench.run("sh reopen.sh") == CommandOutput(0, Stream("a\nb\nc\n"), Stream("c\nd\n"))


def test_nor_does_it_where_there_is_no_relay(bench, any_shell):
    (bench.cwd / "reopen.sh").write_text(REOPENS)
    order = b"exec 9>&1\n" + without_relay("sh reopen.sh", str(bench.cwd / "x"))
    subprocess.run([find_shell()], input=order, cwd=bench.cwd, check=True, capture_output=True)
    assert [bench.read(f"x.{end}") for end in ("out", "err", "exit")] == [
        "a\nb\nc\n",
        "c\nd\n",
        "0\n",
    ]


@linux_only
def test_a_daemon_does_not_print_into_a_later_command(bench):
    late = "until [ -e go ]; do sleep 0.01; done; echo late; touch said"
    daemon = bench.command(f"env -i setsid sh -c '{late}' & sleep 0.05")
    later = bench.command("touch go; until [ -e said ]; do sleep 0.01; done; echo own")
    assert run_all(bench, daemon, later)[1].stdout.text == "own\n"


def test_nothing_passes_from_one_command_to_the_next(bench, any_shell):
    look = bench.command('echo "$A|$B|$#|$PWD"; umask; f')
    first, _, last = run_all(
        bench,
        look,
        bench.command("export A=1; cd /; umask 777; set -e -- x; f() { :; }", variables={"B": "2"}),
        look,
    )
    assert (last.exit, last.stdout) == (127, first.stdout)


def test_each_command_gets_its_own_base_environment(bench):
    commands = [bench.command("echo $A$B", environment={name: name}) for name in "ABAB"]
    assert [output.stdout.text for output in run_all(bench, *commands)] == ["A\n", "B\n"] * 2


def test_any_text_reaches_the_command_unchanged(bench, any_shell):
    texts = st.text(
        st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from("'\\$\n")
    )
    parts = iter(range(10_000))

    @settings(max_examples=40)
    @given(texts)
    def check(text):
        command = bench.command('printf %s "$TEXT"', variables={"TEXT": text})
        output = asyncio.run(run_command(effects.at(str(next(parts))), command))
        assert whole(bench, output.stdout) == text.encode()

    with bench.step() as effects:
        check()


def test_awkward_folder_names(bench):
    cwd = bench.cwd / "it's a $dir é"
    cwd.mkdir()
    assert bench.run("pwd", cwd=cwd).stdout.text == f"{cwd.resolve()}\n"


@pytest.mark.parametrize("wrap", [(), ("env", "WRAPPED=yes")])
@pytest.mark.parametrize("size", [10, 300_000])
def test_scripts_of_any_size_with_and_without_a_sandbox(bench, wrap, size):
    output = bench.run(f"x='{'a' * size}'; cat; echo ${{#x}} $WRAPPED; exit 2", wrap=wrap)
    assert (output.exit, output.stdout.text.split()) == (2, [str(size), *["yes"] * bool(wrap)])
    assert bench.folder.ledger.stat().st_size < 3000


@linux_only
def test_no_descriptor_or_ignored_signal_is_inherited(bench):
    def like_nohup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGQUIT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.umask(0o027)

    script = "grep -E '^Sig(Ign|Blk)' /proc/self/status | cut -f2; ls /proc/self/fd; umask"
    with open(os.devnull) as extra:
        popen = {"preexec_fn": like_nohup, "pass_fds": [extra.fileno()]}
        engine = bench.engine(script, script + " >/dev/stdout", popen=popen)
    for result in bench.results(engine):
        blocked, ignored, *rest = result["stdout"]["text"].split()
        glibcs_own = 0b11 << 31  # signals 32 and 33, which its posix_spawn leaves ignored
        assert (int(blocked, 16), int(ignored, 16) & ~glibcs_own) == (0, 0)
        assert rest == ["0", "1", "2", "3", "0027"]


@pytest.mark.parametrize("target", ["", ">/dev/stdout"])
def test_a_background_child_is_neither_waited_for_nor_killed(bench, target):
    assert bench.run(f"sleep 300 & echo $! >pids; echo sent {target}").stdout.text == "sent\n"
    assert bench.is_alive(*bench.processes())


def test_many_commands_at_once(bench):
    async def main():
        effects.recorder.branches = 40
        runs = (run_command(effects.at(str(n)), bench.command(f"echo {n}")) for n in range(40))
        return await asyncio.gather(*runs)

    with bench.step() as effects:
        assert [int(output.stdout.text) for output in asyncio.run(main())] == list(range(40))


@pytest.mark.parametrize("padding", [0, INLINE_BYTES, 1024 * 1024 - 5])
def test_secrets_are_nowhere_in_the_run_folder(bench, padding):
    script = f"head -c {padding} /dev/zero; echo {SECRET}; printf '\\377%s' $KEY >&2"
    output = bench.run(script, secrets={"KEY": SECRET}, variables={"KEY": SECRET})
    assert whole(bench, output.stdout) == b"\0" * padding + b"[masked:KEY]\n"
    assert whole(bench, output.stderr) == b"\xff[masked:KEY]"
    for path in bench.folder.path.rglob("*"):
        assert path.is_dir() or SECRET.encode() not in path.read_bytes()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"script": "echo \0"}, "NUL"),
        ({"script": "echo \ud800"}, "not valid text"),
        ({"variables": {"A": "\0"}}, "variable A"),
        ({"variables": {"A;B": "1"}}, "'A;B'"),
        ({"environment": {"A=B": "1"}}, "cannot start"),
        ({"cwd": "/no/such/folder"}, "no such folder"),
    ],
)
def test_what_cannot_start_is_a_clear_error(bench, options, words):
    with pytest.raises(StepError, match=words):
        bench.run(**{"script": "true"} | options)
    assert not bench.launches()


def test_a_wrong_shell_is_a_clear_error(bench, monkeypatch):
    monkeypatch.setenv("SAAGE_SHELL", "no-such-shell")
    with pytest.raises(UsageError, match="SAAGE_SHELL"):
        bench.run("true")
    monkeypatch.setenv("SAAGE_SHELL", "true")
    with pytest.raises(StepError, match="before it ran the command"):
        bench.run("true")


def test_nothing_starts_after_a_halt(bench):
    with bench.step() as effects, pytest.raises(Halt):
        effects.halt(Halt("budget", "spent"))
        asyncio.run(run_command(effects, bench.command("echo ran >count")))
    assert not bench.read("count")


@linux_only
def test_output_lost_to_a_full_disk_is_a_halt(bench):
    mount = (
        'mount -t tmpfs -o size=4m none "$0" && head -c 3145728 /dev/zero >"$0/filler" && '
        '"$@" && rm "$0/filler"'
    )
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, bench.folder.path]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("cannot make a small private disk")
    script = "echo >began; until [ -e go ]; do sleep 0.02; done; head -c 2000000 /dev/zero; true"
    engine = bench.engine(script, prefix=prefix)
    bench.until(lambda: bench.read("began"))
    started = psutil.Process(engine.pid).children(recursive=True)
    bench.watched += started
    (bench.cwd / "go").touch()
    assert bench.results(engine) == [{"halt": "storage"}]
    # The relay and the shell outlive the engine, but only until there is room for the output.
    bench.until(lambda: not any(map(bench.is_alive, started)))


@slow
@linux_only
def test_500_megabytes_of_output_in_little_memory(bench):
    script = "yes 'a progress bar' | head -c 500000000"
    engine = bench.engine(script, "grep VmHWM /proc/$PPID/status", secrets={"KEY": SECRET})
    big, memory = bench.results(engine)
    (bench.folder.logs / big["stdout"]["log"]).unlink()
    assert big["stdout"]["size"] == 500_000_000
    assert 10_000 < int(memory["stdout"]["text"].split()[1]) < 150_000
    assert bench.folder.ledger.stat().st_size < 3000
