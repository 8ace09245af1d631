"""Lists flows, and starts and steers jobs. Every method blocks, so call it on a thread."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from saage import api
from saage.api.flows import typed_values
from saage.errors import UsageError, did_you_mean
from saage.server.listing import Listing
from saage.server.replies import Conflict, NotFound
from saage.server.settings import Settings
from saage.spec import catalog
from saage.spec.loader import load_flow

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Jobs:
    def __init__(self, settings: Settings, listing: Listing) -> None:
        self._places, self._listing = settings.places, listing
        self._loaded: dict[Path, tuple[dict[Path, bytes], api.FlowInfo]] = {}

    def flows(self) -> list[api.FlowInfo]:
        return [self._described(*named) for named in catalog.flows_in(self._places).items()]

    def flow(self, name: str) -> api.FlowInfo:
        """Only a listed flow: a name is never taken for a path."""
        files = catalog.flows_in(self._places)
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

    def resume(self, run_id: str, **options: Unpack[api.ResumeOptions]) -> None:
        options["detach"] = True
        with self._steering(run_id), self._listing.handing_over(run_id):
            api.resume_run(run_id, **options)

    def answer(self, run_id: str, approved: bool, gate: str | None, note: str, force: bool) -> None:
        with self._steering(run_id), self._listing.handing_over(run_id):
            api.answer_gate(run_id, approved, gate, note, force=force, detach=True)

    def cancel(self, run_id: str) -> None:
        """Returns once the run has stopped, which may take as long as its `finally`."""
        with self._steering(run_id):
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
    def _steering(self, run_id: str) -> Iterator[None]:
        if target := self._listing.info(run_id).target:  # the whole id, never the start of one
            raise Conflict(
                f"run {run_id} was handed to {target}; steer it from the command line, with "
                "`saage approve`, `reject`, `resume` or `cancel`"
            )
        try:
            yield
        except UsageError as error:
            raise Conflict(str(error)) from None
