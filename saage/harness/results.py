"""Records a tool's result, and reads it back. Images and long texts lie in the run's logs."""

from __future__ import annotations

import hashlib
from contextlib import suppress

from saage.files import write_whole
from saage.harness.tools.base import Output
from saage.runs.effect_kinds import TOOL, is_failed_call
from saage.runs.effects import Effects
from saage.runs.folder import sync_folder
from saage.runs.messages import Image, ToolResult
from saage.runs.recorder import Recorder
from saage.runs.records import Attachment
from saage.values import head_and_tail


def record(
    effects: Effects, output: str | Output, is_error: bool, limit: int, may_read: bool
) -> None:
    """`may_read` says whether the agent has read_file."""
    recorder = effects.recorder
    text, images = Output(output) if isinstance(output, str) else output
    attached = [
        _keep(recorder, "image", image.media_type.removeprefix("image/"), image.data, image.pixels)
        for image in images
    ]
    text = recorder.masker.text(text)  # first, since a cut could leave half of a secret
    note = ""
    if len(text) > limit and may_read:
        attached.append(_keep(recorder, "result", "txt", text.encode(errors="replace")))
        note = f"\n[read_file can show the whole: {recorder.logs / attached[-1].log}]"
    text = head_and_tail(text, limit - len(note)) + note
    effects.record(TOOL, text, is_error=is_error, attached=tuple(attached))


def recorded(effects: Effects, call_id: str) -> ToolResult | None:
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


def _keep(recorder: Recorder, what: str, suffix: str, data: bytes, pixels: int = 0) -> Attachment:
    """It is on the disk before a record names it."""
    file = recorder.logs / f"{what}-{hashlib.sha256(data).hexdigest()[:24]}.{suffix}"
    try:
        if not file.exists():
            write_whole(file, data)
    except OSError as error:
        raise recorder.storage_halt(error) from None
    with suppress(OSError):  # some file systems cannot do this
        sync_folder(recorder.logs)
    return Attachment(file.name, len(data), pixels)
