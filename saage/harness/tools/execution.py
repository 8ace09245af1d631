"""Runs a command for a tool, and formats its output for the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from saage.errors import StepError
from saage.harness.tools.base import ToolContext, ToolError, outcome_unknown
from saage.harness.write_sandbox import confined, denial_note
from saage.runs.effect_kinds import PROMPT, Kind
from saage.runs.effects import Effects, TimeLimit
from saage.runs.folder import RunFolder
from saage.runs.output import NAMED_FILE, CommandOutput, Stream
from saage.shell import commands

DEFAULT_SECONDS = 600.0
NOTE_CHARS = 500  # the room in a result for its first line and a note
_WHOLE = Kind("whole_output", str)  # the file with the full text of output that was cut


async def execute(
    ctx: ToolContext,
    script: str,
    shown: str,
    seconds: float = DEFAULT_SECONDS,
    *,
    variables: Mapping[str, str] | None = None,
    repeatable: bool = False,
) -> CommandOutput:
    """Start the command, or adopt the one that an earlier engine started for this call."""
    bench, effects = ctx.bench, ctx.effects.at("command")
    recorder = effects.recorder
    since = recorder.clock()
    if launch := effects.intent(commands.LAUNCH):
        since = launch.since or recorder.history.intents[effects.path].clock
    limit = TimeLimit(effects.path, seconds, since)
    command = commands.Command(
        script=script,
        shown=shown,
        cwd=bench.workspace,
        environment=bench.environment,
        variables={**bench.variables(), **(variables or {})},
        rerun_if_lost=repeatable,
    )
    try:
        output = await commands.run_command(
            effects.limited(limit), confined(command, bench, recorder)
        )
    except commands.OutcomeUnknown:
        raise outcome_unknown("this command") from None
    except StepError as error:  # it could not start, which the model may be able to fix
        raise ToolError(str(error)) from None
    if output.timed_out:
        raise ToolError(f"timed out after {seconds:g} s, and was stopped\n{printed(ctx, output)}")
    return output


def printed(ctx: ToolContext, output: CommandOutput, heading: str = "stderr:\n") -> str:
    """Both streams, cut so that a long one never crowds out the other."""
    room, out = ctx.limit - NOTE_CHARS, output.stdout
    stderr = shown(ctx, output.stderr, max(room // 3, room - (out.size or len(out.text))))
    stdout = shown(ctx, out, room - len(stderr))
    if stderr and stdout and not stdout.endswith("\n"):
        stdout += "\n"
    text = stdout + (heading + stderr if stderr else "")
    return text + denial_note(ctx.bench, ctx.effects, output.exit, text)


def shown(ctx: ToolContext, stream: Stream, limit: int, start: int = 0) -> str:
    """The stream from byte `start` on. If it is cut, the agent may read its file."""
    logs = ctx.effects.recorder.logs
    if stream.log is None or stream.size - start <= limit:
        return stream.excerpt(logs, stream.size or len(stream.text.encode()), start)
    file = (logs / stream.log).resolve()
    ctx.effects.at(f"whole{file.suffix}").record(_WHOLE, str(file))
    ctx.bench.outputs.add(file)
    return stream.excerpt(logs, limit, start, names_file=True)


def named_outputs(steps: Sequence[Effects]) -> set[Path]:
    """The output files whose paths a conversation got, in its results or its feedback."""
    recorder, named = steps[-1].recorder, list[str]()
    for step in steps:
        with step.read_back():
            named += (file for _, file in step.all_recorded(_WHOLE))
            prompt = step.at("opening").recorded(PROMPT)
            named += NAMED_FILE.findall(prompt.text if prompt else "")
    if not named:
        return set()
    # A prompt may contain any path, so only logs count.
    # A fork's conversation names the files of the earlier run.
    folder, fork = recorder.folder, recorder.history.created.fork
    runs = [folder, *(RunFolder(folder.path.with_name(id_)) for id_ in (fork.runs if fork else ()))]
    folders = {run.logs.resolve() for run in runs}
    return {file for file in map(Path, named) if file.parent in folders and file.name != ".."}
