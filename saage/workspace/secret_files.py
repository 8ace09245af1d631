"""The files that snapshots leave out on a box, where no copy of a secret may outlast its file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator

from saage.masking import is_maskable
from saage.secret_detection import credentials_in
from saage.workspace.env_files import is_env_file, variables_of


def secret_file_test(names: Iterable[str]) -> Callable[[str, bytes], bool]:
    """Says whether a file holds one of these variables' secrets, or is a `.env` with any."""
    variables = {name: os.environ[name] for name in names if os.environ.get(name)}
    secrets = set(map(os.fsencode, (*variables.values(), *_credentials(variables.items()))))

    def is_secret(path: str, data: bytes) -> bool:
        if is_env_file(os.path.basename(path)) and any(_credentials(variables_of(data))):
            return True
        return any(secret in data for secret in secrets)

    return is_secret


def _credentials(variables: Iterable[tuple[str, str]]) -> Iterator[str]:
    return filter(is_maskable, (part for pair in variables for part in credentials_in(*pair)))
