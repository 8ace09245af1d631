"""What well-known programs start and print, as far as their arguments show it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import dropwhile, takewhile

from saage.harness.policy.parsed_command import (
    UNSEEN,
    Command,
    after_options,
    git_subcommand,
    has_option,
    option_values,
)

Launch = str | Sequence[str]  # shell text, or the words of one command

SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ash", "fish", "csh", "tcsh")
DOWNLOADERS = ("curl", "wget", "fetch", "http", "https", "xh", "nc", "ncat", "netcat", "socat")
POWERSHELL_DOWNLOADERS = ("iwr", "irm", "invoke-webrequest", "invoke-restmethod")
_INTERPRETER = re.compile(r"(python|pypy|perl|ruby|node|php|lua)[\d.]*|py|nodejs|rscript")
_ASSIGNMENT = re.compile(r"\w+=")

# Programs that run their operands as a command: the options that take a value, and the number of
# operands that come before the command.
WRAPPERS = {
    "builtin": ("", 0),
    "busybox": ("", 0),
    "caffeinate": ("-t -w", 0),
    "chroot": ("", 1),
    "chrt": ("", 1),
    "command": ("", 0),
    "coproc": ("", 0),
    "env": ("-u -C --unset --chdir", 0),
    "exec": ("-a", 0),
    "fakeroot": ("", 0),
    "flock": ("-w -E --timeout", 1),
    "ionice": ("-c -n", 0),
    "nice": ("-n --adjustment", 0),
    "nohup": ("", 0),
    "numactl": ("-N -m -C", 0),
    "setsid": ("", 0),
    "stdbuf": ("-i -o -e", 0),
    "strace": ("-o -e -p -s", 0),
    "taskset": ("", 1),
    "time": ("-f -o --format --output", 0),
    "timeout": ("-s -k --signal --kill-after", 1),
    "unbuffer": ("", 0),
    "unshare": ("", 0),
    "wsl": ("-d -u --distribution --user", 0),
    "xvfb-run": ("-s -n", 0),
}
_XARGS_VALUED = "-a -d -E -I -L -n -P -s --arg-file --delimiter --max-args --max-procs"
_SSH_VALUED = "-b -c -D -E -e -F -I -i -J -L -l -m -O -o -p -R -S -W -w"
_RUNNERS = ("uv", "poetry", "pipenv", "pdm", "hatch", "pixi", "conda", "mamba", "micromamba")
_RUNNER_VALUED = "-n -p -e -c -N -t --name --prefix --with --python --project --extra --group"
_STRING = r""""[^"\n]*"|'[^'\n]*\'"""
# Other strings match too, with an empty group, so that a call inside one is skipped.
_SHELL_CALL = re.compile(
    r"\b(?:system\s*\(?|(?:[pP]open|exec|execSync|run|call|check_call|check_output)\()\s*f?"
    rf"({_STRING}|\[[^\[\]()]*\])|{_STRING}"
)
_FILTERS = ("sort", "uniq", "grep", "head", "tail", "tac", "tee")
_LISTERS = ("which", "realpath", "ls", "dir", "gci", "get-childitem")
_GIT_RUNS = re.compile(r"(alias\.[^=]+=!|(core\.(pager|editor|sshcommand)|diff\.external)=)", re.I)


def launched(command: Command) -> Iterator[Launch]:
    """What a command starts when starting commands is its whole purpose."""
    name, args = command.name, command.args
    if name in WRAPPERS:
        yield from _wrapped(command)
    elif name in SHELLS or name in ("source", "."):
        yield _shell_text(command)
    elif name in ("eval", "iex", "invoke-expression"):
        yield " ".join(args) or command.stdin
    elif name in ("trap", "script"):
        yield from command.operands[:1]
    elif name == "alias":
        yield from (arg.partition("=")[2] for arg in args)
    elif name == "watch":
        yield " ".join(after_options(args, ("-n", "--interval")))
    elif name == "xargs":
        yield _filled(after_options(args, _XARGS_VALUED.split()), command.stdin.split())
    elif name == "parallel":
        words = [word for word in after_options(args, ("-j", "-n", "--jobs")) if word != ":::"]
        yield " ".join(_filled(words, command.stdin.split()))
    elif name == "find":
        yield from _find_actions(command)
    elif name in ("fd", "fdfind"):
        yield tuple(dropwhile(lambda arg: not re.match("-[xX]$|--exec", arg), args))[1:]
    elif name == "git":
        yield from _git_actions(command)
    elif name in ("cmd", "powershell", "pwsh"):
        yield _windows_text(command)


def delegated(command: Command) -> Iterator[Launch]:
    """What a command runs elsewhere: in a project's environment, on a host, or from code."""
    name, args = command.name, command.args
    if name in (*_RUNNERS, "bundle", "npm", "pnpm", "yarn") and args[:1] in (("run",), ("exec",)):
        if name in _RUNNERS or args[0] == "exec":
            from_stdin = ("python",) if "-" in args else ()
            yield after_options(args[1:], _RUNNER_VALUED.split()) or from_stdin
    elif name in ("npx", "srun"):
        yield after_options(args, _RUNNER_VALUED.split())
    elif name == "ssh":
        after_host = after_options(args, _SSH_VALUED.split())[1:]
        yield " ".join(after_options(after_host, _SSH_VALUED.split())) or command.stdin
    elif name == "sbatch":
        yield from option_values(args, "--wrap")
    elif name in ("tmux", "screen"):
        yield from (arg for arg in args if " " in arg)
    elif name in ("at", "batch"):
        yield command.stdin
    elif code := inline_code(command):
        for found in filter(None, _SHELL_CALL.findall(code)):
            yield re.findall(r"""["']([^"']*)["']""", found) if found[0] == "[" else found[1:-1]


