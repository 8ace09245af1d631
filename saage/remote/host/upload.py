"""Uploads checkpoints to the bucket, on a thread so that the run never waits for it."""

from __future__ import annotations

import os
import threading
import time
from contextlib import closing

from msgspec.structs import replace

from saage.errors import UsageError
from saage.files import write_whole
from saage.remote.checkpoint_mirror import FILES, Manifest, Mirror, Snapshot
from saage.remote.host.layout import HostedRun
from saage.remote.host.scanner import Scanner
from saage.remote.protocol import Placement
from saage.remote.s3 import Bucket

_GAP_SECONDS = 2.0
_QUIET_SECONDS = 120.0  # with no checkpoint for this long, upload the files as they are
_LAST_TRIES = (1, 5, 30, 120, 300, 600, 0)  # the pause after each


def current_manifest(
    hosted: HostedRun, placement: Placement, mirror: Mirror, *, whole: bool = False
) -> Manifest | None:
    """The last checkpoint, with the run's present state beside it. Hold the mirror meanwhile."""
    if (manifest := mirror.manifest()) is None:
        return None
    has_stopped = not hosted.run.is_live()
    if has_stopped and placement.ends_instance is not None:
        whole = True  # this may be the last chance before the machine is terminated
    with closing(Scanner(hosted, placement, whole=whole)) as scanner:
        later, checkpoint = scanner.results(), manifest.checkpoint
    if whole and has_stopped and checkpoint.left_out:
        checkpoint = _with_large_files(mirror, placement, checkpoint, later)
    return replace(manifest, checkpoint=checkpoint, later=later)


def _with_large_files(
    mirror: Mirror, placement: Placement, checkpoint: Snapshot, later: Snapshot
) -> Snapshot:
    """Add the large files to the checkpoint, since finished steps would not make them again."""
    places = (
        os.path.normpath(os.path.join(placement.workspace, path)) for path in checkpoint.left_out
    )
    prefixes = tuple(f"{FILES}{place}/" for place in places)
    large = {n: entry for n, entry in mirror.listing(later).items() if f"{n}/".startswith(prefixes)}
    shards = mirror.put_listing(large | mirror.listing(checkpoint))
    left_out = tuple(path for path in checkpoint.left_out if path in later.left_out)
    return replace(checkpoint, shards=shards, left_out=left_out)


def upload(
    hosted: HostedRun,
    placement: Placement,
    bucket: Bucket,
    *,
    rescan: bool = True,
    whole: bool = False,
) -> Manifest | None:
    with hosted.using_mirror() as mirror:
        if rescan:
            manifest = current_manifest(hosted, placement, mirror, whole=whole)
        else:
            manifest = mirror.manifest()
        if manifest is not None:
            bucket.upload(mirror, manifest)
            write_whole(hosted.mirrored, str(manifest.checkpoint.at).encode())
            hosted.mark_copied(manifest)
    hosted.forget_note("the upload")
    return manifest


class Uploader:
    def __init__(self, hosted: HostedRun, placement: Placement, bucket: Bucket | None) -> None:
        self._hosted, self._placement, self._bucket = hosted, placement, bucket
        self._has_news, self._is_ending = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._has_news.set()

    def finish(self, *, insist: bool) -> None:
        """Upload the final state. With `insist`, keep trying through an outage."""
        self._is_ending.set()
        self._has_news.set()
        self._thread.join()
        for pause in _LAST_TRIES if insist else (0,):
            if self._upload(rescan=True):
                break
            until = time.monotonic() + pause
            while time.monotonic() < until:
                if self._hosted.run.is_live():
                    return  # a new engine is waiting for the claim, and will upload in its turn
                time.sleep(0.5)

    def _work(self) -> None:
        took = 0.0
        while not self._is_ending.is_set():
            has_news = self._has_news.wait(max(_QUIET_SECONDS, 10 * took))
            self._has_news.clear()
            if self._is_ending.is_set():
                return
            began = time.monotonic()
            if not self._upload(rescan=not has_news):
                self._has_news.set()
            took = time.monotonic() - began
            self._is_ending.wait(_GAP_SECONDS)

    def _upload(self, *, rescan: bool) -> bool:
        hosted = self._hosted
        try:
            if self._bucket is not None:
                upload(hosted, self._placement, self._bucket, rescan=rescan)
            return True
        except (OSError, UsageError) as error:
            hosted.note(f"the upload failed: {error}")
            return False
        finally:
            hosted.prune_mirror()
