"""Whether a command line deletes, moves or copies files."""

from __future__ import annotations

import re

from saage.harness.policy.parsed_command import Command, git_subcommand
from saage.harness.policy.parser import Reader, TooLong
from saage.harness.policy.programs import inline_code

_PROGRAMS = re.compile(
    r"rm|rmdir|unlink|shred|rimraf|trash(-put)?|truncate|mv|rename|cp|rsync|scp|install|ln|dd|ditto"
    r"|rd|del|erase|move|(x|robo)?copy|(remove|move|copy)-item"
)
# These do so only with one of `_VERBS` or `_PROGRAMS`, such as `aws s3 sync` or `sudo rm`.
_TOOLS = re.compile(
    r"aws|s[35]cmd|gsutil|gcloud|az|azcopy|rclone|mc|hdfs|hadoop|dvc|hg|svn"
    r"|docker|podman|kubectl|sudo|doas"
)
_VERBS = re.compile(r"rb|rmr|sync|mirror|purge|remove|(delete|copy|move|upload|download)\S*")
_CALLS = re.compile(
    r"\b(rmtree|shutil\.(copy\w*|move)|os\.(remove|rename|replace)|rmdir|unlink|rm_rf"
    r"|(rm|rmdir|unlink|rename|cp|copyFile)Sync)\b"
)


def file_changer(line: str) -> str | None:
    """The first program in the line that does."""
    reader = Reader(guess=True)
    try:
        reader.read(line)
    except (TooLong, RecursionError):
        return "a line too long to check"
    return next((f"`{c.name}`" for c in reader.commands if _changes_files(c)), None)


def _changes_files(command: Command) -> bool:
    if _TOOLS.fullmatch(command.name):
        words = [arg.removeprefix("-") for arg in command.args]  # `hdfs dfs -rm`
        return any(_VERBS.fullmatch(word) or _PROGRAMS.fullmatch(word) for word in words)
    return bool(
        _PROGRAMS.fullmatch(command.name)
        or git_subcommand(command)[0] in ("rm", "mv", "clean")
        or {"-delete", "--remove-files"} & set(command.args)
        or _CALLS.search(inline_code(command))
    )
