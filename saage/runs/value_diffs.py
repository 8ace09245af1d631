"""How one store value differs from another, in a form that the ledger can hold.

An edit is a mapping, and an empty one changes nothing. Its keys are part of the stored format:

    before, after   text, items or pairs to put at either end
    drop            how many items to take off a list's front and back; a list's edit always has it
    gone            the keys to take out of a mapping
    inside          by key or index, an edit of that item, or {"is": what replaces it}

No edit has an offset into text, since moving a run to another machine rewrites the paths in it.
"""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import Any, NamedTuple

from saage.masking import Masker
from saage.runs.output import CommandResult

Edit = dict[str, Any]

_LARGE = 2048
_DEEPEST = 8  # below this, an item that changed is replaced whole


def is_large(value: Any) -> bool:
    return isinstance(value, (str, list, dict)) and _size(value, _LARGE) >= _LARGE


class Differ:
    """Finds edits that are safe to mask: masking the edit hides all that masking the value does."""

    def __init__(self, masker: Masker) -> None:
        self.masker = masker

    def edit(self, old: Any, new: Any) -> Edit | None:
        """None unless there is one that saves half of `new`. `old` must hold no secret."""
        if (edit := self._edit(old, new, 0)) is None:
            return None
        enough = 2 * _size(edit)
        return edit if _size(new, enough) >= enough else None

    def _edit(self, old: Any, new: Any, depth: int) -> Edit | None:
        if _same(old, new):
            return {}
        if type(old) is not type(new) or depth > _DEEPEST:
            return None
        if isinstance(new, list):
            return self._list(old, new, depth)
        if isinstance(new, dict):
            return self._mapping(old, new, depth)
        return self._text(old, new) if isinstance(new, str) else None

    def _text(self, old: str, new: str) -> Edit | None:
        if new.startswith(old):
            start = 0
        elif new.endswith(old):
            start = len(new) - len(old)
        elif (start := new.find(old)) < 0:
            return None
        before, after = new[:start], new[start + len(old) :]
        mask, reach = self.masker.text, self.masker.longest
        ends = old if len(old) <= 2 * reach else f"{old[:reach]}\0{old[len(old) - reach :]}"
        if mask(before + ends + after) != mask(before) + ends + mask(after):
            return None  # a secret spans two pieces, so masking each would miss it
        return _parts(before=before, after=after)

    def _list(self, old: list[Any], new: list[Any], depth: int) -> Edit | None:
        found = []
        for in_old, in_new in _alignments(old, new):
            matches = map(_same, islice(old, in_old, None), islice(new, in_new, None))
            if kept := len(list(takewhile(bool, matches))):
                ends = _parts(before=new[:in_new], after=new[in_new + kept :])
                found.append({"drop": [in_old, len(old) - in_old - kept], **ends})
                if kept == len(old):
                    return found[-1]
        if len(old) == len(new):
            found.append({"drop": [0, 0], "inside": self._inside(old, new, range(len(new)), depth)})
        return min(found, key=_size, default=None)

    def _mapping(self, old: dict[Any, Any], new: dict[Any, Any], depth: int) -> Edit | None:
        keys, kept = list(new), [key for key in old if key in new]
        start = keys.index(kept[0]) if kept else 0
        if not kept or not _same(kept, keys[start : start + len(kept)]):
            return None
        edit = _parts(
            before={key: new[key] for key in keys[:start]},
            after={key: new[key] for key in keys[start + len(kept) :]},
            gone=dict.fromkeys(old.keys() - new.keys()),
            inside=self._inside(old, new, kept, depth),
        )
        # Whether a key is masked depends on the keys beside it.
        named = [key for part in edit.values() for key in part]
        return edit if self.masker.value(named) == named else None

    def _inside(self, old: Any, new: Any, keys: Iterable[Any], depth: int) -> dict[Any, Edit]:
        return {
            key: (is_large(new[key]) and self._edit(old[key], new[key], depth + 1))
            or {"is": new[key]}
            for key in keys
            if not _same(old[key], new[key])
        }


