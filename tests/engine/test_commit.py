import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support.project import kill, wait_until
from support.repos import run_until_killed
from support.shipped import git, make_repository

import saage
from saage.workspace import scan

LINES = "".join(f"line {n}\n" for n in range(30))
FILES = {"f": LINES, "other": "other\n", ".gitignore": "*.log\n"}
COMMIT, GATE = {"type": "commit", "message": "Work"}, {"type": "gate", "prompt": "?"}

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses modes, links and sh")


def flow(project, *steps, **keys):
    """Its steps are a, b, c…; a text is a command."""
    steps = [{"type": "command", "run": s} if isinstance(s, str) else s for s in steps]
    workflow = [{"id": id_, **step} for id_, step in zip("abcdefgh", steps, strict=False)]
    project.flow(json.dumps({"workflow": workflow, **keys}))


def start(project, *steps, files=FILES, **keys):
    flow(project, *steps, **keys)
    return make_repository(project, files)


def sh(command):
    subprocess.run(["sh", "-ec", command], check=True, capture_output=True)


def replacing(number, text, name="f"):
    return f"sed 's/^line {number}\\([[:space:]]*\\)$/{text}\\1/' {name} > {name}.log; cat {name}.log > {name}"


def changed(*revisions):
    """The lines that a diff adds."""
    lines = git("diff", "-U0", *revisions).splitlines()
    return [line[1:] for line in lines if line.startswith("+") and not line.startswith("+++")]


def last_commit():
    return git("show", "--name-status", "--no-renames", "--format=").replace("\t", " ").split("\n")


def hook(project, name, text):
    project.write(f".git/hooks/{name}", f"#!/bin/sh\nset -e\n{text}\n").chmod(0o755)


def make_dirty():
    sh(f"{replacing(1, 'staged')}; git add f; {replacing(10, 'unstaged')}; echo secret > mine")


def is_still_dirty():
    return (changed("--cached"), changed(), git("ls-files", "-o", "--exclude-standard")) == (
        ["staged"],
        ["unstaged"],
        "mine",
    )


def test_it_commits_the_runs_changes_and_leaves_the_users_even_in_the_same_file(project):
    work = f"{replacing(20, 'run')}; rm other; mkdir -p 'é d'; echo > 'é d/[n]'; ln -s f link"
    message = "$(touch x) `touch x` {{ 1 + 1 }}\n\n# body"
    first = start(
        project, f"{work}; chmod +x f; date > a.log", COMMIT | {"message": message}, COMMIT
    )
    git("config", "core.quotePath", "false")
    make_dirty()
    result = project.run()
    assert result.shared["results"]["b"] == git("rev-parse", "HEAD")
    assert result.shared["results"]["c"] is None and "nothing to commit" in result.stderr
    assert (
        git("log", "-1", "--format=%P %an %B") == f"{first} test $(touch x) `touch x` 2\n\n# body"
    )
    assert last_commit() == ["M f", "A link", "D other", "A é d/[n]"]
    assert changed("HEAD^", "HEAD", "f") == ["run"] and is_still_dirty()
    assert git("ls-tree", "HEAD", "f", "link").split()[::4] == ["100755", "120000"]


def test_paths_choose_files_and_the_rest_wait_for_the_next_commit(project):
    listed = COMMIT | {"paths": ["{{ step_metrics.a.files }}", "*.md", "!no.md"]}
    none = COMMIT | {"paths": ["{{ [] }}"]}
    steps = "echo > '[id].ts'", "touch yes.md no.md z", none, listed, "echo 2 >> yes.md", COMMIT
    start(project, *steps)
    assert project.run().shared["results"]["c"] is None
    assert git("log", "-2", "--name-only", "--format=").split() == [
        *("no.md", "yes.md", "z"),
        *("[id].ts", "yes.md"),
    ]


def test_line_endings_and_filters_apply_as_for_git_add(project):
    flow(project, f"{replacing(20, 'run')}; echo new > a.up", COMMIT)
    make_repository(project, FILES | {".gitattributes": "*.up filter=up\n"})
    project.write("up.log", "#!/bin/sh\ntr a-z A-Z\n").chmod(0o755)
    sh("git config filter.up.clean ./up.log; git config core.autocrlf true; rm f; git checkout f")
    make_dirty()
    project.run()
    assert changed("HEAD^", "HEAD") == ["NEW", "run"] and is_still_dirty()
    assert git("ls-files", "--eol", "f").split()[:2] == ["i/lf", "w/crlf"]


@pytest.mark.parametrize(
    ("work", "name", "advice"),
    [
        ("sed s/unstaged/run/ f > f.log; cat f.log > f", "f", "git commit -qm mine f"),
        ("echo more >> mine", "mine", "echo mine >> .git/info/exclude"),
        ("mv mine moved", "moved", "git add moved; git commit -qm mine moved"),
    ],
)
def test_work_that_cannot_be_told_apart_fails_with_advice_that_works(project, work, name, advice):
    first = start(project, f"{work}; touch new", COMMIT)
    make_dirty()
    assert f"your uncommitted work in {name}," in project.run(code=1).error["message"]
    assert git("rev-parse", "HEAD") == first and changed("--cached") == ["staged"]
    assert "secret" not in every_object()
    sh(advice)
    project.resume()
    assert last_commit() == ["A new"]


