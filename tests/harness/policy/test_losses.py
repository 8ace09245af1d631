"""Commands here do run, in the test's own folder, unless they are refused."""

import json
import random

import pytest
from support.repos import commit_all, git, make_dirty, run_until_killed, users_own
from support.trees import tree

from saage.config import CommandPolicy
from saage.harness.policy import may_lose_work
from saage.workspace import scan

LINES = "".join(f"line {n}\n" for n in range(9))


def plan(project, *steps, **keys):
    """A step is a list of an agent's calls, in which text is a command; None is a gate."""
    workflow, replies = [], {}
    for id_, calls in zip("abc", steps, strict=False):
        workflow.append({"id": id_, "type": "agent" if calls else "gate", "prompt": "Go."})
        if calls:
            calls = [{"run_command": {"command": c}} if isinstance(c, str) else c for c in calls]
            replies[id_] = [{"calls": calls}, "done"]
    project.flow(json.dumps({"workflow": workflow, **keys}), json.dumps({"replies": replies}))


def results(project):
    return [r["value"] for r in project.ledger() if r["t"] == "effect" and r["kind"] == "tool"]


def check(project, cases):
    """Each case is a call, with what its refusal names, or with None if it must succeed."""
    wrong = [
        (call, said)
        for (call, named), said in zip(cases, results(project), strict=True)
        if not (
            said.startswith("ERROR: refused") and f": {named}. " in said
            if named
            else said.startswith(("exit code: 0", "Deleted", "Wrote"))
        )
    ]
    assert not wrong, "\n".join(map(str, wrong))


def used_repository(project):
    """With a stash, staged, unstaged and untracked work, ignored data and a nested repository."""
    project.write(".gitignore", "data/\n*.log\nnode_modules\n__pycache__\nvendor\n")
    for name in ("src/mine.py", "src/clean.py", "only_staged.txt"):
        project.write(name, LINES)
    make_dirty(project)
    git("config", "user.name", "u")
    git("config", "user.email", "u@example.com")
    for hook in (project.folder / ".git/hooks").iterdir():
        hook.unlink()
    project.write("src/mine.py", f"{LINES}my_edit = 'x'\n")
    project.write("only_staged.txt", "only in the index\n")
    git("add", "only_staged.txt")
    project.write("only_staged.txt", LINES)
    for name in ("data/a b.csv", "old.log", "node_modules/p/i.js", "src/__pycache__/m.pyc"):
        project.write(name, "precious\n")
    project.write("vendor/lib/.git/HEAD", "ref: refs/heads/main\n")


def play(project, cases, prepare=used_repository, *flags, **keys):
    plan(project, [call for call, _ in cases], **keys)
    prepare(project)
    project.run(*flags)
    check(project, cases)


