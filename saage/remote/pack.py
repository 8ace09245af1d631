"""What a handoff sends. Files keep their places relative to each other, so paths keep working."""

from __future__ import annotations

import io
import os
import re
import stat
import tarfile
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path, PurePosixPath

from saage.config import saage_home
from saage.errors import UsageError
from saage.remote.checkpoint_mirror import FILES
from saage.remote.git_bundle import PRIVATE, Dirty, Repository
from saage.remote.protocol import BLOCK, Connection, Say, StreamWriter
from saage.spec.flow import Flow
from saage.values import listed
from saage.workspace.walk import GitWalker, is_venv


def placed(path: str | Path) -> str:
    """Where a local path is among the run's files on the box."""
    anchor, *parts = Path(path).parts
    return str(PurePosixPath(re.sub(r"\W", "", anchor), *parts))


class Pack:
    def __init__(self, flow: Flow, workspace: Path, scratch: Path, dirty: Dirty, say: Say) -> None:
        self._definition, self._git, self._say = dict(flow.files), scratch / "git", say
        self._paths: dict[Path, bool] = {}  # path: whether to follow it, if it is a link
        self._left_out: dict[str, None] = {}
        self.repository = repository = Repository.holding(workspace)
        folders = {} if repository else {workspace: None}
        for each in flow.with_subflows():
            folders |= dict.fromkeys([each.folder, *(s.folder for s in each.skills.values())])
        if repository is not None:
            self._git.mkdir()
            if (changes := repository.pack(self._git, dirty)) and dirty == "ship-head":
                say(f"uncommitted changes stay here, but for the flow's own: {listed(changes, 5)}")
            self._left_out = dict.fromkeys(repository.ignored_in(workspace))
            folders = {folder: None for folder in folders if not repository.has(folder)}
            folders |= dict.fromkeys(repository.outside_git())
        for folder in folders:
            self._add_tree(folder, as_git_sees_it=True)

    def include(self, given: Iterable[str | Path]) -> None:
        """Add these paths with all their contents, even if git ignores them."""
        for name in given:
            path = Path(os.path.abspath(os.path.expanduser(name)))
            if not path.exists():
                raise UsageError(f"--include: there is no {path}")
            path = path.parent.resolve() / path.name
            self._add_tree(path, as_git_sees_it=False)
            self._paths[path] = True
            self._left_out.pop(str(path), None)

    def send(self, connection: Connection) -> int:
        """Returns the number of bytes."""
        outermost = (path for path in self._left_out if os.path.dirname(path) not in self._left_out)
        if left := tuple(os.path.basename(path) for path in outermost if not is_venv(path)):
            self._say(f"ignored or private files stay here; --include sends one: {listed(left, 5)}")
        writer = StreamWriter(connection)
        with tarfile.open(fileobj=writer, mode="w|", bufsize=BLOCK) as archive:
            for file in self._git.glob("*"):
                _add(archive, file, f"git/{file.name}", False, self._is_sent)
            for path in sorted(self._paths.keys() - self._definition.keys()):
                _add(archive, path, FILES + placed(path), self._paths[path], self._is_sent)
            for path, content in self._definition.items():  # the very bytes that were validated
                member = tarfile.TarInfo(FILES + placed(path))
                member.size, member.mtime = len(content), int(time.time())
                member.mode = path.stat().st_mode & 0o755 if os.name == "posix" else 0o644
                archive.addfile(member, io.BytesIO(content))
        writer.finish()
        return writer.size

    def _is_sent(self, path: Path) -> bool:
        in_repository = self.repository is not None and path.is_relative_to(self.repository.top)
        return in_repository or path in self._paths

    def _add_tree(self, top: Path, *, as_git_sees_it: bool) -> None:
        if not os.path.lexists(top):
            return
        self._paths[top] = False
        if not top.is_dir():
            return
        if Path.home().resolve().is_relative_to(top):
            raise UsageError(
                f"a handoff would send all of {top}; "
                "give the flow and its workspace folders of their own"
            )
        skipped = {str(saage_home().resolve())}
        if self.repository is not None:
            skipped.add(str(self.repository.top))
        with closing(GitWalker(skipped)) as walker:
            if not as_git_sees_it:
                self._paths |= {Path(entry): False for entry in walker.everything(str(top))}
                return
            for entry, is_ignored, _ in walker.walk(str(top), with_git=False):
                if is_ignored or PRIVATE.fullmatch(entry.name):
                    self._left_out[entry.path] = None
                    skipped.add(entry.path)
                else:
                    # A link that leads out of the folder would lead nowhere on the box.
                    is_away = entry.is_symlink() and not Path(entry).resolve().is_relative_to(top)
                    self._paths[Path(entry)] = is_away and entry.is_file()
                    if is_away and entry.is_dir():
                        self._left_out[entry.path] = None


def _add(
    archive: tarfile.TarFile, path: Path, name: str, follow: bool, is_sent: Callable[[Path], bool]
) -> None:
    try:
        status = path.stat() if follow else path.lstat()
        member = tarfile.TarInfo(name)
        member.mode, member.mtime = status.st_mode & 0o777, int(status.st_mtime)
        if stat.S_ISLNK(status.st_mode):
            member.type = tarfile.SYMTYPE
            target = Path(os.readlink(path))
            # A link to anything else is left as it is: the box may have that path too.
            has_moved = target.is_absolute() and target.drive == path.drive and is_sent(target)
            link = os.path.relpath(target, path.parent) if has_moved else target
            member.linkname = Path(link).as_posix()
            archive.addfile(member)
        elif stat.S_ISDIR(status.st_mode):
            member.type, member.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(member)
        elif stat.S_ISREG(status.st_mode):
            with path.open("rb") as file:
                if os.name == "nt":  # which has no bit for it
                    member.mode = 0o755 if file.read(2) == b"#!" else 0o644
                    file.seek(0)
                member.size = status.st_size
                archive.addfile(member, file)
    except OSError as error:
        raise UsageError(f"cannot send {path}: {error.strerror or error}") from None
