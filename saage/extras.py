"""saage's optional extras: whether each is installed, and how to install it."""

from __future__ import annotations

from importlib.util import find_spec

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
    return f'In saage\'s checkout, run: pip install ".[{",".join(extras)}]"'


def missing(extra: str) -> str | None:
    """If it is not installed, the end of a sentence that starts with "X needs"."""
    return None if is_installed(extra) else f"the `{extra}` extra. {install_advice(extra)}"
