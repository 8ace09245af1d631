"""The strict sandbox, `mode: workspace`: bubblewrap on Linux, sandbox-exec on macOS."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from saage.config import Sandbox, credentials_path, saage_home
from saage.errors import UsageError
from saage.shell.access import UNLIMITED, Access, Level, Plan, subpath
from saage.workspace.walk import repository_top

_HOME_CREDENTIALS = (
    ".ssh .aws .azure .gnupg .kube .netrc .git-credentials .pgpass .pypirc .npmrc .vault-token"
    " .password-store .docker/config.json .config/gcloud .config/gh .config/git/credentials"
    " .config/rclone .config/kaggle .kaggle .cargo/credentials .cargo/credentials.toml"
    " .cache/huggingface/token .cache/huggingface/stored_tokens .huggingface .s3cfg .boto"
    " .claude/.credentials.json .claude.json .codex/auth.json .local/share/keyrings .mozilla"
    " .config/google-chrome .config/chromium .bash_history .zsh_history .saage Library/Keychains"
)
_CREDENTIAL_VARIABLES = (
    "AWS_SHARED_CREDENTIALS_FILE GOOGLE_APPLICATION_CREDENTIALS KUBECONFIG NETRC SSH_AUTH_SOCK"
)
# A read-only socket still connects, and these would run a command outside the sandbox.
_TEMP_SOCKETS = ("ssh-*", "tmux-*", ".X11-unix", "vscode-*.sock", "krb5cc_*")
_NEEDED_IN_RUN = ("nvidia*", "opengl-driver*", "current-system", "media")
_GPU_DEVICES = ("nvidia*", "dri", "kfd", "dxg", "accel*")
# Tools that fail or slow down when the home folder is read-only.
_CACHE_VARIABLES = (
    "UV_CACHE_DIR PIP_CACHE_DIR GOCACHE npm_config_cache CCACHE_DIR TRITON_CACHE_DIR"
    " TORCH_EXTENSIONS_DIR CUDA_CACHE_PATH"
)
# Root keeps its power over files, within the mounts, but loses the power to undo the mounts.
_ROOT_CAPABILITIES = ("CAP_DAC_OVERRIDE", "CAP_CHOWN", "CAP_FOWNER")


def check_sandbox(sandbox: Sandbox) -> None:
    """Raise `UsageError` unless a command really starts in this sandbox."""
    if sandbox.mode != "workspace":
        return
    with tempfile.TemporaryDirectory() as folder:
        argv = [*sandbox_argv(sandbox, Path(folder)), "/bin/sh", "-c", ": > probe"]
        try:
            probe = subprocess.run(
                argv, cwd=folder, env={}, input=b"", capture_output=True, timeout=60
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise _unenforceable(str(error)) from None
        if probe.returncode or not Path(folder, "probe").exists():
            raise _unenforceable(probe.stderr.decode(errors="replace").strip() or "it ran nothing")


def sandbox_argv(
    sandbox: Sandbox,
    workspace: Path,
    readable: Sequence[Path] = (),
    read_only: Sequence[Path] = (),
    access: Access = UNLIMITED,
) -> list[str]:
    """What to put before `sh -c SCRIPT`. `readable` shows folders that would be hidden."""
    if sandbox.mode != "workspace":
        return []
    name = {"linux": "bwrap", "darwin": "sandbox-exec"}.get(sys.platform)
    if name is None:
        raise _unenforceable("it needs Linux (WSL 2 works) or macOS")
    program = shutil.which(name)
    if program is None:
        package = "; install the bubblewrap package" if name == "bwrap" else ""
        raise _unenforceable(f"{name} is not on PATH{package}")
    options = _bubblewrap if name == "bwrap" else _seatbelt
    plan = _plan(workspace.resolve(), sandbox.paths, readable, read_only)
    plan = dict(sorted(_pinned(_narrowed(plan, access)).items()))
    return [program, *options(plan, bool(sandbox.network)), "/usr/bin/env", *_caches()]


def _unenforceable(reason: str) -> UsageError:
    return UsageError(f"the sandbox cannot be enforced here: {reason}")


def _plan(
    workspace: Path, writable: Sequence[Path], readable: Sequence[Path], read_only: Sequence[Path]
) -> Plan:
    home, temps = Path.home(), _temps()
    runs = (saage_home() / "runs").resolve()  # hidden, even in the workspace
    shown = [
        path
        for path in _existing(readable)
        if not path.is_relative_to(workspace) or (path.is_relative_to(runs) and path.is_file())
    ]
    needed = [path for name in _NEEDED_IN_RUN for path in Path("/run").glob(name)]
    plan: Plan = {Path("/"): "read"}
    plan |= dict.fromkeys(_existing([home, *shown, Path("/etc/resolv.conf")]), "read")
    plan |= dict.fromkeys(filter(Path.exists, needed), "read")
    plan |= dict.fromkeys(_existing([*temps, *writable]), "write")
    plan |= _git_plan(workspace)
    hidden = [
        *(home / name for name in _HOME_CREDENTIALS.split()),
        *(Path(os.environ[name]) for name in _CREDENTIAL_VARIABLES.split() if os.getenv(name)),
        *(saage_home() / name for name in ("", "runs", "config.yaml")),
        *(path for temp in temps for name in _TEMP_SOCKETS for path in temp.glob(name)),
        *map(Path, ("/run", "/etc/shadow", "/etc/gshadow")),
        *Path("/etc/ssh").glob("ssh_host_*_key"),
        credentials_path(),
    ]
    plan |= dict.fromkeys(_existing(hidden), "hide")
    plan[workspace] = "write"
    plan |= {path: "read" for path in _existing(read_only) if _access(plan, path) == "write"}
    return plan


def _narrowed(plan: Plan, access: Access) -> Plan:
    """Each path gets the stricter of its two levels."""
    strictest_first = ("hide", "read", "write")
    return {
        path: min(_access(plan, path), access.level(path), key=strictest_first.index)
        for path in (*plan, *filter(os.path.exists, access.plan))
    }


def _temps() -> set[Path]:
    return {Path("/tmp"), Path(tempfile.gettempdir())}


def _existing(paths: Sequence[Path]) -> list[Path]:
    return [path.resolve() for path in paths if os.path.exists(path)]


def _pinned(plan: Plan) -> Plan:
    """Mount the writable folders above a guarded path too, so that none can be renamed away."""
    pins: Plan = {
        parent: "write"
        for path, access in plan.items()
        if access != "write"
        for parent in path.parents
        if _access(plan, parent) == "write"
    }
    return pins | plan


def _access(plan: Plan, path: Path) -> Level:
    return next(plan[above] for above in (path, *path.parents) if above in plan)


def _git_plan(workspace: Path) -> Plan:
    """Let the workspace commit, and keep hooks and settings, which git runs outside, read-only."""
    root = repository_top(workspace) or workspace
    dot_git = root / ".git"
    guarded = [dot_git / name for name in ("hooks", "config", "config.worktree")]
    plan: Plan = {}
    if private := _worktree_folder(dot_git):
        common = private.parent.parent
        shared = [common / name for name in ("objects", "refs", "logs")]
        guarded = [root, common, dot_git, private / "commondir", private / "gitdir"]
        plan |= {path: "write" for path in (private, *shared) if _is_real(path)}
    elif _is_real(dot_git) and (dot_git / "HEAD").is_file():
        with suppress(OSError):  # or a command could make the folder, with hooks in it
            (dot_git / "hooks").mkdir(exist_ok=True)
        if root != workspace:
            plan[dot_git] = "write"  # the index is replaced by a rename, so its folder must be
            guarded += [dot_git / "modules", dot_git / "worktrees"]
    return plan | {path: "read" for path in guarded if _is_real(path)}


def _worktree_folder(dot_git: Path) -> Path | None:
    """A command can write a `.git` file, so trust it only if the repository points back."""
    if not dot_git.is_file():
        return None
    try:
        private = (dot_git.parent / dot_git.read_text().removeprefix("gitdir:").strip()).resolve()
        back = (private / (private / "gitdir").read_text().strip()).resolve()
    except (OSError, ValueError):
        return None
    return private if back == dot_git and private.parent.name == "worktrees" else None


def _is_real(path: Path) -> bool:
    return os.path.exists(path) and path.resolve() == path


def _caches() -> list[str]:
    folder = Path(tempfile.gettempdir(), f"saage-cache-{os.getuid()}")
    if not os.path.lexists(folder):
        folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise _unenforceable(f"{folder} belongs to another user; remove it, or set TMPDIR")
    return [f"{name}={folder / name.lower()}" for name in _CACHE_VARIABLES.split()]


def _bubblewrap(plan: Plan, network: bool) -> Iterator[str]:
    # No --die-with-parent and no --new-session: a command outlives the engine, and ends with its
    # process group.
    yield from ("--unshare-pid", "--unshare-ipc", "--cap-drop", "ALL")
    for capability in _ROOT_CAPABILITIES if os.getuid() == 0 else ():
        yield from ("--cap-add", capability)
    if not network:
        yield "--unshare-net"
    emptied = []
    for path, access in plan.items():
        if access != "hide":
            yield from ("--bind" if access == "write" else "--ro-bind", str(path), str(path))
        elif _access(plan, path.parent) == "hide":
            continue
        elif path.is_dir():
            emptied.append(path)
            yield from ("--tmpfs", str(path))
        else:  # reads as empty, which tools handle better than an error
            yield from ("--dev-bind", os.devnull, str(path))
        if path == Path("/"):
            yield from ("--proc", "/proc", "--dev", "/dev")
    for device in (path for name in _GPU_DEVICES for path in Path("/dev").glob(name)):
        yield from ("--dev-bind-try", str(device), str(device))
    for path in emptied:  # last, since mounts inside them need their mount points made
        yield from ("--remount-ro", str(path))
    yield "--"


def _seatbelt(plan: Plan, network: bool) -> Iterator[str]:
    rules = {
        "read": "(allow file-read* {0})(deny file-write* {0})",
        "write": "(allow file-read* file-write* {0})",
        "hide": "(deny file-read-data file-write* {0})",
    }
    profile = [  # the last rule that matches decides
        "(version 1)(allow default)(deny network*)(deny appleevent-send)(deny lsopen)",
        "(deny process-info* signal)(allow process-info* signal (target same-sandbox))",
        '(deny mach-lookup (global-name "com.apple.SecurityServer"))',
        *(rules[access].format(subpath(path)) for path, access in plan.items()),
        '(allow file-write* (regex #"^/dev/(null|zero|stdout|stderr|ptmx|tty.*|fd/[0-9]+)$"))',
    ]
    if network:
        profile.append(
            '(allow network* (local ip) (remote ip) (literal "/private/var/run/mDNSResponder"))'
        )
    yield from ("-p", "\n".join(profile))
