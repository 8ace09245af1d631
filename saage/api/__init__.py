"""The Python API, which the CLI, the server and MCP also use."""

from saage.api.changes import (
    Applied,
    Comparison,
    Diff,
    Undo,
    apply_run,
    compare_runs,
    diff_run,
    fork_run_async,
    undo_run,
)
from saage.api.flows import FlowInfo, describe_flow, list_flows
from saage.api.runs import (
    answer_gate_async,
    cancel_run_async,
    find_run,
    finish_run_async,
    get_run,
    interrupt_chat_async,
    launch_flow_async,
    list_runs,
    prune_runs,
    resume_run_async,
    run_flow_async,
    say_async,
    wait_for_run_async,
)
from saage.config import ProviderSpec
from saage.engine.options import ForkOptions, ResumeOptions, RunOptions
from saage.engine.run_context import Person
from saage.errors import Halt, UsageError
from saage.providers.base import ContextOverflow, Conversation, Provider
from saage.run_sync import Interrupted, blocking
from saage.runs.inbox import Answer
from saage.runs.messages import Reply, ToolCall, Usage
from saage.runs.records import Failure, Record
from saage.runs.result import RunResult

run_flow = blocking(run_flow_async)
resume_run = blocking(resume_run_async)
fork_run = blocking(fork_run_async)
launch_flow = blocking(launch_flow_async)
answer_gate = blocking(answer_gate_async)
say = blocking(say_async)
interrupt_chat = blocking(interrupt_chat_async)
finish_run = blocking(finish_run_async)
cancel_run = blocking(cancel_run_async)
wait_for_run = blocking(wait_for_run_async)

__all__ = [
    "Answer",
    "Applied",
    "Comparison",
    "ContextOverflow",
    "Conversation",
    "Diff",
    "Failure",
    "FlowInfo",
    "ForkOptions",
    "Halt",
    "Interrupted",
    "Person",
    "Provider",
    "ProviderSpec",
    "Record",
    "Reply",
    "ResumeOptions",
    "RunOptions",
    "RunResult",
    "ToolCall",
    "Undo",
    "Usage",
    "UsageError",
    "answer_gate",
    "answer_gate_async",
    "apply_run",
    "cancel_run",
    "cancel_run_async",
    "compare_runs",
    "describe_flow",
    "diff_run",
    "find_run",
    "finish_run",
    "finish_run_async",
    "fork_run",
    "fork_run_async",
    "get_run",
    "interrupt_chat",
    "interrupt_chat_async",
    "launch_flow",
    "launch_flow_async",
    "list_flows",
    "list_runs",
    "prune_runs",
    "resume_run",
    "resume_run_async",
    "run_flow",
    "run_flow_async",
    "say",
    "say_async",
    "undo_run",
    "wait_for_run",
    "wait_for_run_async",
]
