"""A step may have any id, even a word that the engine uses in its own paths."""

import pytest
from support.repos import run_until_killed
from support.steps import gate, save, sh, step


def fan_out(id_):
    """Its items have the paths `id[0]`, `id[1]` and `id[2]`."""
    note = sh(f"{id_}_note", "echo {{ item }} >> {{ flow_dir }}/../notes")
    return step("for_each", id_, over=["a", "b", "c"], body=note)


def notes(project):
    return "".join((project.folder.parent / "notes").read_text().split())


def retired(project):
    return [record for record in project.ledger() if record["t"] == "retired"]


def started(project):
    return [record["path"] for record in project.ledger() if record["t"] == "started"]


def test_a_verify_step_may_be_called_merging(project):
    edit = sh("edit", "echo new > f", worktree={"verify": sh("merging", "test -e f")})
    save(project, edit).run()
    assert project.lines("f") == ["new"]


def test_a_gate_in_verify_may_be_called_merging(project):
    save(project, sh("edit", "echo new > f", worktree={"verify": gate("merging")})).run(code=3)
    project.saage("approve", "r", code=0)
    assert project.lines("f") == ["new"]


@pytest.mark.parametrize(("name", "own"), [("confirm", "confirm:1"), ("repeat", "repeat:2")])
def test_a_climb_keeps_its_evaluations_apart_from_a_fan_out(project, name, own):
    score = sh("eval", "echo score=$(cat x)", set={"score": r"score=(\S+)"})
    keys = {"metric": "score", "max_iterations": 1, "repeats": 2}
    evaluate = [fan_out(name), score]
    climb = step("hill_climb", "climb", propose=sh("idea", "echo 6 > x"), evaluate=evaluate, **keys)
    save(project, climb).write("x", "5\n")
    assert project.run().shared["results"]["climb"]["best"] == 6
    assert (notes(project), retired(project)) == ("abc" * 4, [])
    assert any(own in path for path in started(project))


@pytest.mark.parametrize("name", ["rework", "merge", "attempt"])
def test_a_rework_is_kept_apart_from_a_fan_out_in_verify(project, name):
    second_time = "test -e {{ flow_dir }}/../seen || { touch {{ flow_dir }}/../seen; false; }"
    options = {"verify": [fan_out(name), sh("tests", second_time)], "rework": 1}
    save(project, sh("edit", "echo new > f", worktree=options)).run()
    assert (notes(project), retired(project), project.lines("f")) == ("abc" * 2, [], ["new"])
    own = {"rework": "edit/rework:1/edit", "merge": "edit/merge:2/tests"}
    assert own.get(name, "edit/rework[1]/edit") in started(project)


def test_verify_does_not_take_a_sub_flows_step_for_its_own(project):
    save(project, sh("tests", "echo new > f"), file="sub/flow.yaml")
    verify = [sh("lint", "true"), sh("tests", "false")]
    save(project, step("flow", "sub", flow="sub", worktree={"verify": verify})).run(code=1)
    assert not (project.folder / "f").exists()


def as_released(project, now, then):
    """Make the ledger say what version 0.1.0 would have written."""
    ledger = project.run_folder() / "ledger.jsonl"
    assert now in ledger.read_text()
    ledger.write_text(ledger.read_text().replace(now, then))


def test_a_released_run_that_held_the_merge_lock_resumes(project):
    save(project, sh("edit", "echo new >> f", worktree={"verify": sh("merging", "test -e f")}))
    assert run_until_killed(project, '"kind":"merge"', 1)
    as_released(project, "merging:lock", "merging")
    project.resume()
    assert project.lines("f") == ["new"]


def test_a_released_run_keeps_the_paths_that_it_began_with(project):
    score = "echo . >> {{ flow_dir }}/../notes; echo score=1"
    evaluate = sh("repeat", score, set={"score": r"score=(\S+)"})
    keys = {"metric": "score", "max_iterations": 0, "repeats": 3}
    save(
        project, step("hill_climb", "climb", propose=sh("idea", "true"), evaluate=evaluate, **keys)
    )
    assert run_until_killed(project, '"part":"try[0]/evaluation[2]"', 1)
    as_released(project, "repeat:2", "repeat[2]")
    project.resume()
    assert notes(project) == "..."
