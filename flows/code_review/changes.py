"""Finds the change to review. The branch has no say in what is left out, nor in the rules."""

import json
import os
import re
import subprocess
import sys
import tempfile
from hashlib import sha256
from pathlib import Path
from typing import NoReturn

from pathspec import GitIgnoreSpec

TARGET_VARIABLES = (
    "GITHUB_BASE_REF",
    "CI_MERGE_REQUEST_TARGET_BRANCH_NAME",
    "BITBUCKET_PR_DESTINATION_BRANCH",
    "BUILDKITE_PULL_REQUEST_BASE_BRANCH",
    "SYSTEM_PULLREQUEST_TARGETBRANCH",
    "CHANGE_TARGET",
)
LOCK_FILES = GitIgnoreSpec.from_lines(
    [
        *("*.lock", "*.lockb", "*.lockfile", "*.lock.json", "package-lock.json", "pnpm-lock.yaml"),
        *("*.lock.hcl", "go.sum", "npm-shrinkwrap.json", "Package.resolved", "pylock.toml"),
    ]
)
GENERATED = GitIgnoreSpec.from_lines(
    ["*.min.js", "*.min.css", "*.js.map", "*.css.map", "*_pb2.py", "*_pb2_grpc.py", "*.pb.go"]
)
GENERATED_HEADER = re.compile(r"@generated\b|generated .*do not edit", re.IGNORECASE)
DIFF = ("diff", "--relative", "--no-color", "--no-ext-diff", "--no-textconv", "--text", "-M")