def every_object():
    every = ["git", "cat-file", "--batch-all-objects", "--batch"]
    return subprocess.run(every, capture_output=True).stdout.decode(errors="replace")


def test_what_the_run_staged_stashed_or_committed_with_git_is_taken_into_account(project):
    steps = (
        "echo 1 > new; echo 2 >> new; git add new; git commit -qm own new",
        f"echo 1 > new; {replacing(20, 'run')}; echo 1 >> other; git add other",
        "git stash -q",
        f"{replacing(25, 'between')}; git stash -q; git stash pop -q --index stash@{{1}}",
        "echo 2 >> other",
    )
    start(project, *steps, COMMIT)
    make_dirty()
    project.run()
    assert changed("HEAD^", "HEAD") == ["run", "1", "2"] and git("show", "HEAD:new") == "1"
    assert is_still_dirty()


def test_what_was_undone_or_thrown_away_at_a_gate_is_not_committed(project):
    start(project, "touch undone", f"touch kept stray; {replacing(20, 'run')}", GATE, COMMIT)
    make_dirty()
    project.run(code=3)
    saage.undo_run("r", "a")
    sh("rm stray; git checkout HEAD f; echo later > kept")
    project.saage("approve", "r", code=0)
    assert last_commit() == ["A kept"] and git("show", "HEAD:kept") == ""
    assert changed() == ["later"]


@pytest.mark.parametrize(
    ("between", "subjects"),
    [
        (":", "Work Work Start"),
        ("git reset -q HEAD^", "Work Start"),
        ("git commit -q --amend -m New", "Work New Start"),
    ],
)
def test_from_an_earlier_step_commits_what_head_lacks(project, between, subjects):
    start(project, replacing(20, "'{{ word }}'"), COMMIT, shared={"word": "one"})
    sh(replacing(10, "unstaged"))
    project.run()
    sh(between)
    project.resume("--from", "a", "--set", "word=two")
    assert git("log", "--format=%s").split() == subjects.split()
    assert changed(git("rev-list", "--max-parents=0", "HEAD"), "HEAD") == ["two"]
    assert changed("HEAD") == ["unstaged"]
    assert project.resume("--from", "a").shared["results"]["b"] is None


def test_a_committed_rename_that_is_rewound_is_committed_back(project):
    first = start(project, "{{ work | raw }}", COMMIT, shared={"work": "mv other moved"})
    project.run()
    project.resume("--from", "a", "--set", "work=true")
    assert last_commit() == ["D moved", "A other"] and not git("diff", first, "HEAD")


def test_a_first_commit_from_a_sub_folder_by_nobody_known_and_then_detached(project):
    steps = "echo 1 > new", COMMIT, "git checkout -q --detach; echo 2 > new", COMMIT
    flow(project, *steps, workspace="sub")
    sh("git init -qb main; git config user.useConfigOnly true; touch staged; git add staged")
    project.run()
    assert git("log", "--format=%an").split() == ["saage", "saage"]
    assert last_commit() == ["M sub/new"]
    assert git("show", "main:sub/new") == "1" and git("status", "-suno") == "A  staged"


def test_a_large_file_is_committed_if_it_is_all_the_runs(project, monkeypatch):
    monkeypatch.setattr(scan, "LARGE_BYTES", 1000)
    steps = "seq 900 > big", COMMIT, "seq 950 > big; rm gone", COMMIT, "echo >> theirs", COMMIT
    start(project, *steps, files={"gone": LINES * 9, "theirs": LINES * 9})
    assert "in theirs," in project.run(code=1).error["message"]
    assert last_commit() == ["M big", "D gone"] and git("show", "HEAD:big").endswith("950")


def test_a_merge_is_waited_for_and_a_nested_repository_is_left_out(project):
    start(project, "touch new inner/new", COMMIT)
    sh("git checkout -qb side; git commit -qm side --allow-empty; git checkout -q main")
    sh("git merge --no-ff --no-commit side; git init -q inner")
    assert "a merge is in progress" in project.run(code=1).error["message"]
    sh("git merge --abort")
    assert "not committed: inner" in project.resume().stderr
    assert last_commit() == ["A new"]


