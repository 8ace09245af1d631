"""Many worktrees at once: their order, `rework` and `verify`."""

import os
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from support.repos import worktrees_left

from saage.files import remove
from saage.workspace.merge import Landing, apply, merge
from saage.workspace.run_repository import Repository
from saage.workspace.walk import files_under


def test_items_run_at_once_and_merge_in_their_order(project, tmp_path):
    # Each item waits for the next, so they finish last to first.
    project.flow(f"""
        workflow:
          - id: each
            type: for_each
            over: [0, 1, 2]
            worktree: {{rework: 1}}
            body:
              id: edit
              type: command
              timeout: 60
              run: |
                until [ {{{{ item }}}} = 2 -o -e {tmp_path}/{{{{ item + 1 }}}} ]; do sleep 0.01; done
                echo {{{{ item }}}} | tee -a log {tmp_path}/{{{{ item }}}}
        """)
    results = project.run().shared["results"]["each"]
    assert project.lines("log") == ["0", "1", "2"]
    assert [entry["result"]["stdout"] for entry in results] == ["0\n", "1\n", "2\n"]
    edits = {r["path"] for r in project.ledger() if r.get("id") == "edit"}
    assert edits == {f"each[{i}]/edit" for i in range(3)} | {
        f"each[{i}]/rework[1]/edit" for i in (1, 2)
    }


def test_one_at_a_time_each_item_sees_the_last(project):
    project.flow("""
        workflow:
          - {id: each, type: for_each, over: [a, b], worktree: true, max_concurrency: 1,
             body: {id: edit, type: command, run: 'echo {{ item }} >> log'}}
        """)
    project.run()
    assert project.lines("log") == ["a", "b"]


def test_a_conflicting_item_is_redone_by_a_resume(project):
    project.flow("""
        workflow:
          - {id: each, type: for_each, over: [a, b], worktree: true,
             body: {id: edit, type: command, run: 'echo {{ item }} >> log'}}
        """)
    error = project.run(code=1).error
    assert (error["kind"], error["step"], project.lines("log")) == ("conflict", "each[1]", ["a"])
    project.resume()
    assert project.lines("log") == ["a", "b"]


def test_verify_sees_the_merged_result_and_holds_it_back(project):
    project.flow("""
        workflow:
          - id: each
            type: for_each
            over: [a, b, c]
            max_failures: 1
            worktree:
              verify: {id: check, type: command, run: 'touch litter; test ! -e a -o ! -e b'}
            body: {id: edit, type: command, run: 'touch {{ item }}'}
        """)
    results = project.run().shared["results"]["each"]
    assert [entry["status"] for entry in results] == ["ok", "failed", "ok"]
    assert sorted(os.listdir()) == ["a", "c", "flow.yaml"]
    assert not worktrees_left(project)


def test_an_agent_reworks_with_the_reason(project):
    project.flow(
        """
        workflow:
          - id: edit
            type: agent
            prompt: go
            set: {took: 'took (\\w+)'}
            worktree:
              rework: 1
              verify: {id: check, type: command, run: 'echo not good enough; test -e good'}
        """,
        script="""
        replies:
          edit:
            - calls: {write_file: {path: bad, content: x}}
            - took one
            - calls: {write_file: {path: good, content: x}}
            - took two
        """,
    )
    shared = project.run().shared
    assert (shared["took"], shared["results"]["edit"]) == ("two", "took two")
    assert os.path.exists("good") and not os.path.exists("bad")
    tasks = [r["value"]["task"] for r in project.ledger() if r.get("kind") == "opening"]
    assert ["not good enough" in task for task in tasks] == [False, True]


def test_an_edit_during_verify_is_merged_and_verified_again(project):
    project.write("text", "1\n2\n3\n4\n5\n")
    project.flow("""
        workflow:
          - id: edit
            type: command
            run: sed -i s/1/step/ text
            worktree:
              verify: {id: check, type: command, run: 'sed -i s/5/user/ {{ flow_dir }}/text; cat text'}
        """)
    checked = project.run().shared["results"]["check"]["stdout"]
    assert checked == project.read("text") == "step\n2\n3\n4\nuser\n"


def test_branches_behind_a_gate_let_the_run_park(project):
    project.flow("""
        workflow:
          - id: both
            type: parallel
            body:
              - id: each
                type: for_each
                over: [a, b]
                worktree: {verify: {id: ask, type: gate, prompt: land?}}
                body: {id: edit, type: command, run: 'touch {{ item }}'}
              - {id: other, type: command, run: touch c,
                 worktree: {verify: {id: also, type: gate, prompt: land?}}}
        """)
    assert len(project.run(code=3).json["gates"]) == 1
    for code in (3, 3, 0):
        project.saage("approve", "r", code=code)
    assert sorted(os.listdir()) == ["a", "b", "c", "flow.yaml"]


TREES = st.dictionaries(st.sampled_from(["a", "a/b", "a/b/c", "d"]), st.sampled_from("xy"))


def lay_out(top, files):
    for name in os.listdir(top):
        remove(top / name)
    for name, text in sorted(files.items()):
        if not any(folder.is_file() for folder in (top / name).parents):
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(text)
    return contents(top)


def contents(top):
    return {name: (top / name).read_text() for name in files_under(top)}


@settings(max_examples=25)
@given(base=TREES, theirs=TREES, ours=TREES)
def test_a_landing_has_both_sides_changes_and_can_be_repeated(base, theirs, ours):
    with tempfile.TemporaryDirectory() as folder:
        top = Path(folder, "top").resolve()
        top.mkdir()
        repository = Repository(Path(folder), top, {})
        sides = [(lay_out(top, files), repository.snapshot([])) for files in (base, theirs, ours)]
        (base, theirs, ours), (old, new, now) = zip(*sides, strict=True)
        expected, clashes = {}, False
        for name in {*base, *theirs, *ours}:
            changed = {ours.get(name), theirs.get(name)} - {base.get(name)}
            clashes |= len(changed) > 1
            if text := next(iter(changed), base.get(name)):
                expected[name] = text
        clashes |= any(a.startswith(f"{b}/") for a in expected for b in expected)
        merged, conflicts = merge(repository, old, now, new)
        assert bool(conflicts) == clashes
        for _ in range(0 if conflicts else 2):
            plan = Landing(str(top), now, merged, folder, [], folder)
            assert not apply(repository, plan).blocked
            assert contents(top) == expected
