"""Runs the tool calls of a turn, each once, and records their results."""

from __future__ import annotations

import asyncio
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import groupby
from pathlib import Path

from saage.errors import Halt, did_you_mean, is_exhaustion
from saage.files import write_whole
from saage.harness.tools.allowed_paths import writable
from saage.harness.tools.base import Output, Tool, ToolContext, ToolError, Workbench
from saage.masking import Masker
from saage.runs import paths
from saage.runs.effect_kinds import TOOL, is_failed_call
from saage.runs.effects import Effects
from saage.runs.folder import sync_folder
from saage.runs.messages import Image, ToolCall, ToolResult
from saage.runs.recorder import Recorder
from saage.runs.records import Attachment
from saage.values import head_and_tail
from saage.workspace.protection import at_work, writing

# A resume rebuilds this note, so new wording would change the history of stored runs.
_REPEATED = (
    "\n\nNote: you have now made this very call {} times, and it failed the same way each time. "
    "Do not repeat it; change the arguments or the approach."
)
_UNFINISHED = "ERROR: you ran out of time, so this call was stopped, or was never made."
_STOPPED = "ERROR: your reply was stopped, so this call was interrupted, or was never made."


class Caller:
    def __init__(self, tools: Mapping[str, Tool], bench: Workbench) -> None:
        self._tools, self._bench = tools, bench
        self._failures: Counter[int] = Counter()

    async def call_all(
        self, turn: Effects, calls: Sequence[ToolCall], limit: int
    ) -> list[ToolResult]:
        """In order, except that consecutive read-only calls run in parallel."""
        results: list[ToolResult] = []
        for at_once, group in groupby(enumerate(calls), lambda pair: self._is_concurrent(pair[1])):
            places = [(turn.at(f"tool[{index}]"), call) for index, call in group]
            if at_once and len(places) > 1 and not turn.is_over:
                work = (self._call(*place, limit) for place in places)
                for outcome in await asyncio.gather(*work, return_exceptions=True):
                    if isinstance(outcome, BaseException):
                        raise outcome
                    results.append(outcome)
            else:
                results += [await self._call(*place, limit) for place in places]
        return [self._noting_repeats(*pair) for pair in zip(calls, results, strict=True)]

    def _is_concurrent(self, call: ToolCall) -> bool:
        return call.name in self._tools and self._tools[call.name].concurrent

    async def _call(self, effects: Effects, call: ToolCall, limit: int) -> ToolResult:
        # If the step is over, a later one is continuing its conversation.
        if effects.effect is None and not effects.is_over:
            await self._perform(effects, call, limit)
        missing = _STOPPED if self._bench.chat else _UNFINISHED
        return _recorded(effects, call.id) or ToolResult(call.id, missing, True)

    async def _perform(self, effects: Effects, call: ToolCall, limit: int) -> None:
        # A running call may finish, even if the budget has run out since.
        intents, masker = effects.recorder.history.intents, effects.recorder.masker
        is_new = not any(paths.within(path, effects.path) for path in intents)
        if is_new:
            effects.check()
        try:
            tool = self._tool_for(call)
            may_write = tool.access != "read" or tool.mcp_name
            if is_new and may_write:
                _refuse_masks(call, masker)
            masker.watch(call_paths(call), self._bench.workspace)
            context = ToolContext(self._bench, effects, limit)
            # A file tool snapshots its one file. Other tools that write may change any file.
            tracker = self._bench.tracker if tool.access == "full" else None
            is_work = may_write or call.name.startswith("git_")  # git runs what its config names
            async with (
                at_work(effects, tracker) if is_work else nullcontext(),
                writing(effects, self._files(call)) if tool.access == "edit" else nullcontext(),
            ):
                output = await effects.in_time(tool.call(context, call.arguments))
            masker.refresh()
            is_error = False
        except (ToolError, OSError) as error:
            if is_exhaustion(error):  # which the model can do nothing about
                raise
            output, is_error = f"ERROR: {error}", True
        except Halt as halt:
            raise effects.halt(halt) from None
        _record(effects, output, is_error, limit, may_read="read_file" in self._tools)

    def _files(self, call: ToolCall) -> list[Path]:
        """The file that a file tool will change, unless it will refuse the path."""
        if isinstance(path := call.arguments.get("path"), str):
            with suppress(ToolError, OSError):
                return [writable(self._bench, path, follow=call.name != "delete_file")]
        return []

    def _tool_for(self, call: ToolCall) -> Tool:
        if call.name not in self._tools:
            offered = f"; you have {', '.join(self._tools) or 'no tools'}"
            hint = did_you_mean(call.name[:100], self._tools) or offered
            raise ToolError(f"the tool '{call.name}' is not allowed in this step{hint}")
        if call.malformed is not None:
            shown = head_and_tail(call.malformed, 500)
            raise ToolError(f"the arguments are not a JSON object, so nothing was run: {shown}")
        return self._tools[call.name]

    def _noting_repeats(self, call: ToolCall, result: ToolResult) -> ToolResult:
        text = result.text
        if result.is_error or _is_failed_command(text):
            failure = hash((call.name, repr(call.arguments), text))
            self._failures[failure] += 1
            if self._failures[failure] > 1:
                text += _REPEATED.format(self._failures[failure])
        elif not self._is_concurrent(call):
            self._failures.clear()  # something has changed, so trying again makes sense
        return ToolResult(call.id, text, result.is_error, result.images)


