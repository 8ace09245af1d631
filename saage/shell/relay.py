"""A helper process that copies commands' output to the spool. It outlives the engine.

A command must print to a pipe, since on Linux `>/dev/stdout` empties a file. This process copies
each pipe to the command's file, and writes the exit code once all the output is there. If the disk
is full, it holds the rest in memory, and keeps the shell alive, until there is room, the command is
stopped or the run is deleted. So a resume need not run the command again.

It runs as a script with no site packages, and imports little, since the first command waits for it.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import os
import select
import time

OUT, ERR, EXIT = ".out", ".err", ".exit"
SCRIPT = ".sh"  # a command too long to be sent
DONE = b"saage-done"  # to the engine, once the exit code is written
FLUSH = b"\0flush\0"  # from the engine: store what has been printed since, and say DONE
LEAVE = b"\0leave\0"  # from the engine: end the shell, and say DONE when nothing holds its pipes
FULL = b"saage-full"  # to the engine, when the command can get no further without room
RELAY_ENDED = "the process that keeps commands' output was killed"
DESCRIPTORS = 4  # for each shell: the engine's socket, its own socket, its stdout and its stderr

# A shell reports on its stdin, which is a socket. If it is signalled, as at a shutdown, it reports
# nothing and exits with the command's code; `!` makes that 1 if the command never ran.
_BEGUN = b"saage-begun"
_FRAME = b'{ ! trap exit HUP INT TERM; (%s); echo " $? $BASH_VERSION" >&0; } 3>&2 2>/dev/null\n'
_START = b"printf %s >&0; exec </dev/null 2>&3 3>&-; " % _BEGUN
# bash is slow to fork, and reads its script a byte at a time. So from 4.1 on, which has `read -N`,
# it forks while the engine is busy, and that subshell reads the next command in one piece.
_AWAIT = b'read -r _saage && LC_ALL=C read -rN"$_saage" _saage || exit; %seval "$_saage"' % _START
# The command runs in the loop's body, since `set -e` and ERR traps are off in its condition.
_LOOP = b"while :; do %s[ $? = 0 ] || break; done\n" % (_FRAME % _AWAIT)

_READ_BYTES = 65536
_MOST_READS = 16  # no pipe holds more
_MOST_HELD = 64 * 1024 * 1024  # of one stream; past this, the command waits for room
_RETRY_SECONDS = 1.0


class Relay:
    def __init__(self, engine: _socket.socket) -> None:
        self._engine = engine
        self._poll = select.poll()
        self._poll.register(engine, select.POLLIN)
        self._shells: dict[int, Shell] = {}  # by descriptor
        self.without_room: set[Shell] = set()

    def serve(self) -> None:
        """Returns once the engine, every shell and every child that holds a pipe have exited."""
        retry_at = 0.0
        while self._engine.fileno() >= 0 or self._shells:
            wait = _RETRY_SECONDS * 1000 if self.without_room else None
            has_new_shell = False
            for descriptor, _ in self._poll.poll(wait):
                if shell := self._shells.get(descriptor):
                    shell.read(descriptor)
                has_new_shell |= descriptor == self._engine.fileno()
            if has_new_shell:  # last, since a new shell may reuse the descriptors of a closed one
                self._admit()
            if self.without_room and time.monotonic() > retry_at:
                for shell in list(self.without_room):
                    shell.store()
            if not self.without_room or time.monotonic() > retry_at:
                retry_at = time.monotonic() + _RETRY_SECONDS

    def listen(self, descriptor: int, is_wanted: bool) -> None:
        self._poll.register(descriptor, select.POLLIN)
        if not is_wanted:
            self._poll.unregister(descriptor)

    def close(self, descriptor: int) -> None:
        if self._shells.pop(descriptor, None):
            self.listen(descriptor, False)
            os.close(descriptor)

    def _admit(self) -> None:
        try:
            _, ((_, _, sent),), *_ = self._engine.recvmsg(1, _socket.CMSG_SPACE(4 * DESCRIPTORS))
        except (ValueError, ConnectionError):  # the engine has gone
            self._poll.unregister(self._engine)
            self._engine.close()
            return
        descriptors = memoryview(sent).cast("i").tolist()
        shell = Shell(self, *descriptors)
        for descriptor in descriptors:
            os.set_blocking(descriptor, False)
            self._shells[descriptor] = shell
            self.listen(descriptor, True)
        _send(self._engine.fileno(), b"+")


class Shell:
    def __init__(self, relay: Relay, engine: int, control: int, out: int, err: int) -> None:
        self._relay = relay
        self._engine, self._control = engine, control  # -1 once closed
        self._pipes = {out: OUT, err: ERR}
        self._held = {OUT: bytearray(), ERR: bytearray()}
        self._order = self._said = b""  # from the engine, and from the shell
        self._stem = ""  # of the latest command's files
        self._is_busy = False  # that command has no exit file yet
        self._code = b""
        self._has_exit_file = False
        self._awaits = False  # whether a subshell waits for each command

    def read(self, descriptor: int) -> None:
        if descriptor in self._pipes:
            self._take(descriptor)
            self.store()
            self._report_leaving()
        elif (data := _receive(descriptor)) is None:
            return
        elif descriptor == self._engine:
            self._hear_engine(data)
        else:
            self._hear_shell(data)

    def store(self) -> None:
        """Write what is held, and then the exit code if there is one."""
        try:
            # Few commands need this file, and making one is much of a short command's cost.
            if self._held[ERR] and os.path.exists(self._stem + OUT):
                _create(self._stem + ERR)
            for suffix, held in self._held.items():
                _append(self._stem + suffix, held)
            if self._code:
                self._write_code()
        except OSError as error:
            # Nothing waits for a background child's output, or for a run that was deleted.
            if self._is_busy and not isinstance(error, (FileNotFoundError, FileExistsError)):
                self._wait_for_room()
                return
            for held in self._held.values():
                held.clear()
        if self in self._relay.without_room:
            self._relay.without_room.remove(self)
            for pipe in self._pipes:
                self._relay.listen(pipe, True)
        if self._code:
            self._code, self._is_busy = b"", False
            _send(self._engine, DONE)
            self._hang_up_if_idle()

    def _hear_engine(self, data: bytes) -> None:
        """An order is the spool files' path without a suffix, then the script; a NUL ends each."""
        self._order += data
        if not data:
            self._relay.close(self._engine)
            self._engine = -1
            self._hang_up_if_idle()
        elif self._order == FLUSH:
            self._order = b""
            self._take_all()
            self.store()
            _send(self._engine, DONE)
        elif self._order == LEAVE:
            self._relay.close(self._control)
            self._control = -1
            self._report_leaving()
        elif self._order.count(b"\0") == 2:
            stem, text, self._order = self._order.split(b"\0")
            self._stem, self._said, self._has_exit_file = os.fsdecode(stem), b"", False
            try:
                _create(self._stem + OUT)
            except OSError:
                _send(self._engine, FULL)
                return
            self._is_busy = True
            order = b"%d\n%s" % (len(text), text) if self._awaits else _FRAME % (_START + text)
            _send(self._control, order)

    def _hear_shell(self, data: bytes) -> None:
        if not self._is_busy or self._said + data[:1] == b" ":  # its waiting subshell was killed
            data = b""
        self._said += data
        code, _, version = self._said.partition(_BEGUN + b" ")[2].partition(b" ")
        if data and not version.endswith(b"\n"):
            return
        self._take_all()
        if data:
            self._code = code + b"\n"
            if version >= b"4.1" and not self._awaits:
                self._awaits = True
                _send(self._control, _LOOP)
        elif self._is_busy and _BEGUN not in self._said:
            _remove(self._stem + OUT)  # which shows that the command never began
        self._is_busy &= bool(data)
        self.store()
        if not data:
            self._hang_up()

    def _report_leaving(self) -> None:
        if self._order == LEAVE and not self._pipes:
            _send(self._engine, DONE)

    def _take_all(self) -> None:
        for pipe in list(self._pipes):
            self._take(pipe)

    def _take(self, pipe: int) -> None:
        for _ in range(_MOST_READS):
            data = _receive(pipe)
            self._held[self._pipes[pipe]] += data or b""
            if not data or len(data) < _READ_BYTES:
                break
        if data == b"":
            del self._pipes[pipe]
            self._relay.close(pipe)

    def _write_code(self) -> None:
        """Fails if `launches.end` has created the exit file, since the command is being stopped."""
        flags = 0 if self._has_exit_file else os.O_CREAT | os.O_EXCL
        file = os.open(self._stem + EXIT, os.O_WRONLY | flags, 0o600)
        self._has_exit_file = True
        try:
            os.write(file, self._code)
        finally:
            os.close(file)

    def _wait_for_room(self) -> None:
        self._relay.without_room.add(self)
        full = [pipe for pipe in self._pipes if len(self._held[self._pipes[pipe]]) > _MOST_HELD]
        for pipe in full:
            self._relay.listen(pipe, False)
        if full or self._code:
            _send(self._engine, FULL)

    def _hang_up_if_idle(self) -> None:
        if self._engine < 0 and not self._is_busy:
            self._hang_up()

    def _hang_up(self) -> None:
        self._relay.close(self._engine)
        self._relay.close(self._control)
        self._engine = self._control = -1


def _receive(descriptor: int) -> bytes | None:
    """None if nothing is there yet."""
    try:
        return os.read(descriptor, _READ_BYTES)
    except BlockingIOError:
        return None
    except ConnectionError:
        return b""


def _send(descriptor: int, data: bytes) -> None:
    try:
        os.write(descriptor, data)
    except OSError:
        return  # the other end has gone, as the next read will show


def _create(path: str) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))


def _remove(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        return


def _append(path: str, held: bytearray) -> None:
    if held:
        file = os.open(path, os.O_WRONLY | os.O_APPEND)
        try:
            while held:
                del held[: os.write(file, held)]
        finally:
            os.close(file)


if __name__ == "__main__":
    for number in (_signal.SIGHUP, _signal.SIGINT, _signal.SIGTERM):
        _signal.signal(number, _signal.SIG_IGN)  # commands may still print as they are stopped
    if os.path.exists("/proc/self/comm"):  # so that `pkill -9 python` leaves commands going
        _append("/proc/self/comm", bytearray(b"output-relay"))
    Relay(_socket.socket(fileno=1)).serve()
    os._exit(0)
