"""What each card says. All text from runs, models and errors is masked and cut here."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from saage.errors import UsageError
from saage.masking import Masker
from saage.notify.messages import sendable
from saage.runs.inbox import Answer
from saage.runs.narration import label
from saage.server.chat_apps.interface import MOST_CHARS, Card
from saage.server.run_cache import RunSummary
from saage.values import as_text, cost, counted, duration, head_and_tail, one_line
from saage.views.gates import GateCard

APPROVE, REJECT, ANSWER, LAUNCH, DISMISS = "Approve", "Reject", "Answer", "Launch", "Dismiss"

_LINE_CHARS, _MOST_DOUBTS = 400, 5  # with a full quote, a card must stay within Feishu's 30 KB


class Cards:
    def __init__(self, server: str, masker: Masker) -> None:
        self._server, self._masker = server, masker

    def note(self, text: str, quote: str = "", page: str = "") -> Card:
        return self._card(text, quote) if quote else self._card("", "", text, page=page)

    def gate(self, job: RunSummary, gate: GateCard) -> Card:
        page = f"/jobs/{job.job_id}"
        if gate.kind == "message":
            return self._card(
                "", gate.prompt, "Reply here to continue.", page=f"/chat/{job.job_id}"
            )
        asked = datetime.fromtimestamp(gate.asked_at).astimezone()
        facts = f"Run {job.job_id}, step {gate.step}, asked {asked:%d %b %H:%M %Z}"
        if gate.kind == "question":
            card = self._card(f"{job.flow} has a question", gate.prompt, facts, page=page)
            return replace(card, field="Answer here, or reply in the thread", buttons=(ANSWER,))
        title = f"{job.flow} waits for approval"
        card = self._card(title, gate.prompt, facts, gate.if_rejected, page=page)
        return replace(card, field="Note", buttons=(APPROVE, REJECT))

    def receipt(self, card: Card, title: str, text: str = "", user: str = "") -> Card:
        """The same card with no buttons. Its first line stays, which says what it is about."""
        lines = card.lines[:1] + self._card("", "", text).lines
        return Card(self._line(title), card.quote, lines, card.link, user)

    def answered(self, card: Card, flow: str, answer: Answer, user: str) -> Card:
        if ANSWER in card.buttons:
            return self.receipt(card, f"{flow}: answered", f"Answer: {answer.note}", user)
        verdict = "approved" if answer.approved else "rejected"
        return self.receipt(
            card, f"{flow}: {verdict}", answer.note and f"Note: {answer.note}", user
        )

    def more(self, job: RunSummary, number: int) -> Card:
        title = f"{job.flow} has {counted(number, 'more gate')} waiting"
        hint = "Each gets a card as earlier ones are answered. The page has them all."
        return self._card(title, "", f"Run {job.job_id}", hint, page=f"/jobs/{job.job_id}")

    def ending(self, job: RunSummary) -> Card:
        facts = f"Run {job.job_id}, {duration(job.seconds)}, {cost(job.usage['cost_usd'])}"
        quote = "\n".join(f"{name}: {as_text(value)}" for name, value in job.outputs.items())
        if job.error:
            quote = f"{job.error['step'] or 'Its start'}: {job.error['message']}"
        title = f"{job.flow}: {label(job.status, job.tolerated_count)}"
        return self._card(title, quote, facts, page=f"/jobs/{job.job_id}")

    def proposal(self, flow: str, values: Mapping[str, Any], *doubts: str) -> Card:
        """Refuses values that would be cut or masked, since the user could not check them."""
        shown = "\n".join(f"{name} = {_spelled_out(value)}" for name, value in values.items())
        if self._masker.text(shown) != shown:
            raise UsageError("a value contains a secret. Flows take those from the environment.")
        if len(shown) > MOST_CHARS:
            raise UsageError(f"the values of {flow} are too long to show here. Use its form.")
        card = self._card(f"Launch {flow}?", shown, f"Flow {flow}", *doubts[:_MOST_DOUBTS])
        return replace(card, buttons=(LAUNCH, DISMISS))

    def launched(self, card: Card, flow: str, run_id: str, user: str) -> Card:
        receipt = self.receipt(card, f"{flow}: launched", f"Run {run_id}", user)
        return replace(receipt, link=f"{self._server}/jobs/{run_id}")

    def _card(self, title: str, quote: str, *lines: str, page: str = "") -> Card:
        return Card(
            title=self._line(title),
            quote=head_and_tail(self._clean(quote), MOST_CHARS).strip(),
            lines=tuple(filter(None, map(self._line, lines))),
            link=page and self._server + page,
        )

    def _line(self, text: str) -> str:
        return one_line(self._clean(text), _LINE_CHARS)

    def _clean(self, text: str) -> str:
        return self._masker.text(sendable(text))


def _spelled_out(value: Any) -> str:
    """On one line, with an escape for each character that cannot be seen."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)