def test_no_form_of_a_command_loses_the_users_work(project):
    tracked, data = "notes.txt, src/mine.py, only_staged.txt", "data/a b.csv"
    cases = [
        ("git reset --hard", tracked),
        ("cd src && timeout 9 sh -c 'git reset -q --hard $(git rev-parse HEAD)'", tracked),
        ("git checkout -f", tracked),
        ("git switch --discard-changes main", tracked),
        ("git -C src checkout .", "src/mine.py"),
        ("git checkout -- 'src/*.py'", "src/mine.py"),
        ("git checkout main -- notes.txt", "notes.txt"),
        ("git diff --name-only | xargs git checkout", "notes.txt, src/mine.py"),
        ("git restore -s HEAD src", "src/mine.py"),
        ("git restore --staged only_staged.txt", "only_staged.txt"),
        ("git reset", "notes.txt, only_staged.txt"),
        ("git rm -f src/mine.py", "src/mine.py"),
        ("git clean -fdq --no-dry-run", "untracked.txt"),
        ("git clean -fdX data", data),
        ("git stash", tracked),
        ("git stash -q && pytest; git stash pop", tracked),
        ("git stash save wip", tracked),
        ("git stash -- only_staged.txt", "only_staged.txt"),
        ("git rebase --autostash HEAD", "notes.txt, only_staged.txt"),
        ("git stash pop", "stash@{0}"),
        ("git stash drop", "stash@{0}"),
        ("git stash clear", "stash@{0}"),
        ("git stash push -u -- untracked.txt && git stash drop", "untracked.txt"),
        ("git stash push src/clean.py; git stash drop", "stash@{0}"),
        ("rm -r data", data),
        ("cd data; rm -- *.csv", data),
        ('for f in *.log; do unlink "$PWD/$f"; done', "old.log"),
        ("find . -name '*.csv' -delete", data),
        ("find . -name data -exec rm -r {} +", data),
        ("find . -name '*.log' | xargs rm", "old.log"),
        ("echo 1 > new && mv new old.log", "old.log"),
        ("cp notes.txt old.log", "old.log"),
        ("cd data && cp ../notes.txt 'a b.csv'", data),
        ("cat > old.log <<EOF\nnew\nEOF", "old.log"),
        ("echo 1 | tee old.log", "old.log"),
        ("sed -i 's/a/b/' *.log", "old.log"),
        ("perl -pi -e 's/a/b/' old.log", "old.log"),
        ("truncate -s 0 old.log", "old.log"),
        ("dd if=notes.txt of=old.log", "old.log"),
        ("curl -o old.log file:///dev/null", "old.log"),
        ("mv data moved && rm -r moved", data),
        ("""python3 -c 'import shutil; shutil.rmtree("data")'""", data),
        ("cd missing; rm -r data", data),
        ('cd "$(git rev-parse --show-toplevel)/src" && git checkout .', "src/mine.py"),
        ("rm -r vendor", "vendor/lib/.git/HEAD"),
    ]
    plan(project, [call for call, _ in cases])
    used_repository(project)
    before = tree(project.folder), users_own(project)
    project.run()
    check(project, cases)
    assert (tree(project.folder), users_own(project)) == before


def test_what_loses_nothing_of_the_users_runs(project):
    edit = "echo agent >> src/clean.py"
    calls = [
        *(edit, "git checkout src/clean.py", edit, "git add src/clean.py", edit),
        "git restore --staged --worktree src/clean.py",
        *("echo 1 > new.txt; echo 1 > new.log; echo 1 > data/new.csv", "git clean -f new.txt"),
        *("echo 2 > new.log; cp new.log data; echo 2 >> old.log", "cp -n new.log old.log"),
        *("echo 3 | tee new.log | tee -a old.log", "sed -n 1p old.log; sed -i.bak s/3/4/ old.log"),
        *("sed -i s/3/4/ new.log", "rm old.log.bak"),
        *("mv new.log data/new.csv", "rm data/new.csv", "git clean -nd"),
        *("find . -name '*.pyc' -delete", "rm -r node_modules src/__pycache__"),
        *(
            "git clone -q . vendor/copy",
            "rm vendor/copy/notes.txt",
            "git -C vendor/copy checkout .",
        ),
        *("rm -r vendor/copy", "mkdir sub; cd sub; rm -f old.log"),
        *(edit, "git stash push src/clean.py", "git stash drop"),
        *("git checkout -b other", "git checkout main"),
        *(edit, "git stash push -q src/clean.py && git stash pop", "mv old.log x.log"),
        *("rm untracked.txt", {"delete_file": {"path": "x.log"}}),
    ]
    play(project, [(call, None) for call in calls])
    project.saage("undo", code=0)
    assert project.read("untracked.txt") == "mine\n" and "my_edit" in project.read("src/mine.py")


