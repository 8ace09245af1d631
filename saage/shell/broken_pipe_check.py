"""Exits with 0 if a command failed only because its pipe was closed. pipefail.py runs it.

Python, Node, Rust and curl ignore SIGPIPE and fail in their own ways, so two things must hold:
nobody reads the pipe, and the command reported a broken pipe. This file is embedded in shell
scripts, so it uses only the standard library.
"""

import os
import re
import select
import sys
import time

FORGIVEN = b"saage: a closed pipe cut that command off, which is no failure\n"
_SAID = re.compile(rb"(?i)broken ?pipe|\bEPIPE\b|by signal 13|fail\w+ writing (body|output)")
_LAST_EXCEPTION = re.compile(rb"(?s).*Traceback \(most recent call last\):\n.*?(?<=\n)(\w+)")
_WRITE_ERRORS = ("23", "120")  # curl's and Python's exit codes, for when stderr is closed too


def is_cut_off(code: str) -> bool:
    pipe = select.poll()
    pipe.register(1, 0)
    if not pipe.poll(0):
        return False
    for _ in range(5):
        time.sleep(0.05)  # the command's stderr may not have reached the file yet
        with open(os.environ["SAAGE_STDERR"], "ab+") as file:
            file.seek(max(file.tell() - 8000, 0))
            said = file.read().rpartition(FORGIVEN)[2]
        if exception := _LAST_EXCEPTION.match(said):
            return exception[1] == b"BrokenPipeError"
        if code in _WRITE_ERRORS or _SAID.search(said):
            return True
    return False


if __name__ == "__main__":
    sys.exit(not (is_cut_off(sys.argv[1]) and os.write(2, FORGIVEN)))
