"""Calls at once under a budget."""

import asyncio
import random
import threading
import time
from collections import Counter

import pytest
from support.standin import Say
from support.steps import agent, failure, gate, save, step

import saage
from saage import Reply, ToolCall, Usage


class Metered:
    """A provider whose calls cost what `cost` says, in dollars and in thousands of tokens."""

    def __init__(self, cost, delay=lambda dollars: 0.01, turns=1):
        self.cost, self.delay, self.turns = cost, delay, turns
        self.calls, self.in_flight, self.widest = [], 0, 0

    async def complete(self, conversation):
        dollars = self.cost(conversation)
        self.calls.append((conversation.step, dollars))
        self.in_flight += 1
        self.widest = max(self.widest, self.in_flight)
        await asyncio.sleep(self.delay(dollars))
        self.in_flight -= 1
        is_last = len(conversation.messages) >= 2 * self.turns - 1
        calls = () if is_last else (ToolCall("c", "list_files"),)
        return Reply("Done.", calls, usage=Usage(round(dollars * 1000), cost_usd=dollars))


def fan_out(id_="each", items=100, width=100, body=None, **keys):
    over = f"range({items})"
    return step("for_each", id_, over=over, body=body or agent(), max_concurrency=width, **keys)


def run(provider, *steps, **budget):
    return saage.run_flow({"workflow": list(steps)}, provider=provider, budget=budget, run_id="r")


@pytest.mark.parametrize("seed", range(40))
def test_a_run_ends_within_a_fifth_of_its_budget_or_one_call_over(project, seed):
    dice = random.Random(seed)
    scales = {name: 10 ** dice.uniform(-2, 0.3) for name in "abc"}
    has_answered = set()

    def cost(conversation):
        name = conversation.step[-1]
        # Two calls follow a cheap first reply, so each must cost under half of the budget.
        is_odd_first = name not in has_answered and scales[name] < 0.33 and dice.random() < 0.5
        has_answered.add(name)
        turn = 1 + len(conversation.messages) / 10
        return round(scales[name] * (0.01 if is_odd_first else dice.uniform(0.5, 1) * turn), 3)

    provider = Metered(cost, lambda dollars: dollars / 200, turns=dice.randint(1, 3))
    steps = [
        fan_out(f"each_{name}", dice.choice([3, 60]), dice.choice([2, 20, 60]), agent(name))
        for name in scales
    ]
    if dice.random() < 0.5:
        steps = [step("parallel", "all", body=steps)]
    result = run(provider, *steps, **dice.choice([{"usd": 1}, {"tokens": 1000}]))
    costs = [dollars for _, dollars in provider.calls]
    assert sum(costs) <= max(1.2, 1 + max(costs))
    assert result.status == "completed" or (result.error.kind == "budget" and sum(costs) > 0.999)


def test_quick_cheap_replies_do_not_speak_for_slow_dear_ones(project):
    provider = Metered(lambda c: 0.5 if int(c.step[5:-3]) % 2 else 0.001, lambda cost: cost / 5)
    assert run(provider, fan_out(), usd=1).usage.cost_usd < 1.5


def test_a_longer_request_reserves_more(project):
    provider = Metered(lambda conversation: len(conversation.messages[0].text) / 3000)
    body = agent(prompt="{{ 'x' * (3 if item < 5 else 300) }}")
    assert run(provider, fan_out(body=body), usd=1).usage.cost_usd < 1.2


@pytest.mark.parametrize("seed", range(8))
def test_a_few_cheap_first_replies_do_not_open_the_full_width(project, seed):
    dice = random.Random(seed)
    provider = Metered(lambda _: 0.2 if dice.random() < 0.3 else 0.002)
    assert run(provider, fan_out(), usd=1).usage.cost_usd < 1.5  # of $6 in all


