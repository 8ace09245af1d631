"""This very saage, packed for a box: from a checkout or from an installed wheel."""

from __future__ import annotations

import hashlib
import io
import os
import re
import zipfile
from functools import cache
from pathlib import Path

from saage.errors import UsageError

_PACKAGE = Path(__file__).parent.parent
_PROJECT = _PACKAGE.parent / "pyproject.toml"
_EXTRAS = ("acp", "mcp", "remote")
_LEFT_OUT = ("__pycache__", "builtin_flows")  # a flow travels with its run
_ENTRY = "from saage.remote.host.rpc import serve\n\nserve()\n"


@cache
def _sources() -> dict[str, bytes]:
    sources = {}
    for folder, folders, names in os.walk(_PACKAGE):
        folders[:] = sorted(name for name in folders if name not in _LEFT_OUT)
        inside = Path(folder).relative_to(_PACKAGE.parent).as_posix()
        for name in sorted(names):
            if not name.startswith("."):
                sources[f"{inside}/{name}"] = Path(folder, name).read_bytes()
    return sources


@cache
def identity() -> str:
    """A hash of the code and of what it requires."""
    digest = hashlib.sha256(_PROJECT.read_bytes() if _is_checkout() else _requirements().encode())
    for name, data in _sources().items():
        digest.update(f"{name} {len(data)}\n".encode() + data)
    return digest.hexdigest()[:16]


def archive() -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as packed:
        for name, data in _sources().items():
            packed.writestr(name, data)
        packed.writestr("__main__.py", _ENTRY)
        packed.writestr("requirements.txt", _requirements())
    return buffer.getvalue()


def pip_wheel() -> bytes:
    """For a box whose Python has no pip of its own."""
    import sysconfig

    bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
    for folder in (bundled, Path(sysconfig.get_config_var("WHEEL_PKG_DIR") or bundled)):
        for wheel in folder.glob("pip-*.whl"):
            return wheel.read_bytes()
    raise UsageError("the box's Python has no pip; install python3-venv there")


def _is_checkout() -> bool:
    return _PROJECT.is_file() and 'name = "saage"' in _PROJECT.read_text(encoding="utf-8")


def _requirements() -> str:
    if _is_checkout():  # whose installed metadata dates from its last `pip install`
        import tomlkit

        project = tomlkit.parse(_PROJECT.read_text(encoding="utf-8")).unwrap()["project"]
        optional = project["optional-dependencies"]
        extras = (line for extra in _EXTRAS for line in optional.get(extra, ()))
        return "\n".join(sorted([*project["dependencies"], *extras]))
    from importlib.metadata import requires

    wanted = re.compile(rf"""(;| and) extra == ['"](?:{"|".join(_EXTRAS)})['"]$""")
    lines = (wanted.sub("", line) for line in requires("saage") or ())
    return "\n".join(sorted(line for line in lines if "extra ==" not in line))
