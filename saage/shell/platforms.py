"""Picks the shell support for this operating system."""

from __future__ import annotations

import sys

from saage.shell.system import System


def this_system() -> System:
    if sys.platform == "win32":
        from saage.shell.windows import Windows

        return Windows()
    from saage.shell.posix import Posix

    return Posix()
