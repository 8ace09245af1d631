"""Starts one of saage's own modules in a process that outlives this one."""

from __future__ import annotations

import subprocess
import sys
import threading
from pathlib import Path
from typing import Any


def start_detached(module: str, *arguments: str, **streams: Any) -> subprocess.Popen[bytes]:
    """Calls its `main`. With `-m`, files in the current folder could stand in for ours."""
    code = f"import sys; sys.path[0] = sys.argv.pop(1); import {module} as m; m.main()"
    if sys.platform == "win32":
        apart = {"creationflags": subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP}
    else:
        apart: dict[str, Any] = {"start_new_session": True}
    command = [sys.executable, "-c", code, str(Path(__file__).parents[2]), *arguments]
    return subprocess.Popen(command, **streams, **apart)


def let_go(process: subprocess.Popen[bytes]) -> None:
    """Close its stdin, and reap it whenever it ends."""
    threading.Thread(target=process.communicate, daemon=True).start()