def test_hooks_judge_the_commit_and_may_tidy_it_but_cannot_add_the_users_work(project):
    first = start(project, f"{replacing(20, 'run')}; echo new > new", COMMIT)
    make_dirty()
    refusing = "git diff --cached --name-only | xargs echo no to >&2; exit 7"
    hook(project, "pre-commit", f"echo mended >> new; {refusing}")
    assert project.run(code=1).error["message"].endswith("nothing was committed\nno to f new")
    assert git("rev-parse", "HEAD") == first
    hook(
        project,
        "pre-commit",
        f"git show :new | tr a-z A-Z > new; {replacing(25, 'hook')}; git add -A",
    )
    hook(project, "commit-msg", 'echo "\nSeen: yes" >> "$1"')
    hook(project, "post-commit", "git log -1 --format=%B > after.log; exit 1")
    project.resume()
    assert changed("HEAD^", "HEAD") == ["run", "hook", "NEW", "MENDED"] and is_still_dirty()
    assert project.read("after.log").strip() == "Work\n\nSeen: yes"


@pytest.mark.parametrize("stash", ["git stash -qku", "git stash -qu"])
def test_a_hook_that_stashes_and_then_fails_loses_nothing(project, stash):
    start(project, f"{replacing(20, 'run')}; echo new > new", COMMIT)
    make_dirty()
    hook(project, "pre-commit", f"{stash}; exit 1")
    assert "which were restored" in project.run(code=1).stderr
    hook(project, "pre-commit", f"{stash}; git stash pop -q")
    project.resume()
    assert changed("HEAD^", "HEAD") == ["run", "new"] and is_still_dirty()


def test_a_hook_outlives_a_kill_and_a_commit_made_meanwhile_is_built_on(project):
    start(project, "echo new > new", COMMIT)
    make_dirty()
    waiting = "echo >> .git/began; until [ -e .git/go ]; do sleep 0.02; done"
    hook(project, "pre-commit", f"git stash -qku; {waiting}; git stash pop -q")
    engine = project.spawn(*project.run_args())
    wait_until(Path(".git/began").exists)
    kill(engine)
    git("update-ref", "HEAD", git("commit-tree", "-p", "HEAD", "-m", "Mine", "HEAD^{tree}"))
    Path(".git/go").touch()
    project.resume()
    assert git("log", "--format=%s").split() == ["Work", "Mine", "Start"]
    assert last_commit() == ["A new"] and is_still_dirty() and not git("stash", "list")


@pytest.mark.parametrize("word", ["update-ref", "--index-info"])
def test_a_kill_between_the_index_and_the_branch_gives_one_commit(project, word):
    start(project, replacing(20, "run"), COMMIT)
    make_dirty()
    assert run_until_killed(project, word, 1 if word == "update-ref" else 3)
    assert changed("--cached") == (["staged"] if word == "update-ref" else ["staged", "run"])
    assert project.resume().shared["results"]["b"] == git("rev-parse", "HEAD")
    assert git("rev-list", "--count", "HEAD") == "2" and is_still_dirty()


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs ssh-keygen")
def test_it_signs_if_git_would(project, tmp_path):
    start(project, "touch new", COMMIT)
    sh("git config commit.gpgSign true; git config gpg.format ssh")
    git("config", "user.signingKey", tmp_path / "key")
    assert project.run(code=1).error["step"] == "b"
    sh(f"ssh-keygen -qt ed25519 -N '' -f {tmp_path}/key")
    project.resume()
    assert "gpgsig" in git("cat-file", "commit", "HEAD")


@pytest.mark.parametrize(
    ("step", "keys", "words"),
    [
        (COMMIT, {"snapshots": False}, "snapshots: false"),
        (COMMIT | {"worktree": True}, {}, "remove that key"),
        ({"type": "sequence", "worktree": True, "body": COMMIT | {"id": "z"}}, {}, "after 'a'"),
        ({"type": "flow", "flow": "inner.yaml"}, {"snapshots": False}, "'a' cannot commit"),
    ],
)
def test_where_it_cannot_work_the_flow_is_refused(project, step, keys, words):
    project.write("inner.yaml", json.dumps({"workflow": [COMMIT | {"id": "z"}]}))
    flow(project, step, **keys)
    assert words in project.run(code=2).stderr


def test_it_needs_a_repository_but_a_flows_test_is_given_one(project):
    flow(project, "echo more >> f", COMMIT, "git show --format= | grep -x +more")
    project.write("f", LINES)
    project.write("script.yaml", "replies: {}")
    project.saage("test", "flow.yaml", code=0)
    assert "needs a git repository" in project.run(code=1).error["message"]


@pytest.mark.parametrize(
    ("work", "advice"),
    [
        ("cp .env .env.bak", "rm .env.bak"),
        ("cp .env .env.bak", "echo .env.bak >> .git/info/exclude"),
        ("cat .env >> other", "echo mended > other; git commit -qm mended other"),
    ],
)
def test_a_secret_that_the_run_copied_from_an_ignored_file_is_not_committed(project, work, advice):
    first = start(project, f"{work}; echo 1 > new", COMMIT, files={**FILES, ".gitignore": ".env\n"})
    project.write(".env", "API_TOKEN=made-up-0123456789\n")
    assert "one of your secrets" in project.run(code=1).error["message"]
    assert git("rev-parse", "HEAD") == first
    sh(advice)
    project.resume()
    assert last_commit() == ["A new"]
    assert "made-up" not in git("log", "-p")
