"""A deterministic, crash-proof workflow engine for LLM agents."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from saage.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """`saage.run_flow` and the rest of `saage.api` load on first use, so that start-up is quick."""
    # `from saage import documents` asks here before it imports the module.
    if name.startswith("_") or find_spec(f"saage.{name}"):
        raise AttributeError(f"module 'saage' has no attribute '{name}'")
    return getattr(import_module("saage.api"), name)
