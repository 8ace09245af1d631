"""The pages that review a run's changes, and that compare two runs."""

from fastapi import APIRouter

router = APIRouter()