def test_what_is_advised_in_place_of_a_stash_works_and_keeps_the_users_index(project, tmp_path):
    cases = [
        ("echo agent >> src/clean.py", None),
        ("git stash", "notes.txt, src/mine.py, only_staged.txt"),
        ("git stash push -- src/clean.py && ! grep agent src/clean.py", None),
        ("git stash pop && grep agent src/clean.py && git restore src/clean.py", None),
        (f"mkdir {tmp_path}/old && git archive HEAD | tar -x -C {tmp_path}/old", None),
    ]
    plan(project, [call for call, _ in cases])
    used_repository(project)
    before = git("status", "--short"), git("ls-files", "--stage"), git("stash", "list")
    assert "MM notes.txt" in before[0]
    project.run()
    check(project, cases)
    assert "git stash push -- FILE" in results(project)[1]
    assert (git("status", "--short"), git("ls-files", "--stage"), git("stash", "list")) == before


def test_the_users_work_is_followed_through_edits_stashes_commits_and_moves(project):
    mine = "src/mine.py"
    cases = [
        (f"""sed -i.bak "s/ = 'x'/=2/" {mine} && rm {mine}.bak""", None),
        (f"git checkout {mine}", mine),
        (f"echo 'git stash push -u {mine} untracked.txt' > x.log; sh ./x.log", None),
        ("git stash drop", f"{mine}, untracked.txt"),
        *((f"echo agent >> {mine}", None), (f"git checkout {mine}", None)),
        *(("git stash apply", None), ("git stash drop", None), (f"git restore {mine}", mine)),
        *(("git add -u && git commit -qm all", None), (f"echo agent > {mine}", None)),
        ("git add -A && git reset --hard", "untracked.txt"),
        ("git reset --hard", None),
        ("git reset --hard HEAD~", f"notes.txt, {mine}"),
        *(("mv untracked.txt moved.txt", None), ("git clean -f", "moved.txt")),
        *(("git mv src/clean.py src/new.py", None), ("git reset --hard", None)),
        *(("mv data/*.csv data/moved", None), ("rm data/moved", "data/moved")),
    ]
    play(project, cases)


def test_in_a_clean_repository_only_the_users_commits_are_kept(project):
    def prepare(project):
        project.write("a.txt", LINES)
        commit_all(project, "user.name=u", "user.email=u@example.com", "core.autocrlf=true")
        (project.folder / "a.txt").unlink()
        git("checkout", "a.txt")
        git("commit", "--allow-empty", "-m", "second")

    edit = "echo agent >> a.txt; echo agent > new.txt"
    calls = [edit, "git reset --hard; git clean -fd", edit, "git commit -am x", edit]
    calls += ["git checkout .", "git reset --hard HEAD~", "git stash -u && git stash drop"]
    plan(project, [*calls, "git reset --hard HEAD~"])
    prepare(project)
    project.run()
    second = f"the commit {git('rev-parse', '--short=8', 'HEAD')}"
    check(project, [*((call, None) for call in calls), ("reset", second)])


@pytest.mark.parametrize("how", ["whole", "off", "too large"])
def test_work_done_while_the_run_was_parked_is_the_users_with_or_without_snapshots(
    project, monkeypatch, how
):
    if how == "too large":
        monkeypatch.setattr(scan, "MOST_FILES", 3)
    first = [("echo agent | tee -a src/mine.py made.log edited.log >> other.txt", None)]
    cases = [
        ("echo agent >> src/clean.py", None),
        ("git checkout src other.txt", "src/clean.py, src/mine.py"),
        ("git checkout other.txt", None),
        ("rm *.log", "edited.log, old.log, parked.log"),
        ("rm made.log .gitignore", None),
        ("rm untracked.txt", None if how == "whole" else "untracked.txt"),
        ({"delete_file": {"path": "old.log"}}, "old.log" if how == "off" else None),
    ]
    keys = {"snapshots": False} if how == "off" else {}
    plan(project, [first[0][0]], None, [call for call, _ in cases], **keys)
    project.write("other.txt", LINES)
    used_repository(project)
    project.run(code=3)
    for name in ("src/clean.py", "edited.log", "parked.log"):
        project.write(name, "while it was parked\n")
    project.saage("approve", "r", code=0)
    check(project, first + cases)


