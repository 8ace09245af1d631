"""Lists flows, and starts and steers jobs. Every method blocks, so call it on a thread."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from starlette.exceptions import HTTPException

from saage import api
from saage.api.flows import typed_values
from saage.api.runs import remote_progress
from saage.errors import UsageError, did_you_mean
from saage.remote.protocol import Unreachable
from saage.server.background import log
from saage.server.replies import Conflict, NotFound
from saage.server.run_list import RunList
from saage.server.settings import Settings
from saage.spec.loader import load_flow

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Jobs:
    def __init__(self, settings: Settings, listing: RunList) -> None:
        self._settings, self._listing = settings, listing
        self._loaded: dict[Path, tuple[dict[Path, bytes], api.FlowInfo]] = {}

    def flows(self) -> list[api.FlowInfo]:
        return [self._described(*named) for named in self._settings.flow_files().items()]

    def flow(self, name: str) -> api.FlowInfo:
        """Only a listed flow: a name is never taken for a path."""
        files = self._settings.flow_files()
        if name not in files:
            raise NotFound(f"there is no flow {name[:100]!r}{did_you_mean(name[:100], files)}")
        return self._described(name, files[name])

    def launch(
        self, name: str, overrides: Mapping[str, Any], **options: Unpack[api.RunOptions]
    ) -> str:
        """Start a detached run, and return its id. `UsageError` means that nothing was started."""
        flow = self.flow(name)
        options["knobs"] = typed_values(flow, overrides)
        options["run_id"] = run_id = options.get("run_id") or secrets.token_hex(5)
        with self._listing.handing_over(run_id):
            return api.launch_flow(flow.path, **options)

    def resume(self, run_id: str, **options: Any) -> None:
        with self.steering(run_id), self._listing.handing_over(run_id):
            api.resume_run(run_id, detach=True, **options)

    def answer(self, run_id: str, **options: Any) -> None:
        with self.steering(run_id), self._listing.handing_over(run_id):
            api.answer_gate(run_id, detach=True, **options)

    def say(self, run_id: str, text: str, **options: Any) -> None:
        with self.steering(run_id), self._listing.handing_over(run_id):
            api.say(run_id, text, detach=True, **options)

    def cancel(self, run_id: str) -> None:
        """Returns once the run has stopped, which may take as long as its `finally`."""
        with self.steering(run_id):
            api.cancel_run(run_id, detach=True)

    def _described(self, name: str, file: Path) -> api.FlowInfo:
        """A sound flow is loaded again only when one of its files has changed."""
        with suppress(KeyError, OSError):
            files, info = self._loaded[file]
            if all(path.read_bytes() == content for path, content in files.items()):
                return info
        try:
            files = dict(load_flow(file).files)
        except UsageError:
            return api.describe_flow(file, name)
        self._loaded[file] = files, (info := api.describe_flow(file, name))
        return info

    @contextmanager
    def steering(self, run_id: str) -> Iterator[None]:
        """Around an API call on a job, so that its refusals have the right status."""
        self._listing.info(run_id)  # the whole id, never the start of one
        remote_progress.set(log)
        try:
            yield
        except Unreachable as error:
            raise HTTPException(502, str(error)) from None
        except UsageError as error:
            raise Conflict(str(error)) from None
