"""In the driver: one prompt to an ACP program, through the official SDK."""

from __future__ import annotations

import asyncio
import json
import os
import shlex
import shutil
from typing import IO, Any, cast

import acp
from acp import schema
from acp.client.connection import ClientSideConnection

from saage.config import McpServer
from saage.harness.external.driver_protocol import (
    EventWriter,
    Finished,
    Permission,
    Request,
    Stop,
    chat_file,
    command_refusal,
    usage_added,
)
from saage.runs.messages import ToolCall, Usage

_LONGEST_MESSAGE = 256 * 1024 * 1024
_GREETING_SECONDS = 120
_POLL_SECONDS = 0.1
_STOPS: dict[str, Stop] = {
    "end_turn": "end",
    "max_tokens": "truncated",
    "max_turn_requests": "max_steps",
    "refusal": "refused",
}


async def prompt(request: Request, events: EventWriter, errors: IO[bytes]) -> None:
    """The program's stderr goes to the file `errors`."""
    client = _Client(request, events)
    async with acp.spawn_agent_process(
        cast(acp.Client, client),
        *request.command,
        env=os.environ,
        transport_kwargs={"limit": _LONGEST_MESSAGE, "stderr": errors.fileno()},
    ) as (agent, process):
        conversation = asyncio.ensure_future(_talk(request, events, agent, client))
        ends = (conversation, client.over, asyncio.ensure_future(process.wait()))
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if client.over.done():
            process.terminate()
            raise Finished
        await asyncio.wait([conversation], timeout=1)  # it may have answered, and then exited
        client.is_listening = False
        client.count()
        error = conversation.exception() if conversation.done() else ConnectionError("it exited")
        if isinstance(error, acp.RequestError):
            events.end("fault", f"{error} {error.data or ''}")
        if error is not None:
            errors.seek(0)
            events.end("fault", f"{error!r}\n{errors.read().decode(errors='replace')}")
        events.end(*conversation.result())


async def _talk(
    request: Request, events: EventWriter, agent: ClientSideConnection, client: _Client
) -> tuple[Stop, str]:
    hello = await asyncio.wait_for(agent.initialize(acp.PROTOCOL_VERSION), _GREETING_SECONDS)
    place: dict[str, Any] = {
        "cwd": request.files.workspace,
        "mcp_servers": [_server(name, server) for name, server in request.limits.mcp.items()],
    }
    can_load = bool(hello.agent_capabilities and hello.agent_capabilities.load_session)
    opened: schema.NewSessionResponse | schema.LoadSessionResponse
    if (session := request.session) is None:
        opened = await agent.new_session(**place)
        session = opened.session_id
    elif not can_load:
        return "lost", ""
    else:
        try:
            opened = await agent.load_session(session_id=session, **place)
        except acp.RequestError as error:
            return "lost", str(error)
    if request.spec.model:
        choices = [option for option in opened.config_options or () if option.category == "model"]
        if not choices:
            return "fault", "it does not let saage choose a model; remove `model` from the step"
        await agent.set_config_option(choices[0].id, session, request.spec.model)
    events.session(session, can_load)
    client.is_listening = True  # not before: a session that is loaded replays its past
    answer = await agent.prompt(
        session, [schema.TextContentBlock(type="text", text=request.whole_prompt)]
    )
    stop = answer.stop_reason
    if client.refused and not events.text.strip():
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
    def __init__(self, request: Request, events: EventWriter) -> None:
        self.is_listening = False
        self.refused: str | None = None  # why its latest request was refused
        self.over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._request, self._events = request, events
        self._total = Usage(cost_usd=None)  # of the session, as last reported
        self._calls: dict[str, dict[str, Any]] = {}  # each update gives only what has changed
        self._reported: set[str] = set()
        self._asked = 0

    async def session_update(self, session_id: str, update: Any, **_: Any) -> None:
        if not self.is_listening:
            return
        try:
            self._read(update.model_dump(exclude_none=True))
        except Finished:
            self.is_listening = False
            self.over.set_result(None)

    async def request_permission(
        self,
        session_id: str,
        tool_call: schema.ToolCallUpdate,
        options: list[schema.PermissionOption],
        **_: Any,
    ) -> schema.RequestPermissionResponse:
        call = self._calls.get(tool_call.tool_call_id, {}) | tool_call.model_dump(exclude_none=True)
        command, request = _command(call), self._request
        self.refused = command and command_refusal(
            command, _folder(call), request.limits, request.files
        )
        is_refused = self.refused or not self.is_listening
        if request.chat and not is_refused:
            is_refused = not await self._is_approved(request.chat, call)
        for option in options:  # never `always`, which would stop it from asking
            if option.kind == ("reject_once" if is_refused else "allow_once"):
                chosen = schema.AllowedOutcome(outcome="selected", option_id=option.option_id)
                return schema.RequestPermissionResponse(outcome=chosen)
        return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome(outcome="cancelled"))

    async def _is_approved(self, stem: str, call: dict[str, Any]) -> bool:
        """The answer may take days, and come from a later engine."""
        self._asked += 1
        file = chat_file(stem, self._asked)
        self._events.ask(Permission(self._asked, _request_for(call)))
        while not file.exists():
            if not file.parent.exists():  # the run has been pruned
                self.over.set_result(None)
                return False
            await asyncio.sleep(_POLL_SECONDS)
        return file.read_text() == "yes"

    def count(self) -> None:
        self._events.spend(usage_added(self._total, self._request.spent + self._events.total))

    def _read(self, update: dict[str, Any]) -> None:
        match update:
            case {"session_update": "agent_message_chunk", "content": {"text": text}}:
                self._events.text += text
                self._events.draft(text)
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
        events, status = self._events, call.get("status", "pending")
        self._calls[call_id] = call
        if status != "pending" and call_id not in self._reported:  # until then its input is partial
            self._reported.add(call_id)
            given = call.get("raw_input")
            if command := _command(call):
                events.call(ToolCall(call_id, "run_command", {"command": command}))
            else:
                name = call.get("name") or call.get("kind", "tool")
                arguments = given if isinstance(given, dict) else {"title": call.get("title", "")}
                events.call(ToolCall(call_id, name, arguments))
            events.reply()
        if status in ("completed", "failed"):
            parts = (part.get("content", {}).get("text", "") for part in call.get("content", ()))
            events.result(call_id, "\n".join(filter(None, parts)) or status, status == "failed")
            events.check_steps()


def _request_for(call: dict[str, Any]) -> str:
    """The question for the user, with every detail of the call that they would approve."""
    if command := _command(call):
        where = f" in {folder}" if (folder := _folder(call)) else ""
        return f"May it run this command{where}?\n\n{command}"
    given = call.get("raw_input") or call.get("content") or {}
    details = [
        f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for name, value in (given if isinstance(given, dict) else {"input": given}).items()
    ]
    what = f"May it do this ({call.get('kind', 'other')})?\n\n{call.get('title', '')}"
    return "\n".join((what, *details))


def _folder(call: dict[str, Any]) -> str | None:
    match call:
        case {"raw_input": {"cwd": str(folder)} | {"workdir": str(folder)}}:
            return folder
    return None


def _command(call: dict[str, Any]) -> str:
    match call:
        case {"kind": "execute", "raw_input": {"command": str(command)}}:
            return command
        case {"kind": "execute", "raw_input": {"command": list(words)}}:
            return shlex.join(map(str, words))
        case {"kind": "execute", "title": str(title)}:
            return title
    return ""
