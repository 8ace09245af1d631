"""The process that stays on the box: it sets up, is the engine, and mirrors."""

from __future__ import annotations

import os
import select
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from saage.blocking import Interrupted, blocking
from saage.engine import control
from saage.engine.options import resume_of, start_of
from saage.engine.run_context import Answer, Hooks
from saage.engine.start import Start
from saage.errors import UsageError
from saage.files import write_whole
from saage.remote.connection import Wire
from saage.remote.host.checkpoints import Checkpoints
from saage.remote.host.layout import Berth
from saage.remote.host.setup import run_setup, set_up, stop_setup
from saage.remote.host.upload import Uploader
from saage.remote.protocol import Order
from saage.remote.s3 import Bucket
from saage.runs.history import History
from saage.runs.records import Record
from saage.runs.result import RunResult

_ACCEPTED = b"\0"


def carry_out(wire: Wire, berth: Berth, order: Order) -> None:
    """Fork the keeper, which outlives the connection, and relay what it says until it has begun."""
    if order.action == "cancel" and not berth.set_up.exists():
        stop_setup(berth)
        wire.send(None)
        return
    shown = berth.setup_log.stat().st_size if berth.setup_log.exists() else 0
    verdict, telling = os.pipe()
    if os.fork() == 0:
        os.close(verdict)
        wire.close()
        _Keeper(berth, order, telling).live()
    os.close(telling)
    berth.let_go()
    with berth.setup_log.open("a+b") as log, open(verdict, "rb") as pipe:
        log.seek(shown)
        is_decided = False
        while not is_decided:
            is_decided = bool(select.select([pipe], [], [], 0.2)[0])
            for line in log:
                wire.say(f"    | {line.decode(errors='replace').rstrip()}")
        said = pipe.read()
    if said != _ACCEPTED:
        raise UsageError(
            said.decode() or f"the engine died on the box; see {berth.path}/engine.log"
        )
    wire.send(None)


class _Keeper:
    def __init__(self, berth: Berth, order: Order, telling: int) -> None:
        self._berth, self._order, self._job = berth, order, order.job
        self._telling: int | None = telling
        self._bucket: Bucket | None = None
        self._uploader: Uploader | None = None
        self._checkpoints: Checkpoints | None = None
        self._config: int | None = None  # the inode of the settings file that this process wrote

    def live(self) -> NoReturn:
        try:
            self._detach()
            self._work()
        except (UsageError, OSError) as error:
            if not self._berth.set_up.exists() or self._order.action == "run":
                self._berth.note(str(error))  # the connection may be gone
            self._berth.let_go()
            self._tell(str(error).encode(errors="replace"))
        except BaseException:
            traceback.print_exc()
            self._berth.note(f"saage crashed; see {self._berth.path}/engine.log")
        finally:
            self._remove_config()
            sys.stderr.flush()
            os._exit(0)

    def _detach(self) -> None:
        os.setsid()
        log = os.open(self._berth.path / "engine.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for number, source in enumerate((os.open(os.devnull, os.O_RDONLY), log, log)):
            os.dup2(source, number)
        for name in ("SSH_AUTH_SOCK", "SSH_TTY"):
            os.environ.pop(name, None)
        os.environ.update(self._order.secrets.environment)

    def _work(self) -> None:
        order, is_cancel = self._order, self._order.action == "cancel"
        if order.secrets.storage:
            self._bucket = Bucket(order.secrets.storage, self._job)
        if not self._berth.set_up.exists():
            self._berth.claim(wait=False)
            if self._bucket is not None:
                self._bucket.check()
            set_up(self._berth, order)
        elif order.sets_up_again:
            with self._berth.run.owned():  # which also tells the last keeper to make way
                self._berth.claim(wait=True)
            run_setup(self._berth, order)
        write_whole(self._berth.config, order.secrets.config.encode())
        self._config = self._berth.config.stat().st_ino
        status = "interrupted"
        with suppress(Interrupted):
            status = blocking(self._act)().status
        self._remove_config()
        self._tell(_ACCEPTED)
        if is_cancel:
            self._take_over()
        if self._checkpoints is not None:
            self._checkpoints.close()
        if self._uploader is not None:
            self._uploader.finish(insist=status != "interrupted")

    async def _act(self) -> RunResult:
        berth, action = self._berth, self._order.action
        if action == "cancel":
            return await control.cancel_run(berth.run)
        hooks = Hooks(
            on_open=self._opened,
            on_event=self._recorded,
            hourly_usd=self._job.hourly_usd,
            hold=self._hold,
        )
        options: Any = self._order.options | {"config": berth.config}
        os.chdir(berth.files / self._job.workspace)
        if action == "run":
            return await control.run_flow(self._start(options), hooks)
        resume, _ = resume_of(options)
        if action == "resume":
            return await control.resume_run(berth.run, resume, hooks)
        answer = Answer(options["approved"], options["note"])
        return await control.answer_gate(berth.run, answer, options["gate"], resume, hooks)

    def _start(self, options: Any) -> Start:
        """The paths in a handoff's options are relative to the run's files."""

        def place(path: str) -> str:
            return str(self._berth.files / path)

        flow = place(options.pop("flow"))
        found = {
            place(folder): {name: place(path) for name, path in names.items()}
            for folder, names in options.pop("found").items()
        }
        script = options["script"] and place(options["script"])
        options |= {"run_id": self._job.run_id, "workspace": ".", "script": script}
        return replace(start_of(flow, options), found=found)

    def _take_over(self) -> None:
        self._berth.claim(wait=True)  # the last keeper may still be uploading
        self._uploader = Uploader(self._berth, self._job, self._bucket)

    def _opened(self, history: History) -> None:
        self._remove_config()
        self._take_over()
        assert self._uploader is not None
        self._berth.forget_note()
        self._berth.save(self._job)
        self._checkpoints = Checkpoints(self._berth, self._job, history, self._uploader.wake)
        self._tell(_ACCEPTED)
        self._uploader.wake()

    def _recorded(self, record: Record) -> None:
        if self._checkpoints is not None:
            self._checkpoints.after(record)

    async def _hold(self) -> None:
        if self._checkpoints is not None:
            await self._checkpoints.hold()

    def _remove_config(self) -> None:
        with suppress(OSError):
            if self._berth.config.stat().st_ino == self._config:
                self._berth.config.unlink()
        self._config = None

    def _tell(self, verdict: bytes) -> None:
        if self._telling is not None:
            with suppress(OSError), open(self._telling, "wb") as pipe:
                pipe.write(verdict)
            self._telling = None
