import pytest
from support.steps import after, assign, failure, mark, receipts, save, sh, step


def each(over, body, **keys):
    return step("for_each", "each", over=over, body=body, **keys)


def column(outcome, key):
    return [row[key] for row in outcome.shared["results"]["each"]]


def test_each_item_has_a_private_store(project):
    body = [
        assign("add", n="n + word | length"),
        sh("say", "printf %s {{ index }}{{ word }}{{ n }}"),
    ]
    shared = (
        save(project, each("words", body, as_="word"), shared={"words": ["a", "bb"], "n": 1})
        .run()
        .shared
    )
    assert shared["results"]["each"] == [
        {
            "item": item,
            "status": "ok",
            "result": {"exit": 0, "stdout": out, "stderr": ""},
            "error": None,
        }
        for item, out in (("a", "0a2"), ("bb", "1bb3"))
    ]
    assert shared["n"] == 1
    assert not {"word", "index"} & shared.keys()


def test_results_are_in_item_order_whoever_finishes_first(project):
    run = after("{{ item + 1 }}") + "; touch {{ item }}; printf {{ item }}"
    project.write("4", "")
    outcome = save(project, each([1, 2, 3], sh("c", run), max_concurrency=3)).run()
    assert [result["stdout"] for result in column(outcome, "result")] == ["1", "2", "3"]


def test_items_run_one_at_a_time_by_default(project):
    save(project, each("range(3)", sh("c", "mkdir lock && sleep 0.02 && rmdir lock")))
    assert column(project.run(), "status") == ["ok"] * 3


def test_no_items_is_success(project):
    assert save(project, each("[]", mark("c"))).run().shared["results"]["each"] == []


@pytest.mark.parametrize("over", ["'abc'", "7", "none", "results.ghost", "[0] * 1000001"])
def test_what_is_no_list_or_too_long_fails_at_once(project, over):
    save(project, mark("ghost", when="false"), each(over, mark("c")))
    assert failure(project.run(code=1)) == ("expression", "each")
    assert not project.lines("trace")


FLAKY = sh("c", "echo {{ item }} >> trace; exit {{ item }}")


def test_a_tolerated_item_leaves_a_receipt(project):
    outcome = save(project, each([0, 5, 0], FLAKY, max_failures=1)).run()
    assert column(outcome, "status") == ["ok", "failed", "ok"]
    assert column(outcome, "error")[1]["kind"] == "exit"
    assert receipts(outcome) == [("exit", "each[1]/c")]


@pytest.mark.parametrize(("allowed", "started"), [(0, "01"), (1, "0102")])
def test_past_max_failures_nothing_new_starts(project, allowed, started):
    loop = each([0, 1, 0, 2, 0], FLAKY, max_failures=allowed, on_failure="stop")
    outcome = save(project, loop, defaults={"on_failure": "continue"}).run(code=1)
    assert "".join(project.lines("trace")) == started
    assert (outcome.error["kind"], column(outcome, "status")[-1]) == ("exit", "skipped")


def test_keep_going_starts_more_items_but_tolerates_no_failure(project):
    body = sh("c", "echo {{ item }} >> trace; test -e {{ item }}")
    project.write("b", "")
    error = save(project, each(list("abcd"), body, keep_going=1)).run(code=1).error
    assert "(2 of 4 items failed: a, c; 1 did not start)" in error["message"]
    for name in "acd":
        project.write(name, "")
    assert receipts(project.resume()) == []
    assert "".join(project.lines("trace")) == "abcacd"


def test_an_item_that_skips_its_last_step_has_no_result_from_another(project):
    outcome = save(project, each([1, 2], sh("c", "echo hi", when="item == 1"))).run()
    assert column(outcome, "result")[1] is None


def test_items_at_once_use_their_shells_again(project, any_shell):
    body = sh(
        "c", "sleep 0.01 >/dev/null"
    )  # shells have /dev/null open too, but this is no leftover
    save(project, step("for_each", "each", over="range(120)", max_concurrency=4, body=body)).run()
    launches = [record["value"] for record in project.ledger() if record["t"] == "intent"]
    assert len(launches) == 120 and len({launch["pid"] for launch in launches}) < 60
