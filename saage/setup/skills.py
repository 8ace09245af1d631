"""Copies saage's skills into an agent's skills folder, unless the user has edited them."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Literal

from saage.setup.text_file import TextFile

NAMES = ("designing-saage-flows", "building-saage-flows")

_SHIPPED = Path(__file__).parent.parent / "skills"
_RECEIPT = ".saage-installed"  # a digest of each text that saage has written there

SkillState = Literal["current", "missing", "outdated", "changed"]


def state_of(folder: Path) -> SkillState:
    """How the copy in `folder`, which is named after its skill, compares with the shipped skill."""
    known = TextFile(folder / _RECEIPT).text.split()
    texts = {name: TextFile(folder / name).text for name in _files(folder.name)}
    others = [texts[name] for name, text in _files(folder.name).items() if texts[name] != text]
    if any(text and _digest(text) not in known for text in others):
        return "changed"
    return "current" if not others else "outdated" if texts["SKILL.md"] else "missing"


def install(folder: Path) -> SkillState:
    """Returns the state of the copy before the install."""
    found = state_of(folder)
    if found in ("missing", "outdated"):
        files, receipt = _files(folder.name), TextFile(folder / _RECEIPT)
        # First, and with the old digests, so that a copy that breaks off is not taken for an edit.
        digests = {*receipt.text.split(), *map(_digest, files.values())}
        receipt.save("".join(f"{digest}\n" for digest in sorted(digests)))
        for name, text in files.items():
            TextFile(folder / name).save(text)
    return found


def _files(skill: str) -> dict[str, str]:
    in_wheel = _SHIPPED / "AGENTS.md"
    guide = in_wheel if in_wheel.exists() else _SHIPPED.parents[1] / "AGENTS.md"
    files = (guide, _SHIPPED / skill / "SKILL.md")
    return {file.name: file.read_text(encoding="utf-8") for file in files}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
