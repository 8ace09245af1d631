"""The page that starts a chat, and a chat's own."""

from __future__ import annotations

import shutil
from heapq import nlargest
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import RedirectResponse

from saage.server.markdown import as_html
from saage.server.replies import Have, as_page
from saage.server.state import State
from saage.spec.catalog import CHAT
from saage.spec.skills import skill_names
from saage.views.chat import ChatView, first_message

router = APIRouter()

_LISTED, _SHOWN = 30, 40  # chats, and the exchanges of one
_PROGRAMS = ("claude", "codex", "opencode acp")


@router.get("/chat")
def new_chat(state: State, about: str = "") -> Response:
    chats = [info for info in state.listing.newest_first() if info.flow == CHAT]
    latest = nlargest(_LISTED, chats, key=lambda info: info.updated_at)
    return as_page(
        "new_chat.html",
        about=state.listing.info(about) if about else None,
        skills=sorted(set(skill_names(Path(state.flows.named(CHAT).info.path).parent))),
        programs=[command for command in _PROGRAMS if shutil.which(command.split()[0])],
        chats=[(info, first_message(state.listing.folder(info.run_id))) for info in latest],
        more=len(chats) - len(latest),
    )


@router.get("/chat/{job_id}")
def chat(
    state: State, job_id: str, first: Annotated[int, Query(ge=0)] = 0, have: Have = ""
) -> Response:
    with state.runs.get(job_id).view() as view:
        job, chat, known = view.summary(), ChatView(view.report, view.folder), set(have.split())
        if not (chat.has_begun or job.flow == CHAT):
            return RedirectResponse(f"/jobs/{job_id}")
        # In steps, so that the top of the page does not move at every message.
        first = first or max(chat.count // _SHOWN - 1, 0) * _SHOWN + 1
        versions = {number: chat.version(number) for number in range(first, chat.count + 1)}
        exchanges = {n: chat.exchange(n) for n, version in versions.items() if version not in known}
        title = chat.message(1) if chat.count else ""
        unread = chat.unread
    return as_page(
        "chat.html",
        job=job,
        title=title or job.knobs.get("prompt") or "New chat",
        versions=versions,
        exchanges=exchanges,
        earlier=max(first - _SHOWN, 1) if first > 1 else None,
        unread=unread,
        markdown=as_html,
    )
