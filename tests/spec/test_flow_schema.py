import json

import pytest
import yaml
from jsonschema import Draft202012Validator
from support.flow_files import EVERY_STEP, command, problems_of

from saage.spec.schema import flow_schema


@pytest.fixture(scope="module")
def validator():
    return Draft202012Validator(json.loads(json.dumps(flow_schema())))


def test_it_is_a_schema_that_accepts_every_step_and_short_form(validator):
    Draft202012Validator.check_schema(validator.schema)
    assert list(validator.iter_errors(yaml.safe_load(EVERY_STEP))) == []


def test_every_key_of_a_flow_and_a_step_is_described(validator):
    steps = [d for d in validator.schema["$defs"].values() if "id" in d.get("properties", ())]
    assert len(steps) >= 12
    for definition in (validator.schema, *steps):
        bare = {
            key for key, value in definition["properties"].items() if "description" not in value
        }
        assert bare <= {"type"}


@pytest.mark.parametrize(
    "flow",
    [
        {},
        {"workflow": []},
        {"workflow": [command("a")], "shard": {}},
        {"workflow": [command("a")], "defaults": {"max_step": 1}},
        {"workflow": [command("a")], "provider": "opnai"},
        {"workflow": [command("a")], "budget": {"usd": -1}},
        {"workflow": [command("a b")]},
        {"workflow": [command("a", None)]},
        {"workflow": [command("a", ["ls"])]},
        {"workflow": [command("a", type="comand")]},
        {"workflow": [[command("a", prompt="x")]]},
        {"workflow": [command("a", timeout="soon")]},
        {"workflow": [command("a", gpus="many")]},
        {"workflow": [command("a", on_failure="ignore")]},
        {"workflow": [command("a", set={"x": {"default": 1}})]},
        {"workflow": [{"id": "a", "type": "retry_loop", "action": command("b")}]},
    ],
)
def test_it_rejects_what_the_loader_rejects(validator, flow):
    assert not validator.is_valid(flow)
    assert problems_of(flow)
