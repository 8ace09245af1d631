"""Linux: starts a program that cannot change some paths, and cannot read others.

    python confine.py namespace|landlock LEVEL:PATH... -- PROGRAM ARGUMENT...

The levels are `read`, `write` and `hide`, and the deepest path above a file decides. If there are
paths with `only`, the program can write nowhere else.
It runs as a script with no site packages, and imports little, since each command waits for it.
"""

import _signal  # type: ignore[import-not-found]
import os
import sys

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _NO_DEVICES, _REMOUNT, _BIND, _RECURSIVE, _SLAVE = 1, 4, 32, 4096, 16384, 1 << 19
_LOCKED_FLAGS = 2 | 4 | 8  # nosuid, nodev and noexec, which a remount must repeat
_DROP_CAPABILITY = 24
# Root keeps its power over files, and loses these ways round a mount.
_DAC_READ_SEARCH, _SYS_PTRACE, _SYS_ADMIN = 2, 19, 21
_CANNOT_RUN = 126


def main() -> None:
    end = sys.argv.index("--")
    mechanism, program = sys.argv[1], sys.argv[end + 1 :]
    rules = [rule.split(":", 1) for rule in sys.argv[2:end]]
    plan = {path: level for level, path in rules if level != "only" and os.path.exists(path)}
    with open("/proc/self/environ", "rb") as file:  # as it was before Python set a locale
        variables = dict(each.split(b"=", 1) for each in file.read().split(b"\0") if b"=" in each)
    if mechanism == "namespace":
        _enter_namespace()
        _mount_all(plan)
    else:
        landlock.allow_writing(_all_but(plan, ("read", "hide")))
        if "hide" in plan.values():
            landlock.allow_reading(_all_but(plan, ("hide",)))
        if os.path.realpath(variables.get(b"TMPDIR", b"/tmp")) in map(os.fsencode, _above(plan)):
            variables[b"TMPDIR"] = b"/var/tmp"
    if only := [path for level, path in rules if level == "only"]:
        landlock.allow_writing(only)  # last, since Landlock forbids mounting
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # which Python ignores
        _signal.signal(number, _signal.SIG_DFL)
    os.execve(program[0], program, variables)


def _enter_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    if user == 0:  # in a user namespace, root would lose its access to other users' files
        landlock.call("unshare", _NEW_MOUNTS)
        for capability in (_DAC_READ_SEARCH, _SYS_PTRACE, _SYS_ADMIN):
            landlock.call("prctl", _DROP_CAPABILITY, capability, 0, 0, 0)
    else:
        landlock.call("unshare", _NEW_MOUNTS | _NEW_USERS)
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _mount("", "/", _SLAVE | _RECURSIVE)  # so that no mount here shows outside


def _mount_all(plan: dict[str, str]) -> None:
    # A mount cannot be renamed, so no command can move a path away from its rule. But no file can
    # be renamed across one either, so the folders above this one, and /tmp, stay as they are.
    here = os.getcwd()
    pinned = {folder for folder in _above(plan) - _above([here]) if folder.count("/") > 1}
    for path in sorted(pinned | {path for path, level in plan.items() if level != "hide"}):
        _mount(path, path, _BIND | _RECURSIVE)
    with open("/proc/self/mountinfo", "rb") as file:
        escaped = {line.split(b" ")[4] for line in file}
    for point in map(_unescaped, escaped):
        if _level(plan, point) == "read" and os.path.exists(point):
            _make_read_only(point)
    for path in (path for path, level in plan.items() if level == "hide"):
        if os.path.isdir(path):
            landlock.call("mount", b"hidden", os.fsencode(path), b"tmpfs", _READ_ONLY, b"mode=555")
        else:  # a device that cannot be opened, even by root
            _mount(os.devnull, path, _BIND)
            _make_read_only(path, _NO_DEVICES)
    os.chdir(here)


def _make_read_only(point: str, flags: int = 0) -> None:
    flags |= os.statvfs(point).f_flag & _LOCKED_FLAGS
    _mount("", point, _REMOUNT | _BIND | _READ_ONLY | flags)


def _mount(source: str, target: str, flags: int) -> None:
    landlock.call("mount", os.fsencode(source), os.fsencode(target), 0, flags, 0)


def _unescaped(point: bytes) -> str:
    first, *rest = point.split(b"\\")
    return os.fsdecode(first + b"".join(bytes([int(part[:3], 8)]) + part[3:] for part in rest))


def _all_but(plan: dict[str, str], denied: tuple[str, ...]) -> list[str]:
    """Landlock can only allow, so it gets the siblings of each denied path and its parents."""
    way = _above([path for path, level in plan.items() if level in denied])
    found = {"/", *plan}
    for folder in way:
        if _level(plan, folder) not in denied and os.access(folder, os.R_OK):
            found.update(entry.path for entry in os.scandir(folder) if not entry.is_symlink())
    return [path for path in found - way if _level(plan, path) not in denied]


def _level(plan: dict[str, str], path: str) -> str:
    while path not in plan and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return plan.get(path, "write")


def _above(paths: "list[str] | dict[str, str]") -> set[str]:
    folders = set()
    for path in paths:
        while path != "/":
            folders.add(path := os.path.dirname(path))
    return folders


if __name__ == "__main__":
    sys.path.append(os.path.dirname(__file__))
    import landlock  # type: ignore[import-not-found]

    try:
        main()
    except OSError as error:
        print(f"saage cannot make linked paths read-only, or hide paths: {error}", file=sys.stderr)
        sys.exit(_CANNOT_RUN)
