"""Lists flows and starts jobs. Every method blocks, so call it on a thread."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from saage import api
from saage.api.flows import typed_values
from saage.errors import UsageError, did_you_mean
from saage.server.replies import NotFound
from saage.server.settings import Settings
from saage.spec import catalog

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Jobs:
    def __init__(self, settings: Settings) -> None:
        self._places = settings.places

    def flows(self) -> list[api.FlowInfo]:
        return api.list_flows(self._places)

    def flow(self, name: str) -> api.FlowInfo:
        """Only a listed flow: a name is never taken for a path."""
        files = catalog.flows_in(self._places)
        if name not in files:
            raise NotFound(f"there is no flow {name[:100]!r}{did_you_mean(name[:100], files)}")
        return api.describe_flow(files[name], name)

    def launch(
        self, name: str, overrides: Mapping[str, Any], **options: Unpack[api.RunOptions]
    ) -> str:
        """Start a detached run, and return its id. `UsageError` means that nothing was started."""
        flow = self.flow(name)
        options["knobs"] = typed_values(flow, overrides)
        return api.launch_flow(flow.path, **options)