@pytest.mark.parametrize(("items", "usd"), [(103, 200), (250, 10)])
def test_far_from_its_budget_a_fan_out_keeps_its_width(project, items, usd):
    provider = Metered(lambda _: 0.01, lambda _: 0.05)
    body = agent(tools=[])  # with no base prompt, it sends no more than the provider counts
    assert run(provider, fan_out(items=items, body=body), usd=usd).status == "completed"
    assert provider.widest == 100


def test_a_resume_remembers_what_calls_cost(project):
    assert run(Metered(lambda _: 0.1), fan_out(items=30), usd=1).error.kind == "budget"
    provider = Metered(lambda _: 0.1, lambda _: 0.05)
    assert saage.resume_run("r", provider=provider, budget={"usd": 100}).status == "completed"
    assert provider.widest == len(provider.calls) >= 19


def test_a_sub_flow_keeps_its_own_budget(project):
    save(project, fan_out(), file="child.yaml", budget={"usd": 1})
    provider = Metered(lambda _: 0.3)
    flow = {"workflow": [step("flow", "sub", flow="child.yaml")], "budget": {"usd": 1000}}
    assert saage.run_flow(flow, provider=provider).error.kind == "budget"
    assert len(provider.calls) == 4


def test_waiting_is_not_counted_in_a_timeout_nor_after_a_resume(project):
    body = step("sequence", "item", body=[agent(timeout=0.6)], timeout=0.6)
    provider = Metered(lambda _: 0.25, lambda _: 0.2)
    assert run(provider, fan_out(items=6, body=body), usd=1).error.kind == "budget"
    assert saage.resume_run("r", provider=provider, budget={"usd": 2}).status == "completed"


def test_the_timeout_of_a_fan_out_ends_those_that_wait(project):
    provider = Metered(lambda conversation: 0.1, lambda _: 0 if len(provider.calls) > 1 else 30)
    steps = fan_out(timeout=2, on_failure="continue"), agent("after")
    assert [f.kind for f in run(provider, *steps, usd=1).tolerated] == ["timeout"]
    assert [path for path, _ in provider.calls] == ["each[0]/a", "after"]


def test_a_run_parks_at_a_gate_only_once_the_waiting_calls_are_made(project):
    provider = Metered(lambda _: 0.1, lambda _: 0.04)
    both = step("parallel", "both", body=[gate(), fan_out(items=5)])
    assert run(provider, both, usd=1).status == "waiting"
    assert len(provider.calls) == 5


def test_a_cancel_ends_those_that_wait(project):
    provider = Metered(lambda _: 0.1, lambda _: 30)

    async def cancel():
        flow = {"workflow": [fan_out()], "budget": {"usd": 1}}
        running = asyncio.create_task(saage.run_flow_async(flow, provider=provider, run_id="r"))
        while not provider.calls:
            await asyncio.sleep(0.01)
        await saage.cancel_run_async("r")
        return await running

    assert asyncio.run(cancel()).status == "cancelled"
    assert len(provider.calls) == 1


def test_first_calls_go_at_once_if_even_their_worst_case_fits(project, model):
    meeting = threading.Barrier(2, timeout=20)
    model.respond = lambda request: f"Came {meeting.wait()}."
    limits = {"context_window": 1000, "max_tokens": 100}
    both = step("parallel", "both", body=[agent("a"), agent("b")])
    save(project, both, provider=limits, budget={"usd": 3}).run()


def test_sub_agents_are_held_back_too(project, model):
    def respond(request):
        if "delegate" in request.tools:
            return Say(calls=[("delegate", {"agent": "helper", "task": "Go."})], usage=(100, 50))
        time.sleep(0.02)
        return Say("Done.", usage=(100, 50))

    model.respond = respond
    project.write("helper/skill.md", "---\ndescription: Helps.\n---\nHelp.")
    each = fan_out(items=4, width=4, body=agent(agents=["helper"]))
    outcome = save(project, each, budget={"usd": 0.9}).run(code=1)
    assert failure(outcome)[0] == "budget"
    assert Counter("delegate" in request.tools for request in model.requests) == {True: 4, False: 1}
