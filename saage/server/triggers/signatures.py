"""Whether a request comes from someone who holds the secret."""

from __future__ import annotations

import base64
import hashlib
import hmac
import re
import time
from collections.abc import Mapping

_MOST_SKEW_SECONDS = 300


def signing_key(secret: str) -> bytes:
    """Standard Webhooks writes its secrets as Base64 behind a prefix."""
    if secret.startswith("whsec_"):
        return base64.b64decode(secret.removeprefix("whsec_") + "==")
    return secret.encode()


def github_style(secret: str, headers: Mapping[str, str], body: bytes) -> str | None:
    """The event's identity, if it is signed. Only the body is, so no header can be that."""
    wanted = f"sha256={hmac.new(secret.encode(), body, 'sha256').hexdigest()}"
    is_signed = _same(headers.get("x-hub-signature-256", "").lower(), wanted)
    return f"body {hashlib.sha256(body).hexdigest()}" if is_signed else None


def standard(secret: str, headers: Mapping[str, str], body: bytes) -> str | None:
    """The event's identity, if it was signed a moment ago as Standard Webhooks lays down."""
    id_, stamp = headers.get("webhook-id", ""), headers.get("webhook-timestamp", "")
    if not id_ or not re.fullmatch(r"[0-9]{1,12}", stamp):
        return None
    signed = f"{id_}.{stamp}.".encode("latin-1") + body
    wanted = f"v1,{base64.b64encode(hmac.digest(signing_key(secret), signed, 'sha256')).decode()}"
    is_signed = any(_same(one, wanted) for one in headers.get("webhook-signature", "").split())
    return (
        f"id {id_}" if is_signed and abs(time.time() - int(stamp)) <= _MOST_SKEW_SECONDS else None
    )


def _same(given: str, wanted: str) -> bool:
    return hmac.compare_digest(given.encode(), wanted.encode())
