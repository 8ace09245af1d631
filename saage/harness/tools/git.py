"""The git tools. Each is one command, so that it is sandboxed and resumed like any other."""

from __future__ import annotations

import os
import re
import shlex
from typing import Annotated

import msgspec
from msgspec import Meta

from saage.harness.policy import refusal
from saage.harness.tools import allowed_paths
from saage.harness.tools.base import ToolContext, ToolError
from saage.harness.tools.execution import execute, printed

_VARIABLES = {
    "GIT_EDITOR": "false",
    "GIT_PAGER": "cat",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_OPTIONAL_LOCKS": "0",  # reading must not make the user's own git wait or fail
    "GIT_LITERAL_PATHSPECS": "0",
}
# `prefix` is empty unless the workspace is a sub-folder of a larger repository.
# Files that look like a bare repository must not become one: file tools could write its config.
_START = """\
git() {
  command git -c color.ui=never -c core.quotePath=false -c safe.bareRepository=explicit "$@"
}
prefix=$(git rev-parse --show-prefix) || exit
refuse() { echo "$1" >&2; exit 1; }
"""
# A temporary index and object folder leave the repository unchanged. Files such as `.env` stay
# out, since their secrets may not be known to the masker.
_NEW_FILES = """\
folder=$(mktemp -d) || exit
trap 'rm -rf "$folder"' EXIT
git ls-files --others --exclude-standard -x node_modules -x __pycache__ -x .venv \\
  -x '*.env' -x '.env.*' -x .envrc -x '!.env.example' -- "$@" | grep -av '/$' >"$folder/all"
[ -s "$folder/all" ] || exit 0
head -n 200 "$folder/all" >"$folder/new"
export GIT_INDEX_FILE="$folder/index" GIT_OBJECT_DIRECTORY="$folder"
git -c core.hooksPath=/dev/null -c core.splitIndex=false -c core.safecrlf=false \\
  --literal-pathspecs add --intent-to-add --pathspec-from-file="$folder/new" || exit
git -c core.bigFileThreshold=1m diff --relative --no-color --no-ext-diff || exit
if ! cmp -s "$folder/all" "$folder/new"; then
  echo "[There are $(wc -l <"$folder/all") new files, and 200 are shown. Give a narrower path.]"
fi
"""
_RANGE = re.compile(r"\.\.|\^[!@-]")
_COMMIT = """\
set --
git config user.name >/dev/null || set -- -c user.name=saage
git config user.email >/dev/null || set -- "$@" -c "user.email=${EMAIL:-saage@localhost}"
if [ -n "$prefix" ] && ! git diff --cached --quiet --no-relative -- :/ ':!.'; then
  # Commit from a copy of the index that lacks what is staged outside the workspace.
  for pending in MERGE_HEAD CHERRY_PICK_HEAD REVERT_HEAD; do
    if git rev-parse -q --verify $pending >/dev/null; then
      refuse 'a merge is in progress, and it has changes outside the workspace'
    fi
  done
  folder=$(git rev-parse --absolute-git-dir) || exit
  export GIT_INDEX_FILE="$folder/saage-index-$$"
  trap 'rm -f "$GIT_INDEX_FILE"' EXIT
  cp -p "$folder/index" "$GIT_INDEX_FILE" && git reset -q -- :/ ':!.' || exit
fi
git "$@" commit -m "$message"
"""
_CHECKOUT = """\
commit=$(git rev-parse -q --verify "$ref^{commit}") ||
  commit=$(git for-each-ref --count=1 --format='%(objectname)' "refs/remotes/*/$ref")
[ -n "$commit" ] || refuse "$ref is not a branch, tag or commit; create=true makes a branch"
head=$(git rev-parse -q --verify HEAD) || head=$(git hash-object -t tree --stdin </dev/null)
differs() { ! git diff --quiet --no-relative "$head" "$commit" -- "$@"; }
if [ -n "$prefix" ] && differs :/ ':!.'; then
  refuse "switching to $ref would change files outside the workspace"
fi
if [ $# -gt 0 ] && differs "$@"; then
  refuse "switching to $ref would change the flow's definition"
fi
git -c advice.detachedHead=false checkout --no-overwrite-ignore "$ref" --
"""


async def git_status(ctx: ToolContext) -> str:
    """Show the branch, and the workspace's staged, changed and untracked files (short form)."""
    script = "git -c status.relativePaths=true status --short --branch -- ."
    text = await _git(ctx, "git status", script, repeatable=True)
    return text if "\n" in text else f"{text}\nNothing to commit: the workspace is clean."


