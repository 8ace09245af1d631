"""Real git repositories, and engines that die at a chosen instant."""

import subprocess
import sys

# Dies by SIGKILL just after the n-th ledger line, git call or written file whose text has a word.
_DYING = """
import os, sys
from saage.cli import main
from saage.runs.ledger import LedgerWriter
from saage.workspace import git, merge, restore, snapshots

word, left = sys.argv.pop(1), int(sys.argv.pop(1))

def watch(owner, name, label=''):
    real = getattr(owner, name)
    def watched(*args, **kwargs):
        global left
        result = real(*args, **kwargs)
        left -= word in f"{label} {name} {args[1:]}"
        if left == 0:
            os.kill(os.getpid(), 9)
        return result
    setattr(owner, name, watched)

watch(LedgerWriter, "append"), watch(git.Git, "attempt"), watch(merge, "_put")
watch(snapshots.Snapshots, "plan", "restoring"), watch(restore, "_write", "restoring")
watch(restore, "_remove_folder", "restoring")
main()
"""


def git(*args, cwd=None):
    identity = ("-c", "user.name=t", "-c", "user.email=t@example.com")
    done = subprocess.run(["git", *identity, *args], cwd=cwd, capture_output=True, check=True)
    return done.stdout.decode().strip()


def commit_all(project, *settings):
    git("init", "-q", "-b", "main", cwd=project.folder)
    for setting in settings:
        git("config", *setting.split("="))
    git("add", "-A")
    git("commit", "-qm", "first")


def make_dirty(project):
    """Commit what is there, then leave work of every kind lying about, and hooks that tell."""
    project.write("notes.txt", "committed\n")
    commit_all(project)
    project.write("notes.txt", "stashed\n")
    git("stash", "-q")
    project.write("notes.txt", "staged\n")
    git("add", "notes.txt")
    project.write("notes.txt", "staged\nand not staged\n")
    project.write("untracked.txt", "mine\n")
    for hook in ("reference-transaction", "post-checkout", "pre-commit", "post-index-change"):
        project.write(f".git/hooks/{hook}", f"#!/bin/sh\ntouch {project.folder}/.git/hooked\n")
        (project.folder / ".git/hooks" / hook).chmod(0o755)


def users_own(project):
    """All that is the user's in a repository from `make_dirty`, byte for byte."""
    dot_git = project.folder / ".git"
    files = [path for path in dot_git.rglob("*") if path.is_file()]
    theirs = [p for p in files if not {"objects", "saage"} & {*p.relative_to(dot_git).parts}]
    theirs += [project.folder / "notes.txt", project.folder / "untracked.txt"]
    return {str(path.relative_to(project.folder)): path.read_bytes() for path in theirs}


def run_until_killed(project, word, count, *args):
    """Whether the engine died before it was done."""
    command = [sys.executable, "-c", _DYING, word, str(count), *(args or project.run_args())]
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.run(command, cwd=project.folder, timeout=120, **quiet).returncode == -9


def worktrees_left(project):
    folders = (project.run_folder() / name for name in ("worktrees", "spares"))
    return [path.name for folder in folders for path in folder.glob("*")]
