"""What is particular to one wire protocol, or to the servers that speak it."""

import json

import pytest
from support.standin import Events, Fail, Say, call
from support.standin_streams import chunk

from saage.providers.base import ContextOverflow


def blocks(*content, stop="end_turn"):
    started = [
        {"type": "content_block_start", "index": index, "content_block": block}
        for index, block in enumerate(content)
    ]
    ended = {"type": "message_delta", "delta": {"stop_reason": stop}}
    return Events([*started, ended, {"type": "message_stop"}])


@pytest.mark.parametrize(
    ("reason", "stop"),
    [
        ("stop_sequence", "end"),
        ("pause_turn", "pause"),
        ("model_context_window_exceeded", "overflow"),
        ("schema_enforcement_failed", "malformed"),
        ("tool_use", "malformed"),
    ],
)
def test_messages_stop_reasons(talk, reason, stop):
    assert talk("anthropic").ask(Say("Words.", stop=reason)).stop == stop


def test_messages_sends_a_paused_turn_again(talk):
    chat = talk("anthropic")
    chat.ask(Say("One.", stop="pause_turn", thinking="hm"))
    chat.ask(Say("Two.", stop="pause_turn"))
    chat.ask("Done.")
    assert [block["type"] for block in chat.sent.messages[-1]["content"]] == [
        "thinking",
        "text",
        "text",
    ]


def test_messages_keeps_the_order_of_blocks(talk):
    content = [
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "text", "text": "First. "},
        {"type": "tool_use", "id": "a", "name": "read_file", "input": {"path": "a"}},
        {"type": "text", "text": "Second."},
        {"type": "tool_use", "id": "b", "name": "read_file", "input": {}},
    ]
    chat = talk("anthropic")
    assert chat.ask(blocks(*content, stop="tool_use")).text == "First. Second."
    chat.answer("ERROR: no such file", is_error=True)
    chat.ask("Done.")
    assert chat.sent.messages[1]["content"] == content
    assert [result["is_error"] for result in chat.sent.messages[2]["content"]] == [True, True]


def test_a_result_that_only_looks_like_an_error_is_not_sent_as_one(talk):
    chat = talk("anthropic")
    chat.ask(Say("", [("read_file", {"path": "log"})]))
    chat.answer("ERROR: the first line of a log")
    chat.ask("Done.")
    assert "is_error" not in chat.sent.messages[2]["content"][0]


def test_messages_takes_a_base_url_with_or_without_v1(talk, server):
    assert talk("anthropic", base_url=server.url("openai") + "/").ask("Done.").text == "Done."


@pytest.mark.parametrize("kind", ["anthropic", "local"])
def test_a_plain_reply_has_no_native_part(talk, kind):
    assert talk(kind).ask(Say("Words.", [("read_file", {})])).native is None


def items(*output):
    done = [{"type": "response.output_item.done", "item": item} for item in output]
    return Events([*done, {"type": "response.completed", "response": {}}])


def said(text, **labels):
    content = [{"type": "output_text", "text": text}]
    return {"type": "message", "role": "assistant", "content": content, **labels}


def test_responses_answers_with_the_final_message_and_keeps_each_phase(talk):
    chat = talk("openai")
    reply = chat.ask(items(said("Hm.", phase="commentary"), said("42", phase="final_answer")))
    assert reply.text == "42"
    chat.say("Sure?")
    chat.ask("Yes.")
    replayed = [(item["phase"], item["content"][0]["text"]) for item in chat.sent.messages[1:3]]
    assert replayed == [("commentary", "Hm."), ("final_answer", "42")]


def test_responses_never_points_at_storage(talk):
    chat = talk("openai")
    chat.ask(items({"type": "reasoning", "id": "rs_1", "summary": []}, said("42", id="msg_1")))
    chat.say("Sure?")
    chat.ask("Yes.")
    assert not any("id" in item for item in chat.sent.messages)
    assert [tool["strict"] for tool in chat.sent.body["tools"]] == [False, False]


