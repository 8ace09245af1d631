"""What a proposer is told: the goal, what has been tried, and how to differ from its rivals."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from saage.values import head_and_tail

MOST_KEPT, MOST_DROPPED = 15, 25
_SUMMARY_CHARS, _REASON_CHARS = 220, 300
_ANGLES = (
    "the change that you think most likely to help",
    "a different structure or algorithm, not a tuning of what is there",
    "a tuning of the numbers and settings that are there",
    "a simplification: remove or replace something that may be doing harm",
    "a change to the inputs, or to how they are prepared",
    "a fix for the cases in which it now does worst",
    "a bold idea, unlike anything tried so far",
    "a combination or refinement of earlier ideas that came close",
)


def tried_so_far(
    experiments: Sequence[Mapping[str, Any]], best: float, protect: Sequence[str]
) -> str:
    """The first experiment is the baseline. The text is bounded, however long the climb."""
    baseline, *tried = experiments
    way = "raise" if baseline["goal"] == "max" else "lower"
    lines = [
        f"This is one experiment in a climb to {way} {baseline['metric']}. "
        f"The baseline scored {baseline['score']:.6g}; the files that you see score {best:.6g}. "
        "An experiment is one change to the files. It is then evaluated, and kept only if it is a "
        "real gain. If you make the change, begin your final answer with what it is."
    ]
    if protect:
        lines.append(f"A change to any of these discards the experiment: {', '.join(protect)}")
    for title, kept, most in (
        ("Kept, and so already in the files", True, MOST_KEPT),
        ("Tried and dropped; do not repeat these", False, MOST_DROPPED),
    ):
        if some := [experiment for experiment in tried if experiment["kept"] is kept]:
            omitted = f" (the latest {most} of {len(some)})" if len(some) > most else ""
            lines += ["", f"{title}{omitted}:", *map(_line, some[-most:])]
    return "\n".join(lines)


def steering(number: int, candidate: int, candidates: int) -> str:
    """The first always takes its best idea; the other angles go round from round to round."""
    turn = (number - 1) * (candidates - 1) + candidate - 2
    angle = _ANGLES[0] if candidate == 1 else _ANGLES[1 + turn % (len(_ANGLES) - 1)]
    return (
        f"This is candidate {candidate} of {candidates}. The others start from the same files at "
        f"the same time, so the same idea twice is wasted. If your task leaves room, try {angle}."
    )


def excerpt(text: str, limit: int) -> str:
    return " ".join(head_and_tail(" ".join(text.split()), limit).split())


def _line(experiment: Mapping[str, Any]) -> str:
    score = "no score" if experiment["score"] is None else f"{experiment['score']:.6g}"
    why = "" if experiment["kept"] else f"; {excerpt(experiment['reason'], _REASON_CHARS)}"
    summary = experiment["summary"][:_SUMMARY_CHARS] or "(no summary)"
    return f"- round {experiment['round']}: {summary} [{score}{why}]"


def headline(experiment: Mapping[str, Any], where: str) -> str:
    """One experiment, for the screen."""
    score = "has no score" if experiment["score"] is None else f"{experiment['score']:.6g}"
    scored = f"{experiment['metric']} {score}"
    if experiment["round"] == 0:
        return f"the baseline: {scored}"
    fate = (
        f"kept{where}" if experiment["kept"] else f"dropped ({excerpt(experiment['reason'], 160)})"
    )
    return ": ".join(filter(None, (f"{scored}, {fate}", experiment["summary"][:120])))
