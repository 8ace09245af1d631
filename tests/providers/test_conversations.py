"""What holds on every wire protocol."""

import asyncio
import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.standin import Say, call

from saage.providers.base import Conversation
from saage.runs.messages import Reply, ToolCall, ToolResult, UserMessage
from saage.values import Spelled


@pytest.mark.parametrize("kind", ["anthropic", "openai", "openrouter", "nvidia", "local"])
def test_a_tool_call_goes_round(talk, kind):
    chat = talk(kind)
    reply = chat.ask(Say("Looking.", [("read_file", {"path": "é.txt"}), ("list_files", "")]))
    assert (reply.text, reply.stop, reply.model) == ("Looking.", "end", chat.spec.model)
    assert [(c.name, c.arguments, c.malformed) for c in reply.calls] == [
        ("read_file", {"path": "é.txt"}, None),
        ("list_files", {}, None),
    ]
    chat.answer("línea\u2028two")
    assert chat.ask("Done\u2028✓").text == "Done\u2028✓"
    assert chat.sent.system == "Be brief."
    assert chat.sent.tools == ["read_file", "list_files"]
    assert chat.sent.tool_results == ["línea\u2028two"] * 2
    key = None if kind == "local" else f"Bearer made-up-{kind}-key"
    assert chat.sent.headers.get("authorization") == key


def test_reasoning_goes_back_intact_and_nothing_is_stored_twice(talk, server, kind):
    chat = talk(kind)
    for turn in range(3):
        reply = chat.ask(
            Say("Some words.", [("read_file", {"path": "a.txt"})], thinking=f"hm {turn}")
        )
        chat.answer()
        assert "Some words" not in json.dumps(reply.native)
        assert "a.txt" not in json.dumps(reply.native)
    chat.ask("Done.")
    assert all(f"hm {turn}" in json.dumps(chat.sent.body) for turn in range(3))
    assert server.rejections == chat.warnings == []


def test_a_resumed_conversation_sends_the_same_request(talk, kind):
    first = talk(kind)
    first.ask(Say("One.", [("read_file", {"path": "a"})], thinking="hm"))
    first.answer()
    second = talk(kind)
    second.conversation.messages[:] = first.conversation.messages
    first.ask("Done.")
    second.ask("Done.")
    assert first.server.requests[-2].body == first.server.requests[-1].body


@pytest.mark.parametrize("other", ["anthropic", "openai", "local"])
def test_reasoning_never_reaches_another_model(talk, server, kind, other):
    first = talk(kind)
    first.ask(Say("One.", [("read_file", {}, "functions.read_file:0")], thinking="private thought"))
    first.answer()
    second = talk(other, model="another")
    second.conversation = first.conversation
    assert second.ask("Done.").text == "Done."
    assert "private thought" not in json.dumps(second.sent.body)
    assert second.sent.tool_results == ["contents"]
    assert server.rejections == []


def test_reasoning_that_no_longer_fits_its_history_is_dropped(talk, server, kind):
    first = talk(kind)
    first.ask(Say(calls=[("read_file", {})], thinking="old thought"))
    first.answer()
    forced = talk(kind)
    forced.conversation.messages[:] = first.conversation.messages
    forced.conversation.messages[0] = UserMessage("A secret was masked here.")
    forced.ask(Say(calls=[("read_file", {})], thinking="new thought"))
    forced.answer()
    forced.ask("Done.")
    assert "old thought" not in json.dumps(forced.sent.body)
    assert "new thought" in json.dumps(forced.sent.body)
    assert len(server.rejections) == len(forced.warnings) == 1


@pytest.mark.parametrize("stop", ["truncated", "refused"])
def test_a_reply_that_was_stopped_has_no_calls(talk, kind, stop):
    chat = talk(kind)
    reply = chat.ask(Say("I will", [("read_file", {"path": "a"})], stop=stop, thinking="hm"))
    assert (reply.stop, reply.calls, reply.text) == (stop, (), "I will")
    assert reply.usage.output_tokens > 0
    chat.say("Try again.")
    assert chat.ask("Done.").stop == "end"


def test_an_unknown_stop_reason_is_not_success(talk, kind):
    assert talk(kind).ask(Say("Half", stop="something_new")).stop == "truncated"


@pytest.mark.parametrize("arguments", ['{"path": "a', "[1]", '"a"', '{"n": NaN}'])
def test_bad_arguments_are_reported_and_go_back_as_json(talk, server, kind, arguments):
    chat = talk(kind)
    (bad,) = chat.ask(Say(calls=[("read_file", arguments)])).calls
    assert (bad.arguments, bad.malformed) == ({}, arguments)
    chat.answer("ERROR: bad arguments")
    assert chat.ask("Sorry.").text == "Sorry."


def test_missing_and_repeated_ids_are_mended(talk, kind):
    chat, ids = talk(kind), []
    for _ in range(2):
        calls = [("read_file", {"path": str(n)}, given) for n, given in enumerate(["x", "x", None])]
        reply = chat.ask(Say(calls=calls))
        assert [each.arguments["path"] for each in reply.calls] == ["0", "1", "2"]
        ids += [each.id for each in reply.calls]
        chat.answer()
    assert len(set(ids)) == 6 and all(ids)
    assert chat.ask("Done.").text == "Done."


