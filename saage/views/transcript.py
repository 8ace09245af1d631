"""What one step said and did, from its records."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from saage.errors import Halt
from saage.runs import effect_kinds, paths
from saage.runs.folder import RunFolder
from saage.runs.messages import Reply, ToolCall, Usage
from saage.runs.output import CommandResult, Stream
from saage.runs.records import Abandoned, Effect, EffectRecord, Intent, Notice, Record
from saage.runs.said import SaidLog
from saage.shell import launch_state
from saage.shell.base import Launch
from saage.shell.output_files import abandoned_streams, missing_output
from saage.values import head_and_tail, on_screen, plain

EXCERPT_BYTES = 16 * 1024
_REDRAWN_BYTES = 8 * 1024 * 1024  # how much is read of output that may shrink to a few lines
_LINE_CHARS = 100

EntryKind = Literal[
    "system", "task", "reply", "call", "result", "summary", "follow_up", "reminder", "report",
    "command", "stdout", "stderr", "question", "answer", "note", "warning", "message",
    "context",
]  # fmt: skip

_TITLES = {
    "system": "system prompt",
    "context": "project context",
    "summary": "summary of the conversation so far",
    "follow_up": "asked again",
    "message": "message from the user",
}


class TranscriptEntry(Struct, omit_defaults=True):
    kind: EntryKind
    text: str
    at: float
    part: str = ""  # its place within the step, such as `turn[4]/tool[0]`
    depth: int = 0  # how many sub-agents down
    agent: str = ""  # the member of the step's team in whose conversation it is
    tool: str = ""  # of a call or a result
    arguments: dict[str, Any] | None = None
    model: str = ""
    usage: Usage | None = None

    @property
    def title(self) -> str:
        title = f"{self.kind} {self.tool}" if self.tool else _TITLES.get(self.kind, self.kind)
        who = f"sub-agent {self.agent}".rstrip() if self.depth else self.agent
        return f"{who}: {title}" if who else title


def excerpt(stream: Stream, logs: Path, limit: int = EXCERPT_BYTES) -> str:
    try:
        return stream.excerpt(logs, limit)
    except Halt:
        return missing_output(logs)


def _shown(stream: Stream, logs: Path) -> str:
    """A progress bar's redraws must not use up the excerpt."""
    text = excerpt(stream, logs)
    if stream.size > EXCERPT_BYTES and text.count("\r") > text.count("\r\n"):
        whole = on_screen(excerpt(stream, logs, _REDRAWN_BYTES))
        return head_and_tail(whole, EXCERPT_BYTES)
    return on_screen(text)


def values_on_screen(values: Mapping[str, Any]) -> dict[str, Any]:
    """For a run's outputs, which are often what a command printed."""
    return {name: on_screen(v) if isinstance(v, str) else v for name, v in values.items()}


