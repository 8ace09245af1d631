"""`saage finish` ends a loop as if at its cap, and `saage resume --more` continues a climb."""

import asyncio
import shlex

import pytest
from support.project import SAAGE, finish, kill, wait_until
from support.repos import git, make_dirty, run_until_killed
from support.steps import after, agent, failure, gate, mark, save, sh, step

import saage
from saage.engine.options import Resume
from saage.engine.run_context import Hooks
from saage.engine.steering import finish as finish_here
from saage.runs.folder import RunFolder
from saage.runs.inbox import Finish

TELL = f"{shlex.join(SAAGE)} finish r"  # it returns once the engine has the order


def loop(id_, *body, cap=3):
    return step("counting_loop", id_, max_iterations=cap, body=list(body))


def count(id_, **keys):
    return sh(id_, f"echo {id_}{{{{ iteration }}}} >> trace", **keys)


def ending(outcome, id_):
    metrics = outcome.shared["step_metrics"][id_]
    return metrics["iterations"], metrics["exit_reason"]


def finished(project, *args, code=0):
    return project.saage("finish", "r", "--json", *args, code=code)


def test_a_live_loop_completes_its_pass_and_later_loops_run_in_full(project):
    inner = loop("inner", sh("tell", f"{TELL} 2> said", when="iteration == 1"), count("i"), cap=2)
    save(project, loop("outer", inner, count("o")), loop("later", count("l"), cap=2))
    done = project.run()
    assert project.lines("trace") == ["i1", "i2", "o1", "l1", "l2"]
    assert (ending(done, "outer"), ending(done, "later")) == ((1, "finish"), (2, "max_iterations"))
    assert "outer will finish: it completes the current iteration" in project.read("said")
    assert "has completed" in finished(project, code=2).stderr


def test_no_gate_is_skipped_and_loops_in_parallel_all_finish(project):
    branches = [loop(name, gate(f"{name}_ok"), count(f"{name}_")) for name in "abc"]
    save(project, step("parallel", "all", body=branches), gate("last")).run(code=3)
    assert "it has all/a, all/b, all/c" in finished(project, "last", code=2).stderr
    with pytest.raises(saage.UsageError, match="with --from or --more"):
        saage.finish_run("r", more=1)
    finished(project, "a", code=3)
    project.saage("approve", "r", "a_ok", code=3)
    project.saage("approve", "r", "b_ok", code=3)
    project.saage("cancel", "r", code=0)
    assert len(finished(project, code=3).json["gates"]) == 2
    for name in ("b_ok", "c_ok"):
        project.saage("approve", "r", name, code=3)
    assert project.lines("trace") == ["a_1", "b_1", "b_2", "c_1"]
    assert "no running climb or counting loop" in finished(project, code=2).stderr


def test_a_pass_that_failed_or_was_cut_short_is_completed(project):
    work = sh("work", f"[ -e mended ] || exit 1; touch begun; {after('go')}; echo work >> trace")
    save(project, loop("loop", work)).run(code=1)
    project.write("mended", "")
    engine = project.spawn("finish", "r")
    wait_until((project.folder / "begun").exists)
    assert "cannot be changed" in finished(project, "--budget", "usd=1", code=2).stderr
    engine.terminate()
    assert finish(engine).code == 143
    project.write("go", "")
    assert ending(project.resume(), "loop") == (1, "finish")
    assert project.lines("trace") == ["work"]


def test_a_finish_outlasts_the_engine_but_never_acts_on_a_loop_that_began_anew(project):
    save(project, loop("loop", gate(), count("n"), cap=2)).run(code=3)
    inbox = RunFolder.find("r").inbox
    sent = Finish(("loop",), len(project.ledger()))
    inbox.queue_finish(sent)
    assert ending(project.saage("approve", "r", "--json", code=0), "loop") == (1, "finish")
    inbox.queue_finish(sent)
    project.resume("--from", "loop", code=3)
    inbox.queue_finish(sent)
    assert project.saage("approve", "r", "--json", code=3).json["gates"][0]["path"] == "loop[2]/g"


def test_after_a_finish_a_spent_budget_stops_models_but_no_command(project):
    replies = {"a": [{"text": "Done.", "usage": {"input_tokens": 60}}] * 2, "sum_up": ["All."]}
    steps = loop("loop", agent(), cap=9), mark("save"), agent("sum_up")
    save(project, *steps, replies=replies, budget={"tokens": 100})
    assert failure(project.run(code=1)) == ("budget", "loop[3]/a")
    assert run_until_killed(project, '"kind":"order"', 1, "finish", "r")
    halted = project.resume(code=1)
    assert failure(halted) == ("budget", "sum_up") and "commands still run" in halted.stderr
    assert project.lines("trace") == ["save"]
    assert ending(project.resume("--budget", "tokens=999"), "loop") == (2, "finish")


