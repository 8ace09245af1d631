"""What real services and compatible servers are known to do, in their own words."""

import json

import msgspec
import pytest
from support.standin import Events, Fail, Say, StandIn, call
from support.standin_streams import chunk

from saage.config import ProviderSpec
from saage.errors import Halt
from saage.providers import sent_prices
from saage.providers.base import ContextOverflow, ToolSchema
from saage.providers.errors import error_from
from saage.providers.prices import look_up
from saage.runs.messages import Usage

DONE = "data: [DONE]\n\n"
COUNTS = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 4}}


def test_reasoning_that_ends_in_a_lone_tag_is_not_the_answer(talk):
    chat = talk("local")
    for text, answer in {
        'Maybe {"n": 1}. No.\n</think>\n\n{"n": 2}': '{"n": 2}',
        '{"n": 1}</think>{"n": 2}': '{"n": 2}',
        'so two </think> {"n": 2}': '{"n": 2}',
        "```json\n{}\n</think>\n```json\n[]\n```": "```json\n[]\n```",
        "They ask of `</think>`.\n</think>\nIt is `</think>`.": "It is `</think>`.",
        "</think>Yes.": "Yes.",
    }.items():
        assert chat.ask(text).text == answer
        chat.say("More.")
    assert chat.ask("Hm.\n</think>\n").stop == "empty"
    chat.say("More.")
    assert chat.ask("<think>ACTION: pass, perhaps").stop == "empty"


@pytest.mark.parametrize("kind", ["anthropic", "openai"])
def test_a_lone_tag_on_the_other_protocols(talk, kind):
    said = {"type": "message", "content": [{"type": "output_text", "text": "Hm.</think>Yes."}]}
    whole = {"output": [said], "content": [{"type": "text", "text": "Hm.</think>Yes."}]}
    assert talk(kind, model="qwen3").ask(Fail(200, body=whole)).text == "Yes."


def test_an_answer_may_mention_the_tag(talk):
    chat = talk("local")
    for text in (
        '{"end": "a</think>b"}',
        "Split at `x</think>`.",
        "So:\n```\nthought\n</think>\n```\nDone.",
        'It looks for "</think>" first.',
        "It ends with </think> and then answers.",
        "Write it so:\n<think>\nhm\n</think>\nYes.",
    ):
        assert chat.ask(text).text == text
        chat.say("More.")


@pytest.mark.parametrize(
    ("more", "output"),
    [
        ({"completion_tokens_details": {"reasoning_tokens": 5000}}, 5020),
        ({"total_tokens": 5030}, 5020),
        ({"total_tokens": 35, "completion_tokens_details": {"reasoning_tokens": 5}}, 25),
        ({"total_tokens": 30, "completion_tokens_details": {"reasoning_tokens": 5}}, 20),
    ],
)
def test_reasoning_tokens_are_counted_once(talk, more, output):
    counts = {"usage": {"prompt_tokens": 10, "completion_tokens": 20, **more}}
    chat = talk("local", price={"input": 0, "output": 1e6})
    assert chat.ask(Events([chunk("stop", content="Yes."), counts])).usage.cost_usd == output


@pytest.mark.parametrize("place", ["skill", "call"])
def test_a_silent_cut_is_noticed_wherever_the_words_are(talk, place):
    chat = talk("local")
    if place == "skill":
        chat.conversation.system = "word " * 6000
    else:
        chat.ask(call("read_file", path="word " * 6000))
        chat.answer()
    with pytest.raises(ContextOverflow, match="read only 4,096 tokens"):
        chat.ask(Say("Sure.", usage=(4096, 5)))


def test_a_model_without_reasoning(talk, server):
    def respond(request):
        if "include" in request.body:
            return Fail(400, "Encrypted content is not supported with this model.")
        words = "Unsupported parameter: 'reasoning.effort' is not supported with this model."
        return Fail(400, words) if "reasoning" in request.body else "Done."

    server.respond = respond
    assert talk("openai").ask().text == "Done." and len(server.requests) == 1
    chat = talk("openai", effort="high")
    assert chat.ask().text == "Done." and "without `effort`" in chat.warnings[0]
    with pytest.raises(Halt):
        talk("openai", effort="huge").ask(Fail(400, "Unsupported value: reasoning.effort 'huge'"))


def in_mid_stream(code):
    error = {"code": code, "message": "No."}
    return [
        Events([{"type": "error", **error}]),
        Events([{"type": "response.failed", "response": {"error": error}}]),
    ]


