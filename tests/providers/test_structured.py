import jsonschema
import pytest
from support.standin import Fail

from saage.errors import Halt
from saage.providers.strict_schema import closed


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


SCHEMA = holding(
    score={"type": "number", "minimum": 0},
    notes={
        "type": "array",
        "items": holding(minimum={"anyOf": [{"type": "string"}, {"const": 1}]}),
    },
)


def test_a_schema_is_sent_closed_and_without_limits(talk, server, kind):
    chat = talk(kind, schema=SCHEMA, tools=())
    chat.ask("{}")
    assert server.rejections == []
    assert chat.sent.schema["properties"]["score"] == {"type": "number"}
    jsonschema.validate({"score": 1, "notes": [{"minimum": 1}]}, chat.sent.schema)


@pytest.mark.parametrize(
    ("kind", "model", "sent"),
    [
        ("anthropic", "claude-opus-4-8", True),
        ("openai", "gpt-5.5", True),
        ("openrouter", "anthropic/claude-opus-4.8", True),
        ("openrouter", "openai/gpt-oss-120b", False),
        ("openai", "smollm", False),
        ("local", "claude-distilled", False),
    ],
)
def test_a_schema_never_switches_tools_off(talk, kind, model, sent):
    chat = talk(kind, model=model, schema=SCHEMA)
    chat.ask("{}")
    assert (chat.sent.schema is not None) == sent
    assert chat.sent.tools


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": {"type": "string"}},
        {"type": "object"},
        holding(anything={}),
        holding(anything=True),
        holding(things={"type": "array"}),
        holding(counts={"type": "object", "additionalProperties": {"type": "integer"}}),
        holding(either={"oneOf": [{"type": "string"}, {"type": "null"}]}),
        holding(child={"$ref": "#"}),
        holding(a={"type": "string"}) | {"required": ["a", "b"]},
    ],
)
def test_a_schema_that_would_change_its_sense_is_not_sent(schema):
    assert closed(schema, all_required=False) is None


def test_optional_properties_fit_only_anthropic(talk):
    for kind, sent in ("anthropic", True), ("openai", False):
        chat = talk(kind, schema=SCHEMA | {"required": ["score"]})
        chat.ask("{}")
        assert (chat.sent.schema is not None) == sent


@pytest.mark.parametrize(
    "fail", [Fail(400, "Invalid schema"), Fail(500, "failed to parse grammar")]
)
def test_a_schema_that_the_server_rejects_is_dropped_for_the_run(talk, server, kind, fail):
    chat = talk(kind, schema=SCHEMA, tools=(), retry={"max_attempts": 1})
    assert chat.ask(fail, "{}").text == "{}"
    chat.conversation.memo.clear()
    chat.say("Again.")
    chat.ask("{}")
    assert [request.schema is not None for request in server.requests] == [True, False, False]


def test_an_answer_in_json_is_left_to_the_schema_check(talk):
    answer = '{"name": "read_file", "arguments": "<tool_call>{"}'
    assert talk("local", schema=SCHEMA).ask(answer).stop == "end"


def test_another_rejection_still_halts(talk, server):
    server.respond = lambda request: Fail(404, "no such model")
    with pytest.raises(Halt, match="no such model"):
        talk("openai", schema=SCHEMA).ask()
    assert len(server.requests) == 2