async def git_diff(ctx: ToolContext, staged: bool = False, path: str = ".", ref: str = "") -> str:
    """Show the changes that are not staged, new files included; with `staged`, those that are.
    `ref` is a commit to compare with, such as `HEAD` for all that is not committed, or a range,
    such as `main...HEAD`. `path` limits it to a file, a folder or a glob."""
    if ":" in ref:  # `HEAD:name` could be a file outside the workspace
        raise ToolError(f"'{ref}' is not a commit or a range; give a file as `path`")
    words = " ".join(filter(None, ("git diff", "--staged" if staged else "", ref and _ref(ref))))
    shown = words if path == "." else f"{words} -- {shlex.quote(path)}"
    script = (
        f"set -- {shlex.join(_pathspecs(ctx, [path]))}\n"
        f'{words} --relative --no-color --no-ext-diff -- "$@" || exit\n'
    )
    if not (staged or _RANGE.search(ref)):
        script += _NEW_FILES
    if text := await _git(ctx, shown, script, repeatable=True):
        return text
    is_there = "*" in path or os.path.lexists(allowed_paths.in_workspace(ctx.bench, path))
    return "No changes." if is_there else f"No changes; {path} does not exist."


async def git_log(ctx: ToolContext, n: Annotated[int, Meta(ge=1, le=10_000)] = 10) -> str:
    """Show the latest `n` commits (default 10), one per line."""
    script = (
        "git rev-parse -q --verify HEAD >/dev/null || exit 0\n"
        f"git log -n {n} --date=short --format='%h %ad %an: %s' -- ${{prefix:+.}}"
    )
    return await _git(ctx, f"git log -n {n}", script, repeatable=True) or "No commits."


async def git_add(ctx: ToolContext, paths: Annotated[list[str], Meta(min_length=1)]) -> str:
    """Stage files or folders for the next commit. `["."]` stages every change in the workspace."""
    script = shlex.join(["git", "add", "--verbose", "--", *_pathspecs(ctx, paths)])
    return await _git(ctx, shlex.join(["git", "add", *paths]), script) or "Nothing new to stage."


def _pathspecs(ctx: ToolContext, paths: list[str]) -> list[str]:
    workspace = ctx.bench.workspace
    # After `./`, nothing in a name is an option or a pathspec's magic.
    specs = [
        "./" + allowed_paths.in_workspace(ctx.bench, path).relative_to(workspace).as_posix()
        for path in paths
    ]
    if home := allowed_paths.hidden_folder(workspace):
        specs.append(f":(exclude,literal){home.relative_to(workspace).as_posix()}")
    return specs


async def git_commit(ctx: ToolContext, message: str) -> str:
    """Commit what is staged in the workspace. Stage it with git_add first."""
    if not message.strip():
        raise ToolError("the commit message is empty")
    quoted = shlex.quote(message)
    return await _git(ctx, f"git commit -m {quoted}", f"message={quoted}\n{_COMMIT}")


async def git_branch(ctx: ToolContext, name: str | None = None) -> str:
    """Create the branch `name` without switching to it. With no name, list the branches."""
    if not name:
        script = "git branch --list --no-color --no-column"
        return await _git(ctx, "git branch", script, repeatable=True) or "No branches yet."
    shown = f"git branch {_ref(name)}"
    return await _git(ctx, shown, shown) or f"Created the branch {name}."


async def git_checkout(ctx: ToolContext, ref: str, create: bool = False) -> str:
    """Switch to a branch, tag or commit; with `create`, to a new branch named `ref`.
    It never discards uncommitted work, and cannot restore a file."""
    if create:
        shown = f"git checkout -b {_ref(ref)}"
        return await _git(ctx, shown, shown)
    workspace = ctx.bench.workspace
    definition = sorted(
        f":(literal){file.relative_to(workspace).as_posix()}"
        for file in ctx.bench.definition
        if file.is_relative_to(workspace)
    )
    script = f"ref={_ref(ref)}\nset -- {shlex.join(definition)}\n{_CHECKOUT}"
    return await _git(ctx, f"git checkout {_ref(ref)}", script) or f"Already on {ref}."


def _ref(name: str) -> str:
    if not name or name.startswith("-"):
        raise ToolError(f"'{name}' is not the name of a branch or commit")
    return shlex.quote(name)


async def _git(ctx: ToolContext, shown: str, script: str, *, repeatable: bool = False) -> str:
    if "\0" in script:
        raise ToolError("git cannot be given a NUL character")
    if reason := refusal(shown, msgspec.structs.replace(ctx.bench.policy, use_defaults=False)):
        raise ToolError(f"refused: {reason}")
    output = await execute(ctx, _START + script, shown, variables=_VARIABLES, repeatable=repeatable)
    text = printed(ctx, output, heading="").rstrip("\n")
    if output.exit:
        raise ToolError(text or f"git ended with exit code {output.exit}")
    return text
