"""What each message says. Links and commands come first, since some services cut the end off."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from saage.masking import Masker
from saage.runs.history import History
from saage.runs.narration import label, spending
from saage.runs.records import RunEnded
from saage.runs.result import OpenQuestion, open_gates
from saage.runs.run_list import RunInfo
from saage.values import cost, counted, duration, head_and_tail, one_line, printable

_QUOTED_CHARS = 900
_MOST_GATES = 3
_MOST_RUNS = 10
# Chat services read mentions and markup even in a message that is sent as text.
_LOOKALIKES = str.maketrans("@<*`~|", "\uff20\u2039\u2217\u02cb\u223c\u00a6")
_EDGE_UNDERSCORE = re.compile(r"(?<![^\W_])_|_(?![^\W_])")


class Notification(NamedTuple):
    title: str
    body: str
    tone: Literal["info", "success", "warning", "failure"]


def sendable(text: str) -> str:
    """Without control characters, and without the surrogates that UTF-8 cannot encode."""
    return printable(text).encode(errors="ignore").decode()


def inert(text: str) -> str:
    """Text that looks the same, but that no chat service reads as a mention, link or markup."""
    text = _EDGE_UNDERSCORE.sub("\u02cd", sendable(text))
    return re.sub(r"\](?=[(\[:])", "] ", text.translate(_LOOKALIKES))


def about_ending(
    history: History, ended: RunEnded, masker: Masker, server: str | None
) -> Notification:
    run_id, usage = history.created.run_id, ended.usage
    facts = [duration(history.clock), *([spending(usage)] if usage.tokens else [])]
    if rent := history.rent(history.clock):
        facts.append(f"{cost(rent)} of rent")
    if ended.tolerated:
        facts.append(f"{counted(ended.tolerated, 'failure')} tolerated")
    lines = [*_link(server, run_id), f"Run {run_id}: {', '.join(facts)}"]
    if (error := ended.error) is None:
        how = "finished with failures" if ended.tolerated else "finished"
        title = f"{_name(history.created.flow)} {how}"
        return Notification(title, "\n".join(lines), "warning" if ended.tolerated else "success")
    lines += [
        f"To continue: saage resume {run_id}",
        f"It failed at {error.step[:200] or 'its start'} ({error.kind}):",
        *_quoted(masker.text(error.message), _QUOTED_CHARS),
    ]
    return Notification(f"{_name(history.created.flow)} failed", "\n".join(lines), "failure")


def about_gates(history: History, prompts: Mapping[str, str], server: str | None) -> Notification:
    """`prompts` come from the ledger, so they are masked."""
    run_id, shown = history.created.run_id, list(prompts)[:_MOST_GATES]
    lines = _link(server, run_id)
    gates = {gate.path: gate for gate in open_gates(history)}
    for path in shown:
        if isinstance(gate := gates[path], OpenQuestion):
            lines.append(gate.command)
        else:
            lines += [f"saage {v} {run_id} {shlex.quote(path)}" for v in ("approve", "reject")]
        lines += _quoted(prompts[path], _QUOTED_CHARS // len(shown))
    if more := len(prompts) - len(shown):
        lines.append(f"And {counted(more, 'more gate')}: saage report {run_id}")
    title = f"{_name(history.created.flow)} is waiting for you"
    return Notification(title, "\n".join(lines), "warning")


def about_outage(history: History, text: str, server: str | None) -> Notification:
    run_id = history.created.run_id
    lines = [*_link(server, run_id), f"It keeps retrying. To stop it: saage cancel {run_id}"]
    title = f"{_name(history.created.flow)} is waiting for its provider"
    return Notification(title, "\n".join([*lines, *_quoted(text, _QUOTED_CHARS)]), "warning")


def about_trigger(name: str, problem: str) -> Notification:
    body = "\n".join(_quoted(problem, _QUOTED_CHARS))
    return Notification(f"The trigger {_name(name)} could not start its run", body, "failure")


def digest(infos: Sequence[RunInfo], since: float, server: str | None) -> Notification:
    """The runs that have moved since then, and all that still run or wait."""
    runs = [i for i in infos if i.updated_at >= since or i.status in ("running", "waiting")]
    counts = Counter(label(info.status, info.tolerated) for info in runs)
    lines = [", ".join(f"{n:,} {status}" for status, n in counts.most_common()) or "No runs"]
    costs = [i.cost_usd for i in runs if i.status in ("completed", "failed", "cancelled")]
    if costs:
        unknown = f", and {counted(n, 'run')} of unknown cost" if (n := costs.count(None)) else ""
        lines.append(f"Those that ended cost {cost(sum(filter(None, costs)))}{unknown}")
    stuck = [
        i for status in ("waiting", "failed", "interrupted") for i in runs if i.status == status
    ]
    for info in stuck[:_MOST_RUNS]:
        place = _link(server, info.run_id) or [info.run_id]
        lines.append(f"{info.status}: {_name(info.flow)} {place[0]}")
    if len(stuck) > _MOST_RUNS:
        lines.append(f"And {len(stuck) - _MOST_RUNS:,} more: saage runs")
    return Notification("saage: the daily digest", "\n".join(lines), "info")


def _link(server: str | None, run_id: str) -> list[str]:
    return [f"{server}/jobs/{run_id}"] if server else []


def _name(name: str) -> str:
    return inert(one_line(name)[:60])


def _quoted(text: str, limit: int) -> list[str]:
    """Each line is marked, so that none can pass for one of saage's own."""
    marked = "\n\u2502 ".join(inert(head_and_tail(text, limit)).strip().splitlines())
    return [f"\u2502 {head_and_tail(marked, limit)}"]
