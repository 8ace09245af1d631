"""Ray, through its Jobs REST API, so that this machine needs no Ray.

A job is `ray_runner`, which has the command in its package and reports in the job's log. Ray
refuses a second job of one name, so `withdraw` submits an empty job to take the name.
"""

from __future__ import annotations

import hashlib
import os
import re
import ssl
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx2
import msgspec

from saage.config import RaySpec
from saage.errors import StepError
from saage.shell.base import Job
from saage.shell.clusters import ray_files
from saage.shell.clusters.base import PREFIX, JobStatus, NoAnswer
from saage.shell.launch_state import RECEIPT
from saage.shell.relay import ERR, OUT
from saage.shell.script import Command

_ENTRYPOINT = f'exec "$(command -v python3 || command -v python)" -m {ray_files.RUNNER}'
_EMPTY_JOB = "true"
_TIMEOUT = httpx2.Timeout(120, connect=10)
_LOG_BYTES_A_SECOND = 1_000_000  # Ray sends the whole log each time
_OUT_OF_MEMORY = re.compile(r"low on memory|OutOfMemoryError")
_NOT_DIED = ("RUNTIME_ENV_SETUP_FAILURE", "_UNSCHEDULABLE", "_START_ERROR", "_START_FAILURE")


class _Details(msgspec.Struct):
    status: str
    entrypoint: str = ""
    submission_id: str | None = None
    message: str | None = None
    error_type: str | None = None
    end_time: float | None = None  # milliseconds
    driver_exit_code: int | None = None


class _Log(msgspec.Struct):
    logs: str


class Ray:
    def __init__(self, spec: RaySpec, spool: str) -> None:
        self._spec, self._spool = spec, spool
        self._headers: dict[str, str] = {}
        self._next_fetch: dict[str, float] = {}
        self._collecting = threading.Lock()  # one at a time, as each holds a whole log
        self._tls: ssl.SSLContext | None = None

    def submit(self, name: str, job: Job, command: Command) -> None:
        runtime: dict[str, object] = {}
        sent = None if self._spec.shared else ray_files.pack_workspace(job, command.files())
        if sent and sent.package:
            runtime["working_dir"] = self._upload(sent.package)
        orders = ray_files.orders_package(name, job, command, sent)
        runtime["py_modules"] = [self._upload(orders)]
        Path(self._spool + name + RECEIPT).touch()
        reply = self._post_job(
            name,
            _ENTRYPOINT,
            runtime_env=runtime,
            # A job that asks for nothing runs on the head node.
            entrypoint_num_cpus=self._spec.cpus,
            entrypoint_num_gpus=command.gpus,
            entrypoint_resources=self._spec.resources,
        )
        if reply.status_code == 400:
            raise StepError("job_failed", f"Ray refused the job: {_last_line(reply.text)}")
        _checked(reply)

    def jobs(self) -> dict[str, JobStatus]:
        reply = _checked(self._call("GET", "jobs/"))
        try:
            jobs = msgspec.json.decode(reply.content, type=list[_Details])
        except msgspec.DecodeError:
            raise NoAnswer(f"what answers at {self._spec.address} is not Ray's dashboard") from None
        ours = ((job.submission_id or "", job) for job in jobs)
        return {name: _job_status(job) for name, job in ours if name.startswith(PREFIX)}

    def trace(self, name: str) -> JobStatus | None:
        return None

    def withdraw(self, name: str) -> bool:
        reply = self._post_job(name, _EMPTY_JOB)
        return "already exists" not in reply.text and _checked(reply).is_success

    def cancel(self, name: str) -> None:
        reply = self._call("POST", f"jobs/{name}/stop")
        if "does not exist" not in reply.text:
            _checked(reply)

    def fetch(self, name: str) -> None:
        if time.monotonic() >= self._next_fetch.get(name, 0):
            log = self._fetch_log(name)
            self._next_fetch[name] = time.monotonic() + len(log) // _LOG_BYTES_A_SECOND

    def collect(self, name: str, job: Job) -> int | None:
        with self._collecting:
            try:
                log = self._fetch_log(name)
            except NoAnswer:  # the scheduler has just answered, so the job's node is what failed
                return None
            code = next(ray_files.reported(log, "exit"), None)
            if code is not None:
                ray_files.write_kept(log, job)
            if problem := next(ray_files.reported(log, "problem"), None):
                raise StepError("job_failed", problem)
            return None if code is None else int(code)

    def _fetch_log(self, name: str) -> str:
        try:
            reply = _checked(self._call("GET", f"jobs/{name}/logs"))
            log = msgspec.json.decode(reply.content, type=_Log).logs
        except msgspec.DecodeError as error:
            raise NoAnswer(str(error)) from None
        for suffix, stream in ((OUT, "out"), (ERR, "err")):
            data = "".join(ray_files.reported(log, stream)).encode(errors="surrogateescape")
            # Bytes are written at fixed offsets, so two processes may do this at once.
            with open(self._spool + name + suffix, "r+b") as file:
                file.write(data[file.seek(0, os.SEEK_END) :])
        return log

    def _upload(self, package: bytes) -> str:
        name = f"_ray_pkg_{hashlib.sha256(package).hexdigest()[:32]}.zip"
        # Asking also keeps the package for ten minutes, and has it deleted after that if unused.
        if not self._call("GET", f"packages/gcs/{name}").is_success:
            reply = self._call("PUT", f"packages/gcs/{name}", content=package)
            if reply.status_code == 413:
                raise StepError("job_failed", "the workspace is too large for Ray's dashboard")
            _checked(reply)
        return f"gcs://{name}"

    def _post_job(self, name: str, entrypoint: str, **more: object) -> httpx2.Response:
        job = {"submission_id": name, "entrypoint": entrypoint, **more}
        return self._call("POST", "jobs/", json=job)

    def _call(self, method: str, path: str, **body: Any) -> httpx2.Response:
        url, headers = f"{self._spec.address.rstrip('/')}/api/{path}", self._headers
        if self._tls is None:  # loading the certificates is slow
            secure = url.startswith("https")
            self._tls = (
                httpx2.create_ssl_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            )
        try:
            # Ignore the environment's proxies, which would see the secrets in the packages.
            with httpx2.Client(verify=self._tls, timeout=_TIMEOUT, trust_env=False) as client:
                reply = client.request(method, url, headers=headers, **body)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise NoAnswer(f"{self._spec.address}: {error or type(error).__name__}") from None
        # Send the token only after a 401, since a cluster without auth refuses one.
        if reply.status_code == 401 and not headers and (token := _token()):
            self._headers = {"Authorization": f"Bearer {token}"}
            return self._call(method, path, **body)
        return reply


