"""Reads `ACTION: pass` verdicts in output and answers, and combines those of several steps."""

from __future__ import annotations

import re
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
UNCLEAR = "unclear"

_COLOUR = r"\x1b\[[0-9;]*m"
# Either word may have Markdown, colour codes or an emoji around it.
MENTION = re.compile(
    rf"(action)(?:{_COLOUR}|[*_`~ \t]){{0,16}}:(?:{_COLOUR}|[^\w\x1b]|_){{0,32}}"
    r"([^\W\d_]+(?:[_-][^\W_]+)*)",
    re.IGNORECASE,
)
_WORDS = {"pass": "pass", "running": "running", "complete": "complete"}
_WORDS |= dict.fromkeys(("fail", "failed"), "fail")
# Not valid verdicts, but clearly not meant as a pass.
_OBJECTION = re.compile(
    r"fail(s|ure)|reject(ed)?|retry|abort(ed)?|error|block(ed)?|revise|needs[_-]work|unsure|no"
)

_DECORATION = re.compile(rf"{_COLOUR}|[*_`~\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]")
_HEADING = re.compile(r"(?:#+ +)?")
_LINE_START = re.compile(r"""\s*(?:(?:[-+#>=|•(\["']|\d+\.)\s*)*""")
_SENTENCE_END = re.compile(r"(?:[.!?]|[)}]\s|\s-+\s|[\u2013\u2014])\s*\Z")
_CLAUSE_END = re.compile(r"[,;:%>|]\s+\Z")
_LINE_END = re.compile(r"""[ \t)\]|=#"'.!]*""")
_ASIDE = re.compile(r"[.!]+\s|\s*[\u2013\u2014(]|\s+-+\s")
_FENCED_OR_QUOTED = re.compile(r"^[ \t]*(?:```.*?^[ \t]*```|>[^\n]*)", re.DOTALL | re.MULTILINE)
_REACH = 200  # how much of a line is looked at, on either side


# Reading a verdict


def in_output(mention: re.Match[str]) -> str | None:
    """A command's verdict. It cannot be asked again, so `fail` counts even after a prefix."""
    if verdict := _verdict_of(mention):
        return verdict
    before, after = _rest_of_line(mention)
    word = _WORDS.get(mention[2].lower())
    if not (is_in_capitals(mention) and _LINE_END.fullmatch(after)) or after[:1] in ("'", '"', "]"):
        return None
    return word if word == "fail" or (word != "pass" and _CLAUSE_END.search(before)) else None


def _verdict_of(mention: re.Match[str]) -> str | None:
    """The mention's word, if it is a known verdict and is not part of a sentence."""
    word = mention[2].lower()
    verdict = _WORDS.get(word) or (word if _OBJECTION.fullmatch(word) else None)
    if verdict is None:
        return None
    before, after = _rest_of_line(mention)
    is_last = _LINE_END.fullmatch(after)
    if not is_in_capitals(mention):  # logs and YAML have such lines, but indent or prefix them
        is_closed = is_last or (verdict == "fail" and _ASIDE.match(after))
        return verdict if _HEADING.fullmatch(before) and is_closed else None
    # A reason may follow `fail`, but words after `pass` may make it a sentence.
    is_closed = is_last or _ASIDE.match(after) or verdict not in ("pass", "complete")
    is_set_off = _LINE_START.fullmatch(before) or _SENTENCE_END.search(before)
    return verdict if is_set_off and is_closed else None


def _rest_of_line(mention: re.Match[str]) -> tuple[str, str]:
    """The rest of its line, before and after."""
    text, start, end = mention.string, mention.start(), mention.end()
    before = text[max(start - _REACH, 0) : start].rpartition("\n")[2]
    after = text[end : end + _REACH].partition("\n")[0]
    return _DECORATION.sub("", before), _DECORATION.sub("", after)


def is_in_capitals(mention: re.Match[str]) -> bool:
    """`TRANSACTION:` is another word, but a colour's code may touch this one."""
    before = _DECORATION.sub(" ", mention.string[max(mention.start() - 16, 0) : mention.start()])
    return mention[1].isupper() and not before[-1:].isalnum()


def in_answers(answers: Sequence[str]) -> str | None:
    """The verdict of the latest answer that mentions one, or UNCLEAR if it is ambiguous."""
    return next(filter(None, map(_in_answer, reversed(answers))), None)


def _in_answer(answer: str) -> str | None:
    answer = answer.replace("\r\n", "\n").strip()
    cited = [range(*c.span()) for c in _FENCED_OR_QUOTED.finditer(answer) if c[0] != answer]
    said: list[str] = []
    is_unclear = False  # since the last verdict
    for mention in MENTION.finditer(answer):
        verdict, word = _verdict_of(mention), _WORDS.get(mention[2].lower())
        if verdict and not any(mention.start() in span for span in cited):
            said.append(verdict)
            is_unclear = False
        elif is_in_capitals(mention) or word == "fail":
            is_unclear |= said[-1:] != [word]
    if said[-1:] == ["fail"]:
        return "fail"
    return UNCLEAR if is_unclear or len(set(said)) > 1 else next(iter(said), None)


def choices(role: Role) -> str:
    """The valid verdicts, worded for a prompt."""
    words = ("running", "complete", "failed") if role == "status" else FITTING[role]
    return " or ".join(f"`ACTION: {word}`" for word in words)


# Combining verdicts


def verdict(records: Sequence[StepFinished]) -> str | None:
    if any(record.verdict == "fail" for record in records):
        return "fail"
    return records[-1].verdict if records else None


def passes(trail: Sequence[StepFinished]) -> bool:
    return bool(trail) and trail[-1].passes and verdict(trail) != "fail"


def feedback(records: Sequence[StepFinished], deciding: Sequence[StepFinished]) -> str:
    """Why `records` did not pass. `deciding` are the ones that had to pass."""
    must_pass = {record.path for record in deciding}
    against = [r for r in records if r.verdict == "fail" or (r.path in must_pass and not r.passes)]
    text = "\n\n".join(map(_complaint, against))
    # A person's review may be long, and none of its comments should be cut.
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
    # The feedback has the output, which the message's later lines only repeat.
    reason = failure.message.partition("\n")[0] if record.feedback else failure.message
    return f"Step {record.id or record.path} failed: {reason}\n{record.feedback}".rstrip()
