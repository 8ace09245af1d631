"""What one command does, and the test for each rule in `saage.config.DEFAULT_DENY`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

from saage.harness.policy.parsed_command import (
    UNSEEN,
    Command,
    after_options,
    git_subcommand,
    has_option,
    option_values,
)
from saage.harness.policy.programs import SHELLS, WRAPPERS, find_roots, inline_code
from saage.harness.policy.sensitive_paths import (
    is_credential,
    is_device,
    is_history,
    is_system,
    is_vital,
)

_CMD_DELETERS = ("rd", "rmdir", "del", "erase")
_DELETERS = (*_CMD_DELETERS, "rm", "remove-item", "ri", "unlink", "shred", "rimraf")
_PARTITIONERS = ("fdisk", "sfdisk", "cfdisk", "gdisk", "sgdisk", "parted")
_FORMATTERS = re.compile(
    r"mkfs(\..*)?|mke2fs|mkswap|mkdosfs|mkntfs|newfs.*|blkdiscard|(lv|vg|pv)remove|pvcreate"
    r"|diskpart|format-volume|(clear|initialize)-disk|remove-partition"
)
# Programs that destroy a disk or its backups only with one of these arguments.
_ERASING_ARGUMENT = {
    "badblocks": r"-\w*w\w*",
    "bcdedit": r"/+(delete\w*|set)",
    "cipher": r"/+w.*",
    "cryptsetup": r"luksFormat|(luks)?erase",
    "diskutil": r"erase\w+|(zero|random|partition)Disk|secureErase|reformat",
    "format": r"[a-z]:/?",
    "hdparm": r"--security-erase.*",
    "mdadm": r"--zero-superblock",
    "nvme": r"format|sanitize",
    "vssadmin": "delete",
    "wbadmin": "delete",
    "wipefs": r"-\w*[ao]\w*|--all",
    "zfs": "destroy",
    "zpool": "destroy",
}
_USER_SWITCHERS = ("sudo", "sudoedit", "su", "doas", "pkexec", "runas", "gsudo", "runuser")
_STOPPERS = (
    "shutdown",
    "reboot",
    "halt",
    "poweroff",
    "killall5",
    "stop-computer",
    "restart-computer",
)
_STOPPING_ARGUMENT = {
    "init": "[016]",
    "systemctl": "poweroff|reboot|halt|kexec|suspend|hibernate|rescue|emergency",
    "telinit": "[016]",
}
_FORK_LOOP = re.compile(
    r"fork\W*(while|for\b)|(while\W*(true|1)|\bloop)\W*(os\.)?fork\b", re.IGNORECASE
)
# Their arguments are text, or name a file without opening it.
_OPEN_NOTHING = ("echo", "printf", "test", "[", "[[", "export", "ssh", "ssh-add", "mkdir", "chmod")
_PATTERN_FIRST = ("grep", "egrep", "fgrep", "rg", "ag", "sed", "awk", "jq", "yq")
# Options whose value is not a file that the command shows or copies.
_NOT_A_FILE = r"-name|-path|--(message|grep|title|body|exclude\S*|ignore\S*|glob|kubeconfig)"
_NOT_A_FILE_FOR = {
    "git": r"|-\w?m|-[SG]",
    "pytest": "|-k",
    **dict.fromkeys(("scp", "sftp"), "|-i"),
    **dict.fromkeys(_PATTERN_FIRST, r"|-\w*e|--regexp|--expression"),
}
# Programs that delete, move or copy files.
_FILE_PROGRAMS = re.compile(
    r"rm|rmdir|unlink|shred|rimraf|trash(-put)?|truncate|mv|rename|cp|rsync|scp|install|ln|dd|ditto"
    r"|rd|del|erase|move|(x|robo)?copy|(remove|move|copy)-item"
)
# These change files only with such a program or one of `_FILE_VERBS`: `aws s3 sync` or `sudo rm`.
_FILE_TOOLS = re.compile(
    r"aws|s[35]cmd|gsutil|gcloud|az|azcopy|rclone|mc|hdfs|hadoop|dvc|hg|svn"
    r"|docker|podman|kubectl|sudo|doas"
)
_FILE_VERBS = re.compile(r"rb|rmr|sync|mirror|purge|remove|(delete|copy|move|upload|download)\S*")
_FILE_CALLS = re.compile(
    r"\b(rmtree|shutil\.(copy\w*|move)|os\.(remove|rename|replace)|rmdir|unlink|rm_rf"
    r"|(rm|rmdir|unlink|rename|cp|copyFile)Sync)\b"
)


def _recursive_delete(command: Command) -> bool:
    name, args = command.name, [arg.lower() for arg in command.args]
    if name == "rm":
        return command.has("rR", "recursive") and has_option(args, "f", "force")
    if name in _CMD_DELETERS and re.search(r"(^|\s)(/+\w)*/+s(/+\w)*(\s|$)", " ".join(args)):
        return True
    if name in (*_CMD_DELETERS, "remove-item", "ri"):
        return all(any(arg.startswith(switch) for arg in args) for switch in ("-r", "-fo"))
    if name in ("aws", "s3cmd") and "rb" in args:  # a bucket, with all its contents
        return "--force" in args
    subcommand, rest = git_subcommand(command)
    ignored_too = subcommand == "clean" and has_option(rest, "x")
    return ignored_too and has_option(rest, "f", "force") and not has_option(rest, "n", "dry-run")


def _wipe(command: Command) -> bool:
    subcommand, args = git_subcommand(command)
    if subcommand == "reflog":  # the one way back from a bad reset or rebase
        return bool({"now", "all"} & set(option_values(args, "--expire", "--expire-unreachable")))
    destroys = command.name in (*_DELETERS, "mv")
    return any(
        is_vital(path, command.folder) or (destroys and is_history(path, command.folder))
        for path in _removed(command)
    )


def _removed(command: Command) -> Sequence[str]:
    """The paths that a command deletes, moves away or makes unusable."""
    name, operands = command.name, command.operands
    if name in _CMD_DELETERS:
        return [operand for operand in operands if not re.fullmatch(r"/+\w", operand)]
    if name == "truncate":
        return after_options(command.args, ("-s", "-r"))
    if name in _DELETERS or "--remove-files" in command.args:
        return operands or command.stdin.split()  # PowerShell pipes paths
    if name in ("chmod", "chown", "chgrp"):
        recursive = command.has("R", "recursive")
        return [p for p in operands if recursive or p == "/" or is_system(p, command.folder)]
    if name == "mv":
        return sources_and_targets(command)[0]
    if name == "find" and "-delete" in command.args:
        return find_roots(command)
    if name == "rsync" and any(arg.startswith("--del") for arg in command.args):
        return operands[-1:]
    calls = r"\b(?:rmtree|rm_rf|rmSync|rmdirSync)\s*\(\s*"
    found = re.findall(
        calls + r"""(?:[\w.]+\()?(?:["']([^"']*)["']\s*[,)]|[\w.]*(home))""", inline_code(command)
    )
    return [path or "~" for path, home in found if path or home]


def deleted(command: Command) -> Sequence[str]:
    """The paths that a command deletes, as written."""
    if command.name in ("rm", "unlink", "shred", "rimraf"):
        after = command.args[command.args.index("--") + 1 :] if "--" in command.args else ()
        return [*command.operands, *after]
    if command.name == "find" and "-delete" in command.args:
        return find_roots(command)
    calls = r"\b(?:rmtree|rm_rf|rmSync|os\.remove|unlink|unlinkSync)\s*\(\s*"
    return re.findall(calls + r"""["']([^"']+)["']\s*[,)]""", inline_code(command))


def overwritten(command: Command) -> Sequence[str]:
    """The files whose content a command replaces, as written. `cp` and `mv` are not included."""
    return [*command.overwrites, *_overwritten_by_program(command)]


def _overwritten_by_program(command: Command) -> Iterable[str]:
    match command.name:
        case "truncate":
            return _removed(command)
        case "tee" if not command.has("a", "append"):
            return _written_by_program(command)
        case "sed" | "dd" | "curl" | "wget" if not _keeps_backup(command):
            return _written_by_program(command)
        case "perl" if command.has("i") and not _keeps_backup(command):
            return command.operands
    return ()


def _keeps_backup(command: Command) -> bool:
    return any(re.fullmatch(r"(-\w*i\.|--in-place=).+", arg) for arg in command.args)


def sources_and_targets(command: Command) -> tuple[list[str], list[str]]:
    """The arguments of `mv` or `cp`."""
    targets = option_values(command.args, "-t", "--target-directory") or command.operands[-1:]
    return [word for word in command.operands if word not in targets], targets


def discards(command: Command) -> bool:
    """Whether it is a git command that, with some arguments, discards work."""
    subcommand, args = git_subcommand(command)
    if subcommand in ("checkout", "switch"):  # a new branch takes the changes along
        return has_option(args, "f", "force", "discard-changes") or not (
            subcommand == "switch" or has_option(args, "bB")
        )
    if subcommand == "stash":
        return not {"list", "show", "apply"} & set(args[:1])
    if subcommand in ("rm", "mv", "checkout-index"):
        return has_option(args, "f", "force")
    return subcommand in ("reset", "restore", "clean", "read-tree") or "--autostash" in args


def changes_files(command: Command) -> bool:
    if _FILE_TOOLS.fullmatch(command.name):
        words = [arg.removeprefix("-") for arg in command.args]  # `hdfs dfs -rm`
        return any(_FILE_VERBS.fullmatch(word) or _FILE_PROGRAMS.fullmatch(word) for word in words)
    return bool(
        _FILE_PROGRAMS.fullmatch(command.name)
        or git_subcommand(command)[0] in ("rm", "mv", "clean")
        or {"-delete", "--remove-files"} & set(command.args)
        or _FILE_CALLS.search(inline_code(command))
    )


def _written(command: Command) -> Sequence[str]:
    return [*command.writes, *_written_by_program(command)]


def _written_by_program(command: Command) -> Iterator[str]:
    name = command.name
    if name in ("tee", "shred") or (name == "sed" and command.has("i", "in-place")):
        yield from _file_arguments(command)
    elif name in ("cp", "mv", "ln", "install", "ddrescue"):
        yield from option_values(command.args, "-t") or command.operands[1:][-1:]
    elif name == "tar" and re.fullmatch(r"-?\w*c\w*f", "".join(command.args[:1])):
        yield from command.args[1:2]
    elif name == "dd":
        yield from option_values(command.args, "of")
    elif name in ("curl", "wget"):
        yield from option_values(command.args, "-o", "-O", "--output")


def _system_write(command: Command) -> bool:
    if command.name == "reg" and command.args[:1] and command.args[0].lower() == "delete":
        return True
    if command.name == "crontab":
        return command.has("r")
    return command.name in ("userdel", "deluser", "passwd", "chpasswd", "visudo") or any(
        is_system(path, command.folder) for path in _written(command)
    )


def _privilege(command: Command) -> bool:
    elevates = command.name == "start-process" and "runas" in map(str.lower, command.args)
    return elevates or command.name in _USER_SWITCHERS


def _device_write(command: Command) -> bool:
    return any(is_device(path, command.folder) for path in _written(command))


def _format(command: Command) -> bool:
    if command.name in _PARTITIONERS:
        return not ({"-l", "--list", "-p", "print", "--help"} & set(command.args))
    return bool(_FORMATTERS.fullmatch(command.name)) or _has_argument(command, _ERASING_ARGUMENT)


def _shutdown(command: Command) -> bool:
    if command.name == "kill":  # as a process id, -1 is every process
        return "-1" in command.args[1:] or command.operands == ["1"]
    return command.name in _STOPPERS or _has_argument(command, _STOPPING_ARGUMENT)


def _has_argument(command: Command, patterns: Mapping[str, str]) -> bool:
    pattern = patterns.get(command.name)
    return pattern is not None and any(re.fullmatch(pattern, arg, re.I) for arg in command.args)


def _fork_bomb(command: Command) -> bool:
    return (
        command.forks_forever
        or command.name == "%0"
        or bool(_FORK_LOOP.search(inline_code(command)))
    )


def _unseen_code(command: Command) -> bool:
    if command.name.startswith(UNSEEN) or inline_code(command).startswith(UNSEEN):
        return True
    if command.name in ("iex", "invoke-expression"):
        return "downloadstring" in command.text.lower()
    if command.name in ("nc", "ncat", "netcat"):
        return bool({"-e", "-c", "--exec", "--sh-exec"} & set(command.args))
    redirections = command.reads + command.writes
    networked = any(path.startswith(("/dev/tcp/", "/dev/udp/")) for path in redirections)
    return networked and command.name in SHELLS


def _credentials(command: Command) -> bool:
    quoted = re.findall(r"""(?<=["'])[~/][^"'\s]*(?=["'])""", inline_code(command))
    named = [*command.reads, *command.writes, *_file_arguments(command), *quoted]
    return any(is_credential(path, command.folder) for path in named)


def _file_arguments(command: Command) -> Iterator[str]:
    """The arguments that may name a file to open: not a pattern, a message or a key to log in."""
    name, subcommand = command.name, git_subcommand(command)[0]
    if name in (*_OPEN_NOTHING, *WRAPPERS) or subcommand in ("grep", "check-ignore"):
        return
    not_file = re.compile(_NOT_A_FILE + _NOT_A_FILE_FOR.get(name, ""))
    pattern_due = name in _PATTERN_FIRST and not command.has("ef", "regexp", "expression")
    for before, arg in pairwise(command.words):
        if not_file.fullmatch(before) or not_file.fullmatch(arg.partition("=")[0]):
            continue
        if pattern_due and not (arg.startswith("-") or arg.isdigit()):
            pattern_due = False
        elif not re.search(r"\s-|\n", arg):
            yield re.split(r"[=@]", arg)[-1]


def _forced_push(command: Command) -> bool:
    subcommand, args = git_subcommand(command)
    if subcommand != "push" or has_option(args, "n", "dry-run"):
        return False
    rewrites = has_option(args, "fd", "force-with-lease", "mirror", "delete", "prune")
    return rewrites or any(re.match(r"[+:].", arg) for arg in args)


TESTS: Mapping[str, Callable[[Command], bool]] = {
    "wipe": _wipe,
    "recursive_delete": _recursive_delete,
    "privilege": _privilege,
    "device_write": _device_write,
    "format": _format,
    "system_write": _system_write,
    "shutdown": _shutdown,
    "fork_bomb": _fork_bomb,
    "unseen_code": _unseen_code,
    "credentials": _credentials,
    "forced_push": _forced_push,
}