def excerpted(value: Any) -> Any:
    """A store value in JSON's types, with commands' long output cut to head and tail."""
    if isinstance(value, CommandResult):
        output = value.output
        streams = {
            name: excerpt(getattr(output, name), value.logs) for name in ("stdout", "stderr")
        }
        return {"exit": output.exit, **streams}
    if isinstance(value, Mapping):
        return {str(key): excerpted(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [excerpted(item) for item in value]
    return plain(value)


def pretty(value: Any, indent: int | None = 2) -> str:
    """Text as it is, and any other value as JSON, which is indented if it is long."""
    if isinstance(value, str):
        return value
    line = json.dumps(value, ensure_ascii=False)
    is_long = indent and len(line) > _LINE_CHARS
    return json.dumps(value, ensure_ascii=False, indent=indent) if is_long else line


def transcript(
    records: Iterable[Record], folder: RunFolder, said: SaidLog, texts: Mapping[str, str]
) -> list[TranscriptEntry]:
    """A shared text that is not among `texts` is shown only where it was first recorded."""
    transcriber = _Transcriber(folder, said, texts)
    return list(map(transcriber.with_speaker, transcriber.entries(records)))


class _Transcriber:
    def __init__(self, folder: RunFolder, said: SaidLog, texts: Mapping[str, str]) -> None:
        self._folder, self._messages, self._texts = folder, said, texts
        # By part; each is shown just before its result.
        self._calls: dict[str, TranscriptEntry] = {}
        self._tools: dict[str, str] = {}
        self._launches: dict[str, tuple[Intent, Launch]] = {}
        self._speakers: dict[str, str] = {}  # by the part that holds the conversation

    def with_speaker(self, entry: TranscriptEntry) -> TranscriptEntry:
        # A call and its result have the part of the called agent's conversation.
        around = (p for p in reversed(paths.enclosing(entry.part)) if p in self._speakers)
        entry.agent = next(map(self._speakers.__getitem__, around), "")
        return entry

    def entries(self, records: Iterable[Record]) -> Iterator[TranscriptEntry]:
        for record in records:
            if isinstance(record, Notice):
                yield TranscriptEntry(
                    "warning" if record.warning else "note", record.text, record.at
                )
            elif isinstance(record, EffectRecord):
                for part in (*paths.enclosing(record.part), record.part):
                    if call := self._calls.pop(part, None):
                        yield call
                yield from self._entries_of(record)
        for intent, _ in self._launches.values():
            yield _entry(intent, "note", "no result yet; the run's log shows what it has printed")
        yield from self._calls.values()

    def _entries_of(self, record: EffectRecord) -> Iterator[TranscriptEntry]:
        match record:
            case EffectRecord() if paths.is_in_program(record.part):
                pass  # an agent program's driver, whose output is shown as replies and results
            case Intent(kind=launch_state.LAUNCH):
                launch = launch_state.LAUNCH.read(record)
                self._launches[record.part] = record, launch
                if record.part.rpartition("/")[0] not in self._tools:  # else its call shows it
                    yield _entry(record, "command", launch.shown)
            case Abandoned() if record.part in self._launches:
                launch = self._launches.pop(record.part)[1]
                yield from self._streams(record, abandoned_streams(launch, self._folder))
                yield _entry(record, "warning", "the command was cut short, with no result")
            case Intent(kind=effect_kinds.QUESTION, part=""):  # an agent's shows as its call
                yield _entry(record, "question", effect_kinds.QUESTION.read(record))
            case Effect(kind=effect_kinds.COMMAND):
                self._launches.pop(record.part, None)
                if record.part.rpartition("/")[0] not in self._tools:
                    output = effect_kinds.COMMAND.read(record)
                    yield from self._streams(record, (output.stdout, output.stderr))
            case Effect():
                yield from self._said(record)

    def _said(self, record: Effect) -> Iterator[TranscriptEntry]:
        match record.kind:
            case effect_kinds.MODEL:
                yield self._reply(record, "reply", effect_kinds.MODEL.read(record))
            case effect_kinds.SUMMARY:
                yield self._reply(record, "summary", effect_kinds.SUMMARY.read(record))
            case effect_kinds.REPORT:
                text = effect_kinds.REPORT.read(record).text
                yield _entry(record, "report", text, usage=record.usage)
            case effect_kinds.TOOL:
                tool = self._tools.pop(record.part, "")
                yield _entry(record, "result", on_screen(effect_kinds.TOOL.read(record)), tool=tool)
            case effect_kinds.PROMPT:
                prompt, depth = effect_kinds.PROMPT.read(record), record.part.count("tool[")
                if prompt.continues:
                    yield _entry(
                        record, "note", f"continues the conversation of {prompt.continues}"
                    )
                elif prompt.system:
                    yield TranscriptEntry("system", prompt.system, record.at, record.part, depth)
                text = prompt.message or prompt.text
                yield TranscriptEntry("task", text, record.at, record.part, depth)
            case effect_kinds.SPEAKER:
                place = record.part.rpartition("/")[0]
                self._speakers[place] = effect_kinds.SPEAKER.read(record).name
            case effect_kinds.SHARED_TEXTS:
                given = effect_kinds.SHARED_TEXTS.read(record)
                found = (given.new.get(each) or self._texts.get(each) for each in given.digests)
                if text := "\n\n".join(filter(None, found)):
                    yield _entry(record, "context", text)
            case effect_kinds.REMINDER:
                yield _entry(record, "reminder", effect_kinds.REMINDER.read(record).text)
            case effect_kinds.FOLLOW_UP:
                yield _entry(record, "follow_up", effect_kinds.FOLLOW_UP.read(record).text)
            case effect_kinds.HEARD:
                yield from (_entry(record, "message", t) for t in self._messages.texts(record))
            case effect_kinds.ANSWER if not record.part:
                answer = effect_kinds.ANSWER.read(record)
                word = "approved" if answer.approved else "rejected"
                yield _entry(record, "answer", f"{word}: {answer.note}" if answer.note else word)

    def _reply(self, record: Effect, kind: EntryKind, reply: Reply) -> TranscriptEntry:
        for index, call in enumerate(reply.calls):
            entry = _entry(record, "call", _arguments(call), tool=call.name)
            entry.part, entry.arguments = paths.join(record.part, f"tool[{index}]"), call.arguments
            self._calls[entry.part], self._tools[entry.part] = entry, call.name
        return _entry(record, kind, reply.text, model=reply.model, usage=record.usage)

    def _streams(
        self, record: EffectRecord, streams: Iterable[Stream]
    ) -> Iterator[TranscriptEntry]:
        kinds: tuple[EntryKind, ...] = ("stdout", "stderr")
        for kind, stream in zip(kinds, streams, strict=True):
            if stream.text or stream.log:
                yield _entry(record, kind, _shown(stream, self._folder.logs))


def _entry(record: EffectRecord, kind: EntryKind, text: str, **more: Any) -> TranscriptEntry:
    depth = max(record.part.count("turn[") - 1, 0)
    return TranscriptEntry(kind, text, record.at, record.part, depth, **more)


def _arguments(call: ToolCall) -> str:
    if call.malformed is not None:
        return call.malformed
    texts = {name: pretty(value, indent=None) for name, value in call.arguments.items()}
    return "\n".join(f"{k}:\n{v.rstrip()}" if "\n" in v else f"{k}: {v}" for k, v in texts.items())