def test_responses_failure_is_an_ordinary_event(talk):
    def failed(code):
        error = {"code": code, "message": "it went wrong"}
        return Events([{"type": "response.failed", "response": {"error": error}}])

    assert talk("openai").ask(failed("server_error"), "Done.").text == "Done."
    assert talk("openai").ask(failed("invalid_prompt")).stop == "refused"
    with pytest.raises(ContextOverflow):
        talk("openai").ask(failed("context_length_exceeded"))


def test_responses_refusal(talk):
    reply = talk("openai").ask(
        items(said("") | {"content": [{"type": "refusal", "refusal": "No."}]})
    )
    assert (reply.stop, reply.text) == ("refused", "No.")


def test_responses_that_are_cut_but_called_completed(talk):
    assert talk("openai", max_tokens=4).ask(Say("I was a", usage=(9, 4))).stop == "truncated"
    cut = {"type": "function_call", "name": "read_file", "arguments": "{}", "status": "incomplete"}
    assert talk("openai").ask(items(cut)).stop == "truncated"


def part(arguments, name=None, **labels):
    return chunk(tool_calls=[{**labels, "function": {"name": name, "arguments": arguments}}])


A, B = '{"path": "a"}', '{"path": "b"}'
TWO_CALLS = {
    "all index 0": [part(A, "read_file", index=0, id="1"), part(B, "read_file", index=0, id="2")],
    "no index": [part("", "read_file", id="1"), part(A), part("", "read_file", id="2"), part(B)],
    "no index or id": [part(A, "read_file"), part(B, "read_file")],
    "id and name repeated": [
        part(piece, "read_file", index=index, id=str(index))
        for index, whole in enumerate([A, B])
        for piece in whole
    ],
    "a new id in each chunk": [
        *(part(A[:5], "read_file", index=0, id="1"), part(A[5:], index=0, id="2")),
        part(B, "read_file", index=1, id="3"),
    ],
    "interleaved": [
        *(part(A[:5], "read_file", index=0, id="1"), part(B[:5], "read_file", index=1, id="2")),
        *(part(A[5:], index=0), part(B[5:], index=1)),
    ],
    "objects": [
        part(json.loads(A), "read_file", index=0),
        part(json.loads(B), "read_file", index=1),
    ],
}


@pytest.mark.parametrize("style", TWO_CALLS)
def test_chat_parallel_calls_however_they_are_streamed(talk, style):
    reply = talk("local").ask(Events([*TWO_CALLS[style], chunk("stop")]))
    assert [(each.name, each.arguments) for each in reply.calls] == [
        ("read_file", {"path": "a"}),
        ("read_file", {"path": "b"}),
    ]


def test_chat_nested_arguments_stay_one_call(talk):
    pieces = ['{"a": [{"b": 1}', ",", '{"b": "}', '{"}]}']
    events = [part(piece, "read_file", index=0, id="1") for piece in pieces]
    (only,) = talk("local").ask(Events([*events, chunk("tool_calls")])).calls
    assert only.arguments == {"a": [{"b": 1}, {"b": "}{"}]}


def test_chat_finish_reason_error_is_retried(talk):
    assert talk("openrouter").ask(Say("Half", stop="error"), "Done.").text == "Done."


def test_chat_a_later_stop_does_not_hide_a_cut(talk):
    assert (
        talk("local").ask(Events([chunk("length", content="Ha"), chunk("stop")])).stop
        == "truncated"
    )


def test_chat_refusal(talk):
    reply = talk("local").ask(Events([chunk("stop", refusal="No.")]))
    assert (reply.stop, reply.text) == ("refused", "No.")


def whole_reply(kind, cut=False):
    """A text, a call and the counts in one document; only a reply that was cut says why it ends."""
    counts = {"input_tokens": 7, "output_tokens": 3}
    function = {"name": "read_file", "arguments": '{"path": "a"}'}
    if kind == "anthropic":
        used = {"type": "tool_use", "id": "1", "name": "read_file", "input": {"path": "a"}}
        ending = {"stop_reason": "max_tokens"} if cut else {}
        body = {"content": [{"type": "text", "text": "Look."}, used], "usage": counts, **ending}
    elif kind == "openai":
        said = {"type": "message", "content": [{"type": "output_text", "text": "Look."}]}
        ending = {"status": "incomplete"} if cut else {}
        body = {"output": [said, {"type": "function_call", **function}], "usage": counts, **ending}
    else:
        message = {"content": "Look.", "tool_calls": [{"function": function}]}
        ending = {"finish_reason": "length"} if cut else {}
        counts = {"prompt_tokens": 7, "completion_tokens": 3}
        body = {"choices": [{"message": message, **ending}], "usage": counts}
    return Fail(200, body=body)


