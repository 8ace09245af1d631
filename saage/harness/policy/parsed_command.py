"""One command that a line would run, and how to read its arguments and paths."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import pairwise

# Stands for text that nobody has read: a download, or something decoded on the spot. It flows
# through pipes, variables and substitutions like any text, and is refused where it would run.
UNSEEN = "__unseen_text__"


_HOME = re.compile(r"^(~\w*|\$HOME|\$(env:)?USERPROFILE|%USERPROFILE%|%HOMEPATH%)(?=/|$)", re.I)
_WINDOWS = re.compile(r"^(%(SystemRoot|windir)%|\$env:(SystemRoot|windir))", re.I)
_DRIVE = re.compile(
    r"^([a-z]:|%SystemDrive%|\$env:SystemDrive|(/mnt|/cygdrive)?/[c-e](?=/|$))", re.I
)
_VITAL = re.compile(
    r"/(root|(home|Users)/[^/]+)(/(Documents|Desktop|Pictures|\.config|\.local|\.saage"
    r"|\.(bash_|z)?profile|\.(ba|z)shrc|\.gitconfig))?"
    r"|/[^/]*[*?][^/]*|/(home|Users|opt|srv|mnt|media|dev|proc|run|var(/lib|/log)?|usr/local(/bin|/lib)?"
    r"|Applications|Library|Volumes|Program Files( \(x86\))?|ProgramData)?",
    re.I,
)
_SYSTEM = re.compile(
    r"/(etc|bin|sbin|lib|lib64|boot|sys|System|Windows|usr(?!/local/|/src/)|proc/sys(rq-trigger)?)"
    r"(/.*)?",
    re.I,
)
_DEVICE = re.compile(
    r"/dev/(sd|hd|vd|xvd|nvme|mmcblk|r?disk|md|dm-|mapper/|loop|k?mem|port|root).*"
    r"|/(PhysicalDrive\d+|[a-z]:)",
    re.I,
)
_CREDENTIALS = re.compile(
    r"(^|/)(\.ssh(?!/(known_hosts|config|[^/]*\.pub)$)|\.aws(?!/config$)|\.gnupg|\.azure"
    r"|[._]netrc|\.git-credentials|\.pgpass|\.password-store|\.vault-token|\.config/gcloud"
    r"|\.kube/config|\.docker/config\.json|\.config/gh|\.?huggingface/(stored_)?tokens?"
    r"|\.kaggle/kaggle\.json|\.cargo/credentials(\.toml)?|\.claude/\.credentials\.json"
    r"|\.codex/auth\.json|Library/Keychains"
    r"|(\.saage|\$SAAGE_HOME)/(cred[^/]*|server\.token|\*(\.toml)?$)"
    r"|etc/(g?shadow-?|sudoers(\.d)?|ssh/ssh_host_\w+_key)|System32/config/(SAM|SECURITY))(/|$)"
    r"|^/(root|(home|Users)/[^/]+)/\.(npmrc|pypirc)$|^/proc/(?!self/)[^/]+/environ$",
    re.I,
)


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...] = ()  # without quotes; an expansion of unknown value stays as written
    assignments: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()  # redirections
    writes: tuple[str, ...] = ()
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


def is_vital(path: str, folder: str) -> bool:
    """The root, a home or a system folder, all that is in one, or a file of the system."""
    place = _normal(path, folder)
    whole = re.sub(r"(/(\.?\*|\*\.\*|\*\*|\.\[[^/]*|\.\?+\*))+$", "", place) or "/"
    return bool(path and (_VITAL.fullmatch(whole) or _SYSTEM.fullmatch(place)))


def is_history(path: str, folder: str) -> bool:
    """The workspace's repository, or one above it; not a clone inside it."""
    place = re.sub(r"^\$(PWD|\(pwd\))/", "", _normal(path, folder))
    return re.fullmatch(r"(\.\./)*\.git(/(objects|refs))?(/\*)?", place) is not None


def is_system(path: str, folder: str) -> bool:
    return _SYSTEM.fullmatch(_normal(path, folder)) is not None


def is_device(path: str, folder: str) -> bool:
    return _DEVICE.fullmatch(_normal(path, folder)) is not None


def is_credential(path: str, folder: str) -> bool:
    return _CREDENTIALS.search(_normal(path, folder)) is not None


def _normal(path: str, folder: str) -> str:
    """One spelling for each place: a drive is `/`, and the home folder is `/home/user`."""
    if folder and not path.startswith("$"):
        return posixpath.normpath(posixpath.join(_normal(folder, ""), _normal(path, "")))
    path = _WINDOWS.sub("/Windows", _HOME.sub("/home/user", path.replace("\\", "/")))
    home = os.path.expanduser("~").rstrip("/")
    if home and f"{path}/".startswith(f"{home}/"):
        path = "/home/user" + path[len(home) :]
    return posixpath.normpath(re.sub(r"/+", "/", _DRIVE.sub("/", path)))
