"""In the driver: one prompt to an ACP program, through the official SDK."""

from __future__ import annotations

import asyncio
import os
import shlex
import shutil
from typing import IO, Any, cast

import acp
from acp import schema
from acp.client.connection import ClientSideConnection

from saage.config import McpServer
from saage.harness.external.base import How, Job
from saage.harness.external.event_writer import Over, Teller, beyond
from saage.runs.messages import ToolCall, Usage

_LONGEST_MESSAGE = 256 * 1024 * 1024
_GREETING_SECONDS = 120
_STOPS: dict[str, How] = {
    "end_turn": "end",
    "max_tokens": "truncated",
    "max_turn_requests": "max_steps",
    "refusal": "refused",
}


async def prompt(job: Job, teller: Teller, errors: IO[bytes]) -> None:
    """The program's stderr goes to the file `errors`."""
    client = _Client(job, teller)
    async with acp.spawn_agent_process(
        cast(acp.Client, client),
        *job.command,
        env=os.environ,
        transport_kwargs={"limit": _LONGEST_MESSAGE, "stderr": errors.fileno()},
    ) as (agent, process):
        talk = asyncio.ensure_future(_talk(job, teller, agent, client))
        ends = (talk, client.over, asyncio.ensure_future(process.wait()))
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if client.over.done():
            process.terminate()
            raise Over
        await asyncio.wait([talk], timeout=1)  # it may have answered, and then exited
        client.is_listening = False
        client.count()
        error = talk.exception() if talk.done() else ConnectionError("it exited")
        if isinstance(error, acp.RequestError):
            teller.end("fault", f"{error} {error.data or ''}")
        if error is not None:
            errors.seek(0)
            teller.end("fault", f"{error!r}\n{errors.read().decode(errors='replace')}")
        teller.end(*talk.result())


async def _talk(
    job: Job, teller: Teller, agent: ClientSideConnection, client: _Client
) -> tuple[How, str]:
    hello = await asyncio.wait_for(agent.initialize(acp.PROTOCOL_VERSION), _GREETING_SECONDS)
    place: dict[str, Any] = {
        "cwd": job.files.workspace,
        "mcp_servers": [_server(name, server) for name, server in job.limits.mcp.items()],
    }
    opened: schema.NewSessionResponse | schema.LoadSessionResponse
    if job.session is None:
        opened = await agent.new_session(**place)
        session = opened.session_id
    elif hello.agent_capabilities and hello.agent_capabilities.load_session:
        try:
            opened, session = await agent.load_session(session_id=job.session, **place), job.session
        except acp.RequestError as error:
            return "lost", str(error)
    else:
        return "lost", ""
    if job.spec.model:
        choices = [option for option in opened.config_options or () if option.category == "model"]
        if not choices:
            return "fault", "it offers no choice of model; remove `model` from the step"
        await agent.set_config_option(choices[0].id, session, job.spec.model)
    teller.session(session)
    client.is_listening = True  # not before: a session that is loaded tells its past again
    answer = await agent.prompt(
        session, [schema.TextContentBlock(type="text", text=job.whole_prompt)]
    )
    stop = answer.stop_reason
    if client.refused and not teller.text.strip():
        return "refused", f"it gave up when a command was refused: {client.refused}"
    return _STOPS.get(stop, "fault"), "" if stop == "end_turn" else f"it stopped as `{stop}`"


def _server(name: str, server: McpServer) -> schema.HttpMcpServer | schema.McpServerStdio:
    if server.url:
        headers = [schema.HttpHeader(name=k, value=v) for k, v in server.headers.items()]
        return schema.HttpMcpServer(type="http", name=name, url=server.url, headers=headers)
    env = [schema.EnvVariable(name=k, value=v) for k, v in server.env.items()]
    command = os.path.abspath(shutil.which(str(server.command)) or str(server.command))
    return schema.McpServerStdio(name=name, command=command, args=list(server.args), env=env)


class _Client:
    def __init__(self, job: Job, teller: Teller) -> None:
        self.is_listening = False
        self.refused: str | None = None  # why its latest request was
        self.over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._job, self._teller = job, teller
        self._total = Usage(cost_usd=None)  # of the session, as far as it has said
        self._calls: dict[str, dict[str, Any]] = {}  # each update gives only what has changed
        self._told: set[str] = set()

    async def session_update(self, session_id: str, update: Any, **_: Any) -> None:
        if not self.is_listening:
            return
        try:
            self._read(update.model_dump(exclude_none=True))
        except Over:
            self.is_listening = False
            self.over.set_result(None)

    async def request_permission(
        self,
        session_id: str,
        tool_call: schema.ToolCallUpdate,
        options: list[schema.PermissionOption],
        **_: Any,
    ) -> schema.RequestPermissionResponse:
        from saage.harness.policy import refusal

        known = self._calls.get(tool_call.tool_call_id, {})
        command = _command(known | tool_call.model_dump(exclude_none=True))
        self.refused = command and refusal(command, self._job.limits.policy)
        is_refused = self.refused or not self.is_listening
        for option in options:  # never `always`, which would stop it from asking
            if option.kind == ("reject_once" if is_refused else "allow_once"):
                chosen = schema.AllowedOutcome(outcome="selected", option_id=option.option_id)
                return schema.RequestPermissionResponse(outcome=chosen)
        return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome(outcome="cancelled"))

    def count(self) -> None:
        self._teller.spend(beyond(self._total, self._job.spent + self._teller.total))

    def _read(self, update: dict[str, Any]) -> None:
        match update:
            case {"session_update": "agent_message_chunk", "content": {"text": text}}:
                self._teller.text += text
            case {"session_update": "tool_call" | "tool_call_update", "tool_call_id": call_id}:
                self._tool(call_id, self._calls.get(call_id, {}) | update)
            case {"session_update": "usage_update"}:
                cost, tokens = update.get("cost", {}), update.get("cumulative_usage", {})
                self._total = Usage(
                    tokens.get("input_tokens", 0),
                    tokens.get("output_tokens", 0),
                    cost_usd=cost["amount"] if cost.get("currency") == "USD" else None,
                )

    def _tool(self, call_id: str, call: dict[str, Any]) -> None:
        teller, status = self._teller, call.get("status", "pending")
        self._calls[call_id] = call
        if status != "pending" and call_id not in self._told:  # till then its input is partial
            self._told.add(call_id)
            given = call.get("raw_input")
            if command := _command(call):
                teller.call(ToolCall(call_id, "run_command", {"command": command}))
            else:
                name = call.get("name") or call.get("kind", "tool")
                arguments = given if isinstance(given, dict) else {"title": call.get("title", "")}
                teller.call(ToolCall(call_id, name, arguments))
            teller.reply()
        if status in ("completed", "failed"):
            parts = (part.get("content", {}).get("text", "") for part in call.get("content", ()))
            teller.result(call_id, "\n".join(filter(None, parts)) or status, status == "failed")
            teller.check_steps()


def _command(call: dict[str, Any]) -> str:
    match call:
        case {"kind": "execute", "raw_input": {"command": str(command)}}:
            return command
        case {"kind": "execute", "raw_input": {"command": list(words)}}:
            return shlex.join(map(str, words))
        case {"kind": "execute", "title": str(title)}:
            return title
    return ""
