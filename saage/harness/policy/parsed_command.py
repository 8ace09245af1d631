"""One command that a line would run, and how to read its arguments."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import pairwise

# Stands for text that nobody has read: a download, or something decoded on the spot. It flows
# through pipes, variables and substitutions like any text, and is refused where it would run.
UNSEEN = "__unseen_text__"


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...] = ()  # without quotes; an expansion of unknown value stays as written
    assignments: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()  # redirections
    writes: tuple[str, ...] = ()
    overwrites: tuple[str, ...] = ()  # the writes that do not append
    stdin: str = ""  # as far as the line shows it
    folder: str = ""  # where `cd` has led; empty for the workspace
    launcher: Command | None = None  # the `env`, `xargs`, `sh -c`... that starts it
    forks_forever: bool = False  # true of a function or loop, whose text is then the only word

    @cached_property
    def name(self) -> str:
        return program_name(self.words[0]) if self.words else ""

    @cached_property
    def args(self) -> tuple[str, ...]:
        return self.words[1:]

    @cached_property
    def operands(self) -> list[str]:
        return [arg for arg in self.args if not arg.startswith("-")]

    @property
    def text(self) -> str:
        return " ".join(self.assignments + self.words)

    def has(self, letters: str, *long_names: str) -> bool:
        return has_option(self.args, letters, *long_names)


def program_name(word: str) -> str:
    folder, _, name = word.lower().replace("\\", "/").rpartition("/")
    if folder.endswith("bin") and re.search(r"[?*\[]", name):  # /bin/r? is rm
        name = next((known for known in ("rm", "sudo", "dd") if fnmatchcase(known, name)), name)
    return re.sub(r"\.(exe|com|cmd)$", "", name)


def has_option(args: Sequence[str], letters: str, *long_names: str) -> bool:
    """Whether one of these options is given: alone, combined, or cut short as GNU allows."""
    for arg in args:
        if arg == "--":
            break
        if arg.startswith("--"):
            if any(name.startswith(arg[2:].partition("=")[0]) for name in long_names):
                return True
        elif arg.startswith("-") and any(letter in arg for letter in letters):
            return True
    return False


def after_options(args: Sequence[str], valued: Collection[str] = ()) -> Sequence[str]:
    """The arguments from the first operand on. The options in `valued` take a value."""
    index = 0
    while index < len(args) and args[index].startswith("-"):
        arg = args[index]
        if arg == "--":
            return args[index + 1 :]
        # In a group such as `-rn`, only a last letter can take the next word as its value.
        takers = [at for at in range(1, len(arg)) if arg[1] != "-" and f"-{arg[at]}" in valued]
        index += 2 if arg in valued or takers[:1] == [len(arg) - 1] else 1
    return args[index:]


def option_values(args: Sequence[str], *names: str) -> list[str]:
    """The values given to these options, as `--name value` or `--name=value`."""
    spaced = [value for name, value in pairwise(args) if name in names]
    return spaced + [arg.partition("=")[2] for arg in args if arg.partition("=")[0] in names]


def git_subcommand(command: Command) -> tuple[str, Sequence[str]]:
    """`push` and its arguments, from `git -C repo push ...`. Empty for other programs."""
    valued = ("-C", "-c", "--git-dir", "--work-tree", "--namespace")
    rest = after_options(command.args, valued) if command.name == "git" else ()
    return (rest[0], rest[1:]) if rest else ("", ())