def inline_code(command: Command) -> str:
    """The program given to Python, Perl, Node or the like on the line itself."""
    if command.name in ("awk", "gawk", "mawk"):
        return "".join(after_options(command.args, ("-F", "-v", "-f"))[:1])
    if not _INTERPRETER.fullmatch(command.name):
        return ""
    for index, arg in enumerate(command.args):
        if re.fullmatch(r"-[A-Za-z]{0,4}[ce]|-[Ep]|--eval", arg):
            return "".join(command.args[index + 1 : index + 2])
        if arg in ("-", "/dev/stdin"):
            break
        is_value = index > 0 and command.args[index - 1] in ("-W", "-X")
        if not (arg.startswith("-") or is_value) or arg.startswith(("-m", "-V", "--version")):
            return piped_text(arg)
    return command.stdin


def printed(command: Command) -> str:
    """What the next command in a pipe would read; empty where that is not known."""
    name = command.name
    decodes = name in ("base64", "base32", "openssl", "xxd") and command.has("dDr", "decode")
    if decodes or name in DOWNLOADERS + POWERSHELL_DOWNLOADERS:
        return UNSEEN
    if name in ("echo", "printf"):
        words = dropwhile(re.compile(r"-[neE-]+$|%[sb]( |\\n)?$").match, command.args)
        return " ".join(words).replace("\\n", "\n")
    if name in _LISTERS or (name == "command" and command.has("v")):
        return " ".join(command.operands)
    if name == "find":
        return "\n".join(find_roots(command))
    if name in _FILTERS or (name == "cat" and not command.operands):
        return command.stdin
    return UNSEEN if UNSEEN in command.stdin else ""


def find_roots(command: Command) -> list[str]:
    args = dropwhile(lambda arg: arg in ("-H", "-L", "-P"), command.args)
    return list(takewhile(lambda arg: not arg.startswith(("-", "(", "!")), args)) or ["."]


def _wrapped(command: Command) -> Iterator[Launch]:
    valued, skipped = WRAPPERS[command.name]
    rest = after_options(command.args, valued.split())
    options = command.args[: len(command.args) - len(rest)]
    rest = rest[skipped:]
    if command.name == "command" and has_option(options, "vV"):
        return
    if command.name == "env" and has_option(options, "S", "split-string"):
        yield re.sub(r"^.*?(-S|--split-string=?)", "", " ".join(command.args))
    elif command.name == "flock" and rest[:1] in (("-c",), ("--command",)):
        yield " ".join(rest[1:])
    else:  # the grammar reads the brace of `time { ...; }` as an argument
        yield rest[1:] if rest[:1] == ("{",) else rest


def split_assignments(words: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    assignments = tuple(takewhile(_ASSIGNMENT.match, words))
    return assignments, tuple(words[len(assignments) :])


def _shell_text(command: Command) -> str:
    args = [re.sub(r"^\+", "-", arg) for arg in command.args]
    rest = after_options(args, ("-o", "-O", "--rcfile", "--init-file"))
    options = args[: len(args) - len(rest)]
    if has_option(options, "c"):
        # Put the arguments that follow the text where it names them.
        given = dict(enumerate(rest[1:])) | {-1: " ".join(rest[2:])}
        return re.sub(
            r"\$([0-9@*])",
            lambda found: given.get(int(found[1]) if found[1].isdigit() else -1) or found[0],
            rest[0] if rest else "",
        )
    if has_option(options, "n", "version"):
        return ""
    if not rest or rest[0] == "/dev/stdin" or has_option(options, "s"):
        return command.stdin
    return piped_text(rest[0])


def piped_text(file: str) -> str:
    """What reading `<(command)` gives; empty for any other file."""
    return file[2:-1] if file.startswith("<(") else ""


def _windows_text(command: Command) -> str:
    # A shell's grammar cannot follow a method call such as `(New-Object ...).DownloadString(...)`.
    line = command.text.lower()
    if "downloadstring" in line and re.search(r"\b(iex|invoke-expression)\b", line):
        return UNSEEN
    switch = r"/+[ck]" if command.name == "cmd" else r"-c(ommand)?"
    for index, arg in enumerate(command.args):
        if re.fullmatch(switch, arg, re.IGNORECASE):
            text = " ".join(command.args[index + 1 :])
            return command.stdin if text == "-" else text.replace("\\", "/").replace("^", "")
        if re.fullmatch(r"-e(c|nc\w*)?", arg, re.IGNORECASE):
            return UNSEEN
    return " ".join(command.operands).replace("\\", "/") or command.stdin


def _filled(words: Sequence[str], items: Sequence[str]) -> Sequence[str]:
    """`words` with the items in place of `{}`, or else after them."""
    if not items or not words:
        return words
    if not any("{}" in word for word in words):
        return [*words, *items]
    return [
        filled
        for word in words
        for filled in (items if word == "{}" else [word.replace("{}", items[0])])
    ]


def _find_actions(command: Command) -> Iterator[Launch]:
    args = iter(command.args)
    for arg in args:
        if arg in ("-exec", "-execdir", "-ok", "-okdir"):
            words = list(takewhile(lambda word: word not in (";", "+"), args))
            uses_files = any("{}" in word for word in words)
            yield _filled(words, find_roots(command) if uses_files else ())


def _git_actions(command: Command) -> Iterator[Launch]:
    for setting in option_values(command.args, "-c"):
        if found := _GIT_RUNS.match(setting):
            yield setting[found.end() :]
    subcommand, args = git_subcommand(command)
    if subcommand == "rebase":
        yield from option_values(args, "-x", "--exec")
    elif (subcommand, *args[:1]) in (("submodule", "foreach"), ("bisect", "run")):
        yield " ".join(after_options(args[1:]))
