"""Tests of flows that need no model: `saage test`, and the same from pytest."""

from saage.run_sync import blocking
from saage.testing.check import FlowTestFailed, check_flow_async
from saage.testing.record import Recording, record_script_async

check_flow = blocking(check_flow_async)
record_script = blocking(record_script_async)

__all__ = [
    "FlowTestFailed",
    "Recording",
    "check_flow",
    "check_flow_async",
    "record_script",
    "record_script_async",
]