@pytest.mark.parametrize(
    ("kind", "answer"),
    [
        ("anthropic", Fail(400, "You have reached your specified API usage limits.")),
        ("anthropic", Fail(400, "You have reached your specified workspace API usage limits.")),
        *(("openai", each) for each in in_mid_stream("project_spend_limit_exceeded")),
        *(("openai", each) for each in in_mid_stream("credit_balance_exhausted")),
    ],
)
def test_a_spent_limit_falls_back_at_once(talk, server, kind, answer):
    assert talk(kind, fallback=[{"model": "spare"}]).ask(answer, "Done.").model == "spare"
    assert len(server.requests) == 2


def test_a_refusal_says_why(talk):
    details = {"type": "refusal", "category": "frontier_llm", "explanation": "AI research."}
    ended = {"type": "message_delta", "delta": {"stop_reason": "refusal", "stop_details": details}}
    reply = talk("anthropic").ask(Events([ended, {"type": "message_stop"}]))
    assert (reply.stop, reply.text) == ("refused", "frontier_llm: AI research.")
    for answer in in_mid_stream("cyber_policy"):
        assert talk("openai").ask(answer).stop == "refused"


def test_a_full_context_in_more_wordings(talk):
    chat = talk("local")
    for words in (
        "prompt too long; exceeded max context length by 12 tokens",
        "The number of tokens to keep from the initial prompt is greater than the context length",
        "Trying to keep the first 9000 tokens when context the overflows.",
        "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
        "However, the model's context length is only 8192 tokens",
        "Input tokens exceed the configured limit of 272000 tokens.",
        "The input token count (1200000) exceeds the maximum number of tokens allowed",
        "`inputs` tokens + `max_new_tokens` must be <= 4096",
        "Your request exceeded model token limit: 262144",
        "Context size has been exceeded.",
    ):
        with pytest.raises(ContextOverflow):
            chat.ask(Fail(400, words))


def test_other_limits_are_not_a_full_context():
    for words in (
        "context deadline exceeded",
        "Too many tokens, please wait before trying again.",
        "max_tokens: 64000 > 32000, which is the maximum allowed number of output tokens",
        "Invalid 'messages[3].tool_call_id': string too long.",
    ):
        assert error_from(words, 400).kind == "rejected"
    rate = {"type": "rate_limit_error", "message": "input tokens per minute exceeded"}
    assert error_from({"error": rate}).kind == "outage"


def test_content_as_a_list_of_parts(talk):
    thinking = chunk(content=[{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}])
    text = chunk(content=[{"type": "text", "text": "Ye"}])
    assert talk("local").ask(Events([thinking, text, chunk("stop", content="s.")])).text == "Yes."
    assert talk("local").ask(Events([thinking, chunk("stop")])).stop == "empty"


def test_a_whole_stream_needs_no_finish_reason(talk):
    def calling(arguments):
        return chunk(tool_calls=[{"function": {"name": "read_file", "arguments": arguments}}])

    text = chunk(content="Yes.")
    assert talk("local").ask(Events([text, COUNTS, DONE])).text == "Yes."
    assert talk("local").ask(Events([calling("{}"), COUNTS, DONE])).calls
    assert talk("local", max_tokens=4).ask(Events([text, COUNTS, DONE])).stop == "truncated"
    for broken in [text, DONE], [text, COUNTS], [calling(""), COUNTS, DONE], [COUNTS, DONE]:
        assert talk("local").ask(Events(broken), "Again.").text == "Again."


def test_geminis_finish_reasons(talk):
    bad_call = Say(stop="function_call_filter: MALFORMED_FUNCTION_CALL")
    assert talk("local").ask(bad_call).stop == "malformed"
    assert talk("local").ask(Say(stop="content_filter: PROHIBITED_CONTENT")).stop == "refused"


def like_gemini(request):
    firsts = [m["tool_calls"][0] for m in request.messages if "tool_calls" in m]
    signed = {"google": {"thought_signature": "skip_thought_signature_validator"}}
    if all(each.get("extra_content") == signed for each in firsts):
        return "Done."
    return Fail(400, "Function call is missing a thought_signature in functionCall parts.")


def like_deepseek(request):
    if all(m.get("reasoning_content") for m in request.messages if m["role"] == "assistant"):
        return "Done."
    return Fail(400, "The `reasoning_content` in the thinking mode must be passed back to the API.")


