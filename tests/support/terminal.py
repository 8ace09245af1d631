"""A command on a pseudo-terminal."""

import os
import re
import select
import subprocess
import sys

from support.project import wait_until

# A session leader takes the first terminal that it opens as its controlling one.
ATTACH = "import os, sys; os.close(os.open(os.ttyname(0), os.O_RDWR)); os.execvp(sys.argv[1], sys.argv[1:])"


class Terminal:
    def __init__(self, command):
        self._master, slave = os.openpty()
        self.process = subprocess.Popen(
            [sys.executable, "-S", "-c", ATTACH, *command],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
            env=os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "40"},
        )
        self._slave, self._raw, self._seen = slave, b"", 0

    @property
    def text(self):
        while select.select([self._master], [], [], 0)[0]:
            self._raw += os.read(self._master, 65536)
        return re.sub(r"\x1b\[[0-?]*[@-~]|\r", "", self._raw.decode(errors="replace"))

    def expect(self, pattern):
        self._seen = wait_until(lambda: re.compile(pattern).search(self.text, self._seen)).end()

    def type(self, text):
        os.write(self._master, text.encode())

    def exit_code(self):
        wait_until(lambda: self.text is not None and self.process.poll() is not None)
        return self.process.returncode

    def close(self):
        self.process.terminate()
        self.exit_code()
        os.close(self._master)
        os.close(self._slave)
