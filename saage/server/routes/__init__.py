"""The JSON API. A route that is not `async` runs on a thread, so it may read a ledger."""

from fastapi import APIRouter

from saage.server.routes import changes, chat, jobs, launch, steering

router = APIRouter(prefix="/api")
router.include_router(launch.router)
router.include_router(jobs.router)
router.include_router(steering.router)
router.include_router(changes.router)
router.include_router(chat.router)
