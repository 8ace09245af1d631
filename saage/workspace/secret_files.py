"""Detects files with secrets, to keep them out of commits and remote snapshots."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from saage.files import read_chunks
from saage.masking import Masker, is_maskable
from saage.secret_detection import credentials_in
from saage.workspace.credential_files import is_credential_file, start_of, variables_of

_CREDENTIALS = re.compile(
    r"\.(ssh|aws|gnupg|kube|netrc|npmrc|pypirc|pgpass|git-credentials|saage)"
    r"|id_(rsa|dsa|ecdsa|ed25519)|.+\.(key|pem|p12|pfx|jks|keystore|tfvars|tfstate)",
    re.IGNORECASE,
)
_NOT_CODE = re.compile(r".?[^.]*|.*\.(ya?ml|json|toml|ini|cfg|conf|properties|txt)", re.IGNORECASE)
_SECRET_NAME = re.compile(
    r"(?<![a-z])(secrets?|credentials?|passwords?|token)(?![a-z])", re.IGNORECASE
)
_SETTING = re.compile(r"""(?<![\w.-])([\w.-]+)["']?[ \t]*[:=][ \t]*["']?([^\s"',]+)""")


def has_masked_value(file: Path, masker: Masker) -> bool:
    texts = (chunk.decode(errors="replace") for chunk in read_chunks(file))
    return bool(masker) and any(masker.text(text) != text for text in texts)


def may_be_secret(path: str, file: Path) -> bool:
    """Judges by the file's path in the repository and the start of its content."""
    parts, text = path.split("/"), start_of(str(file)).decode(errors="replace")
    if is_credential_file(parts[-1]) or any(map(_CREDENTIALS.fullmatch, parts)):
        return True
    # In code, `token=x` is most often no secret, so there only a value's own shape counts.
    if credentials_in("", re.sub(r'[="]', " ", text)):
        return True
    if "\0" in text or not _NOT_CODE.fullmatch(parts[-1]):
        return False
    return bool(_SECRET_NAME.search(path)) or any(
        credentials_in(*it) for it in _SETTING.findall(text)
    )


def secret_file_test(names: Iterable[str]) -> Callable[[str, bytes], bool]:
    """A test for whether a file has one of these variables' secrets, or is a `.env` with any.

    Snapshots on a remote machine leave such files out, so that no copy of a secret outlasts its
    file.
    """
    variables = {name: os.environ[name] for name in names if os.environ.get(name)}
    secrets = set(map(os.fsencode, (*variables.values(), *_credentials(variables.items()))))

    def is_secret(path: str, data: bytes) -> bool:
        if is_credential_file(os.path.basename(path)) and any(_credentials(variables_of(data))):
            return True
        return any(secret in data for secret in secrets)

    return is_secret


def _credentials(variables: Iterable[tuple[str, str]]) -> Iterator[str]:
    return filter(is_maskable, (part for pair in variables for part in credentials_in(*pair)))
