"""What an unquoted YAML scalar means: PyYAML's rules, without octals, base 60 and dates."""

from __future__ import annotations

import re

from saage.values import DECIMAL, number_or_text

_WORDS: dict[str, bool | None] = {
    spelling: value
    for value, words in ((True, "true yes on"), (False, "false no off"), (None, "null ~"))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"": None}
_BASED = re.compile(r"[-+]?0(?:x(?:_?[0-9a-fA-F]){1,800}|b(?:_?[01]){1,800})")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]*(?:_[0-9]+)+(?:\.[0-9_]*)?")
_DOTTED = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")


def scalar(text: str) -> bool | int | float | str | None:
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789" and not DECIMAL.fullmatch(text):
        return text
    if _BASED.fullmatch(text):
        return int(text, 0)
    if _GROUPED.fullmatch(text):
        return number_or_text(text.replace("_", ""))
    if _DOTTED.fullmatch(text):
        return float(text.replace(".", ""))
    return number_or_text(text)
