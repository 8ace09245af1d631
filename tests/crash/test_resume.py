"""Resuming a run that failed, changed, or is to be redone from a step."""

import pytest

THREE = """
shared: {name: default}
workflow:
  - {id: one, type: command, run: "echo one {{ name }} >> marks"}
  - {id: two, type: command, run: "echo two {{ name }} >> marks; test -e fixed"}
  - {id: three, type: command, run: "echo three {{ name }} >> marks"}
"""


def test_the_failed_step_runs_again_with_the_same_knobs(project):
    project.flow(THREE).run("--set", "name=x", code=1)
    project.write("fixed", "")
    assert project.saage("resume", "--json", code=0).json["status"] == "completed"
    assert project.lines("marks") == ["one x", "two x", "two x", "three x"]


def test_a_completed_run_is_left_as_it_is(project):
    project.flow(THREE).write("fixed", "")
    first, ledger = project.run().json, project.ledger()
    assert project.resume().json == first
    assert project.ledger() == ledger
    assert "already exists" in project.run(code=2).stderr


def test_runs_are_found_by_prefix_and_listed_newest_first(project):
    project.flow(THREE)
    for run_id in ("alpha", "alps", "beta"):
        project.saage("run", ".", "--run-id", run_id, code=1)
    runs = project.saage("runs", "--json").json
    assert [(r["run_id"], r["status"], r["position"], r["flow"]) for r in runs] == [
        (run_id, "failed", "two", "project") for run_id in ("beta", "alps", "alpha")
    ]
    assert "matches 2 runs" in project.saage("resume", "alp", code=2).stderr
    assert "no run" in project.saage("resume", "../x", code=2).stderr
    assert project.saage("resume", "alph", "--json", code=1).json["run_id"] == "alpha"


def test_an_exhausted_loop_gets_a_fresh_allowance_and_its_last_feedback(project):
    project.flow(
        """
        workflow:
          - id: fix
            type: retry_loop
            max_iterations: 2
            action: {id: work, type: agent, prompt: go}
            check: {id: test, type: command, run: "echo try {{ iteration }}; test {{ iteration }} = 4"}
        """,
        "replies: {work: [a, b, c, d]}",
    )
    assert project.run(code=1).error["kind"] == "exhausted"
    assert project.resume().shared["results"]["work"] == "d"
    tasks = [r["value"]["task"] for r in project.ledger() if r.get("kind") == "opening"]
    assert len(tasks) == 4
    assert "try 2" in tasks[2]


@pytest.mark.parametrize(("first", "kind"), [("running", "timeout"), ("failed", "job_failed")])
def test_a_poll_goes_on_without_submitting_again(project, first, kind):
    project.flow("""
        workflow:
          - {id: submit, type: command, run: echo submit >> marks}
          - id: wait
            type: polling_loop
            interval_seconds: 0.05
            max_wait_seconds: 1
            poll: {id: look, type: command, run: cat state}
    """)
    project.write("state", f"ACTION: {first}")
    assert project.run(code=1).error["kind"] == kind
    project.write("state", "ACTION: complete")
    project.resume()
    assert project.lines("marks") == ["submit"]


def test_a_timed_out_sequence_keeps_its_finished_steps(project):
    project.flow("""
        workflow:
          - id: all
            type: sequence
            timeout: 1
            body:
              - {id: one, type: command, run: echo one >> marks}
              - {id: two, type: command, run: test -e fixed || sleep 60}
    """)
    assert project.run(code=1).error == {
        "kind": "timeout",
        "step": "all",
        "message": "it ran past its timeout of 1 s",
    }
    project.write("fixed", "")
    project.resume()
    assert project.lines("marks") == ["one"]


FAN_OUT = """
workflow:
  - id: each
    type: for_each
    over: {items}
    body:
      - {{id: begin, type: command, run: "echo begin {{{{ item }}}} >> marks"}}
      - {{id: end, type: command, run: "test {{{{ item }}}} != b -o -e fixed && echo {{{{ item }}}}"}}
"""


def test_a_fan_out_redoes_only_failed_and_unstarted_items(project):
    project.flow(FAN_OUT.format(items="[a, b, c]")).run(code=1)
    project.write("fixed", "")
    results = project.resume().shared["results"]["each"]
    assert [entry["result"]["stdout"] for entry in results] == ["a\n", "b\n", "c\n"]
    assert project.lines("marks") == ["begin a", "begin b", "begin c"]


