"""A run's commits: from its mirror into a bundle, and from that into the user's repository."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from saage.remote.checkpoint_mirror import FILES, RUN, Listing, Mirror, files_under, is_in_place
from saage.remote.protocol import Say
from saage.remote.remote_run import RemoteRun
from saage.workspace.git import GitError, UserGit, valid_ref

_GIT_PARTS = ("objects/", "refs/", "packed-refs", "HEAD", "shallow")


def bring_commits(
    run: RemoteRun, mirror: Mirror, listing: Listing, bundle: Path, say: Say
) -> list[str] | None:
    """Returns the refs that were made in the user's repository, or None if there are no commits."""
    handoff = run.handoff
    # A climb in a workspace that is no repository keeps its commits in the run's own.
    root = f"{FILES}{run.placement.repository}/.git/" if run.placement.repository else f"{RUN}git/"
    if not (files := files_under(listing, root)):
        return None
    with tempfile.TemporaryDirectory(prefix="saage-") as folder:
        git = _repository(run, mirror, files, Path(folder))
        if not (results := _result_refs(run, git)):
            return None
        for ref, commit in results.items():
            git("update-ref", ref, commit)
        known = "".join(f"^{commit}\n" for commit in set(handoff.refs.values()))
        revisions = "".join(f"{ref}\n" for ref in results) + known
        git("bundle", "create", bundle, "--ignore-missing", "--stdin", stdin=revisions)
    return list(_fetch_refs(handoff.repository, bundle, results, say)) if handoff.repository else []


def bring_experiments(run: RemoteRun, mirror: Mirror, listing: Listing) -> Path:
    """Copy the run's own repository to where a run on this machine has it, and return that.

    An experiment's commit has every file that git does not ignore, secret or not. So it stays in
    the run's private folder, and out of the user's repository, from which it could be pushed.
    """
    files = files_under(listing, f"{RUN}git/")
    if run.placement.repository:  # whose objects it borrows on the box
        borrowed = files_under(listing, f"{FILES}{run.placement.repository}/.git/")
        files |= {name: entry for name, entry in borrowed.items() if name.startswith("objects/")}
    return _repository(run, mirror, files, run.folder.path / "git").folder


def _repository(run: RemoteRun, mirror: Mirror, files: Listing, folder: Path) -> UserGit:
    """Only objects and refs: the box's git settings and hooks must not run here."""
    folder.mkdir(exist_ok=True)
    git, is_sha256 = UserGit(folder), len(run.handoff.sent_head or "") == 64
    options = ["--object-format=sha256"] if is_sha256 else []
    git("init", "-q", "--bare", "--template=", *options)
    for name, entry in files.items():
        is_wanted = name.startswith(_GIT_PARTS) and not name.startswith("objects/info/")
        if is_wanted and not is_in_place(entry, folder / name):
            mirror.write_file(entry, folder / name)
    return git


def _result_refs(run: RemoteRun, git: UserGit) -> dict[str, str]:
    """What the run committed, under names that cannot disturb the user's own branches."""
    own, handoff = valid_ref(f"refs/heads/saage/{run.id}"), run.handoff
    sent = {handoff.sent_head, *handoff.refs.values()}
    known = "".join(f"^{commit}\n" for commit in sent if commit)

    def is_new(commit: str) -> bool:
        query = ("rev-list", "--max-count=1", "--ignore-missing", "--stdin")
        return commit not in sent and bool(git(*query, stdin=f"{commit}\n{known}"))

    refs = git.refs("refs/heads", "refs/saage")
    results = {ref: it for ref, it in refs.items() if is_new(it)}
    named = {r: it for r, it in results.items() if r == own or r.startswith("refs/saage/")}
    head = git.maybe("rev-parse", "--verify", "--quiet", "HEAD")
    if head and head not in named.values() and is_new(head):
        named[f"{own}-head" if own in named else own] = head
    for ref, commit in results.items():
        if commit not in named.values():
            named[f"{own}-{ref.removeprefix('refs/heads/')}"] = commit
    return named


def _fetch_refs(top: str, bundle: Path, refs: Iterable[str], say: Say) -> Iterator[str]:
    """Never forced, so commits that the user has added to a branch stay."""
    quietly = ("--quiet", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head")
    for ref in refs:
        try:
            UserGit(Path(top))("fetch", *quietly, bundle, f"{ref}:{ref}")
            yield ref.removeprefix("refs/heads/")
        except GitError:
            say(f"warning: {ref} in {top} has moved or is checked out; its commits are in {bundle}")
