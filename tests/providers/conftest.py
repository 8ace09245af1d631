import asyncio

import msgspec
import pytest
from support.standin import StandIn

from saage.config import Config, Credentials, ProviderSpec
from saage.providers.base import Conversation, ToolSchema
from saage.providers.pool import Providers
from saage.runs.messages import Message, ToolResult, UserMessage

MODELS = {
    "anthropic": "claude-opus-4-8",
    "openai": "gpt-5.5",
    "openrouter": "anthropic/claude-opus-4.8",
    "nvidia": "meta/llama-3.3-70b-instruct",
    "local": "qwen3",
}
PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = (ToolSchema("read_file", "Read a file.", PATH), ToolSchema("list_files", "List.", PATH))


class Talk:
    """One conversation with the stand-in, kept as the tool loop keeps it."""

    def __init__(self, loop, server, kind, tools=TOOLS, schema=None, **settings):
        self.loop, self.server, self.warnings = loop, server, []
        flags = {
            "type": kind,
            "model": MODELS[kind],
            "base_url": server.url(kind),
            "retry": {"max_attempts": 3, "base_delay": 0.001},
        }
        flags = msgspec.convert(flags | settings, ProviderSpec)
        self.providers = Providers(flags, Config(), Credentials, self.warnings.append)
        self.spec = self.providers.choose(None, None, None)
        self.provider = self.providers.get(self.spec)
        self.conversation = Conversation("step", "Be brief.", [UserMessage("Go.")], tools, schema)

    def ask(self, *replies):
        self.server.queue(*replies)
        reply = self.loop.run_until_complete(self.provider.complete(self.conversation))
        stored = msgspec.json.decode(msgspec.json.encode(reply), type=Message)
        assert stored == reply
        self.conversation.messages.append(stored)
        return stored

    def answer(self, text="contents", is_error=False):
        """Give the last reply's calls their results."""
        calls = self.conversation.messages[-1].calls
        self.conversation.messages.extend(ToolResult(call.id, text, is_error) for call in calls)

    def say(self, text):
        self.conversation.messages.append(UserMessage(text))

    @property
    def sent(self):
        return self.server.requests[-1]


@pytest.fixture
def server():
    with StandIn() as server:
        yield server


@pytest.fixture
def talk(server, monkeypatch):
    """Starts a conversation with a provider of the given type."""
    for kind in ("anthropic", "openai", "openrouter", "nvidia"):
        monkeypatch.setenv(f"{kind.upper()}_API_KEY", f"made-up-{kind}-key")
    loop, talks = asyncio.new_event_loop(), []

    def start(kind, **settings):
        talks.append(Talk(loop, server, kind, **settings))
        return talks[-1]

    yield start
    for each in talks:
        loop.run_until_complete(each.providers.aclose())
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


@pytest.fixture(params=["anthropic", "openai", "openrouter", "local"])
def kind(request):
    """Each wire protocol, and both of the forms that Chat Completions takes."""
    return request.param