def test_after_force_a_result_stays_only_with_its_item(project):
    project.flow(FAN_OUT.format(items="[a, x, b]")).run(code=1)
    project.flow(FAN_OUT.format(items="[a, y]"))
    results = project.resume("--force").shared["results"]["each"]
    assert [entry["result"]["stdout"] for entry in results] == ["a\n", "y\n"]
    assert project.lines("marks") == ["begin a", "begin x", "begin b", "begin y"]


GRAPH = """
workflow:
  - id: graph
    type: parallel
    max_concurrency: 1
    body:
      - {id: a, type: command, run: echo a >> marks; test -e fixed}
      - {id: b, type: command, run: echo b >> marks}
      - {id: c, type: command, run: echo c >> marks, needs: [a]}
      - {id: d, type: command, run: echo d >> marks, needs: [c]}
  - {id: last, type: command, run: echo last >> marks}
"""


def test_a_failed_branch_runs_again_with_those_that_it_blocked(project):
    project.flow(GRAPH).run(code=1)
    project.write("fixed", "")
    project.resume()
    assert project.lines("marks") == ["a", "b", "a", "c", "d", "last"]


def test_from_redoes_dependants_but_not_other_branches(project):
    project.flow(GRAPH).write("fixed", "")
    project.run()
    project.resume("--from", "a")
    assert project.lines("marks")[5:] == ["a", "c", "d", "last"]


@pytest.mark.parametrize(
    ("step", "redone"),
    [("say", ["b3"]), ("loop[2]/say", ["b2", "a3", "b3"]), ("loop[3]", ["a3", "b3"])],
)
def test_from_takes_an_id_or_a_path(project, step, redone):
    project.flow(
        """
        shared: {total: 0}
        workflow:
          - id: loop
            type: counting_loop
            max_iterations: 3
            body:
              - {id: add, type: command, run: "echo a{{ iteration }} >> marks"}
              - {id: sum, type: assign, values: {total: total + 1}}
              - {id: say, type: command, run: "echo b{{ iteration }} >> marks"}
          - {id: tell, type: agent, prompt: go}
        """,
        "replies: {tell: [first, second]}",
    )
    project.run()
    shared = project.resume("--from", step, "--keep-files").shared
    assert project.lines("marks")[6:] == redone
    assert (shared["total"], shared["results"]["tell"]) == (3, "first")
    assert "did you mean 'say'" in project.resume("--from", "sai", code=2).stderr


def test_a_changed_definition_is_refused_unless_forced(project):
    project.flow(THREE).run(code=1)
    project.write("notes.txt", "other files may change")
    project.resume(code=1)
    project.flow(THREE.replace("; test -e fixed", "").replace("echo one", "echo uno"))
    ledger = project.ledger()
    refusal = project.resume(code=2).stderr
    assert "flow.yaml" in refusal
    assert "--force" in refusal
    assert project.ledger() == ledger
    assert "test -e fixed" in (project.run_folder() / "definition/flow.yaml").read_text()
    project.resume("--force")
    assert [line.split()[0] for line in project.lines("marks")] == ["one", *["two"] * 3, "three"]


def test_a_changed_skill_restarts_a_half_finished_conversation(project):
    project.write("writer/skill.md", "---\ndescription: write\n---\nBe brief.")
    call = "{calls: [{append_file: {path: marks, content: x}}]}"
    project.flow("workflow: [{id: w, type: agent, skill: writer}]", f"replies: {{w: [{call}]}}")
    assert project.run(code=1).error["kind"] == "provider"
    project.write("writer/skill.md", "---\ndescription: write\n---\nBe thorough.")
    project.write("script.yaml", "replies: {w: [Done.]}")
    assert "skill.md" in project.resume(code=2).stderr
    project.resume("--force")
    systems = [r["value"]["system"] for r in project.ledger() if r.get("kind") == "opening"]
    assert systems == ["Be brief.", "Be thorough."]


def test_after_force_a_record_is_not_reused_for_another_type_of_step(project):
    project.flow(THREE).run(code=1)
    project.flow("workflow: [{id: one, type: assign, values: {x: 5}}]")
    assert project.resume("--force").shared["x"] == 5


def test_prune_keeps_what_can_be_resumed(project):
    project.flow(THREE).saage("run", ".", "--run-id", "broken", code=1)
    project.write("fixed", "")
    project.run()

    def left(*args):
        project.saage("prune", *args, code=0)
        return [run["run_id"] for run in project.saage("runs", "--json").json]

    assert left() == left("--older-than", "0", "--dry-run") == ["r", "broken"]
    assert left("--older-than", "0") == ["broken"]
    assert not project.run_folder().exists()
    assert left("--older-than", "0", "--unfinished") == []
