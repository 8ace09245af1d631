"""Whether a file may hold a secret, and so belongs in no commit."""

from __future__ import annotations

import re
from pathlib import Path

from saage.files import read_chunks
from saage.masking import Masker
from saage.secret_detection import credentials_in
from saage.workspace.env_files import is_env_file, start_of

_CREDENTIALS = re.compile(
    r"\.(ssh|aws|gnupg|kube|netrc|npmrc|pypirc|pgpass|git-credentials|saage)"
    r"|id_(rsa|dsa|ecdsa|ed25519)|.+\.(key|pem|p12|pfx|jks|keystore|tfvars|tfstate)",
    re.IGNORECASE,
)
_NOT_CODE = re.compile(r".?[^.]*|.*\.(ya?ml|json|toml|ini|cfg|conf|properties|txt)", re.IGNORECASE)
_NAMED_SO = re.compile(
    r"(?<![a-z])(secrets?|credentials?|passwords?|token)(?![a-z])", re.IGNORECASE
)
_SETTING = re.compile(r"""(?<![\w.-])([\w.-]+)["']?[ \t]*[:=][ \t]*["']?([^\s"',]+)""")


def holds_masked_value(file: Path, masker: Masker) -> bool:
    texts = (chunk.decode(errors="replace") for chunk in read_chunks(file))
    return bool(masker) and any(masker.text(text) != text for text in texts)


def may_be_secret(path: str, file: Path) -> bool:
    """By its path in the repository, and the start of its content."""
    parts, text = path.split("/"), start_of(str(file)).decode(errors="replace")
    if is_env_file(parts[-1]) or any(map(_CREDENTIALS.fullmatch, parts)):
        return True
    # In code, `token=x` is most often no secret, so there only a value's own shape counts.
    if credentials_in("", re.sub(r'[="]', " ", text)):
        return True
    if "\0" in text or not _NOT_CODE.fullmatch(parts[-1]):
        return False
    return bool(_NAMED_SO.search(path)) or any(credentials_in(*it) for it in _SETTING.findall(text))
