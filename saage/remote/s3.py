"""A mirror in S3-compatible storage."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import msgspec

from saage import extras
from saage.config import credentials_path, load_credentials
from saage.errors import UsageError, did_you_mean
from saage.remote.checkpoint_mirror import MANIFEST, Manifest, Mirror
from saage.remote.protocol import Placement

_REQUIRED = ("bucket", "access_key", "secret_key")
_KEYS = (*_REQUIRED, "endpoint", "region", "prefix")
_AT_ONCE = 16


class StorageError(UsageError):
    pass


def storage_settings() -> dict[str, str]:
    """`[storage]` of the credentials file, checked; empty if there is none."""
    settings = {name: value.strip() for name, value in load_credentials().storage.items()}
    where = f"{credentials_path()}: [storage]"
    for name in settings.keys() - _KEYS:
        hint = did_you_mean(name, _KEYS) or f"; it takes {', '.join(_KEYS)}"
        raise UsageError(f"{where} has an unknown key{hint}")
    if settings and (missing := [name for name in _REQUIRED if not settings.get(name)]):
        raise UsageError(f"{where} lacks {', '.join(missing)}")
    if settings and (needed := extras.missing("remote")):
        raise UsageError(f"[storage] needs {needed}")
    return settings


class Bucket:
    def __init__(self, settings: Mapping[str, str], placement: Placement | None = None) -> None:
        from botocore.config import Config
        from botocore.session import Session

        self._name = settings["bucket"]
        # A box that was given up for dead may still be writing, so each placement has a prefix.
        parts = (
            settings.get("prefix", "saage").strip("/"),
            placement and f"{placement.run_id}/{placement.placement_id}",
        )
        self._prefix = "".join(f"{part}/" for part in parts if part)
        self._held: set[str] | None = None
        config = Config(
            connect_timeout=10,
            retries={"mode": "standard"},
            max_pool_connections=_AT_ONCE,
            # Many compatible servers refuse the checksums that Amazon's own takes.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        with self._as_storage_error():
            self._client = Session().create_client(
                "s3",
                endpoint_url=settings.get("endpoint") or None,
                region_name=settings.get("region") or "us-east-1",
                aws_access_key_id=settings["access_key"],
                aws_secret_access_key=settings["secret_key"],
                config=config,
            )

    def check(self) -> None:
        with self._as_storage_error():
            self._put("probe", b"")
            self._list("probe")
            self._delete("probe")

    def manifest(self) -> Manifest | None:
        with self._as_storage_error():
            try:
                return msgspec.json.decode(self._get(MANIFEST), type=Manifest)
            except self._client.exceptions.NoSuchKey:
                return None

    def objects(self, digests: Sequence[str]) -> Iterator[bytes]:
        with self._as_storage_error(), ThreadPoolExecutor(_AT_ONCE) as pool:
            for start in range(0, len(digests), 2 * _AT_ONCE):  # which bounds the memory
                batch = digests[start : start + 2 * _AT_ONCE]
                yield from pool.map(self._get, (f"objects/{digest}" for digest in batch))

    def upload(self, mirror: Mirror, manifest: Manifest) -> None:
        needed = mirror.needed(manifest)
        held, self._held = self._held, None  # after a failure, ask again what is there
        with self._as_storage_error():
            held = self._list("objects/") if held is None else held
            pool = ThreadPoolExecutor(_AT_ONCE)
            try:
                list(pool.map(lambda d: self._put(f"objects/{d}", mirror.get(d)), needed - held))
                self._put(MANIFEST, msgspec.json.encode(manifest))
                list(pool.map(lambda d: self._delete(f"objects/{d}"), held - needed))
            finally:
                pool.shutdown(cancel_futures=True)
        self._held = needed

    def _put(self, key: str, data: bytes) -> None:
        self._client.put_object(Bucket=self._name, Key=self._prefix + key, Body=data)

    def _get(self, key: str) -> bytes:
        found = self._client.get_object(Bucket=self._name, Key=self._prefix + key)
        return bytes(found["Body"].read())

    def _delete(self, key: str) -> None:
        self._client.delete_object(Bucket=self._name, Key=self._prefix + key)

    def _list(self, start: str) -> set[str]:
        paginator = self._client.get_paginator("list_objects_v2")
        pages = paginator.paginate(Bucket=self._name, Prefix=self._prefix + start)
        return {item["Key"].rpartition("/")[2] for p in pages for item in p.get("Contents", ())}

    @contextmanager
    def _as_storage_error(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (BotoCoreError, ClientError, ValueError) as error:
            raise StorageError(f"[storage], bucket {self._name}: {error}") from None
