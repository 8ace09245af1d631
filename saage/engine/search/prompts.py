"""Text about experiments, for the proposer, the reviewer and the screen."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, islice
from typing import Any

from saage.engine.search.experiment import Setup
from saage.engine.search.policy import Experiment, Plan, Policy
from saage.engine.search.trial import Trial
from saage.values import figures, head_and_tail, one_line

MOST_KEPT, MOST_NEAR, MOST_DROPPED = 12, 6, 15
_SUMMARIES_CHARS, _SHORT_CHARS = 10_000, 200  # the total for full summaries; each shortened one
_NOTEBOOK_CHARS, _NOTE_CHARS = 6000, 500
_REASON_CHARS, _METRICS_CHARS, _DIFF_CHARS = 300, 200, 30_000
_NOTE = re.compile(r"^\W{0,4}NOTE\W{0,2}:\**[ \t]*(\S.*)$", re.MULTILINE)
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


def briefing(policy: Policy, setup: Setup, plan: Plan, near_misses: Sequence[int]) -> list[str]:
    """The proposer's notes, as of the experiment's start. Their length is bounded."""
    baseline, *tried = (e for e in islice(policy.ended.values(), plan.seen) if e.fate != "stopped")
    best, repeats = policy.ended[plan.best], setup.repeats
    lines = [
        f"This is experiment {plan.number} in a climb to {_aim(policy, setup)}. "
        f"The baseline scored {_figure(baseline.trial, repeats)}; the best so far scores "
        f"{_figure(best.trial, repeats)}"
        f"{_other_metrics(best.trial)}. An experiment is one change to the files. It is then "
        "evaluated, and kept only if it is a real gain. If you make the change, begin your final "
        "answer with what it is. A line of that answer that starts with `NOTE:` goes into a "
        "notebook that every later experiment is shown: use it for what you have learned."
    ]
    if setup.protect:
        lines.append(
            f"A change to any of these discards the experiment: {', '.join(setup.protect)}"
        )
    if notebook := notes_of(tried):
        sizes = accumulate(map(len, reversed(notebook)))
        lines += _section("The notebook", notebook, sum(n <= _NOTEBOOK_CHARS for n in sizes))
    lines += _past(policy, tried, repeats)
    for experiment in dict.fromkeys((plan.best, *(e.plan.number for e in tried[-2:]))):
        if output := policy.ended[experiment].trial.output:
            whose = "the best so far" if experiment == plan.best else f"experiment {experiment}"
            lines += ["", f"The end of the evaluation's output for {whose}:", output]
    notes = ["\n".join(lines)]
    if near_misses:
        included = (line(policy.ended[n], repeats, 1000) for n in near_misses)
        title = (
            "Gains have stopped, so this experiment explores. The files that you see are the best "
            "so far with a near miss added. Make a change that could pay off together with it:"
        )
        notes.append("\n".join((title, *included)))
    elif plan.candidates > 1:
        notes.append(_steering(plan))
    return notes


def notes_of(experiments: Iterable[Experiment]) -> list[str]:
    """The notebook's lines, oldest first. A note that is made again moves to the end."""
    notes: dict[str, str] = {}
    for experiment in experiments:
        for note in _NOTE.findall(experiment.trial.summary):
            notes.pop(note := one_line(note, _NOTE_CHARS), None)
            notes[note] = f"- {note} (experiment {experiment.plan.number})"
    return list(notes.values())


def line(experiment: Experiment, repeats: int, most: int = _SHORT_CHARS) -> str:
    trial = experiment.trial
    summary = one_line(_NOTE.sub("", trial.summary), most) or "(no summary)"
    why = f"; {_excerpt(experiment.reason, _REASON_CHARS)}" if experiment.reason else ""
    outcome = f"[{_figure(trial, repeats)}{why}]{_other_metrics(trial)}"
    return f"- experiment {experiment.plan.number}: {summary} {outcome}"


def combination(policy: Policy, numbers: Sequence[int]) -> str:
    parts = (f"{n} ({one_line(policy.ended[n].trial.summary, 100)})" for n in numbers)
    return f"combined experiments {', '.join(parts)}"


def review(policy: Policy, setup: Setup, best: Trial, trial: Trial, diff: str) -> str:
    return (
        f"In a climb to {_aim(policy, setup)}, this change took it from "
        f"{_figure(best, setup.repeats)} to {_figure(trial, setup.repeats)}. "
        "The files that you see include it. It is kept only if it passes this check.\n\n"
        f"{head_and_tail(diff, _DIFF_CHARS)}"
    )


def headline(record: Mapping[str, Any], to_beat: float | None) -> str:
    """One experiment, for the screen."""
    score = record["score"]
    scored = "no score"
    if score is not None:
        scored = f"{record['metric']} {figures(score, to_beat or score)[0]}"
    if record["round"] == 0:
        return f"the baseline: {scored}"
    fate = f"dropped ({_excerpt(record['reason'], 160)})"
    if record["kept"]:
        fate = f"kept on {record['where']}" if record.get("where") else "kept"
    return ": ".join(filter(None, (f"{scored}, {fate}", one_line(record["summary"], 120))))


def _past(policy: Policy, tried: Sequence[Experiment], repeats: int) -> Iterator[str]:
    kept = [e for e in tried if e.fate == "kept"]
    scored = (e for e in tried if e.fate == "missed")
    near = sorted(scored, key=lambda e: policy.gain(e.trial))[-MOST_NEAR:]
    listed = {e.plan.number for e in (*kept, *near)}
    rest = [e for e in tried if e.plan.number not in listed]
    sections = (
        ("Kept", kept, MOST_KEPT),
        ("Not gains, but the closest (a variation may work)", near, MOST_NEAR),
        ("Failed, or further from the best", rest, MOST_DROPPED),
    )
    shown = {e.plan.number for _, some, most in sections for e in some[-most:]}
    room, lines = _SUMMARIES_CHARS, {}
    for experiment in (e for e in reversed(tried) if e.plan.number in shown):
        lines[experiment.plan.number] = line(experiment, repeats, max(room // 2, _SHORT_CHARS))
        room -= len(lines[experiment.plan.number])
    for title, some, most in sections:
        yield from _section(title, [lines.get(e.plan.number, "") for e in some], most)


def _section(title: str, lines: Sequence[str], most: int) -> list[str]:
    omitted = f" (the latest {most} of {len(lines)})" if len(lines) > most else ""
    return ["", f"{title}{omitted}:", *lines[-most:]] if lines else []


def _steering(plan: Plan) -> str:
    """The first candidate tries its best idea. The other angles rotate from round to round."""
    turn = (plan.round - 1) * (plan.candidates - 1) + plan.candidate - 2
    angle = _ANGLES[0] if plan.candidate == 1 else _ANGLES[1 + turn % (len(_ANGLES) - 1)]
    return (
        f"{plan.candidates} experiments run at the same time, so the same idea twice is wasted. "
        f"If your task allows it, try {angle}."
    )


def _aim(policy: Policy, setup: Setup) -> str:
    return f"{'raise' if policy.rules.goal == 'max' else 'lower'} {setup.metric}"


def _figure(trial: Trial, repeats: int) -> str:
    return "no score" if (score := trial.score(repeats)) is None else f"{score:.10g}"


def _other_metrics(trial: Trial) -> str:
    latest = ", ".join(f"{name} {values[-1]}" for name, values in trial.metrics.items())
    return f" ({one_line(latest, _METRICS_CHARS)})" if latest else ""


def _excerpt(text: str, limit: int) -> str:
    text, half = one_line(text), limit // 2
    return text if len(text) <= limit else f"{text[:half]} ... {text[-half:]}"
