"""`read_experiment`: the tool with which a proposer reads the details of earlier experiments."""

from __future__ import annotations

from saage.engine.scope import Scope
from saage.engine.search import prompts
from saage.engine.search.experiment import printed
from saage.engine.search.journal import Journal
from saage.engine.worktrees.merge_target import in_thread
from saage.harness.tools.base import Tool, ToolContext, ToolError
from saage.harness.tools.signature import builtin

_LOG_CHARS = 1_000_000  # the tool loop shortens a long result, and saves all of it to a file


def read_experiment_tool(climb: Scope, journal: Journal) -> Tool:
    ended, repeats = journal.policy.ended, journal.policy.rules.repeats

    async def read_experiment(ctx: ToolContext, number: int | None = None) -> str:
        """Read an earlier experiment of this climb: its summary, scores, diff and the log of its
        evaluation. The baseline is 0. With no number, list all of them, and the whole notebook."""
        known = [each for each in ended.values() if each.fate != "stopped"]
        if number is None:
            lines = [prompts.line(each, repeats) for each in known]
            return "\n".join((*lines, "", "The notebook:", *prompts.notes_of(known)))
        if (experiment := next((e for e in known if e.plan.number == number), None)) is None:
            raise ToolError(f"no experiment {number} has ended; give no number to list them")
        trial = experiment.trial
        parent = ended[trial.parents[0]].trial if trial.parents else trial
        records = filter(None, map(climb.finished, trial.evaluated))
        parts = {
            "Summary": trial.summary,
            "Outcome": experiment.reason or "kept",
            "Scores, by repeat": ", ".join(map(str, trial.scores)),
            "Other metrics": "\n".join(f"{name}: {all_}" for name, all_ in trial.metrics.items()),
            "Diff": await in_thread(ctx.effects, journal.diff, parent, trial),
            **{f"Log of {record.id}": printed(record, _LOG_CHARS) for record in records},
        }
        return "\n\n".join(f"{title}:\n{text}" for title, text in parts.items() if text)

    return builtin(read_experiment, "read", concurrent=True)
