"""Lambda Cloud's API."""

from __future__ import annotations

import os
from typing import Any, TypeVar

import httpx2
import msgspec
from msgspec import Struct
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from saage import __version__
from saage.config import credentials_path, load_credentials
from saage.errors import UsageError

T = TypeVar("T")

KEY_VARIABLE = "LAMBDA_API_KEY"
_URL = "https://cloud.lambda.ai/api/v1"
_GONE = ("terminated", "terminating", "preempted")


class Refused(UsageError):
    """Lambda said no, so nothing happened."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class Unanswered(UsageError):
    """The request may or may not have been carried out."""


class Throttled(UsageError):
    pass


class InstanceType(Struct):
    name: str = ""
    description: str = ""
    price_cents_per_hour: int = 0

    @property
    def hourly_usd(self) -> float:
        return self.price_cents_per_hour / 100


class Region(Struct):
    name: str


class Offer(Struct):
    instance_type: InstanceType
    regions_with_capacity_available: list[Region]


class Instance(Struct):
    id: str
    status: str
    name: str | None = None
    ip: str | None = None
    instance_type: InstanceType | None = None

    @property
    def is_gone(self) -> bool:
        return self.status in _GONE


class _Key(Struct):
    name: str
    public_key: str


class _Launched(Struct):
    instance_ids: list[str]


def saved_key() -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip() or load_credentials().keys.get(KEY_VARIABLE, "")
    return key.strip() or None


class Lambda:
    def __init__(self, key: str | None = None, url: str | None = None) -> None:
        self.key = key or saved_key()
        self.url = (url or os.environ.get("SAAGE_LAMBDA_URL") or _URL).rstrip("/")
        if not (self.key and self.key.isascii() and self.key.isprintable()):
            raise UsageError(
                f"Lambda Cloud needs a key: set {KEY_VARIABLE}, "
                f"or add it under [keys] in {credentials_path()}"
            )

    def offers(self) -> list[Offer]:
        """Cheapest first."""
        offers = self._call("/instance-types", dict[str, Offer]).values()
        return sorted(offers, key=lambda offer: offer.instance_type.price_cents_per_hour)

    def instances(self) -> list[Instance]:
        return self._call("/instances", list[Instance])

    def key_name(self, public_key: str, name: str) -> str:
        """The account's name for this key, which is added as `name` if it has none."""
        for key in self._call("/ssh-keys", list[_Key]):
            if key.public_key.split()[:2] == public_key.split()[:2]:
                return key.name
        return self._call("/ssh-keys", _Key, {"name": name, "public_key": public_key}).name

    def launch(self, type_: str, region: str, key_name: str, name: str) -> list[str]:
        """Never sent again if it went unanswered, since that could rent a second machine."""
        body = {
            "instance_type_name": type_,
            "region_name": region,
            "ssh_key_names": [key_name],
            "name": name,
        }
        return self._call("/instance-operations/launch", _Launched, body, once=True).instance_ids

    def terminate(self, instance: str) -> None:
        """Returns only once Lambda no longer lists the machine as running."""
        for attempt in _retrying(Unanswered, Throttled):
            with attempt:
                why = ""
                try:
                    self._request(
                        "/instance-operations/terminate", object, {"instance_ids": [instance]}
                    )
                except Refused as refusal:  # it is gone already, or cannot be ended just yet
                    why = f". {refusal}"
                if any(one.id == instance and not one.is_gone for one in self.instances()):
                    raise Unanswered(f"Lambda still lists instance {instance} as running{why}")

    def _call(self, path: str, type_: type[T], body: Any = None, once: bool = False) -> T:
        retrying = _retrying(Throttled) if once else _retrying(Throttled, Unanswered)
        return retrying(lambda: self._request(path, type_, body))

    def _request(self, path: str, type_: type[T], body: Any) -> T:
        headers = {"Authorization": f"Bearer {self.key}", "User-Agent": f"saage/{__version__}"}
        method = "GET" if body is None else "POST"
        try:
            reply = httpx2.request(method, self.url + path, json=body, headers=headers, timeout=60)
            if reply.status_code == 429:
                raise Throttled("Lambda Cloud is limiting the rate of requests; try again soon")
            if reply.is_client_error:
                raise _refusal(reply)
            data: T = msgspec.convert(reply.raise_for_status().json()["data"], type_)
            return data
        except (httpx2.HTTPError, ValueError, KeyError, TypeError) as error:
            reason = str(error).partition("\n")[0]
            raise Unanswered(f"no usable answer from Lambda Cloud to {path}: {reason}") from None


def _refusal(reply: httpx2.Response) -> Refused:
    try:
        error = reply.json()["error"]
        said, code = f"{error['message']} {error.get('suggestion') or ''}".strip(), error["code"]
    except (ValueError, KeyError, TypeError):
        said, code = f"status {reply.status_code}", ""
    return Refused(f"Lambda Cloud refused: {said}", code)


def _retrying(*errors: type[Exception]) -> Retrying:
    # About 30 s in all, which outlasts the limit of one launch in 12 s.
    return Retrying(
        retry=retry_if_exception_type(errors),
        stop=stop_after_attempt(7),
        wait=wait_exponential(0.5),
        reraise=True,
    )
