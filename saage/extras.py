"""saage's optional extras: whether each is installed, and how to install it."""

from __future__ import annotations

import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

# The modules that show that each extra is installed.
EXTRAS = {
    "acp": ("acp",),
    "azure": ("azure.identity",),
    "bedrock": ("boto3",),
    "feishu": ("lark_oapi",),
    "mcp": ("mcp",),
    "remote": ("boto3",),
    "server": ("fastapi", "sse_starlette", "uvicorn"),
    "slack": ("slack_sdk",),
    "vertex": ("google.auth",),
}


def is_installed(extra: str) -> bool:
    try:
        return all(map(find_spec, EXTRAS[extra]))
    except ImportError:  # the package above a dotted name is missing
        return False


def install_advice(*extras: str) -> str:
    """Names this Python, since its venv may not be active."""
    pip, names = f"{shlex.quote(sys.executable)} -m pip install", ",".join(extras)
    checkout = Path(__file__).parents[1]
    if (checkout / "pyproject.toml").is_file():
        return f'Run: {pip} -e "{checkout}[{names}]"'
    return f'In saage\'s checkout, run: {pip} ".[{names}]"'


def missing(extra: str) -> str | None:
    """If it is not installed, the end of a sentence that starts with "X needs"."""
    return None if is_installed(extra) else f"the `{extra}` extra. {install_advice(extra)}"