def git(*arguments: str, ok: tuple[int, ...] = (0,), stdin: str = "", **variables: str) -> str:
    command = ["git", "--literal-pathspecs", "-c", "core.quotePath=false", *arguments]
    environment = os.environ | variables
    ran = subprocess.run(command, input=os.fsencode(stdin), env=environment, capture_output=True)
    if ran.returncode not in ok:
        sys.exit(f"git {arguments[0]} failed: {ran.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(ran.stdout)


def ask(*arguments: str) -> str:
    """Empty if git has no answer."""
    return git(*arguments, ok=(0, 1, 128)).strip()


def commit(name: str) -> str:
    return ask("rev-parse", "--verify", "-q", "--end-of-options", f"{name}^{{commit}}")


def cannot(problem: str, remotes: list[str]) -> NoReturn:
    if remotes:
        deepen = " --unshallow" if ask("rev-parse", "--is-shallow-repository") == "true" else ""
        fetch = f"git fetch{deepen} {remotes[0]} '+refs/heads/*:refs/remotes/{remotes[0]}/*'"
        problem += f"\nFetch the history, and then resume: {fetch}"
    sys.exit(f"{problem}\nTo compare with another branch or commit, resume with --set base=NAME")


def default_branch(remotes: list[str]) -> str:
    """The nearest of its copies, since either yours or the remote's may be behind."""
    heads = [ask("symbolic-ref", "--short", f"refs/remotes/{remote}/HEAD") for remote in remotes]
    names = [os.environ.get("CI_DEFAULT_BRANCH"), *(head.partition("/")[2] for head in heads)]
    current = ask("symbolic-ref", "--short", "HEAD")
    for name in filter(None, [*names, "main", "master", "trunk"]):
        copies = [f"{remote}/{name}" for remote in remotes] + [name] * (name != current)
        if found := [copy for copy in copies if commit(copy)]:
            return min(found, key=lambda copy: int(git("rev-list", "--count", f"{copy}..HEAD")))
        if name == current:
            return "HEAD"
    if (
        not remotes
        and git("for-each-ref", "--format=%(refname:short)", "refs/heads") == f"{current}\n"
    ):
        return "HEAD"
    cannot("Cannot tell which is the default branch.", remotes)


def find_base(given: str) -> tuple[str, str, bool]:
    """Its name, the merge base, and whether uncommitted work counts."""
    remotes = sorted(git("remote").split(), key=lambda remote: remote != "origin")
    if not given and not commit("HEAD"):
        return "the start", git("hash-object", "-t", "tree", "--stdin").strip(), True
    targets = [os.environ.get(name, "").removeprefix("refs/heads/") for name in TARGET_VARIABLES]
    target = next(filter(None, targets), "") if remotes and not given else ""
    name = given or target or default_branch(remotes)
    copies = [f"{remote}/{name}" for remote in remotes]
    if not (base := next(filter(commit, copies if target else [name, *copies]), "")):
        cannot(f"This clone has no branch or commit {name}.", remotes)
    since = ask("merge-base", commit(base), "HEAD")
    # Where a shallow clone ends, it may hide a nearer merge base.
    shallow = Path(git("rev-parse", "--git-path", "shallow").strip())
    ends = set(shallow.read_text().split()) if shallow.exists() else set()
    is_cut = ends and not ends.isdisjoint(git("rev-list", f"{commit(base)}...HEAD").split())
    if not since or (is_cut and since != commit(base)):
        cannot(f"This clone does not show where HEAD left {base}.", remotes)
    return base, since, not target


def changed_files(span: list[str], is_uncommitted: bool) -> dict[str, list[str]]:
    """By path, the arguments that give its diff."""
    words = iter(git(*DIFF, "--name-status", "-z", *span, "--", ".").split("\0")[:-1])
    files = {}
    for status in words:
        names = [next(words) for _ in range(2 if status[0] in "RC" else 1)]
        files[names[-1]] = [*span, "--", *names]
    if is_uncommitted:
        new = git("ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]
        for name in new:
            if not re.fullmatch(r"review-[^/]*\.md", name):
                files[name] = ["--no-index", "--", "/dev/null", name]
    return files


def marked_generated(since: str, names: list[str]) -> set[str]:
    """By the .gitattributes of the base."""
    with tempfile.TemporaryDirectory() as folder:
        index = os.path.join(folder, "index")
        git("read-tree", since, GIT_INDEX_FILE=index)
        asking = ("check-attr", "--cached", "-z", "--stdin", "linguist-generated")
        said = git(*asking, stdin="\0".join(names), GIT_INDEX_FILE=index).split("\0")
    return {
        name for name, value in zip(said[::3], said[2::3], strict=False) if value in ("set", "true")
    }


def why_left_out(name: str, since: str, marked: set[str], own: GitIgnoreSpec) -> str:
    if name.endswith("/"):
        return "another repository"
    if os.path.isfile(name) and not os.path.islink(name):
        with open(name, "rb") as file:
            if b"\0" in file.read(8000):
                return "binary"
    if (is_listed := own.check_file(name).include) is not None:
        return "leave_out" if is_listed else ""
    if LOCK_FILES.match_file(name):
        return "lock file"
    header = "\n".join(ask("cat-file", "blob", f"{since}:./{name}")[:1000].split("\n")[:5])
    is_generated = name in marked or GENERATED.match_file(name) or GENERATED_HEADER.search(header)
    return "generated" if is_generated else ""


def readable(text: str) -> str:
    return os.fsencode(text).decode(errors="replace").replace("\0", "\ufffd")


def for_reviewers(since: str, diff: str, left_out: list[str]) -> str:
    log = ("log", "--no-merges", "--no-show-signature", "--format=%h %B", f"{since}..HEAD")
    parts = {
        "What it is meant to do": sys.stdin.buffer.read().decode(errors="replace").strip(),
        "Its commits, newest first": readable(ask(*log, "--", "."))[:20000],
        "Changed, but left out of this review": "\n".join(left_out)[:4000],
        "The diff": diff,
    }
    change = "\n\n".join(f"{title}:\n{text}" for title, text in parts.items() if text)
    tag = f"change-{sha256(change.encode()).hexdigest()[:12]}"  # which its text cannot close
    files = (ask("cat-file", "blob", f"{since}:./{name}") for name in ("AGENTS.md", "CLAUDE.md"))
    rules = readable(next(filter(None, files), ""))[:20000]
    opening = f"The project's own rules, from before this change:\n{rules}\n\n" if rules else ""
    return f"{opening}<{tag}>\n{change}</{tag}>"


def main(given: str, max_bytes: str, *leave_out: str) -> None:
    base, since, is_uncommitted = find_base(given)
    files = changed_files([since] if is_uncommitted else [since, "HEAD"], is_uncommitted)
    marked, own = marked_generated(since, list(files)), GitIgnoreSpec.from_lines(leave_out)
    patches, left_out = {}, []
    for name, arguments in files.items():
        why = why_left_out(name, since, marked, own)
        patch = "" if why else git(*DIFF, *arguments, ok=(0, 1))
        if why or ("\0" in patch and not os.path.lexists(name)):
            left_out.append(readable(f"{name} ({why or 'binary'})"))
        else:
            patches[readable(name)] = readable(patch)
    diff = "".join(patches.values())
    if (size := len(diff.encode())) > int(max_bytes):
        largest = sorted(patches, key=lambda name: -len(patches[name]))[:5]
        sys.exit(
            f"The diff against {base} is {size} bytes, which is over max_bytes. Largest: "
            + ", ".join(f"{name} ({len(patches[name])})" for name in largest)
            + f"\nResume with --set max_bytes={size}, or name files under leave_out."
        )
    about = {"base": base, "since": since[:10], "files": list(patches), "left_out": left_out}
    print(json.dumps({"about": about, "text": for_reviewers(since, diff, left_out)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
