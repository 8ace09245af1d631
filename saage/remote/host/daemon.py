"""The process that stays on the box: it runs `--ws-setup`, then the engine, and uploads."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

from msgspec.structs import replace

from saage.engine import local_runs
from saage.engine.options import Start, resume_of, start_of
from saage.engine.run_context import Hooks
from saage.engine.steering import finish, say
from saage.errors import UsageError
from saage.files import write_whole
from saage.providers.catalog import KEY_VARIABLES
from saage.remote.host.checkpoints import Checkpoints
from saage.remote.host.layout import HostedRun
from saage.remote.host.unpack import restore_files
from saage.remote.host.upload import Uploader
from saage.remote.protocol import Connection, StartEngine, packed, unpacked
from saage.remote.s3 import Bucket
from saage.run_sync import Interrupted, blocking
from saage.runs.history import History
from saage.runs.inbox import Answer
from saage.runs.records import Record
from saage.runs.result import RunResult
from saage.shell.pipefail import with_pipefail
from saage.shell.pool import find_shell
from saage.workspace.secret_masker import WorkspaceMasker

_ACCEPTED = b"\0"


def start_daemon(connection: Connection, hosted: HostedRun, request: StartEngine) -> None:
    """Fork the daemon, which outlives the connection, and relay its output until it replies."""
    if request.action == "cancel" and not hosted.set_up.exists():
        _stop_setup(hosted)
        connection.send(None)
        return
    shown = hosted.setup_log.stat().st_size if hosted.setup_log.exists() else 0
    read_end, write_end = os.pipe()
    if os.fork() == 0:
        os.close(read_end)
        connection.close()
        _Daemon(hosted, request, write_end).main()
    os.close(write_end)
    hosted.release()
    with hosted.setup_log.open("a+b") as log, open(read_end, "rb") as pipe:
        log.seek(shown)
        is_decided = False
        while not is_decided:
            is_decided = bool(select.select([pipe], [], [], 0.2)[0])
            for line in log:
                connection.say(f"    | {line.decode(errors='replace').rstrip()}")
        said = pipe.read()
    if said != _ACCEPTED:
        died = f"saage crashed on the remote machine; see {hosted.path}/engine.log"
        raise unpacked(said) if said else UsageError(died)
    connection.send(None)


class _Daemon:
    def __init__(self, hosted: HostedRun, request: StartEngine, write_end: int) -> None:
        self._hosted, self._request, self._placement = hosted, request, request.placement
        self._reply_pipe: int | None = write_end
        self._bucket: Bucket | None = None
        self._uploader: Uploader | None = None
        self._checkpoints: Checkpoints | None = None
        self._config: int | None = None  # the inode of the settings file that this process wrote

    def main(self) -> NoReturn:
        try:
            self._detach()
            self._set_up_and_run()
        except (UsageError, OSError) as error:
            if not self._hosted.set_up.exists() or self._request.action == "run":
                self._hosted.note(str(error))  # the connection may be gone
            self._hosted.release()
            self._reply(packed(error))
        except BaseException:
            traceback.print_exc()
            self._hosted.note(f"saage crashed; see {self._hosted.path}/engine.log")
        finally:
            self._remove_config()
            sys.stderr.flush()
            os._exit(0)

    def _detach(self) -> None:
        os.setsid()
        log = os.open(self._hosted.path / "engine.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for number, source in enumerate((os.open(os.devnull, os.O_RDONLY), log, log)):
            os.dup2(source, number)
        for name in ("SSH_AUTH_SOCK", "SSH_TTY"):
            os.environ.pop(name, None)
        os.environ.update(self._request.secrets.environment)

    def _set_up_and_run(self) -> None:
        request, is_cancel = self._request, self._request.action == "cancel"
        if request.secrets.storage:
            self._bucket = Bucket(request.secrets.storage, self._placement)
        if not self._hosted.set_up.exists():
            self._hosted.claim(wait=False)
            if self._bucket is not None:
                self._bucket.check()
            _set_up(self._hosted, request)
        elif request.sets_up_again:
            with self._hosted.run.owned():  # a live run makes the last daemon stop uploading
                self._hosted.claim(wait=True)
            _run_setup(self._hosted, request)
        write_whole(self._hosted.config, request.secrets.config.encode())
        self._config = self._hosted.config.stat().st_ino
        status = "interrupted"
        with suppress(Interrupted):
            status = blocking(self._run_engine)().status
        self._remove_config()
        self._reply(_ACCEPTED)
        if is_cancel:
            self._take_over()
        if self._checkpoints is not None:
            self._checkpoints.close()
        if self._uploader is not None:
            self._uploader.finish(insist=status != "interrupted")

    async def _run_engine(self) -> RunResult:
        hosted, action = self._hosted, self._request.action
        if action == "cancel":
            return await local_runs.cancel_run(hosted.run)
        hooks = Hooks(
            on_open=self._opened,
            on_event=self._recorded,
            hourly_usd=self._placement.hourly_usd,
            hold=self._hold,
        )
        options: Any = self._request.options | {"config": hosted.config}
        os.chdir(hosted.files / self._placement.workspace)
        if action == "run":
            return await local_runs.run_flow(self._start(options), hooks)
        if action == "resume":
            return await local_runs.resume_run(hosted.run, resume_of(options)[0], hooks)
        if action == "say":
            text, to, answers = map(options.pop, ("text", "to", "answers"))
            return await say(hosted.run, text, to, resume_of(options)[0], hooks, answers=answers)
        if action == "finish":
            step = options.pop("step")
            return await finish(hosted.run, step, resume_of(options)[0], hooks)
        answer, gate = Answer(options.pop("approved"), options.pop("note")), options.pop("gate")
        return await local_runs.answer_gate(hosted.run, answer, gate, resume_of(options)[0], hooks)

    def _start(self, options: Any) -> Start:
        """The paths in a handoff's options are relative to the run's files."""

        def place(path: str) -> str:
            return str(self._hosted.files / path)

        flow = place(options.pop("flow"))
        found = {
            place(folder): {name: place(path) for name, path in names.items()}
            for folder, names in options.pop("found").items()
        }
        script = options["script"] and place(options["script"])
        options |= {"run_id": self._placement.run_id, "workspace": ".", "script": script}
        return replace(start_of(flow, options), found=found)

    def _take_over(self) -> None:
        self._hosted.claim(wait=True)  # the last daemon may still be uploading
        self._uploader = Uploader(self._hosted, self._placement, self._bucket)

    def _opened(self, history: History) -> None:
        self._remove_config()
        self._take_over()
        assert self._uploader is not None
        self._hosted.forget_note()
        self._hosted.save(self._placement)
        self._checkpoints = Checkpoints(self._hosted, self._placement, history, self._uploader.wake)
        self._reply(_ACCEPTED)
        self._uploader.wake()

    def _recorded(self, record: Record) -> None:
        if self._checkpoints is not None:
            self._checkpoints.after(record)

    async def _hold(self) -> None:
        if self._checkpoints is not None:
            await self._checkpoints.hold()

    def _remove_config(self) -> None:
        with suppress(OSError):
            if self._hosted.config.stat().st_ino == self._config:
                self._hosted.config.unlink()
        self._config = None

    def _reply(self, reply: bytes) -> None:
        if self._reply_pipe is not None:
            with suppress(OSError), open(self._reply_pipe, "wb") as pipe:
                pipe.write(reply)
            self._reply_pipe = None


def _set_up(hosted: HostedRun, request: StartEngine) -> None:
    if request.placement.setup:
        (hosted.path / "setup.pid").write_text(str(os.getpid()))
        _run_setup(hosted, request)
        restore_files(hosted)  # after a move, the checkpoint wins over whatever the command reset
    hosted.set_up.touch()


def _stop_setup(hosted: HostedRun) -> None:
    if hosted.is_claimed():
        with suppress(OSError, ValueError):
            os.killpg(int((hosted.path / "setup.pid").read_text()), signal.SIGKILL)
            hosted.note("it was killed during its --ws-setup")
    hosted.claim(wait=True)
    hosted.release()


def _run_setup(hosted: HostedRun, request: StartEngine) -> None:
    """Ends when its shell does, even if a server that it started holds its output open."""
    secrets, script = request.secrets, request.placement.setup or ""
    workspace = hosted.files / request.placement.workspace
    listed = {name: secrets.environment[name] for name in secrets.masked}
    masker = WorkspaceMasker(listed, os.environ, str(workspace))
    masker.watch(script, workspace)
    keys = {*KEY_VARIABLES, *secrets.key_names}
    with tempfile.TemporaryFile(dir=hosted.path) as raw:  # unmasked, so it must have no name
        process = subprocess.Popen(
            [find_shell(), "-ec", with_pipefail(script, script)],
            cwd=workspace,
            env={name: value for name, value in os.environ.items() if name not in keys}
            | {"SAAGE_PYTHON": sys.executable, "SAAGE_STDERR": str(hosted.setup_log)},
            stdout=raw,
            stderr=raw,
        )

        def output() -> Iterator[bytes]:
            offset = 0
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
                data = os.pread(raw.fileno(), os.fstat(raw.fileno()).st_size - offset, offset)
                offset += len(data)
                masker.refresh()
                yield data

        with hosted.setup_log.open("ab", buffering=0) as log:
            log.writelines(masker.chunks(output()))
    if process.returncode:
        raise UsageError(f"--ws-setup exited with {process.returncode}")
