"""Writes YAML that is easy to read, and that saage reads back as the same values."""

from __future__ import annotations

from typing import Any

import yaml

from saage.documents.parser import scalar


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, str):
            return self.represent_scalar("tag:yaml.org,2002:str", data, _style(data))
        if isinstance(data, float):  # bare, as it was spelt, whatever PyYAML would take it for
            tag = self.resolve(yaml.ScalarNode, repr(data), (True, False))
            return self.represent_scalar(tag, repr(data))
        return super().represent_data(data)


def as_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def _style(text: str) -> str | None:
    if not text.replace("\n", "").isprintable():
        return '"'
    if "\n" in text:
        return "|"
    return None if isinstance(scalar(text), str) else "'"