@pytest.mark.parametrize(
    ("model", "respond", "complaints"),
    [("gemini-3-pro", like_gemini, 0), ("alias", like_gemini, 1), ("deepseek", like_deepseek, 1)],
)
def test_a_fallback_that_demands_reasoning(talk, model, respond, complaints):
    with StandIn(respond) as spare:
        fallback = {"type": "nvidia", "model": model, "base_url": spare.url()}
        chat = talk("anthropic", fallback=[fallback])
        chat.ask(Say(calls=[("read_file", {})], thinking="hm"))
        chat.answer()
        assert chat.ask(Fail(402)).text == "Done."
        chat.conversation.memo.clear()
        chat.say("More.")
        assert chat.ask().text == "Done." and len(spare.requests) == 2 + complaints


@pytest.mark.parametrize("respond", [like_gemini, like_deepseek])
def test_reasoning_that_was_dropped_with_a_change_of_prompt(talk, server, respond):
    made = {"function": {"name": "read_file"}, "extra_content": {"google": {}, "old": 1}}
    chat, server.respond = talk("local"), respond
    chat.ask(Events([chunk("tool_calls", reasoning_content="hm", tool_calls=[made])]))
    chat.answer()
    chat.conversation.system, chat.conversation.memo = "Be thorough.", {}
    assert chat.ask().text == "Done."


@pytest.mark.parametrize(("effort", "most"), [(None, 32_000), ("high", 64_000), ("max", 64_000)])
def test_high_effort_has_room_to_think(talk, effort, most):
    chat = talk("anthropic", effort=effort)
    chat.ask("Done.")
    assert chat.sent.body["max_tokens"] == most == chat.providers.tariff(chat.spec)[0].output_tokens


def test_a_nullable_enum_stays_structured_output(talk, server):
    size = {"type": ["string", "null"], "enum": ["big", None]}
    chat = talk("anthropic", schema={"type": "object", "properties": {"size": size}})
    chat.ask("{}")
    assert chat.sent.schema and not server.rejections


EITHER = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "oneOf": [
        {"$ref": "#/$defs/tree"},
        {"properties": {"id": {"const": "a"}, "tags": {"type": "array"}}, "required": ["id"]},
    ],
    "$defs": {
        "tree": {
            "properties": {
                "id": {"type": ["integer", "null"], "enum": [1, None]},
                "items": {"type": "array", "uniqueItems": True, "items": {"$ref": "#/$defs/tree"}},
                "like": {"default": {"type": "array"}},
            },
            "required": ["id", "items"],
        }
    },
}


def sent_schema(chat):
    chat.ask("Done.")
    tool = chat.sent.body["tools"][0]
    return tool.get("input_schema") or tool.get("function", tool)["parameters"]


def test_a_tools_schema_is_adapted(talk, kind):
    before = json.dumps(EITHER)
    schema = sent_schema(talk(kind, tools=(ToolSchema("find", "Find.", EITHER),)))
    assert (schema["type"], schema["required"]) == ("object", ["id"])
    assert list(schema["properties"]) == ["id", "items", "like", "tags"]
    assert schema["properties"]["like"] == {"default": {"type": "array"}}
    assert json.dumps(EITHER) == before


def test_gemini_gets_only_its_own_keywords(talk):
    tools = (ToolSchema("find", "Find.", EITHER),)
    schema = sent_schema(talk("local", model="gemini-3-pro", tools=tools))
    assert not any(word in json.dumps(schema) for word in ("$", "const", "uniqueItems"))
    assert schema["properties"]["id"]["anyOf"] == [
        {"type": "integer", "nullable": True, "description": "One of: [1, None]"},
        {"type": "string", "enum": ["a"]},
    ]
    assert "like" in schema["properties"]["items"]["items"]["properties"]


@pytest.mark.parametrize(
    "spec",
    [
        ProviderSpec("anthropic", "claude-sonnet-4-5"),
        ProviderSpec("openai", "gpt-5.4", options={"service_tier": "flex"}),
    ],
)
def test_a_sent_price_is_the_listed_one(spec, monkeypatch):
    listed, sent = look_up(spec), sent_prices.prices_to_send([spec])
    monkeypatch.setenv(sent_prices.VARIABLE, msgspec.json.encode(sent).decode())
    monkeypatch.setattr(sent_prices, "look_up", None)
    on_box = sent_prices.listing_of(spec)
    assert on_box.context_window == listed.context_window
    for size in (900, 200_000, 200_001, 271_999, 272_000, 272_001, 600_000):
        usage = Usage(size, 700, 500, 100)
        assert on_box.cost(usage) == pytest.approx(listed.cost(usage))
