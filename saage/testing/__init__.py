"""Tests of flows that need no model: `saage test`, and the same from pytest."""

from saage.api.blocking import blocking
from saage.testing.checking import FlowTestFailed, check_flow_async

check_flow = blocking(check_flow_async)

__all__ = ["FlowTestFailed", "check_flow", "check_flow_async"]
