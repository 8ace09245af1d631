"""Sorts a failed call by what can be done about it."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping
from typing import Any, Literal

ErrorKind = Literal["outage", "quota", "key", "overflow", "refused", "rejected"]

# These patterns are slow to compile, and most runs never need them, so they are left as text.
# Servers have no common error code for this, and each has its own words, so the idea is matched.
_CONTEXT = r"(context|max\w*[ _](allowed )?(input|prompt|model|seq\w*))[ _](len|size|window|limit)"
_TOO_MUCH = r"exceed|overflow|(great|long|larg)er than|too (long|large|many|small)|is only|reached"
_OVERFLOW = (
    rf"(?i){_CONTEXT}.{{0,60}}({_TOO_MUCH})|({_TOO_MUCH}).{{0,60}}{_CONTEXT}"
    r"|maximum (context|allowed input|prompt|model) length|context (the )?overflow"
    r"|exceeds? (the )?(available )?context|exceeded model token limit|too many input tokens"
    r"|(prompt|input|conversation) (is |was )?too long|range of input length"
    r"|(prompt|input) (tokens?|length)\b.{0,30}exceed|`inputs`.{0,40}must (be <=|have less)"
)
# Not "exceeded your current quota": Gemini says that of a limit per minute.
_QUOTA = (
    r"insufficient_quota|(spend|hard)_limit_(reached|exceeded)|billing_(error|not_active)"
    r"|credit[ _]balance|specified (workspace )?API usage limits"
)
_REFUSED = {
    *("invalid_prompt", "content_filter", "content_policy_violation"),
    *("bio_policy", "cyber_policy", "misalignment_policy_violation"),
}
_AMOUNT = (
    r"(\d{1,9}(?:\.\d+)?) ?(milliseconds?|ms|seconds?|secs?|s|minutes?|mins?|m|hours?|h)(?![a-z])"
)
_WAIT = rf"(?i)(?:(?:try again|retry) (?:in|after)|retry_?delay\W+|wait) ?((?:{_AMOUNT} ?)+)"
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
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
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "throttlingException": 429,
    "overloaded_error": 529,
}


class CallError(Exception):
    """One attempt that gave no usable reply."""

    is_passing = True  # of an outage: it may be over in some minutes
    is_absent = False  # the host's name is unknown, or nothing listens there

    def __init__(self, kind: ErrorKind, message: str, status: int = 0, wait: float = 0) -> None:
        super().__init__(message)
        self.kind = kind
        self.status = status
        self.wait = wait  # seconds, as the server asks


def unreadable(message: str) -> CallError:
    """A reply that is paid for and of no use. It is tried again, but not for a whole outage."""
    error = CallError("outage", message)
    error.is_passing = False
    return error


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
        kind,
        f"HTTP {status}: {message}" if status else message,
        meant,
        _wait(headers) or _wait_in_words(str(body)),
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
    if status == 402 or re.search(_QUOTA, whole):
        return "quota"
    if status == 413 or (status != 429 and re.search(_OVERFLOW, whole)):
        return "overflow"
    if _REFUSED.intersection(names):
        return "refused"
    if status in (408, 409, 429) or status >= 500:
        return "outage"
    return "key" if status in (401, 403) or "API_KEY_INVALID" in whole else "rejected"


def _wait_in_words(text: str) -> float:
    found = re.search(_WAIT, text)
    amounts = re.findall(_AMOUNT, found[1].lower()) if found else ()
    return sum(
        float(number) * _UNITS["ms" if unit.startswith(("ms", "mill")) else unit[0]]
        for number, unit in amounts
    )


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
