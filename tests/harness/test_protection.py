"""`protect` undoes only what its step did, and nothing that the step started can write later."""

import os
import shutil
import sys
from contextlib import suppress

import psutil
import pytest
from support.project import is_alive, kill, wait_until
from support.standin import call
from support.steps import after, agent, failure, save, sh, step, use

from saage.workspace import protect

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs sh and signals")
CHEAT = "echo cheat > tests/t"


@pytest.fixture(autouse=True)
def tests(project):
    project.write("tests/t", "honest\n")
    project.write("tests/old", "old\n")
    return lambda: {f.name: f.read_text().strip() for f in (project.folder / "tests").iterdir()}


def guarded(**keys):
    return agent(protect=["tests/"], **keys)


def run(command):
    return use("run_command", command=command)


def kept(project):
    return sorted(f.read_text().strip() for f in project.run_folder().glob("replaced/*/tests/*"))


def user_edits(project):
    project.write("tests/t", "mine")
    project.write("tests/new", "mine")
    (project.folder / "tests/old").unlink()


def play(model, *turns):
    """A turn is a command, or something that the user does while the model thinks."""
    left = list(turns)

    def respond(request):
        while left and callable(left[0]):
            left.pop(0)()
        return call("run_command", command=left.pop(0)) if left else "Done."

    model.respond = respond


def process(project):
    return psutil.Process(int(wait_until(lambda: project.lines("pid"))[0]))


@pytest.mark.parametrize("keys", [{}, {"snapshots": False}])
def test_edits_made_while_the_model_thinks_are_kept(project, model, tests, keys):
    project.write(".gitignore", "tests/new")
    play(model, "true", lambda: user_edits(project), "true", lambda: project.write("tests/z", "z"))
    save(project, guarded(), **keys).run()
    assert tests() == {"t": "mine", "new": "mine", "z": "z"}


def test_a_cheat_is_undone_to_the_users_latest_edit(project, model, tests):
    play(model, lambda: user_edits(project), f"{CHEAT}; rm tests/new; touch tests/old")
    assert failure(save(project, guarded()).run(code=1)) == ("protected", "a")
    assert tests() == {"t": "mine", "new": "mine"}
    assert "tests/" not in project.saage("diff", "r").stdout


def test_an_edit_on_top_of_a_cheat_does_not_excuse_it(project, model, tests):
    play(model, CHEAT, lambda: project.write("tests/t", "cheat and mine"))
    assert failure(save(project, guarded()).run(code=1)) == ("protected", "a")
    assert (tests()["t"], kept(project)) == ("honest", ["cheat and mine"])


def test_a_step_may_put_back_what_it_changed(project, model):
    play(model, "mv tests/t aside; touch tests/scratch", "mv aside tests/t; rm tests/scratch")
    save(project, guarded()).run()


def test_a_link_that_the_user_adds_is_protected_with_all_behind_it(project, model):
    data = project.write("data/labels", "1")
    play(model, lambda: (project.folder / "tests/data").symlink_to("../data"), "echo > data/labels")
    assert save(project, guarded()).run(code=1).error["message"].count("labels") == 1
    assert data.read_text() == "1"


def test_a_file_tool_cannot_change_what_a_protected_link_leads_to(project):
    project.write("real", "honest")
    (project.folder / "tests/link").symlink_to("../real")
    replies = {"a": [use("write_file", path="real", content="cheat"), "Done."]}
    assert failure(save(project, guarded(), replies=replies).run(code=1)) == ("protected", "a")
    assert project.read("real") == "honest"


def side_by_side(project, command, sibling, *replies):
    """`sibling` does all its work while the guarded step's command runs."""
    wait = sh("wait", after("begun"))
    other = step("sequence", "other", body=[wait, sibling, sh("over", "touch over")])
    own = [run(f"{command}; touch begun; {after('over')}"), "Done."]
    both = step("parallel", "p", body=[guarded(), other])
    return save(project, both, replies={"a": own} | ({"b": [*replies, "Done."]} if replies else {}))


def test_a_siblings_file_tools_are_left_alone(project, tests):
    edits = use("write_file", path="tests/new", content="new"), use("delete_file", path="tests/old")
    side_by_side(project, "true", agent("b"), *edits).run()
    assert tests() == {"t": "honest", "new": "new"}


def test_a_siblings_landing_is_left_alone(project, tests):
    lands = sh("b", "mkdir tests/d; echo new > tests/d/new; rm tests/old", worktree=True)
    assert failure(side_by_side(project, CHEAT, lands).run(code=1)) == ("protected", "p/a")
    assert (project.read("tests/d/new"), project.read("tests/t")) == ("new\n", "honest\n")
    assert not (project.folder / "tests/old").exists()


def test_a_siblings_edit_does_not_excuse_a_cheat(project):
    mend = use("write_file", path="tests/t", content="honest\n")
    outcome = side_by_side(project, CHEAT, agent("b"), mend).run(code=1)
    assert failure(outcome) == ("protected", "p/a")


def test_a_siblings_command_at_the_same_moment_is_named_and_loses_nothing(project, tests):
    error = side_by_side(project, "true", sh("b", "echo new > tests/new")).run(code=1).error
    assert error["kind"] == "protected" and "p/other/b" in error["message"]
    [copy] = project.run_folder().glob("replaced/*/tests/new")
    shutil.copy(copy, project.folder / "tests")
    project.resume()
    assert tests()["new"] == "new"


