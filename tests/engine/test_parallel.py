import pytest
from support.steps import after, assign, failure, mark, receipts, save, sh, step


def parallel(*body, **keys):
    return step("parallel", "all", body=list(body), **keys)


def test_branches_run_at_once(project):
    save(project, parallel(sh("a", f"touch a; {after('b')}"), sh("b", f"touch b; {after('a')}")))
    assert project.run().shared["step_metrics"]["all"]["status"] == "ok"


def test_max_concurrency_bounds_the_branches(project):
    alone = "mkdir lock && sleep 0.03 && rmdir lock"
    outcome = save(project, parallel(*(sh(i, alone) for i in "abc"), max_concurrency=1)).run()
    assert set(outcome.shared["results"]) >= set("abc")


def test_a_branch_sees_the_writes_of_what_it_needs_and_no_others(project):
    branches = (
        assign("late", z="x + y") | {"needs": ["next"]},
        assign("first", x=1),
        assign("next", y="x + 1") | {"needs": ["first"]},
        step("sequence", "apart", body=[sh("wait", "sleep 0.05"), assign("look", saw="x")]),
    )
    shared = save(project, parallel(*branches, max_concurrency=1), shared={"x": 0}).run().shared
    assert [shared[name] for name in ("x", "y", "z", "saw")] == [1, 2, 3, 0]


def test_a_write_beats_that_of_a_branch_it_needs(project):
    branches = assign("second", x="x + 1") | {"needs": ["first"]}, assign("first", x=1)
    assert save(project, parallel(*branches)).run().shared["x"] == 2


def test_a_failure_skips_its_dependants_and_lets_the_rest_finish(project):
    branches = (
        sh("bad", "touch failing; false"),
        mark("child", needs=["bad"]),
        mark("grandchild", needs=["child"]),
        sh("slow", f"{after('failing')}; sleep 0.05; echo x=1", set={"x": r"\d"}),
        mark("later", needs=["slow"]),
    )
    outcome = save(project, parallel(*branches), mark("next")).run(code=1)
    assert failure(outcome) == ("exit", "all/bad")
    assert (project.lines("trace"), outcome.shared["x"]) == (["later"], 1)
    assert outcome.shared["step_metrics"]["grandchild"]["status"] == "skipped"


@pytest.mark.parametrize("keys", [{"on_failure": "continue"}, {"when": "false"}])
def test_a_tolerated_or_skipped_branch_lets_its_dependants_run(project, keys):
    save(project, parallel(sh("bad", "false", **keys), mark("child", needs=["bad"]))).run()
    assert project.lines("trace") == ["child"]


@pytest.mark.parametrize(("first", "second"), ["ab", "ba"])
@pytest.mark.parametrize("on_failure", ["stop", "continue"])
def test_the_outcome_does_not_depend_on_who_finishes_first(project, first, second, on_failure):
    runs = {first: "touch done; false", second: f"{after('done')}; sleep 0.05; false"}
    branches = (sh(id_, runs[id_], on_failure=on_failure) for id_ in "ab")
    outcome = save(project, parallel(*branches)).run(code=None)
    assert [id_ for id_ in outcome.shared["results"] if id_ != "all"] == ["a", "b"]
    if on_failure == "stop":
        assert failure(outcome) == ("exit", "all/a")
    else:
        assert receipts(outcome) == [("exit", "all/a"), ("exit", "all/b")]


@pytest.mark.parametrize(
    ("branches", "word"),
    [
        ((assign("a", x=1), assign("b", x=2)), "x"),
        ((mark("a", needs=["b"]), mark("b", needs=["a"])), "cycle"),
        ((mark("a", needs=["ghost"]),), "ghost"),
    ],
)
def test_branches_that_cannot_be_ordered_are_refused(project, branches, word):
    assert word in save(project, parallel(*branches)).run(code=2).stderr
