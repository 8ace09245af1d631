"""Recognises system folders, devices, git history and credentials among a command's paths.

`folder` is where `cd` has led; it is empty for the workspace.
"""

from __future__ import annotations

import os
import posixpath
import re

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
