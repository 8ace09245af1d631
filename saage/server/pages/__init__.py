"""The pages. To stay live, a page fetches itself again and keeps whatever has not changed."""

from fastapi import APIRouter

from saage.server.pages import changes, chat, home, run

router = APIRouter(include_in_schema=False)
router.include_router(home.router)
router.include_router(run.router)
router.include_router(changes.router)
router.include_router(chat.router)