def test_a_server_that_does_not_stream(talk, kind):
    reply = talk(kind).ask(whole_reply(kind))
    assert (reply.text, reply.stop) == ("Look.", "end")
    assert [(each.name, each.arguments) for each in reply.calls] == [("read_file", {"path": "a"})]
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (7, 3)


def test_a_cut_reply_that_is_not_streamed_makes_no_call(talk, kind):
    reply = talk(kind).ask(whole_reply(kind, cut=True))
    assert (reply.stop, reply.calls) == ("truncated", ())


@pytest.mark.parametrize(
    ("provider", "body"),
    [
        ("anthropic", {"content": [], "stop_reason": None}),
        ("openai", {"output": [], "status": "queued"}),
        ("openai", {"output": [], "status": "failed"}),
        ("local", {"choices": [{"message": {"content": "Ha"}, "finish_reason": None}]}),
    ],
)
def test_a_document_that_says_it_is_unfinished_is_retried(talk, provider, body):
    assert talk(provider).ask(Fail(200, body=body), "Done.").text == "Done."


def replayed(chat, *events):
    chat.ask(Events([*events, part("{}", "read_file", id="1"), chunk("tool_calls")]))
    chat.answer()
    chat.ask("Done.")
    return chat.sent.messages[2]


def test_chat_reasoning_details_merge_by_type_and_index(talk):
    summary = {"type": "reasoning.summary", "index": 0}
    sealed = {"type": "reasoning.encrypted", "index": 0, "data": "opaque", "id": "rs_1"}
    fragments = [{**summary, "summary": "A"}, {**summary, "summary": "B"}, sealed]
    fragments.append({**summary, "index": 1, "summary": "C"})
    message = replayed(talk("openrouter"), *[chunk(reasoning_details=[each]) for each in fragments])
    assert message["reasoning_details"] == [{**summary, "summary": "AB"}, sealed, fragments[-1]]


def test_chat_reasoning_content_and_thought_signatures_go_back(talk):
    extra = {"google": {"thought_signature": "opaque"}}
    message = replayed(
        talk("local"),
        *(chunk(reasoning_content="Let me "), chunk(reasoning_content="see.")),
        part("{}", "list_files", id="0", extra_content=extra),
    )
    assert message["reasoning_content"] == "Let me see."
    assert [each.get("extra_content") for each in message["tool_calls"]] == [extra, None]


def test_chat_thinking_in_tags_is_not_the_answer(talk):
    chat = talk("local")
    assert chat.ask("<think>ACTION: pass, perhaps?</think>\n\nUnsure.").text == "Unsure."
    chat.say("Decide.")
    chat.ask("Done.")
    assert chat.sent.messages[2]["content"] == "<think>ACTION: pass, perhaps?</think>\n\nUnsure."


def test_chat_mistral_takes_no_user_message_after_a_tool_result(talk):
    chat = talk("nvidia", model="mistralai/devstral-2")
    chat.ask(call("read_file"))
    chat.answer()
    chat.say("Finish now.")
    chat.ask("Done.")
    assert [m["role"] for m in chat.sent.messages[-3:]] == ["tool", "assistant", "user"]


@pytest.mark.parametrize("read", [4096, 429])  # cut to fit, or without a whole message
def test_chat_a_prompt_that_was_cut_silently_is_an_overflow(talk, read):
    chat = talk("local")
    chat.say("word " * 6000)
    with pytest.raises(ContextOverflow, match=f"read only {read:,} tokens"):
        chat.ask(Say("Sure.", usage=(read, 5)))
    assert chat.ask(Say("Sure.", usage=(6100, 5))).text == "Sure."