def test_a_budget_that_counts_rent_still_stops_commands(project):
    save(project, loop("loop", mark("a")), mark("b")).run("--budget", "usd=0", code=1)
    on_a_box = finish_here(RunFolder.find("r"), "", Resume(), Hooks(hourly_usd=1))
    assert asyncio.run(on_a_box).error.step == "b"
    project.resume()
    assert project.lines("trace") == ["b"]


# Climbs


def climb(**keys):
    evaluate = "cp x model.pt; echo acc=$(cat x)"
    return step(
        "hill_climb",
        "climb",
        **{
            "propose": sh("idea", "echo $(( $(cat x) + {{ by }} )) > x"),
            "evaluate": sh("train", evaluate, set={"acc": r"acc=(\S+)"}),
            "metric": "acc",
            "max_iterations": 1,
            "keep": ["model.pt"],
            "holdout": sh("test", "echo t=$(cat model.pt)", set={"tested": r"t=(\S+)"}),
        }
        | keys,
    )


PUBLISH = sh("publish", "cat model.pt >> published")


def prepare(project, *steps, **keys):
    project.write("x", "1\n")
    project.write(".gitignore", "model.pt\nflow.yaml\n")
    save(project, *steps, shared={"by": 1}, **keys)
    make_dirty(project)
    return project


def test_a_climb_that_ran_out_of_time_lands_its_winner(project):
    stall = sh("stall", f"touch {project.folder}/stalled; {after('never')}", when="iteration > 1")
    propose = [stall, climb()["propose"]]
    prepare(project, loop("twice", climb(propose=propose, max_iterations=9)), PUBLISH)
    engine = project.spawn(*project.run_args())
    wait_until((project.folder / "stalled").exists)
    kill(engine)
    used = project.ledger()[-1]["clock"]
    project.saage("cancel", "r", code=0)
    # Time passes as it would have in a night, so that the budget is spent but ample afresh.
    ledger = project.run_folder() / "ledger.jsonl"
    ledger.write_bytes(
        ledger.read_bytes() + b'{"t":"notice","clock":%f,"text":""}\n' % (used + 600)
    )
    assert project.resume("--budget", "seconds=10m", code=1).error["kind"] == "budget"
    assert run_until_killed(project, '"kind":"landing"', 1, "finish", "r")
    done = project.resume()
    assert "it was reset" in done.stderr
    assert (ending(done, "twice")[1], ending(done, "climb")[1]) == ("finish", "finish")
    assert (done.shared["tested"], project.lines("published")) == (2, ["2"])


def test_more_rounds_go_on_from_the_winner_and_redo_what_followed(project):
    prepare(project, climb(), PUBLISH, snapshots=True).run()
    project.write("flow.yaml", project.read("flow.yaml") + "# edited\n")
    assert "--more N" in project.resume("--force", code=2).stderr
    assert "1 or more" in project.resume("--more", "0", code=2).stderr
    assert "used together" in project.resume("--more", "1", "--from", "climb", code=2).stderr
    assert "run's id" in project.saage("resume", "--more", "1", code=2).stderr
    before = project.ledger()
    assert "--force" in project.resume("--more", "1", code=2).stderr
    assert project.ledger() == before

    more = ("resume", "r", "--more", "2", "--force", "--set", "by=10")
    assert run_until_killed(project, "restoring plan", 1, *more)
    assert (project.resume().shared["tested"], project.lines("published")) == (2, ["2"])
    assert run_until_killed(project, '"t":"opened"', 1, *more)
    done = project.resume()
    assert [each["score"] for each in done.shared["results"]["climb"]["experiments"]] == [2, 12, 22]
    assert (done.shared["tested"], project.lines("published")) == (22, ["22"])
    assert git("show", "saage/r:x") == "22" and project.read("untracked.txt") == "mine\n"


def test_more_rounds_for_a_climb_in_a_sub_flow_in_a_worktree(project):
    save(project, climb(), file="inner.yaml", shared={"by": 1})
    inner = step("flow", "inner", flow="inner.yaml", worktree={"keep": ["model.pt"]})
    prepare(project, inner, PUBLISH).run()
    told = project.resume("--more", "1").stderr
    assert "inner/climb continues for 1 more round" in told
    assert (project.lines("x"), project.lines("published")) == (["3"], ["2", "3"])


def test_more_needs_a_climb(project):
    save(project, mark("a")).run()
    assert "has not started one" in project.resume("--more", "1", code=2).stderr
