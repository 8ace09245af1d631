"""One resume redoes a branch that had failed before a halt or a timeout cut its step short."""

import pytest
from support.steps import after, agent, failure, mark, save, sh, step

BAD = sh("bad", "echo bad >> trace; test -e fixed")
SLOW = sh("slow", "test -e fixed || sleep 60")
ITEM = sh("work", "echo {{ item }} >> trace; test {{ item }} != a -o -e fixed")


def mended(project):
    project.write("fixed", "")
    project.write("script.yaml", "replies: {a: [Done., Done., Done.]}")
    return project


@pytest.mark.parametrize("is_nested", [False, True])
def test_after_a_timeout(project, is_nested):
    body = [BAD, mark("good"), mark("next", needs=["bad"]), mark("last", needs=["next"]), SLOW]
    graph = step("parallel", "all", body=body)
    outer = step("sequence", "outer", body=graph) if is_nested else graph
    save(project, outer | {"timeout": 1.5})
    assert failure(project.run(code=1)) == ("timeout", outer["id"])
    mended(project).resume()
    assert sorted(project.lines("trace")) == ["bad", "bad", "good", "last", "next"]


def halting(id_="halts"):
    """Once `bad` has run, an agent whose script has no reply for it."""
    return step("sequence", id_, body=[sh("wait", after("trace") + "; sleep 0.2"), agent()])


def test_after_a_halt_inside_a_sub_flow(project):
    steps = step("sequence", "steps", body=[mark("before"), BAD])
    graph = step("parallel", "all", body=[steps, halting()])
    save(project, graph, file="sub/flow.yaml")
    save(project, step("flow", "sub", flow="sub"), replies={})
    assert project.run(code=1).error["kind"] == "provider"
    mended(project).resume()
    assert project.lines("trace") == ["before", "bad", "bad"]


@pytest.mark.parametrize(
    ("allowed", "trace"), [(0, "aab"), (1, "ab"), ("{{ 0 }}", "aab"), ("{{ 1 }}", "ab")]
)
def test_a_failed_item_is_redone_unless_the_fan_out_allows_it(project, allowed, trace):
    keys = {"over": ["a", "b"], "max_concurrency": 2, "max_failures": allowed}
    save(project, step("for_each", "each", body=[ITEM, halting()], **keys), replies={})
    assert project.run(code=1).error["kind"] == "provider"
    mended(project).resume()
    assert "".join(sorted(project.lines("trace"))) == trace


def test_a_failure_that_the_flow_handles_is_not_redone(project):
    graph = step("parallel", "all", body=[BAD, halting()], on_failure="continue")
    assert save(project, graph, replies={}).run(code=1).error["kind"] == "provider"
    mended(project).resume()
    assert project.lines("trace") == ["bad"]


def test_a_failure_that_the_flows_default_tolerates_is_not_redone(project):
    graph = step("parallel", "all", body=[BAD | {"on_failure": "stop"}, halting()])
    save(project, graph, defaults={"on_failure": "continue"}, replies={})
    assert project.run(code=1).error["kind"] == "provider"
    mended(project).resume()
    assert project.lines("trace") == ["bad"]


@pytest.mark.parametrize(("allowed", "runs"), [(0, 2), (1, 1)])
def test_a_failed_branch_of_an_unfinished_item_counts_as_a_failed_item(project, allowed, runs):
    graph = step("parallel", "all", body=[BAD, halting()])
    save(project, step("for_each", "each", over=[1], max_failures=allowed, body=graph), replies={})
    assert project.run(code=1).error["kind"] == "provider"
    mended(project).resume()
    assert project.lines("trace") == ["bad"] * runs


def test_after_a_halt_in_finally(project):
    graph = step("parallel", "all", body=[BAD, sh("good", "echo good >> others")])
    save(project, graph, replies={}, **{"finally": [agent()]})
    assert project.run(code=1).error["kind"] == "provider"
    mended(project).resume()
    assert (project.lines("trace"), project.lines("others")) == (["bad", "bad"], ["good"])
