"""In the driver: a program that reads its prompt, and prints a JSON event on each line."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, Any, cast

_EXIT_SECONDS = 60
# Half of an emoji, left where a program cut a text short.
_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Process:
    def __init__(self, argv: Sequence[str], prompt: str, environment: Mapping[str, str]) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  (it lasts as long as the driver)
        with tempfile.TemporaryFile() as stdin:
            stdin.write(prompt.encode())
            stdin.seek(0)
            self._child = subprocess.Popen(
                argv, stdin=stdin, stdout=subprocess.PIPE, stderr=self._errors, env=environment
            )

    def __iter__(self) -> Process:
        return self

    def __next__(self) -> dict[str, Any]:
        for line in cast(IO[bytes], self._child.stdout):
            if line.startswith(b"{"):
                text = json.dumps(json.loads(line.decode(errors="replace")), ensure_ascii=False)
                return dict(json.loads(_LONE_SURROGATE.sub("\ufffd", text)))
        raise StopIteration

    def complaint(self) -> str:
        """Wait for it to exit, and so to save its session. Empty if its status is 0."""
        if not (code := self._child.wait(_EXIT_SECONDS)):
            return ""
        self._errors.seek(0)
        errors = self._errors.read()
        sys.stderr.buffer.write(errors)
        return f"it exited with status {code}\n{errors.decode(errors='replace')}".strip()
