"""Combines the verdicts and feedback of steps into the outcome of the step that holds them."""

from __future__ import annotations

from collections.abc import Sequence

from saage.engine.outcome import Outcome
from saage.engine.scope import Role, Scope
from saage.runs.records import StepFinished
from saage.values import head_and_tail

FEEDBACK_CHARS = 8000
_REVIEW_CHARS = 100_000 + FEEDBACK_CHARS  # the longest note that a page can send, and the rest

FITTING: dict[Role, tuple[str, ...]] = {
    "check": ("pass", "fail"),
    "status": ("running", "complete", "fail"),
}


def choices(role: Role) -> str:
    """The verdicts that fit, as an agent is told them."""
    words = ("running", "complete", "failed") if role == "status" else FITTING[role]
    return " or ".join(f"`ACTION: {word}`" for word in words)


def verdict(records: Sequence[StepFinished]) -> str | None:
    if any(record.verdict == "fail" for record in records):
        return "fail"
    return records[-1].verdict if records else None


def passes(trail: Sequence[StepFinished]) -> bool:
    return bool(trail) and trail[-1].passes and verdict(trail) != "fail"


def feedback(records: Sequence[StepFinished], deciding: Sequence[StepFinished]) -> str:
    """Why `records` did not pass; `deciding` are those among them that had to."""
    must_pass = {record.path for record in deciding}
    against = [r for r in records if r.verdict == "fail" or (r.path in must_pass and not r.passes)]
    text = "\n\n".join(map(_complaint, against))
    # A person's review may be long, and every comment in it is meant.
    is_review = any(r.failure and r.failure.kind == "rejected" for r in against)
    return head_and_tail(text, _REVIEW_CHARS if is_review else FEEDBACK_CHARS)


def outcome_of(
    scope: Scope, records: Sequence[StepFinished], deciding: Sequence[StepFinished] | None = None
) -> Outcome:
    """A step's outcome, from those of the steps inside it. By default, the last of them decides."""
    outcome = Outcome()
    deciding = records[-1:] if deciding is None else deciding
    said = verdict(records)
    # A poll of several jobs is complete only when all of them are.
    agreed = all(record.status == "ok" and record.verdict == said for record in deciding)
    outcome.verdict = said if agreed or said == "fail" else None
    outcome.passes = (
        bool(deciding) and all(r.passes for r in deciding) and outcome.verdict != "fail"
    )
    if ran := [record for record in records if record.status != "skipped"]:
        outcome.result_of = ran[-1].path
    if stopped := [record for record in records if record.stops]:
        outcome.passes = False
        failures = [record.failure for record in stopped if record.failure]
        outcome.failure = next((f for f in failures if f.never_tolerated), failures[0])
        outcome.causes = tuple(record.path for record in stopped)
    if stopped or (scope.judged and not outcome.passes):
        outcome.feedback = feedback(records, deciding)
    return outcome


def _complaint(record: StepFinished) -> str:
    if record.status == "skipped":
        return f"Step {record.id} was skipped, so it could not pass."
    failure = record.failure
    if failure is None or failure.step != record.path:
        return record.feedback or (failure.message if failure else f"{record.id} did not pass.")
    if failure.kind == "rejected" and record.result and (note := record.result["note"].strip()):
        return f"The user rejected it, with this note:\n{note}"
    # The feedback holds the output, which the message's later lines only repeat.
    reason = failure.message.partition("\n")[0] if record.feedback else failure.message
    return f"Step {record.id or record.path} failed: {reason}\n{record.feedback}".rstrip()