def test_a_made_up_tool_name_does_not_poison_the_conversation(talk, kind):
    chat = talk(kind)
    assert chat.ask(call("functions.read file")).calls[0].name == "functions.read file"
    chat.answer("ERROR: no such tool")
    assert chat.ask("Sorry.").text == "Sorry."


@pytest.mark.parametrize(
    ("text", "stop"),
    [
        ('<tool_call>\n{"name": "read_file", "arguments": {}}\n</tool_call>', "malformed"),
        ("I will look.\n<function=read_file>\n<parameter=path>a</parameter>", "malformed"),
        ('<function_calls>\n<invoke name="read_file">', "malformed"),
        ('[TOOL_CALLS][{"name": "read_file"}]', "malformed"),
        ('{"name": "read_file", "parameters": {"path": "a"}}', "malformed"),
        ('```json\n{"name": "read_file", "arguments": {"path": "a"}}\n```', "malformed"),
        ('The parser now handles `<tool_call>{"name": "read_file"}`.', "end"),
        ('[tool_call]\n{"name": "read_file", "arguments": {}}\n</tool_call>', "malformed"),
        ('I will call {"name": "read_file", "arguments": {"path": "a"}}', "malformed"),
        ('A call looks so:\n```json\n{"name": "read_file", "arguments": {}}\n```', "end"),
        ("Qwen wraps calls in <tool_call> tags.", "end"),
        ('{"name": "Ada", "arguments": 3}', "end"),
    ],
)
def test_a_tool_call_written_as_text(talk, text, stop):
    assert talk("local").ask(text).stop == stop
    assert talk("local", tools=()).ask(text).stop == "end"


@pytest.mark.parametrize("reply", [Say(""), Say("\n"), Say(thinking="only thought")])
def test_a_user_message_can_follow_an_empty_reply(talk, server, kind, reply):
    chat = talk(kind)
    assert not chat.ask(reply).text.strip()
    chat.say("You said nothing.")
    assert chat.ask("Done.").text == "Done."
    assert server.rejections == []


texts = st.text(st.characters(), max_size=6) | st.sampled_from(["", " ", "ERROR:", "\udc80", "}]}"])
turns = st.lists(st.tuples(texts, st.lists(texts, max_size=3), st.none() | texts), max_size=4)


def test_every_history_that_the_tool_loop_can_make_is_accepted(talk, server, kind):
    chat = talk(kind)

    @settings(max_examples=25)
    @given(texts, texts, turns)
    def check(system, task, turns):
        messages = [UserMessage(task)]
        for turn, (said, results, nudge) in enumerate(turns):
            calls = [
                ToolCall(f"{turn}.{n}", "read_file", {"path": r}) for n, r in enumerate(results)
            ]
            messages.append(Reply(said, tuple(calls)))
            messages += [ToolResult(each.id, each.arguments["path"]) for each in calls]
            if nudge is not None or not calls:
                messages.append(UserMessage(nudge or ""))
        chat.conversation = Conversation("step", system, messages)
        assert chat.ask("Done.").text == "Done."
        assert len(chat.sent.tool_results) == sum(len(results) for _, results, _ in turns)

    check()


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("anthropic", {"max_tokens": 99, "output_config": {"effort": "low"}}),
        ("openai", {"max_output_tokens": 99, "reasoning": {"effort": "low"}, "store": False}),
        ("openrouter", {"max_tokens": 99, "reasoning": {"effort": "low"}}),
        ("local", {"reasoning_effort": "low", "stream_options": {"include_usage": True}}),
    ],
)
def test_settings_take_each_protocols_names(talk, kind, expected):
    chat = talk(kind, max_tokens=99, effort="low")
    chat.ask("Done.")
    assert {key: chat.sent.body[key] for key in expected} == expected


def test_options_are_passed_through_and_null_removes_a_field(talk):
    options = {"top_p": Spelled("0.50"), "reasoning": {"summary": "auto"}, "include": None}
    chat = talk("openai", effort="low", options=options)
    chat.ask("Done.")
    assert chat.sent.body["top_p"] == 0.5
    assert chat.sent.body["reasoning"] == {"effort": "low", "summary": "auto"}
    assert "include" not in chat.sent.body


def test_calls_run_at_once_and_reuse_their_connections(talk, server, kind):
    chat, together = talk(kind), threading.Barrier(10)

    def echo(request):
        together.wait(60)
        return request.last

    async def wave():
        asked = [Conversation("step", "", [UserMessage(str(n))]) for n in range(10)]
        return [reply.text for reply in await asyncio.gather(*map(chat.provider.complete, asked))]

    server.respond = echo
    for _ in range(3):
        assert chat.loop.run_until_complete(wave()) == [str(n) for n in range(10)]
    assert len({request.connection for request in server.requests}) == 10