def _is_failed_command(text: str) -> bool:
    return text.startswith("exit code: ") and not text.startswith("exit code: 0")


def call_paths(call: ToolCall) -> str:
    """The arguments that may name files."""
    return " ".join(str(call.arguments.get(key, "")) for key in ("command", "path", "file_path"))


def _refuse_masks(call: ToolCall, masker: Masker) -> None:
    if mask := masker.mask_in(call.arguments):
        raise ToolError(
            f"{mask} is a placeholder for a secret, and is never replaced with the real value, so"
            " nothing was done. Leave it out: edit the text around it, or have a command read the"
            " secret from its file."
        )


def _record(
    effects: Effects, output: str | Output, is_error: bool, limit: int, may_read: bool
) -> None:
    """`may_read` says whether the agent has read_file."""
    recorder = effects.recorder
    text, images = Output(output) if isinstance(output, str) else output
    attached = [
        _attach(
            recorder, "image", image.media_type.removeprefix("image/"), image.data, image.pixels
        )
        for image in images
    ]
    text = recorder.masker.text(text)  # first, since a cut could leave half of a secret
    note = ""
    if len(text) > limit and may_read:
        attached.append(_attach(recorder, "result", "txt", text.encode(errors="replace")))
        note = f"\n[Use read_file for the full result: {recorder.logs / attached[-1].log}]"
    text = head_and_tail(text, limit - len(note)) + note
    effects.record(TOOL, text, is_error=is_error, attached=tuple(attached))


def _recorded(effects: Effects, call_id: str) -> ToolResult | None:
    if (effect := effects.effect) is None:
        return None
    text, images = TOOL.read(effect), []
    for file in (each for each in effect.attached if each.pixels):
        try:
            data = (effects.recorder.logs / file.log).read_bytes()
            images.append(Image(f"image/{file.log.rpartition('.')[2]}", data, file.pixels))
        except FileNotFoundError:
            text += "\n[The image is no longer kept.]"
    return ToolResult(call_id, text, is_failed_call(effect), tuple(images))


def _attach(recorder: Recorder, what: str, suffix: str, data: bytes, pixels: int = 0) -> Attachment:
    """Write an image or a long text to the run's logs, before a record refers to it."""
    file = recorder.logs / f"{what}-{hashlib.sha256(data).hexdigest()[:24]}.{suffix}"
    try:
        if not file.exists():
            write_whole(file, data)
    except OSError as error:
        raise recorder.storage_halt(error) from None
    with suppress(OSError):  # some file systems cannot do this
        sync_folder(recorder.logs)
    return Attachment(file.name, len(data), pixels)
