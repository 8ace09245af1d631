"""Makes a trial commit of a worktree's changes and nothing else, for the user to see and to check.

A worktree starts from the user's files, uncommitted work included. So the commit is never a picture
of any folder: it is the worktree's own changes, applied to the branch in a scratch index.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PROPOSALS = "refs/saage/proposals"  # keeps a commit from `git gc` while the gate waits
SHOWN = 100_000
LISTED = 30


class GitError(Exception):
    pass


@dataclass
class Git:
    """A repository, perhaps on other files and another index than its own."""

    top: str = "."
    files: Path | None = None
    index: Path | None = None

    def raw(self, *arguments: str, given: bytes = b"") -> bytes:
        variables = {**os.environ, "GIT_LITERAL_PATHSPECS": "1"}
        if self.index:
            variables["GIT_INDEX_FILE"] = str(self.index)
        if self.files:
            folder = Git(self.top)("rev-parse", "--absolute-git-dir")
            variables.update(GIT_DIR=folder, GIT_WORK_TREE=str(self.files))
        command, place = ["git", *arguments], self.files or self.top
        ran = subprocess.run(command, cwd=place, env=variables, input=given, capture_output=True)
        if ran.returncode:
            raise GitError(ran.stderr.decode(errors="replace").strip())
        return ran.stdout

    def __call__(self, *arguments: str, given: bytes = b"") -> str:
        return os.fsdecode(self.raw(*arguments, given=given)).rstrip("\n")

    def need(self, complaint: str, *arguments: str) -> str:
        try:
            return self(*arguments)
        except GitError as error:
            sys.exit(f"{error}\n{complaint}")


def look(_: Path, remote: str | None = None) -> None:
    git, wanted = Git(), "Give the top folder of a git repository as --workspace."
    if git.need(wanted, "rev-parse", "--show-prefix"):
        sys.exit(wanted)
    head = git.need("The repository has no commit yet.", "rev-parse", "--verify", "HEAD")
    git.need("Tell git who you are: set user.name and user.email.", "var", "GIT_COMMITTER_IDENT")
    if remote is not None:
        git.need(f"There is no remote named {remote}.", "remote", "get-url", "--", remote)
    # Under .git, where no agent's file tool and no pull can write.
    store = Path(git("rev-parse", "--git-common-dir")).resolve() / "saage-checks.json"
    changed = git("--no-optional-locks", "status", "--porcelain", "--no-renames").splitlines()
    names = [line[3:] for line in changed[:LISTED]] + (["..."] if changed[LISTED:] else [])
    facts = {"top": os.getcwd(), "branch": _branch(git), "head": head[:12], "store": str(store)}
    print(json.dumps({**facts, "uncommitted": ", ".join(names)}))


def offer(scratch: Path, top: str, message: str, earlier: str | None = None) -> None:
    own, user = Git(index=scratch / "own"), Git(top)
    start = os.environ["SAAGE_WORKTREE_START"]  # an agent may have moved HEAD
    own("read-tree", start)
    own("add", "-A")
    paths = own.raw("diff-index", "--cached", "--name-only", "-z", start)
    (old := scratch / "old").mkdir()
    had = own.raw("diff-index", "--cached", "--name-only", "--diff-filter=a", "-z", start)
    base = Git(index=scratch / "base")
    base("read-tree", start)
    base("checkout-index", f"--prefix={old.as_posix()}/", "-z", "--stdin", given=had)
    head, trees = user("rev-parse", "HEAD"), []
    for files in (old, Path.cwd()):  # read by the user's git, for its line endings and filters
        git = Git(top, files, scratch / "reading")
        git("read-tree", head)
        git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", given=paths)
        trees.append(git("write-tree"))
    clash = "your uncommitted work. Commit that work, and resume"
    commit = _commit(top, head, _applied(scratch, top, head, *trees, clash=clash), message)
    if earlier:
        user("update-ref", "-d", f"{PROPOSALS}/{earlier}")
    user("update-ref", f"{PROPOSALS}/{commit}", commit)
    options = ("--stat", "--patch", "--format=%B", "--no-color", "--no-ext-diff", "--no-textconv")
    diff = user.raw("show", *options, commit).decode(errors="replace")
    if len(diff) > SHOWN:
        diff = f"{diff[:SHOWN]}\n[{len(diff) - SHOWN:,} more characters are not shown]"
    print(json.dumps({"commit": commit, "diff": diff}))


def settle(scratch: Path, top: str, proposal: str) -> None:
    if os.path.samefile(top, "."):
        sys.exit("This replaces the current folder's files, so it runs only in a worktree.")
    user, commit = Git(top), proposal
    if (head := user("rev-parse", "HEAD")) != user("rev-parse", f"{proposal}^"):
        tree = _applied(scratch, top, head, f"{proposal}^", proposal, clash="newer commits")
        commit = _commit(top, head, tree, user("log", "-1", "--format=%B", proposal))
    entries = (entry.partition("\t") for entry in user("ls-tree", "-rz", commit).split("\0"))
    submodules = tuple(f"{path}/" for facts, _, path in entries if facts.startswith("160000"))
    for name in Git()("ls-files", "-z").split("\0"):
        if name and not name.startswith(submodules):
            os.unlink(name)
            with suppress(OSError):
                os.removedirs(os.path.dirname(name))
    here = Git(top, Path.cwd(), scratch / "checkout")
    here("read-tree", commit)
    here("checkout-index", "--all", "--force")
    print(f"commit={commit}")


def ready(_: Path, branch: str, checked: str, proposal: str) -> None:
    """The files have been merged. They may be committed only where they were checked."""
    git = Git()
    if _branch(git) != branch:
        sys.exit(f"The goal is for the branch {branch}. Switch back to it, and resume.")
    if git("rev-parse", "HEAD") != git("rev-parse", f"{checked}^"):
        sys.exit(f"{branch} has moved since the last checks. The goal is in the commit {checked}.")
    git("update-ref", "-d", f"{PROPOSALS}/{proposal}")


def merge(scratch: Path, branch: str, commit: str, proposal: str) -> None:
    """Moves the branch, and keeps what the user has staged. Runs begun with 0.1.0 call this."""
    git = Git()
    head, parent = git("rev-parse", "HEAD", f"{commit}^").split()
    if _branch(git) != branch:
        sys.exit(f"The goal is for the branch {branch}. Switch back to it, and resume.")
    if head not in (parent, commit):
        sys.exit(f"{branch} has moved since the last checks. The goal is in the commit {commit}.")
    clash = "what you have staged. Unstage that, and resume"
    staged = _applied(scratch, ".", git("write-tree"), parent, commit, clash=clash)
    paths = git.raw("diff-tree", "-r", "--name-only", "-z", parent, commit)
    git("reset", "-q", staged, "--pathspec-from-file=-", "--pathspec-file-nul", given=paths)
    git("update-ref", "-m", "saage: goal", "HEAD", commit, head)
    git("update-ref", "-d", f"{PROPOSALS}/{proposal}")


def _branch(git: Git) -> str:
    ref = git.need("No branch is checked out.", "symbolic-ref", "HEAD")
    return ref.removeprefix("refs/heads/")


def _applied(scratch: Path, top: str, onto: str, old: str, new: str, *, clash: str) -> str:
    """The tree `onto`, with the changes from `old` to `new`."""
    git = Git(top, index=scratch / "applying")
    git("read-tree", onto)
    patch = git.raw("diff-tree", "-p", "--binary", "--full-index", old, new)
    try:
        if patch:
            git("apply", "--cached", "--3way", "--whitespace=nowarn", given=patch)
    except GitError as error:
        sys.exit(f"{error}\nThe goal's changes cannot be kept apart from {clash}.")
    return git("write-tree")


def _commit(top: str, parent: str, tree: str, message: str) -> str:
    git = Git(top)
    if tree == git("rev-parse", f"{parent}^{{tree}}"):
        sys.exit("The goal changes nothing on the branch, so there is nothing to deliver.")
    signs = git("config", "--type=bool", "--default=false", "commit.gpgsign") == "true"
    text = f"{message.strip()}\n".encode()
    return git("commit-tree", *["-S"] * signs, "-p", parent, tree, given=text)


if __name__ == "__main__":
    actions: list[Callable[..., None]] = [look, offer, settle, ready, merge]
    action = next(each for each in actions if each.__name__ == sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        try:
            action(Path(folder), *sys.argv[2:])
        except GitError as error:
            sys.exit(f"git: {error}")
