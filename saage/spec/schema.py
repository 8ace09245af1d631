"""The JSON Schema of flow.yaml as people write it, for editors."""

from __future__ import annotations

from typing import Any

from saage.documents.shapes import record_of
from saage.spec.flow import FlowFile
from saage.spec.loader import default_fields
from saage.spec.steps import BaseStep


def flow_schema() -> dict[str, Any]:
    definitions: dict[str, Any] = {}
    record_of(FlowFile).schema(definitions)
    root = definitions.pop(FlowFile.__name__)
    step = BaseStep.__name__
    definitions[step] = {  # a list of steps is a step too
        "if": {"type": "array"},
        "then": {"items": {"$ref": f"#/$defs/{step}"}, "minItems": 1},
        "else": definitions[step],
    }
    root["properties"]["defaults"] |= {
        "properties": {key: f.shape.schema(definitions) for key, f in default_fields().items()},
        "additionalProperties": False,
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "saage flow",
        **root,
        "$defs": definitions,
    }
