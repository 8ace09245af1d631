"""The user's server.yaml, with the command line's flags over it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from msgspec import field
from msgspec.structs import replace

from saage import documents
from saage.config import Frozen, ProviderSpec, saage_home
from saage.config.provider import PROVIDER
from saage.documents.problems import Mark
from saage.errors import UsageError
from saage.server.triggers.spec import Trigger
from saage.spec import catalog
from saage.spec.marks import FILLED

_PORT = Mark(check=lambda port: None if 0 <= port <= 65535 else "must be from 0 to 65535")


class Settings(Frozen, frozen=True):
    flow_paths: tuple[str, ...] = ()
    host: Annotated[str, FILLED] = "127.0.0.1"
    port: Annotated[int, _PORT] = 8321
    allowed_hosts: tuple[str, ...] = ()  # names that it is reached by, as through a proxy
    parser_provider: Annotated[ProviderSpec | None, PROVIDER] = None
    triggers: dict[str, Trigger] = field(default_factory=dict)

    @property
    def address(self) -> str:
        host = "127.0.0.1" if self.host in ("0.0.0.0", "::") else self.host
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}"

    def flow_files(self) -> dict[str, Path]:
        """By name. Of two with one name, the earlier place's."""
        places = [*(Path(path).expanduser() for path in self.flow_paths), *catalog.places()]
        # The built-in ones are for a newcomer; a trigger must never take one for a missing flow.
        if self.flow_paths or self.triggers or catalog.flows_in(catalog.PROJECT_PLACES):
            del places[-1]
        return catalog.flows_in(place.absolute() for place in places)


def load_settings(
    flow_paths: Sequence[str] = (), host: str | None = None, port: int | None = None
) -> Settings:
    file = saage_home() / "server.yaml"
    saved = documents.load(file, Settings) if documents.is_there(file) else Settings()
    settings = replace(
        saved,
        flow_paths=(*flow_paths, *saved.flow_paths),
        host=host or saved.host,
        port=saved.port if port is None else port,
    )
    for place in map(os.path.expanduser, settings.flow_paths):
        if not os.path.isdir(place):
            raise UsageError(f"the flow path {os.path.abspath(place)} is not a folder")
    return settings
