"""Ollama cuts a conversation without a word. test_real_servers.py has the same from a real one."""

import pytest
from support.standin import Events, Fail, Say, StandIn, call

from saage.providers.base import ContextOverflow

LENGTH = 1000


class Ollama(StandIn):
    """It counts a token for each character, as real tokenizers do for digits."""

    cuts_to = LENGTH

    def load(self, length):
        models = {"other:latest": 10, "qwen3:latest": length}
        listed = [{"name": name, "context_length": each} for name, each in models.items()]
        self.pages["/api/ps"], self.length = {"models": listed}, length

    def _answer(self, request):
        system, *texts = (message["content"] for message in request.messages)
        while len(texts) > 1 and len(system + "".join(texts)) > self.length:
            del texts[0]
        prompt = system + "".join(texts)
        if request.body.get("_debug_render_only"):
            self.requests.append(request)
            return Fail(200, body={"_debug_info": {"rendered_template": prompt}})
        say = self._queue[0]
        say.usage = (len(prompt) if len(prompt) <= self.length else self.cuts_to, len(say.text))
        first, *rest = super()._answer(request).events
        return Events([first | {"system_fingerprint": "fp_ollama"}, *rest])


@pytest.fixture
def server():
    with Ollama() as server:
        server.load(LENGTH)
        yield server


@pytest.mark.parametrize("cuts_to", [LENGTH, LENGTH // 2 + 2])  # which depends on its version
def test_a_prompt_that_is_a_little_too_long(talk, server, cuts_to):
    chat, server.cuts_to = talk("local"), cuts_to
    chat.conversation.system = "1" * LENGTH
    with pytest.raises(ContextOverflow, match="1,000 tokens"):
        chat.ask(Say("Sure."))
    assert "OLLAMA_CONTEXT_LENGTH" in chat.warnings[0]


def test_a_reply_that_pushes_out_the_prompt(talk):
    with pytest.raises(ContextOverflow):
        talk("local").ask(Say("1" * LENGTH))


@pytest.mark.parametrize("result", ["1" * 300, "Go." * 100])
def test_a_dropped_message_is_noticed_though_the_rest_leaves_room(talk, result):
    chat = talk("local")
    chat.say("1" * 800)
    chat.ask(call("read_file"))
    chat.answer(result)
    with pytest.raises(ContextOverflow):
        chat.ask(Say("Sure."))


@pytest.mark.parametrize(("size", "requests"), [(300, 1), (900, 2)])
def test_what_fits_is_answered_and_is_checked_only_if_in_doubt(talk, server, size, requests):
    chat = talk("local")
    chat.say("1" * size)
    chat.say("And?")
    assert chat.ask(Say("Sure.")).text == "Sure."
    assert (len(server.requests), chat.warnings) == (requests, [])


def test_its_context_length_is_the_context_window(talk, server):
    chat, stated = talk("local"), talk("local", context_window=500)
    for length in (LENGTH, 2 * LENGTH):
        server.load(length)
        chat.ask(Say("Sure."))
        assert chat.providers.context_window(chat.spec) == length
    server.pages["/api/ps"] = {"models": []}  # another model has taken its place
    chat.ask(Say("Sure."))
    assert chat.providers.context_window(chat.spec) == 2 * LENGTH
    server.load(LENGTH)
    stated.ask(Say("Sure."))
    assert stated.providers.context_window(stated.spec) == 500


def test_a_gateway_before_it_is_asked_once_and_without_the_key(talk, server, monkeypatch):
    monkeypatch.setenv("GATEWAY_KEY", "made-up-key")
    server.pages.clear()
    chat = talk("local", api_key_env="GATEWAY_KEY", headers={"x-team": "made-up-team"})
    assert [chat.ask(Say("Sure.")).text for _ in range(2)] == ["Sure."] * 2
    assert len(server.gets) == 1 and "made-up" not in server.gets[0]


def test_other_servers_are_asked_nothing_more(talk):
    with StandIn(lambda request: "Sure.") as other:
        assert talk("local", base_url=other.url()).ask().text == "Sure."
    assert (len(other.requests), other.gets) == (1, [])