def edited(value: Any, edits: Sequence[Edit]) -> Any:
    """`value` after all of `edits`, at the cost of one copy however many they are."""
    if not edits:
        return value
    if isinstance(value, str):
        befores = (edit.get("before", "") for edit in reversed(edits))
        return "".join([*befores, value, *(edit.get("after", "") for edit in edits)])
    if isinstance(value, list):
        items = deque(value)
        for edit in edits:
            front, back = edit.get("drop", (0, 0))
            for take in [items.popleft] * front + [items.pop] * back:
                take()
            _defer_inner_edits(items, edit)
            items.extendleft(reversed(edit.get("before", ())))
            items.extend(edit.get("after", ()))
        return [edited(*item) if type(item) is _Deferred else item for item in items]
    pairs = OrderedDict(value)
    for edit in edits:
        for key in edit.get("gone", ()):
            del pairs[key]
        _defer_inner_edits(pairs, edit)
        for key in reversed(edit.get("before", ())):
            pairs[key] = edit["before"][key]
            pairs.move_to_end(key, last=False)
        pairs.update(edit.get("after", ()))
    return {key: edited(*item) if type(item) is _Deferred else item for key, item in pairs.items()}


def outline(edit: Edit, mark: str) -> Any:
    """The value that `edit` gives, with `mark` in place of all that it keeps."""
    if not edit or "is" in edit:
        return edit.get("is", mark)
    inside = {key: outline(inner, mark) for key, inner in edit.get("inside", {}).items()}
    if "drop" in edit:
        return [*edit.get("before", ()), mark, *inside.values(), *edit.get("after", ())]
    if isinstance(edit.get("before") or edit.get("after"), str):
        return edit.get("before", "") + mark + edit.get("after", "")
    return {**edit.get("before", {}), "...": mark, **inside, **edit.get("after", {})}


class _Deferred(NamedTuple):
    """An item whose edits are collected, to be applied all at once."""

    value: Any
    edits: list[Edit]


def _defer_inner_edits(holder: Any, edit: Edit) -> None:
    for key, inner in edit.get("inside", {}).items():
        if "is" in inner:
            holder[key] = inner["is"]
        elif type(holder[key]) is _Deferred:
            holder[key].edits.append(inner)
        else:
            holder[key] = _Deferred(holder[key], [inner])


def _alignments(old: list[Any], new: list[Any]) -> Iterator[tuple[int, int]]:
    """Where a common run of items may start in each: after an append, a prepend or a shift."""
    if old and new:
        yield 0, 0
        yield 0, max(len(new) - len(old), 0)
        yield next((at for at in range(1, len(old)) if _same(old[at], new[0])), 0), 0
        yield 0, next((at for at in range(1, len(new)) if _same(old[0], new[at])), 0)


def _same(one: Any, other: Any) -> bool:
    """Unlike `==`, it tells 1 from 1.0 and True, 3.1 from 3.10, and one key order from another."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, list):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, dict):
        return _same(list(one), list(other)) and all(map(_same, one.values(), other.values()))
    if isinstance(one, CommandResult):
        return (one.output, one.has_json) == (other.output, other.has_json)
    return repr(one) == repr(other) if isinstance(one, float) else bool(one == other)


def _size(value: Any, enough: float = math.inf) -> int:
    """Roughly its bytes in the ledger, counted no further than `enough`."""
    size, pending = 0, [value]
    while pending and size < enough:
        item = pending.pop()
        size += len(item) + 3 if isinstance(item, str) else 4
        if isinstance(item, dict):
            pending += (*item, *item.values())
        elif isinstance(item, list):
            pending += item
        elif isinstance(item, CommandResult):
            size += 64 + len(item.output.stdout.text) + len(item.output.stderr.text)
    return size


def _parts(**parts: Collection[Any]) -> Edit:
    return {name: part for name, part in parts.items() if part}
