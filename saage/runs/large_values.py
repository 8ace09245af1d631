"""Large store values, each recorded as an edit of an earlier one where that saves room.

A step's record names its large values in `changes`: `{"writes": {name: change}, "result": change}`.
An empty change says that the whole value is in its usual place. Otherwise that place holds null,
and the change is `{"of": [line, number], "edit": edit}`: an edit of the value with that number
among the large ones on that line of the ledger. No line is rewritten, so a retired one works too.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from msgspec.structs import asdict, replace

from saage.masking import Masker
from saage.runs import paths
from saage.runs.codec import Codec
from saage.runs.records import RunOpened, StepFinished
from saage.runs.value_diffs import Differ, edited, is_large, outline

Change = dict[str, Any]
Name = str | None  # of a write; None is the step's result

_MOST_BUILT = 32
_MOST_TRIED = 8


@dataclass(slots=True, eq=False)
class Version:
    place: tuple[int, int]  # its line, and its number there
    label: str
    base: Version | None
    content: Any  # its edit of `base`, or with no base its value


class Versions:
    """The history's large values. It keeps their edits, and builds a value on demand."""

    def __init__(self) -> None:
        self._by_place: dict[tuple[int, ...], Version] = {}
        # For each open step, the latest that was recorded inside it, by `_step` and name.
        self._inside: dict[str, dict[tuple[str, Name], Version]] = {}
        self._built: dict[Version, Any] = {}  # the last used comes last
        self._opened_on = 0

    def open(self, record: RunOpened, line: int) -> None:
        self._opened_on = line
        large = (pair for pair in record.knobs.items() if is_large(pair[1]))
        for number, (name, value) in enumerate(large):
            knob = self._add(Version((line, number), f"the knob {name}", None, value))
            self._inside.setdefault(paths.ROOT, {}).setdefault(("", name), knob)

    def finish(self, record: StepFinished, line: int, shared: StepFinished | None) -> StepFinished:
        """The record with its values readable. `shared` is the record whose result it shares."""
        versions: dict[Name, Version] = {}
        if isinstance(shared, LargeRecord) and None in shared.versions:
            versions[None] = shared.versions[None]
        elif shared is not None:
            record.result = shared.result
        if not versions and not record.changes:
            return record
        step = _step(record)
        for number, (name, change) in enumerate(_changes(record).items()):
            label = f"{name or 'the result'} of {record.path}"
            if not change:
                value = record.result if name is None else record.writes[name]
                version = self._add(Version((line, number), label, None, value))
            else:
                version = self.base_of(change)
                if change["edit"]:
                    version = self._add(Version((line, number), label, version, change["edit"]))
            versions[name] = self._inside.setdefault(record.path, {})[step, name] = version
        return LargeRecord(**asdict(record), stored=record, versions=versions, source=self)

    def pass_on(self, path: str, parent_of: Callable[[str], str]) -> None:
        """Offer the values recorded in a finished step, at any depth, as bases for later steps."""
        if path in self._inside:
            self._inside.setdefault(parent_of(path), {}).update(self._inside.pop(path))

    def base_of(self, change: Change) -> Version:
        return self._by_place[tuple(change["of"])]

    def value(self, version: Version) -> Any:
        if version.base is None:
            return version.content
        built, start, edits = self._built, version, []
        while start.base is not None and start not in built:
            edits.append(start.content)
            start = start.base
        value = edited(built.get(start, start.content), edits[::-1])
        built.pop(version, None)
        if version.base.base is not None:  # its base stays, for the other items of a fan-out
            built.pop(version.base.base, None)
        built[version] = value
        if len(built) > _MOST_BUILT:
            del built[next(iter(built))]
        return value

    def shortened(self, record: StepFinished, masker: Masker, codec: Codec) -> StepFinished:
        """The record as it is to be written, with its large values as changes."""
        changes: dict[str, Any] = {}
        for name, value in record.writes.items():
            if is_large(value):
                changes.setdefault("writes", {})[name] = self._change(record, name, masker, codec)
        if record.result_of is None and is_large(record.result):
            changes["result"] = self._change(record, None, masker, codec)
        if not changes:
            return record
        gaps = {name: None for name, change in changes.get("writes", {}).items() if change}
        result = None if changes.get("result") else record.result
        return replace(record, writes=record.writes | gaps, result=result, changes=changes)

    def _change(self, record: StepFinished, name: Name, masker: Masker, codec: Codec) -> Change:
        new = record.result if name is None else record.writes[name]
        differ = Differ(masker)
        for base in self._likely_bases(record, name):
            old = self.value(base)
            if (edit := differ.edit(old, new)) is None:
                continue
            # An earlier engine may not have known all of this one's secrets.
            is_unchecked = masker and base.place[0] < self._opened_on
            if not (is_unchecked and masker.found_in_json(bytes(codec.encode_value(old)))):
                return {"of": base.place, "edit": edit}
        return {}

    def _likely_bases(self, record: StepFinished, name: Name) -> Iterator[Version]:
        """Earlier values of that name and then others, each from the nearest step outwards."""
        namesakes: dict[Version, None] = {}
        others: dict[Version, None] = {}
        step = _step(record)
        for path in (record.path, *reversed(paths.enclosing(record.path))):
            near = self._inside.get(path, {}).items()
            for (its_step, its_name), version in sorted(near, key=lambda v: v[1].place)[::-1]:
                is_namesake = its_name == name and (name is not None or its_step == step)
                (namesakes if is_namesake else others)[version] = None
        return chain(islice(namesakes, _MOST_TRIED), islice(others, _MOST_TRIED))

    def _add(self, version: Version) -> Version:
        self._by_place[version.place] = version
        return version


class LargeRecord(StepFinished, kw_only=True):
    """A finished step whose `writes` and `result` are built when they are read."""

    stored: StepFinished
    versions: dict[Name, Version]
    source: Versions

    @property  # type: ignore[misc]
    def writes(self) -> dict[str, Any]:  # type: ignore[override]
        return {name: self._read(name, value) for name, value in self.stored.writes.items()}

    @property  # type: ignore[misc]
    def result(self) -> Any:
        return self._read(None, self.stored.result)

    def _read(self, name: Name, stored: Any) -> Any:
        return self.source.value(self.versions[name]) if name in self.versions else stored


def whole(record: LargeRecord) -> StepFinished:
    """A plain record with its values in place."""
    return replace(record.stored, writes=record.writes, result=record.result, changes=None)


def abridged(record: LargeRecord) -> StepFinished:
    """A plain record with a placeholder for each part that is unchanged from an earlier value."""
    stored = record.stored
    shown: dict[Any, Any] = {None: stored.result, **stored.writes}
    for name, change in _changes(stored).items():
        if change:
            mark = f"[... from {record.source.base_of(change).label} ...]"
            shown[name] = outline(change["edit"], mark)
    return replace(stored, result=shown.pop(None), writes=shown, changes=None)


def _step(record: StepFinished) -> str:
    """A key that is the same for every run of a step, even a climb's round, which has no id."""
    return re.sub(r"\[\d+\]", "[]", record.path)


def _changes(record: StepFinished) -> dict[Name, Change]:
    changes = record.changes or {}
    result = {None: changes["result"]} if "result" in changes else {}
    return {**changes.get("writes", {}), **result}
