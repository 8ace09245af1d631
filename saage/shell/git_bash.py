"""Finds Git for Windows' bash. The `bash` on PATH may be System32's, which starts WSL."""

from __future__ import annotations

from pathlib import Path


def bash_beside(git: str) -> str | None:
    """git.exe lies in `cmd`, `bin` or `mingw64/bin` of its installation, or is a Scoop shim."""
    above = Path(git).resolve().parent.parent
    # bin/bash.exe puts the Unix tools on PATH; usr/bin/bash.exe, which it starts, does not.
    roots = (above, above.parent, above / "apps" / "git" / "current")
    candidates = (root / "bin" / "bash.exe" for root in roots)
    return next((str(bash) for bash in candidates if bash.is_file()), None)
