"""Receives webhooks. They are authenticated by signature, not by the server's token."""

from __future__ import annotations

import base64
import hashlib
import hmac
import re
import time
from collections.abc import Mapping
from urllib.parse import unquote_to_bytes

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool

from saage.errors import StepError
from saage.server.access import is_secret
from saage.server.replies import as_json
from saage.server.settings import GitHubIssues
from saage.server.triggers.dispatch import Dispatcher
from saage.server.triggers.github_issue_filter import Payload, offer_payload
from saage.values import MAX_DEPTH, is_shallow

_MOST_SKEW_SECONDS = 300


def router(dispatchers: Mapping[str, Dispatcher], secrets: Mapping[str, str]) -> APIRouter:
    """Both mappings are keyed by trigger name. Only triggers with a secret accept webhooks."""
    routes = APIRouter(include_in_schema=False)

    @routes.post("/hooks/{name}")
    async def receive(name: str, request: Request) -> Response:
        if name not in secrets:
            raise HTTPException(404, "there is no such webhook")
        dispatcher, secret, body = dispatchers[name], secrets[name], await request.body()
        try:
            answer = await run_in_threadpool(_take, dispatcher, secret, request.headers, body)
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, f"the body cannot be read as JSON: {error}") from None
        except StepError as error:
            dispatcher.log(f"refused an event: {error}")
            raise HTTPException(422, str(error)) from None
        return as_json(answer, 202 if answer["status"] == "accepted" else 200)

    return routes


def _take(
    dispatcher: Dispatcher, secret: str, headers: Mapping[str, str], body: bytes
) -> dict[str, str]:
    key = github_event_key(secret, headers, body) or standard_event_key(secret, headers, body)
    if key is None:
        raise HTTPException(401, "the signature is missing, wrong, or over five minutes old")
    if body.startswith(b"payload="):  # GitHub's default content type is a form
        body = unquote_to_bytes(body.removeprefix(b"payload=").replace(b"+", b" "))
    text = body.decode("utf-8-sig")
    if isinstance(trigger := dispatcher.trigger, GitHubIssues):
        answer = offer_payload(dispatcher, trigger, msgspec.json.decode(text, type=Payload))
        delivery = headers.get("x-github-delivery", "")[:40]
        dispatcher.log(f"delivery {delivery!r}: {', '.join(answer.values())}")
        return answer
    if not is_shallow(event := msgspec.json.decode(text)):
        raise ValueError(f"it nests deeper than {MAX_DEPTH}")
    return dispatcher.offer(key, event)


def signing_key(secret: str) -> bytes:
    """Standard Webhooks writes its secrets as Base64 behind a prefix."""
    if secret.startswith("whsec_"):
        return base64.b64decode(secret.removeprefix("whsec_") + "==")
    return secret.encode()


def github_event_key(secret: str, headers: Mapping[str, str], body: bytes) -> str | None:
    """None unless it is signed as GitHub does. Headers are not signed, so the key is the body's."""
    wanted = f"sha256={hmac.new(secret.encode(), body, 'sha256').hexdigest()}"
    is_signed = is_secret(headers.get("x-hub-signature-256", "").lower(), wanted)
    return f"body {hashlib.sha256(body).hexdigest()}" if is_signed else None


def standard_event_key(secret: str, headers: Mapping[str, str], body: bytes) -> str | None:
    """None unless it was signed recently, as the Standard Webhooks specification says."""
    id_, stamp = headers.get("webhook-id", ""), headers.get("webhook-timestamp", "")
    if not id_ or not re.fullmatch(r"[0-9]{1,12}", stamp):
        return None
    signed = f"{id_}.{stamp}.".encode("latin-1") + body
    wanted = f"v1,{base64.b64encode(hmac.digest(signing_key(secret), signed, 'sha256')).decode()}"
    is_signed = any(is_secret(one, wanted) for one in headers.get("webhook-signature", "").split())
    return (
        f"id {id_}" if is_signed and abs(time.time() - int(stamp)) <= _MOST_SKEW_SECONDS else None
    )
