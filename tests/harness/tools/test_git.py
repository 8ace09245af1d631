import shutil
import subprocess

import pytest

from saage.config import CommandPolicy, Sandbox


def git(folder, *words):
    identity = ["-c", "user.name=User", "-c", "user.email=user@example.com"]
    return subprocess.check_output(["git", *identity, *words], cwd=folder, text=True).rstrip("\n")


def commit_all(folder):
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "Save")


@pytest.fixture
def repo(work, make):
    make({"a.txt": "one\n"})
    git(work, "init", "-qb", "main")
    commit_all(work)
    return work


@pytest.fixture
def outer(work, make):
    """A repository of which the workspace is a sub-folder."""
    make({"theirs.txt": "one\n", "work/a.txt": "one\n"}, work.parent)
    git(work.parent, "init", "-qb", "main")
    commit_all(work.parent)
    return work.parent


def test_a_first_commit_with_no_identity(agent, work, make):
    git(work, "init", "-qb", "main")
    git(work, "config", "user.useConfigOnly", "true")
    assert agent("git_log") == "No commits."
    make({"é.txt": "one\n", "-A": ""})
    assert "?? é.txt" in agent("git_status")
    agent("git_add", paths="é.txt")
    assert "+one" not in agent("git_diff")
    assert "+one" in agent("git_diff", staged=True)
    message = "--amend $(touch x) 'it'\n\n# Body"
    assert "1 file changed" in agent("git_commit", message=message)
    assert git(work, "log", "--format=%an %B") == f"saage {message}"
    assert "saage: --amend" in agent("git_log", n=1)
    assert agent("git_commit", message="Again").startswith("ERROR")
    assert agent("git_add", paths=["-A"]) == "add '-A'"


def test_the_users_identity_is_used(agent, repo, make):
    git(repo, "config", "user.name", "Configured")
    make({"a.txt": "two\n"})
    agent("git_add", paths=["."])
    agent("git_commit", message="Two")
    assert git(repo, "log", "-1", "--format=%an") == "Configured"
    assert agent("git_status") == "## main\nNothing to commit: the workspace is clean."


def test_branches(agent, repo):
    assert agent("git_branch", name="one") == "Created the branch one."
    agent("git_checkout", ref="two", create=True)
    assert agent("git_branch") == "  main\n  one\n* two"
    agent("git_checkout", ref="one")
    assert git(repo, "branch", "--show-current") == "one"
    git(repo, "remote", "add", "origin", str(repo))
    git(repo, "update-ref", "refs/remotes/origin/theirs", "HEAD")
    agent("git_checkout", ref="theirs")
    assert git(repo, "branch", "--show-current") == "theirs"


@pytest.mark.parametrize("ref", ["a.txt", ".", "-f", "--force", "--", "main -- a.txt", "", "a\0"])
def test_checkout_takes_no_path_or_option(agent, repo, make, ref):
    make({"a.txt": "unsaved\n"})
    assert agent("git_checkout", ref=ref).startswith("ERROR")
    assert (repo / "a.txt").read_text() == "unsaved\n"


def test_a_branch_name_is_no_option(agent, repo):
    assert agent("git_branch", name="-D").startswith("ERROR")
    assert agent("git_checkout", ref="--orphan", create=True).startswith("ERROR")


def test_checkout_keeps_ignored_files_and_the_definition(agent, repo, make):
    git(repo, "checkout", "-qb", "other")
    make({"model.pt": "theirs", "a.txt": "two\n"})
    commit_all(repo)
    git(repo, "checkout", "-q", "main")
    agent.configure(definition=frozenset({repo / "a.txt"}))
    assert "flow's definition" in agent("git_checkout", ref="other")
    agent.configure(definition=frozenset())
    make({".gitignore": "*.pt", "model.pt": "trained"})
    assert agent("git_checkout", ref="other").startswith("ERROR")
    assert (repo / "model.pt").read_text() == "trained"


