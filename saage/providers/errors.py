"""Sorts a failed call by what can be done about it."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping
from typing import Any, Literal

ErrorKind = Literal["outage", "quota", "key", "overflow", "refused", "rejected"]

# Servers have no common error code for this, so their wording is matched.
_OVERFLOW = re.compile(
    r"prompt is too long|input is too long|exceeds? (the )?(available )?context"
    r"|maximum (context|allowed input|prompt|model) length|context[ _](length|size|window)"
    r"[ _](has been )?exceeded|exceed_context_size|input token count.{0,30}exceeds",
    re.IGNORECASE,
)
_QUOTA = re.compile(r"insufficient_quota|spend_limit_reached|billing_error|credit balance")
_REFUSED = {"invalid_prompt", "content_filter", "bio_policy", "misalignment_policy_violation"}
# An error inside a 200 has no status of its own, only a name.
_STATUS_BY_NAME = {
    "invalid_request_error": 400,
    "data_residency_mismatch": 400,
    "validationException": 400,  # Bedrock's
    "authentication_error": 401,
    "invalid_api_key": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_exceeded": 429,
}


class CallError(Exception):
    """One attempt that gave no usable reply."""

    def __init__(self, kind: ErrorKind, message: str, status: int = 0, wait: float = 0) -> None:
        super().__init__(message)
        self.kind = kind
        self.status = status
        self.wait = wait  # seconds, from Retry-After


def error_from(body: Any, status: int = 0, headers: Mapping[str, str] | None = None) -> CallError:
    """The failure that an error body describes. `status` is 0 for an error inside a 200."""
    error = _error_in(body)
    names = [str(error.get(key)) for key in ("code", "type")]
    message = " ".join(str(error.get("message") or error.get("detail") or body or "").split())
    metadata = error.get("metadata")
    if isinstance(metadata, dict) and metadata.get("raw"):  # OpenRouter's upstream error
        message += f" ({metadata['raw']})"
    meant = status or _status_named(names)
    kind = _kind(meant, names, str(body))
    return CallError(
        kind, f"HTTP {status}: {message}" if status else message, meant, _wait(headers)
    )


def _error_in(body: Any) -> dict[str, Any]:
    if isinstance(body, list) and body:  # Gemini wraps its errors in a list
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error") or body
    return body if isinstance(body, dict) else {"message": body}


def _status_named(names: list[str]) -> int:
    for name in names:
        if re.fullmatch(r"[45]\d\d", name):
            return int(name)
        if name in _STATUS_BY_NAME:
            return _STATUS_BY_NAME[name]
    return 500


def _kind(status: int, names: list[str], whole: str) -> ErrorKind:
    if status == 402 or _QUOTA.search(whole):
        return "quota"
    if status == 413 or (status != 429 and _OVERFLOW.search(whole)):
        return "overflow"
    if _REFUSED.intersection(names):
        return "refused"
    if status in (408, 429) or status >= 500:
        return "outage"
    return "key" if status in (401, 403) else "rejected"


def _wait(headers: Mapping[str, str] | None) -> float:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        value = (headers or {}).get(name, "")
        try:
            wait = float(value) * unit
        except ValueError:
            from email.utils import mktime_tz, parsedate_tz

            date = parsedate_tz(value)
            wait = mktime_tz(date) - time.time() if date else 0
        if 0 < wait < math.inf:
            return wait
    return 0
