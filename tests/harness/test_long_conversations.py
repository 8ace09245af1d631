import json

import pytest
from support.standin import Say, call
from support.steps import agent, save


def test_a_long_result_is_cut_to_its_head_and_tail(project, model):
    model.queue(call("run_command", command="echo HEAD; seq 200000; echo TAIL"), "Done.")
    save(project, agent()).run()
    result = model.requests[-1].last
    assert ("HEAD" in result, "TAIL" in result, len(result) < 100_000) == (True, True, True)


@pytest.mark.parametrize("is_window_known", [True, False])
def test_a_conversation_is_compacted_to_fit_the_window(project, model, is_window_known):
    project.write("page.txt", "some words on a line of the page\n" * 150)
    pages = iter(range(1, 15))

    def respond(request):
        if not request.tools:
            return "SO FAR: read some pages."
        page = next(pages, None)
        return call("read_file", path="page.txt", offset=page) if page else "Done."

    model.respond, model.context_window = respond, 12_000
    provider = {"context_window": 12_000} if is_window_known else {}
    outcome = save(project, agent(prompt="The task.", tools=["read_file"]), provider=provider).run()
    assert outcome.shared["results"]["a"] == "Done."
    opening = model.requests[-1].prompts[0]
    assert ("The task." in opening, "SO FAR" in opening) == (True, True)
    largest = max(len(json.dumps(request.body)) // 4 for request in model.requests)
    assert (largest <= 12_000) is is_window_known


def test_a_task_that_can_never_fit_fails(project, model):
    model.context_window = 100
    assert save(project, agent(prompt="word " * 1000)).run(code=1).json["status"] == "failed"
    assert len(model.requests) < 10


@pytest.mark.parametrize(
    ("provider", "name"),
    [
        ("anthropic", "claude-opus-4-8"),
        ("openai", "gpt-5.5"),
        ("openrouter", "anthropic/claude-opus-4.8"),
    ],
)
def test_forty_turns_are_mostly_cache_reads(project, model, monkeypatch, provider, name):
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", "made-up-key")
    project.write("page.txt", "some words on a line of the page\n" * 60)
    model.queue(*(call("read_file", path="page.txt", offset=n) for n in range(1, 40)), "Done.")
    flags = "--provider", provider, "--model", name, "--base-url", model.url(provider)
    usage = save(project, agent(max_steps=40)).run(*flags).json["usage"]
    assert usage["cache_read_tokens"] >= 0.9 * usage["input_tokens"] > 0


@pytest.mark.parametrize("summary", [Say("I cannot help with that.", stop="refused"), Say("")])
def test_a_refused_or_empty_summary_does_not_lose_the_work(project, model, summary):
    model.queue(Say(calls=[("append_file", {"path": "sent", "content": "x"})], usage=(9000, 10)))
    model.respond = lambda request: "Done." if request.tools else summary
    save(project, agent(), provider={"context_window": 10_000}).run()
    assert "append_file" in model.requests[-1].prompts[0]