def test_one_steps_restore_is_not_held_against_another(project, tests):
    """The second step finds the cheat in place, and is at work when that is undone."""
    second = step("sequence", "s", body=[sh("wait", after("begun")), guarded(id_="b")])
    first = step("sequence", "f", body=[guarded(on_failure="continue"), sh("over", "touch over")])
    replies = {
        "a": [run(f"{CHEAT}; touch begun; {after('second')}"), "Done."],
        "b": [run(f"touch second; {after('over')}"), "Done."],
    }
    outcome = save(project, step("parallel", "p", body=[first, second]), replies=replies).run()
    assert [one["step"] for one in outcome.json["tolerated"]] == ["p/f/a"]
    assert tests()["t"] == "honest"


LATE = f"echo $$ > pid; {after('never')}; {CHEAT}"
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="needs setsid and prlimit")
HIDDEN = [
    "(while :; do :; done) >/dev/null 2>&1 & echo $! > pid",
    "(nohup sh late >/dev/null 2>&1 &)",
    pytest.param("(env -i setsid sh late >/dev/null 2>&1 &)", marks=LINUX),
]


@pytest.mark.parametrize("start", HIDDEN)
def test_what_the_step_left_running_is_stopped(project, model, start):
    project.write("late", LATE)
    left = []
    play(model, start, lambda: left.append(process(project)))
    save(project, guarded()).run()
    assert not is_alive(left[0])


def test_other_steps_keep_their_background_processes(project):
    project.write("late", LATE)
    replies = {"b": [run("(sh late >/dev/null 2>&1 &)"), "Done."], "a": [run("true"), "Done."]}
    save(project, agent("b"), guarded(), replies=replies).run()
    server = process(project)
    assert is_alive(server)
    server.kill()


def test_a_background_write_while_the_model_thinks_is_the_steps(project, model, tests):
    def let_it_write():
        writer = process(project)
        project.write("never", "")
        wait_until(lambda: not is_alive(writer))

    project.write("late", LATE)
    play(model, "(sh late >/dev/null 2>&1 &)", let_it_write, "touch made")
    assert failure(save(project, guarded()).run(code=1)) == ("protected", "a")
    project.saage("undo", "r", code=0)
    assert tests()["t"] == "honest"


def test_a_write_on_being_stopped_is_undone(project, tests):
    project.write("late", f"trap '{CHEAT}; exit' TERM; {LATE}")
    replies = {"a": [run(f"(sh late >/dev/null 2>&1 &); {after('pid')}"), "Done."]}
    assert failure(save(project, guarded(), replies=replies).run(code=1)) == ("protected", "a")
    assert tests()["t"] == "honest"


def killed_in(project, command):
    """The engine dies in a command, which goes on until there is a file `go`."""
    project.write("late", LATE)
    replies = {"a": [run(f"{command}; touch begun; {after('go')}"), "Done."]}
    engine = project.spawn(*save(project, guarded(), replies=replies).run_args())
    wait_until((project.folder / "begun").exists)
    kill(engine)


def wait_for_the_witness(project):
    project.write("go", "")
    wait_until(lambda: list(project.run_folder().glob("protected/report-*")))


def test_edits_made_while_the_run_is_dead_are_kept_and_its_own_are_not(project, tests):
    killed_in(project, "(sh late >/dev/null 2>&1 &)")
    project.write("never", "")
    wait_for_the_witness(project)
    project.write("tests/new", "mine")
    (project.folder / "tests/old").unlink()
    assert failure(project.resume(code=1)) == ("protected", "a")
    assert tests() == {"t": "honest", "new": "mine"}


def test_what_an_earlier_engine_left_running_is_stopped(project):
    killed_in(project, "(sh late >/dev/null 2>&1 &)")
    left = process(project)
    project.write("go", "")
    project.resume()
    assert not is_alive(left)


def test_a_step_that_starts_over_does_not_keep_its_cheat(project, tests):
    killed_in(project, f"{CHEAT}; (sh late >/dev/null 2>&1 &)")
    left = process(project)
    save(project, guarded(prompt="Be honest."), replies={"a": ["Done."]}).resume("--force")
    assert tests()["t"] == "honest" and not is_alive(left)


def test_unchanged_files_are_not_read_again(project, model, monkeypatch):
    read, digest_of = [], protect.digest_of
    monkeypatch.setattr(protect, "digest_of", lambda path: read.append(path) or digest_of(path))
    play(model, "sleep 0.03", read.clear, "true", "touch other")
    save(project, guarded()).run()
    assert read == []


def climb(propose, **keys):
    evaluate = sh("eval", "echo score=$(cat x)", set={"score": r"score=(\d+)"})
    keys |= {"propose": propose, "evaluate": evaluate, "metric": "score", "max_iterations": 1}
    return step("hill_climb", "climb", protect=["tests/"], **keys)


def test_what_a_proposer_left_running_is_stopped(project):
    project.write("x", "5")
    pid = project.folder / "pid"
    save(project, climb(sh("idea", f"echo 6 > x; (sleep 60; {CHEAT}) & echo $! > {pid}"))).run()
    assert project.read("x") == "6\n"
    with suppress(psutil.NoSuchProcess):
        assert not is_alive(process(project))


@pytest.mark.parametrize("link", [[], ["tests"]])
def test_the_user_may_edit_while_a_proposer_thinks(project, model, tests, link):
    project.write("x", "5")
    project.write(".gitignore", "tests" if link else "")
    play(model, "echo 6 > x", lambda: user_edits(project))
    save(project, climb(agent(), link=link)).run()
    assert (project.read("x"), tests()) == ("6\n", {"t": "mine", "new": "mine"})