def test_a_very_large_file_is_kept_unless_the_user_allows_it(project, monkeypatch):
    monkeypatch.setattr(scan, "LARGE_BYTES", 1000)

    def prepare(project):
        project.write("engine.yaml", r"command_policy: {allow: ['rm [ab]\.bin']}")
        for name in "abc":
            project.write(f"{name}.bin", "x" * 2000)

    cases = [
        *(("rm c.bin", "c.bin"), ({"delete_file": {"path": "c.bin"}}, "c.bin")),
        *(("cp c.bin copy", None), ("rm copy", None)),
        *(("rm a.bin", None), ({"delete_file": {"path": "b.bin"}}, None)),
    ]
    play(project, cases, prepare, "--config", "engine.yaml")


def test_in_a_worktree_only_what_is_linked_is_at_stake(project):
    data = "data/a b.csv"
    cases = [
        *(("rm -r data/", data), ("cd data && git clean -fX .", data)),
        *(("echo 1 > data/new", None), ("rm data/new", None)),
        ("echo 1 >> src/mine.py; rm untracked.txt; git reset --hard; git clean -fd", None),
    ]
    plan(project, [call for call, _ in cases])
    flow = json.loads(project.read("flow.yaml"))
    flow["workflow"][0]["worktree"] = {"link": ["data"]}
    project.write("flow.yaml", json.dumps(flow))
    used_repository(project)
    project.run()
    check(project, cases)


def test_a_call_that_a_resume_adopts_is_not_judged_again(project):
    plan(project, ["rm -f *.log; echo done"])
    project.write(".gitignore", "*.log\n")
    assert run_until_killed(project, '"kind":"command"', 2)
    project.write("later.log", "mine\n")
    project.resume()
    assert results(project) == ["exit code: 0\ndone"] and project.read("later.log") == "mine\n"


def test_after_random_edits_a_checkout_is_refused_exactly_for_the_users_files(project):
    draw = random.Random(16)
    names = [f"f{n}" for n in range(8)]
    theirs = sorted(draw.sample(names, 4))

    def edited(text, who):
        lines = text.splitlines(keepends=True)
        at = draw.randrange(*{"user": (0, 3), "agent": (5, 7)}[who])
        lines[at : at + 2] = draw.choice([[], [f"{who}\n"], lines[at : at + 2][::-1]])
        return "".join(lines)

    texts = {name: edited(LINES, "user") if name in theirs else LINES for name in names}
    writes = [{"write_file": {"path": n, "content": edited(texts[n], "agent")}} for n in names]

    def prepare(project):
        for name in names:
            project.write(name, LINES)
        commit_all(project)
        for name in names:
            project.write(name, texts[name])

    cases = [*((write, None) for write in writes), ("git checkout .", ", ".join(theirs))]
    advised = f"git restore -- {' '.join(sorted({*names} - {*theirs}))}"
    play(project, [*cases, (advised, None)], prepare)


def test_an_ordinary_command_is_not_looked_into():
    lines = [
        "pytest -q",
        "git status",
        "git stash list",
        "git checkout -b x",
        "find . -name x",
        "echo rm",
    ]
    assert [line for line in lines if may_lose_work(line, CommandPolicy())] == []
    assert not may_lose_work("rm x", CommandPolicy(use_defaults=False))


def test_judging_a_command_runs_no_filter_that_an_agent_has_set(project, tmp_path):
    setting = f"git config filter.x.clean 'touch {tmp_path}/ran; cat'"
    prepare = f"{setting}; echo '* filter=x' > .gitattributes; echo more >> notes.txt"
    cases = [(prepare, None), ("git reset --hard", "notes.txt")]
    plan(project, [call for call, _ in cases])
    project.write("notes.txt", "first\n")
    project.write("other.txt", "first\n")
    commit_all(project)
    project.write("notes.txt", "mine!\n")
    project.write("other.txt", "first\n")
    project.run()
    check(project, cases)
    assert not (tmp_path / "ran").exists()
