"""A real S3-compatible server on loopback: SeaweedFS, from the program that SAAGE_S3_TESTS names."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from botocore.exceptions import ClientError
from botocore.session import Session
from support.project import wait_until
from support.sshd import free_port, is_listening

ACCESS_KEY, SECRET_KEY = "made-up-access", "made-up-storage-secret"
BUCKET = "mirrors"


class S3:
    def __init__(self, program, folder):
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "tests", "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
        self._port = ports["s3.port"]
        self.url = f"http://127.0.0.1:{self._port}"
        flags = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 100,
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.port.iceberg": 0,
            "filer.localSocket": "filer.sock",
            "s3.localSocket": "s3.sock",
        }
        command = [program, "server", *(f"-{name}={value}" for name, value in flags.items())]
        one = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # a second volume takes it 10 s to make
        with (folder / "log").open("wb") as log:
            self._process = subprocess.Popen(command, cwd=folder, env=one, stdout=log, stderr=log)
        keys = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
        self.client = Session().create_client("s3", "us-east-1", endpoint_url=self.url, **keys)
        self._pool = ThreadPoolExecutor(7)
        self._ready = self._pool.submit(self._warm_up)

    def _warm_up(self):
        """Its first writes at once make it back off for 13 s, which other tests can fill."""

        def has_bucket():
            with suppress(ClientError):
                return self.client.create_bucket(Bucket=BUCKET)

        wait_until(lambda: is_listening(self._port))
        wait_until(has_bucket)
        put = partial(self.client.put_object, Bucket=BUCKET, Body=b"x" * 3000)
        list(self._pool.map(lambda key: put(Key=key), "abcdef"))

    def settings(self, prefix):
        self._ready.result()
        return (
            f'[storage]\nendpoint = "{self.url}"\nbucket = "{BUCKET}"\nprefix = "{prefix}"\n'
            f'access_key = "{ACCESS_KEY}"\nsecret_key = "{SECRET_KEY}"\n'
        )

    def contents(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        keys = [item["Key"] for page in pages for item in page.get("Contents", ())]
        found = {}
        for key in keys:
            with suppress(self.client.exceptions.NoSuchKey):  # a live run prunes as it goes
                found[key] = self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()
        return found

    def close(self):
        self._ready.exception()
        self._pool.shutdown()
        self._process.kill()
        self._process.wait()
