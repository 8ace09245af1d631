"""Prompt caching, usage and prices."""

import genai_prices
import pytest
from support.standin import Events, Say, call
from support.standin_streams import chunk

from saage.runs.messages import Usage


@pytest.mark.parametrize("kind", ["anthropic", "openai", "openrouter"])
def test_forty_turns_are_mostly_cache_reads(talk, kind):
    chat, total = talk(kind), Usage()
    for turn in range(40):
        total += chat.ask(
            Say("Next.", [("read_file", {"path": str(turn)})], thinking="hm" * (turn % 9 == 0))
        ).usage
        chat.answer(f"{turn} " + "x" * 2000)
    assert total.cache_read_tokens >= 0.9 * total.input_tokens


@pytest.mark.parametrize("kind", ["anthropic", "openrouter"])
def test_a_turn_with_many_calls_still_finds_the_cache(talk, kind):
    chat = talk(kind)
    chat.say("x" * 8000)
    first = chat.ask(Say(calls=[("read_file", {})] * 30)).usage
    chat.answer()
    assert (
        chat.ask("Done.").usage.cache_read_tokens == first.input_tokens == first.cache_write_tokens
    )


@pytest.mark.parametrize("kind", ["anthropic", "openrouter"])
def test_agents_that_share_a_skill_share_its_cache(talk, kind):
    for task in "One.", "Two.":
        chat = talk(kind)
        chat.conversation.system = "x" * 8000
        chat.say(task)
        usage = chat.ask("Done.").usage
    assert usage.cache_read_tokens > 2000


def test_other_models_are_sent_no_cache_marks(talk):
    chat = talk("openrouter", model="qwen/qwen3")
    chat.ask("Done.")
    assert [message["content"] for message in chat.sent.messages] == ["Be brief.", "Go."]


@pytest.mark.parametrize("kind", ["anthropic", "openai", "openrouter"])
def test_cached_tokens_are_counted_once_and_priced_as_listed(talk, kind):
    chat = talk(kind)
    chat.say("x" * 8000)
    first = chat.ask(call("read_file")).usage
    chat.answer()
    usage = chat.ask("Done.").usage
    assert 2000 < usage.cache_read_tokens <= first.input_tokens < usage.input_tokens < 2400
    counts = {name: getattr(usage, name) for name in usage.__struct_fields__ if name != "cost_usd"}
    listed = genai_prices.calc_price(
        genai_prices.Usage(**counts), chat.spec.model, provider_id=kind
    )
    assert usage.cost_usd == float(listed.total_price) < first.cost_usd / 2
    assert chat.providers.has_price(chat.spec)
    assert chat.providers.context_window(chat.spec) == listed.model.context_window


def test_a_dearer_tier_costs_more(talk):
    usual, dearer = talk("openai"), talk("openai", options={"service_tier": "priority"})
    reply = Say("Done.", usage=(1000, 100))
    assert dearer.ask(reply).usage.cost_usd > usual.ask(reply).usage.cost_usd


@pytest.mark.parametrize("kind", ["anthropic", "nvidia", "local"])
def test_an_unknown_price_is_unknown_until_it_is_given(talk, kind):
    chat = talk(kind, model="unheard-of")
    assert chat.ask(Say("Done.", usage=(1000, 100))).usage == Usage(1000, 100, cost_usd=None)
    assert not chat.providers.has_price(chat.spec)
    assert chat.providers.context_window(chat.spec) is None
    chat = talk(kind, model="unheard-of", price={"input": 2, "output": 10}, context_window=8000)
    assert chat.ask(Say("Done.", usage=(1000, 100))).usage.cost_usd == pytest.approx(0.003)
    assert chat.providers.has_price(chat.spec)
    assert chat.providers.context_window(chat.spec) == 8000


def test_a_fallback_needs_a_price_too(talk):
    chat = talk("openai", fallback=[{"model": "unheard-of"}])
    assert not chat.providers.has_price(chat.spec)


@pytest.mark.parametrize(("own_key", "cost"), [(False, 0.25), (True, 4.25)])
def test_openrouter_says_what_it_charged(talk, own_key, cost):
    usage = {"prompt_tokens": 9, "cost": 0.25, "is_byok": own_key}
    usage["cost_details"] = {"upstream_inference_cost": 4}
    events = Events([chunk("stop", content="Done."), {"choices": [], "usage": usage}])
    assert talk("openrouter").ask(events).usage.cost_usd == cost


def test_a_server_that_counts_nothing_still_uses_up_a_budget(talk):
    chat = talk("local")
    chat.say("x" * 4000)
    usage = chat.ask(Events([chunk("stop", content="y" * 400)])).usage
    assert 1000 < usage.input_tokens < 1200 and 100 <= usage.output_tokens < 110
