"""Rewrites what is written where steps go: `defaults` filled in, nested lists made sequences."""

from __future__ import annotations

from dataclasses import replace
from typing import get_args

from saage.documents.nodes import Node
from saage.documents.problems import Reading
from saage.documents.records import Field, record_of
from saage.spec.marks import STEPS
from saage.spec.steps import Step

_RECORDS = {record.tag: record for record in map(record_of, get_args(Step))}


def default_fields() -> dict[str, Field]:
    """The keys that `defaults` may hold."""
    fields: dict[str, Field] = {}
    for record in _RECORDS.values():
        for key, field in record.fields.items():
            # Steps differ on the least `max_iterations`; each checks its own again.
            if key not in ("id", "needs") and STEPS not in field.marks:
                fields[key] = field
    return fields


def read_defaults(root: Node, reading: Reading) -> dict[str, Node]:
    """The sound defaults that steps inherit. The engine applies `on_failure`, by its own rules."""
    written = root.get("defaults")
    if written is None or not isinstance(written.value, dict):
        return {}
    fields, defaults = default_fields(), {}
    for key, node in written.value.items():
        if key not in fields:
            reading.report(node.line, f"{key!r} cannot be a default{reading.suggest(key, fields)}")
        elif key == "worktree" and node.get("verify"):
            reading.report(node.line, "a default cannot hold steps; put verify on each step")
        else:
            trial = replace(reading, key=key, sites=[], skipped=0)
            fields[key].shape.convert(node, trial)
            if not trial.skipped and key != "on_failure":
                defaults[key] = node
    return defaults


def expand_steps(node: Node, defaults: dict[str, Node]) -> Node:
    if node.value is None:
        return node
    items = node.value if isinstance(node.value, list) else [node]
    return Node([_expand_step(item, defaults) for item in items], node.line)


def _expand_step(node: Node, defaults: dict[str, Node]) -> Node:
    if isinstance(node.value, list):
        name = _sequence_id(node)
        entries = {
            "id": Node(name, node.line, name),
            "type": Node("sequence", node.line, "sequence"),
        }
        return Node(entries | {"body": node}, node.line)
    if not defaults or not node.get("type") or node.at("type").text not in _RECORDS:
        return node
    fields = _RECORDS[node.at("type").text].fields
    inherited = {key: value for key, value in defaults.items() if key in fields}
    if _overrides_model(node.get("provider"), defaults.get("provider")):
        inherited.pop("model", None)
    for key in _displaced(node, defaults):
        inherited.pop(key, None)
    return replace(node, value=inherited | node.value)


def _displaced(node: Node, defaults: dict[str, Node]) -> tuple[str, ...]:
    """A step that says who does it takes no default that was meant for someone else."""
    uses, provider, default = node.get("uses"), node.get("provider"), defaults.get("uses")
    if uses and (uses.text is None or uses.text != (default and default.text)):
        return ("provider", "model") if uses.value or default else ()
    return ("uses",) if provider and provider.at("type").text else ()


def _overrides_model(own: Node | None, default: Node | None) -> bool:
    """A default model gives way to a step's own, and never carries over to another provider."""
    if own is None:
        return False
    own_type = own.at("type").text
    return bool(
        own.get("model") or (own_type and own_type != (default and default.at("type").text))
    )


def _sequence_id(node: Node) -> str:
    """Named after its first step, so that edits elsewhere leave its path in the ledger alone."""
    prefix = ""
    while isinstance(node.value, list) and node.value:
        prefix, node = prefix + "_seq_", node.value[0]
    name = node.at("id").text if node.get("id") else None
    return prefix + (name if name and name.replace("-", "_").isidentifier() else f"_{node.line}")