def test_a_sub_folder_commits_only_what_is_staged_in_it(agent, outer, make):
    make({"theirs.txt": "staged\n", "new.txt": "staged\n", "loose.txt": ""}, outer)
    git(outer, "add", "theirs.txt", "new.txt")
    make({"a.txt": "two\n"})
    assert agent("git_status") == "## main\n M a.txt"
    assert agent("git_diff", staged=True) == "No changes."
    assert "--- a/a.txt" in agent("git_diff")
    for path in ("..", "../loose.txt", ":/", ":(top)loose.txt"):
        assert agent("git_add", paths=[path]).startswith("ERROR")
    assert agent("git_commit", message="Nothing").startswith("ERROR")
    agent("git_add", paths=["."])
    make({"a.txt": "three\n"})
    agent("git_commit", message="Mine")
    assert git(outer, "show", "--format=", "--name-only") == "work/a.txt"
    assert git(outer, "show", "HEAD:work/a.txt") == "two"
    assert git(outer, "status", "-s") == "A  new.txt\nM  theirs.txt\n M work/a.txt\n?? loose.txt"
    assert not list((outer / ".git").glob("saage-*"))


def test_a_sub_folder_switches_only_if_nothing_outside_changes(agent, outer, make):
    git(outer, "branch", "old")
    make({"theirs.txt": "two\n"}, outer)
    commit_all(outer)
    git(outer, "branch", "near")
    make({"a.txt": "two\n"})
    commit_all(outer)
    assert len(agent("git_log").split("\n")) == 2
    assert "outside the workspace" in agent("git_checkout", ref="old")
    agent("git_checkout", ref="near")
    assert (outer / "work/a.txt").read_text() == "one\n"


def test_saages_home_is_never_staged(agent, home, make):
    make({".saage/credentials.toml": "key", "mine.txt": ""}, home)
    git(home, "init", "-q")
    agent.configure(workspace=home)
    agent("git_add", paths=["."])
    assert git(home, "ls-files") == "mine.txt"


def test_the_users_own_rules_hold_for_git_tools(agent, repo):
    agent.configure(policy=CommandPolicy(deny=(r"\bgit branch\b",)))
    assert agent("git_branch", name="x").startswith("ERROR: refused")


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_commands_and_git_run_in_the_sandbox(agent, repo, home):
    (home / ".saage/credentials.toml").write_text("made-up")
    agent.configure(sandbox=Sandbox("workspace"))
    listing = agent("run_command", command="echo two > a.txt; ls ~/.saage")
    assert listing.startswith("exit code") and "credentials.toml" not in listing
    agent("git_add", paths=["a.txt"])
    assert "1 file changed" in agent("git_commit", message="Inside")


def test_no_repository(agent, work):
    agent.configure(variables=lambda: {"GIT_CEILING_DIRECTORIES": str(work.parent), "LC_ALL": "C"})
    assert agent("git_diff").startswith("ERROR: fatal: not a git repository")


def test_a_diff_shows_new_files_and_leaves_the_repository_alone(agent, repo, make):
    odd = 'sub/-[x] "é"\n.txt'
    make({"a.txt": "two\n", odd: "fresh\n", ".gitignore": "*.log", "x.log": "no", "sub/.env": "no"})
    git(repo, "init", "-q", "nested")
    before = {file: file.read_bytes() for file in (repo / ".git").rglob("*") if file.is_file()}
    diff = agent("git_diff")
    assert "+two" in diff and "+fresh" in diff and "+no" not in diff
    assert before == {f: f.read_bytes() for f in (repo / ".git").rglob("*") if f.is_file()}
    assert "+two" not in (diff := agent("git_diff", path="sub")) and "+fresh" in diff
    assert "does not exist" in agent("git_diff", path="bus")
    make({f"many/{number}": "x" for number in range(201)})
    assert "201 new files" in agent("git_diff", path="many")


def test_a_diff_against_a_ref_stays_in_the_workspace(agent, outer, work, make):
    make({"work/a.txt": "two\n", "theirs.txt": "private\n"}, outer)
    commit_all(outer)
    make({"work/new.txt": "fresh\n", "other.txt": "private\n"}, outer)
    diff = agent("git_diff", ref="HEAD~1")
    assert "+two" in diff and "+++ b/new.txt" in diff and "private" not in diff
    assert "+two" in (diff := agent("git_diff", ref="HEAD~1..HEAD")) and "fresh" not in diff
    for ref in ("--output=made", "HEAD:theirs.txt", "$(touch made)", "a.txt"):
        assert agent("git_diff", ref=ref).startswith("ERROR")
    assert agent("git_diff", path="../theirs.txt").startswith("ERROR")
    assert agent("git_diff", path="--output=made").startswith("No changes")
    assert not (work / "made").exists()
