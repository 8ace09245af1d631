"""Receives webhooks. A signature stands in for the server's token."""

from __future__ import annotations

from collections.abc import Mapping
from urllib.parse import unquote_to_bytes

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool

from saage.errors import StepError
from saage.server.replies import as_json
from saage.server.state import ThisSite
from saage.server.triggers import signatures
from saage.server.triggers.dispatch import Dispatcher
from saage.server.triggers.issues import Payload, offer_payload
from saage.server.triggers.spec import GitHubIssues
from saage.values import MAX_DEPTH, is_shallow

router = APIRouter(include_in_schema=False)


@router.post("/hooks/{name}")
async def receive(site: ThisSite, name: str, request: Request) -> Response:
    if name not in site.unattended.secrets:
        raise HTTPException(404, "there is no such webhook")
    dispatcher, secret = site.unattended.dispatchers[name], site.unattended.secrets[name]
    body = await request.body()
    try:
        answer = await run_in_threadpool(_take, dispatcher, secret, request.headers, body)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"the body cannot be read as JSON: {error}") from None
    except StepError as error:
        dispatcher.log(f"refused an event: {error}")
        raise HTTPException(422, str(error)) from None
    return as_json(answer, 202 if answer["status"] == "accepted" else 200)


def _take(
    dispatcher: Dispatcher, secret: str, headers: Mapping[str, str], body: bytes
) -> dict[str, str]:
    key = signatures.github_style(secret, headers, body) or signatures.standard(
        secret, headers, body
    )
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