def _job_status(job: _Details) -> JobStatus:
    message, error, at = job.message or "", job.error_type or "", (job.end_time or 0) / 1000
    if job.entrypoint == _EMPTY_JOB:
        return JobStatus("unstarted")
    if job.status not in ("STOPPED", "SUCCEEDED", "FAILED"):
        return JobStatus("queued" if job.status == "PENDING" else "running")
    if job.status == "STOPPED":
        return JobStatus("cancelled", "was stopped from outside saage", at)
    if job.status == "SUCCEEDED" or job.driver_exit_code is not None:
        why = "Its runner was killed, its node is gone, or the node has no Python"
        code = job.driver_exit_code or 0
        return JobStatus("ended", f"ended with {code}, but its output did not arrive. {why}", at)
    if "failed to start within" in message:
        return JobStatus("unstarted", "found no free resources in the time that Ray allows", at)
    if _OUT_OF_MEMORY.search(message):
        return JobStatus("failed", "ran out of memory, and Ray killed it", at)
    if error.endswith(_NOT_DIED):
        return JobStatus("failed", f"could not start: {_last_line(message)}", at)
    return JobStatus("lost", "lost its node or its supervisor", at)


def _checked(reply: httpx2.Response) -> httpx2.Response:
    if reply.status_code in (401, 403):
        raise NoAnswer("it wants its token in RAY_AUTH_TOKEN or ~/.ray/auth_token")
    if not reply.is_success:
        raise NoAnswer(f"HTTP {reply.status_code}: {_last_line(reply.text)}")
    return reply


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:300]


def _token() -> str:
    """The auth token, from the same places that Ray's own clients read."""
    token = os.environ.get("RAY_AUTH_TOKEN", "")
    file = os.environ.get("RAY_AUTH_TOKEN_PATH") or os.path.expanduser("~/.ray/auth_token")
    with suppress(OSError):
        token = token or Path(file).read_text(errors="replace")
    return token.strip() if re.fullmatch(r"\s*[!-~]+\s*", token) else ""
