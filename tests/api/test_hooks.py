"""The caller's own event callback, tools and provider."""

import pytest
from support.steps import agent, mark

import saage
from saage import Reply, ToolCall, Usage
from saage.errors import Halt


class Model:
    def __init__(self, *replies):
        self.replies = list(replies)

    async def complete(self, conversation):
        self.conversation = conversation
        reply = self.replies.pop(0)
        if isinstance(reply, Exception):
            raise reply
        return reply

    @property
    def results(self):
        return [m.text for m in self.conversation.messages if hasattr(m, "call_id")]


def calling(*calls):
    return Reply(calls=tuple(ToolCall(f"c{n}", *call) for n, call in enumerate(calls)))


def test_the_callback_gets_the_ledgers_records_in_order(project):
    events = []
    saage.run_flow({"workflow": [mark("x"), mark("y")]}, on_event=events.append)
    steps = [
        (type(e).__name__, e.path) for e in events if type(e).__name__.startswith("Step") and e.path
    ]
    assert steps == [(name, path) for path in "xy" for name in ("StepStarted", "StepFinished")]


def test_own_tools_and_provider(project):
    def price(item: str, count: int = 1) -> dict:
        """What an item costs."""
        return {"total": {"tea": 3}[item] * count}

    async def shout(text: str) -> str:
        return text.upper()

    calls = ("price", {"item": "tea", "count": 2}), ("shout", {"text": "hi"})
    mistakes = ("price", {"item": "gold"}), ("price", {"item": "tea", "count": "few"})
    model = Model(calling(*calls, *mistakes), Reply("Done.", usage=Usage(7, 3, cost_usd=0.5)))
    flow = {"workflow": [agent(tools=["price", "shout"])]}
    result = saage.run_flow(flow, tools=[price, shout], provider=model)
    assert (result.shared["results"]["a"], result.usage.tokens, result.usage.cost_usd) == (
        "Done.",
        10,
        0.5,
    )
    offered = model.conversation.tools[0]
    assert (offered.description, offered.parameters["required"]) == (
        "What an item costs.",
        ["item"],
    )
    assert model.results[:2] == ['{"total":6}', "HI"]
    assert all(text.startswith("ERROR:") for text in model.results[2:])


def test_an_error_in_an_own_provider_reaches_the_caller_and_loses_nothing(project):
    sent = []

    def send(text: str) -> str:
        sent.append(text)
        return "sent"

    model = Model(calling(("send", {"text": "hi"})), ConnectionError("line down"), Reply("Done."))
    options = {"tools": [send], "provider": model}
    with pytest.raises(ConnectionError):
        saage.run_flow({"workflow": [agent(tools=["send"])]}, run_id="r", **options)
    assert saage.get_run("r").status == "interrupted"
    with pytest.raises(saage.UsageError):
        saage.resume_run("r")
    assert (saage.resume_run("r", **options).status, sent) == ("completed", ["hi"])


def test_an_own_provider_can_halt_the_run(project):
    class Down:
        async def complete(self, conversation):
            raise Halt("provider", "line down")

    result = saage.run_flow({"workflow": [agent(on_failure="continue")]}, provider=Down())
    assert (result.status, result.error.kind, result.error.step) == ("failed", "provider", "a")


def test_own_tools_join_the_default_ones_and_a_broken_callback_stops_nothing(project, caplog):
    def ping() -> str:
        return "pong"

    model, flow = Model(Reply("Done.")), {"workflow": [agent()]}
    result = saage.run_flow(flow, tools=[ping], provider=model, on_event=lambda record: 1 / 0)
    assert {"ping", "read_file"} <= {tool.name for tool in model.conversation.tools}
    assert (result.status, len(caplog.records)) == ("completed", 1)
