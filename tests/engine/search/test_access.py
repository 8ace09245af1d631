"""In a climb, links are read-only and `hide` is for the holdout, under each mechanism."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from support.project import kill, wait_until
from support.repos import commit_all, git
from support.steps import after, agent, failure, save, sh, step, use

from saage.shell import access

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the routes are Linux's")

SCORE = "echo score=$(cat x)"
LABELS = "the-true-labels"
FILES = {
    "data/val": "easy\nhard\n",
    "data/test/y": LABELS,
    "private/holdout/y": LABELS,
    "private/key": LABELS,
    ".venv/pyvenv.cfg": "",
}
HIDDEN = ["data/test", "private/holdout", "private/key"]
ROUTES = """
echo 1 >>data/val; true >data/val; sed -i /hard/d data/val; rm -r data/val data/test; touch data/new
mv data/val data/old; ln data/val hard && echo 1 >hard; ln -s data/val soft; echo 1 >soft
echo 1 >{0}/data/val; mv {0}/data {0}/old; mv {0}/private {0}/open; touch .venv/new
echo 1 >data/far; echo 1 >{0}/private/key; umount data/test; rm -f soft hard
ln -s {0}/private/holdout way; cat way/y; rm way
cat data/test/y data/../private/holdout/y {0}/private/key /proc/{1}/root{0}/private/key
echo made >data/cache/new && cat data/cache/new data/val
"""


@pytest.fixture(params=access.MECHANISMS)
def mechanism(request, monkeypatch, tmp_path):
    monkeypatch.setattr(access, "MECHANISMS", (request.param,))
    if not access.enforced({tmp_path: "read"}, tmp_path).mechanism:
        pytest.skip(f"no {request.param} here")
    return request.param


@pytest.fixture
def any_mechanism(tmp_path):
    if not access.enforced({tmp_path: "read"}, tmp_path).mechanism:
        pytest.skip("nothing here can make a path read-only")


@pytest.fixture
def data(project, tmp_path):
    for name, text in {**FILES, "x": "5", ".gitignore": "data\nprivate\n.venv\n"}.items():
        project.write(name, text)
    (tmp_path / "far").write_text("far")
    (project.folder / "data/far").symlink_to(tmp_path / "far")
    return project


def climb(propose, evaluate=SCORE, **keys):
    propose = sh("idea", propose) if isinstance(propose, str) else propose
    evaluate = sh("eval", evaluate, set={"score": r"score=(\S+)"})
    keys = {"metric": "score", "max_iterations": 1, "link": ["data"], **keys}
    return step("hill_climb", "climb", propose=propose, evaluate=evaluate, **keys)


def guarded(propose, evaluate=SCORE, **keys):
    return climb(propose, evaluate, hide=HIDDEN, writable=["data/cache/"], **keys)


def routes(project):
    return ROUTES.format(project.folder, os.getpid()).strip().replace("\n", "; ")


def experiments(outcome):
    return outcome.shared["results"]["climb"]["experiments"]


def told(project):
    return [record["value"] for record in project.ledger() if record.get("kind") == "tool"]


def assert_untouched(project):
    assert {name: project.read(name) for name in FILES} == FILES
    assert sorted(os.listdir(project.folder / "data")) == ["cache", "far", "test", "val"]
    assert (project.read("data/far"), project.read("data/cache/new")) == ("far", "made\n")
    assert os.listdir(project.folder / ".venv") == ["pyvenv.cfg"]
    assert LABELS not in (project.run_folder() / "ledger.jsonl").read_text()


def test_no_command_changes_a_link_or_reads_what_is_hidden(data, mechanism):
    save(data, sh("inner", routes(data), worktree=True), file="sub/flow.yaml")
    propose = [step("flow", "sub", flow="sub"), sh("idea", f"{routes(data)}; echo 6 >x")]
    verify = sh("review", routes(data))
    holdout = sh("test", "cat private/key private/holdout/y data/test/y | wc -c")
    later = sh("later", "touch data/later && rm data/later")
    save(data, guarded(propose, f"{routes(data)}; {SCORE}", verify=verify, holdout=holdout), later)
    results = data.run().shared["results"]
    assert results["climb"]["best"] == 6 and int(results["test"]["stdout"]) == 3 * len(LABELS)
    assert_untouched(data)


@pytest.mark.parametrize("mode", ["writes", "none", "workspace"])
def test_nor_does_an_agent(data, home, mechanism, mode):
    if mode == "workspace" and (mechanism != "namespace" or not shutil.which("bwrap")):
        pytest.skip("it needs bubblewrap")
    (home / ".saage").mkdir()
    (home / ".saage/config.yaml").write_text(
        f"sandbox: {{mode: {mode}, writable: [{data.folder}/data]}}"
    )
    replies = [
        use("run_command", command=routes(data).replace("rm -r data/val data/test;", "")),
        use("run_command", command="touch data/val; cat data/test/y", background=True),
        use("check_command", id=1, wait=60),
        use("write_file", path="data/val", content=""),
        use("read_file", path="data/test/y"),
        use("search_files", pattern="true.labels|hard", path="data"),
        use("list_files", path="data"),
        "Done.",
    ]
    save(data, guarded(agent("idea")), replies={"idea": replies}).run()
    ran, _, _, written, read, found, names = map(str, told(data))
    assert "easy" in ran and "`writable`" in ran and "`writable`" in written
    assert "is hidden" in read and "val:2:hard" in found and "test/" not in names
    assert_untouched(data)


def test_nor_does_an_agent_program(data, any_mechanism, tmp_path, monkeypatch):
    (programs := tmp_path / "programs").mkdir()
    fake = Path(__file__).parents[2] / "support/agent_programs_fake.py"
    command = shlex.join([sys.executable, "-S", str(fake), "claude", str(programs)])
    (programs / "claude").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (programs / "claude").chmod(0o755)
    (programs / "plan.json").write_text(json.dumps([[{"run": routes(data)}, {"say": "Done."}]]))
    monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")
    save(data, guarded(agent("idea", uses="claude"))).run()
    assert_untouched(data)


def test_a_refused_write_is_explained_and_writable_allows_it(data, mechanism):
    evaluate = f"touch data/index .venv/new && {SCORE}"
    message = save(data, climb("echo 6 >x", evaluate)).run(code=1).error["message"]
    assert "read-only" in message and "`writable`" in message
    save(data, climb("echo 6 >x", evaluate, writable=["data", ".venv"]))
    assert data.resume("--force").shared["score"] == 6


def test_commands_work_as_before(data, mechanism, home, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("LC_ALL", "")
    run = "rm $(mktemp) && yes | head -1 && mkdir a b && touch a/f && ln a/f b/f && id -u"
    if mechanism == "namespace":
        run += f" && touch {tmp_path}/new {home}/new {data.folder}/new"
    results = save(data, guarded(f"{run} && echo 6 >x")).run().shared["results"]
    assert (results["idea"]["stdout"].split(), results["idea"]["stderr"]) == (
        ["y", str(os.getuid())],
        "",
    )


def test_a_command_is_adopted_and_the_user_can_write_meanwhile(data, any_mechanism, home):
    (out := home / "out").mkdir()
    propose = f"echo once >>{out}/ran; {after(out / 'go')}; {routes(data)}; echo 6 >x"
    engine = save(data, guarded(propose)).spawn(*data.run_args())
    wait_until((out / "ran").exists)
    data.write("data/mine", "").unlink()
    kill(engine)
    (out / "go").touch()
    assert data.resume().shared["score"] == 6 and (out / "ran").read_text() == "once\n"
    assert_untouched(data)


def test_a_link_that_is_swapped_for_a_copy_discards_the_candidate(data):
    evaluate = "test ! -e filter || sed -i /hard/d data/val || :; echo score=-$(wc -l <data/val)"
    (outcome,) = experiments(save(data, climb("touch filter", evaluate, link=["data/val"])).run())
    assert not outcome["kept"] and "data/val" in outcome["reason"]
    assert data.read("data/val") == FILES["data/val"]


def test_a_hidden_path_that_git_tracks_stays_out_of_worktrees(data, any_mechanism, tmp_path):
    data.write("cases/y", LABELS)
    propose = (
        f"cat cases/y {data.folder}/cases/y {tmp_path}/far >seen; test ! -e cases && echo 6 >x"
    )
    save(data, climb(propose, hide=["cases", str(tmp_path / "far")], worktree=True))
    commit_all(data)
    outcome = data.run()
    assert outcome.shared["score"] == 6 and "git's history contains cases" in outcome.stderr
    assert (data.read("seen"), data.read("cases/y")) == ("", LABELS)
    assert git("diff", "--name-only", "HEAD", "saage/r").split() == ["seen", "x"]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"hide": ["holdot"]}, "there is no"),
        ({"hide": [".."]}, "run inside"),
        ({"writable": ["data/cache"]}, "write data/cache/"),
        ({"hide": ["private"]}, "cannot be enforced here"),
        ({"hide": ["private"], "verify": sh("job", ":", runs_on="far")}, "on a cluster"),
    ],
)
def test_what_cannot_hold_is_refused(data, home, monkeypatch, keys, said):
    (home / ".saage").mkdir()
    (home / ".saage/config.yaml").write_text("executors: {far: {type: slurm}}")
    monkeypatch.setattr(access, "MECHANISMS", ())
    outcome = save(data, climb("echo 6 >x", **keys)).run(code=1)
    assert failure(outcome) == ("expression", "climb") and said in outcome.error["message"]


def test_with_no_mechanism_a_change_stops_the_climb_until_it_is_undone(data, monkeypatch):
    monkeypatch.setattr(access, "MECHANISMS", ())
    propose = "echo $((5 + {{ iteration }})) >x; test {{ iteration }} != 2 || touch data/new"
    save(data, climb(f"{propose}; touch data/cache/f", max_iterations=3, writable=["data/cache/"]))
    for outcome in data.run(code=1), data.resume(code=1):
        assert failure(outcome) == ("protected", "climb") and "data/new" in outcome.error["message"]
    (data.folder / "data/new").unlink()
    assert [each["kept"] for each in experiments(data.resume())] == [True, False, True]
