"""The prompt that an agent with file or command tools gets besides the flow's own text.

It has sections, each under a heading. A run stores each section once, and a conversation records
which ones it got, so a resume sends the same prompt even if the files have changed since.
"""

from __future__ import annotations

import platform
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import date
from functools import cached_property
from pathlib import Path

from saage.harness import project_instructions
from saage.harness.project_instructions import MOST_CHARS
from saage.harness.tools.base import Workbench
from saage.runs import shared_texts
from saage.runs.effects import Effects
from saage.runs.messages import ToolCall
from saage.shell.pool import find_shell
from saage.spec.tool_allow_lists import DEFAULT_TOOLS
from saage.values import head_and_tail
from saage.workspace.walk import repository_top

_WRITING = {"write_file", "append_file", "edit_file", "delete_file"}
_WORKSPACE_TOOLS = set(DEFAULT_TOOLS)
_FITS_ANY_WINDOW = 2000
_START_HEADING = "# State when you started"
_SYSTEMS = {"Darwin": "macOS"}


def system_text(sections: Sequence[str], own: str) -> str:
    """The text that agents share comes first, since providers cache by prefix."""
    if not sections:
        return own
    *stable, state = sections
    return "\n\n".join(filter(None, (*stable, own and f"# This step\n{own}", state)))


def heading(section: str) -> str:
    return section.partition("\n")[0]


class _Cache:
    key: object = None
    sections: list[str]


class BasePrompt:
    def __init__(
        self, bench: Workbench, tools: Collection[str], window: Callable[[], int | None]
    ) -> None:
        self._bench, self._tools, self._window = bench, tools, window
        self._applies = not _WORKSPACE_TOOLS.isdisjoint(tools)

    async def record(self, place: Effects, earlier: Iterable[str]) -> None:
        """Record the sections, except those that the conversation already got `earlier`."""
        if not self._applies:
            return
        known = {heading(section): section for section in earlier}
        sections = [each for each in self._stable(place) if known.get(heading(each)) != each]
        if _START_HEADING not in known:
            sections.append(
                f"{_START_HEADING}\nThe date was {date.today()}. {await self._git(place)}".strip()
            )
        shared_texts.record(place, sections)

    def _stable(self, place: Effects) -> list[str]:
        """Cached for agents with the same setup, until the run may have changed the files."""
        bench, recorder = self._bench, place.recorder
        setup = (bench.workspace, bench.protect, bench.grant, bench.instructions, self._window)
        key = (*setup, list(self._tools), not bench.chat, recorder.history.last_action_on)
        cache = recorder.shared(_Cache, _Cache)
        if cache.key != key:
            folders = project_instructions.folders_down_to(bench.workspace, self._top)
            sections = (
                "\n- ".join(("# How to work", *_work_rules(self._tools, bool(bench.chat)))),
                *self._instructions(place, folders if bench.instructions else ()),
                "\n- ".join(("# Environment", *_environment(bench, self._tools))),
            )
            cache.key, cache.sections = key, list(map(recorder.masker.text, sections))
        return cache.sections

    def record_sub_folders(
        self, place: Effects, calls: Sequence[ToolCall], is_known: Callable[[str], bool]
    ) -> None:
        """Record any new project instructions from the folders that these calls worked in."""
        if not (self._applies and self._bench.instructions):
            return
        folders: dict[Path, None] = {}
        for call in (call for call in calls if call.name in _WORKSPACE_TOOLS):
            path, command = (str(call.arguments.get(key, "")) for key in ("path", "command"))
            named = project_instructions.folders_named(self._bench.workspace, path, command)
            folders |= dict.fromkeys(named)
        sections = self._instructions(place, folders)
        shared_texts.record(place, [each for each in sections if not is_known(heading(each))])

    def _instructions(self, place: Effects, folders: Iterable[Path]) -> Iterator[str]:
        seen: set[str] = set()
        for folder in folders:
            if found := project_instructions.read(folder, self._top, seen, self._bench.copy_of):
                # Masked first, since a cut could leave half of a secret.
                file, text = found[0], place.recorder.masker.text(found[1])
                window = self._window() if len(text) > _FITS_ANY_WINDOW else None
                room = min(MOST_CHARS, window // 2) if window else MOST_CHARS
                yield project_instructions.section(self._bench.workspace, file, text, room)

    async def _git(self, place: Effects) -> str:
        if (top := self._repository) is None:
            return "The workspace was not in a git repository."
        from saage.harness.git_state import GitState

        state = place.recorder.shared((GitState, self._bench.workspace), lambda: GitState(top))
        return await place.in_time(state.describe(place, self._bench))

    @cached_property
    def _repository(self) -> Path | None:
        return repository_top(self._bench.workspace)

    @property
    def _top(self) -> Path:
        return self._repository or self._bench.workspace


def _work_rules(tools: Collection[str], is_chat: bool) -> Iterator[str]:
    can_run = "run_command" in tools
    yield (
        "You are in a chat with a person, who reads Markdown. A reply with no tool call ends your"
        " turn, so keep going until you have done what was asked."
        if is_chat
        else "You are doing one step of an automated workflow. A reply with no tool call is your"
        " final answer, so keep going until the task is done. This step's instructions take"
        " priority over this advice and over the project's instructions."
    )
    if is_chat:
        yield "Change files only if you are asked to. If you cannot tell what is wanted, ask."
    elif "ask_user" in tools:
        yield (
            "A person answers ask_user, but that may take hours. Ask only what you cannot find out"
            " or reasonably decide yourself."
        )
    else:
        yield "Nobody can answer a question. Make a reasonable choice, and say what you assumed."
    yield "Check the facts before you answer. You can make independent tool calls in one reply."
    if can_run or not _WRITING.isdisjoint(tools):
        yield (
            "If the task is to change something, fix the cause, follow the conventions around you,"
            " and change no more than it needs. Never weaken a test or a check to make it pass."
            " Leave no scratch files behind."
        )
    else:
        yield "Your file tools are read-only."
    if can_run:
        yield "Verify your work by running it: the nearest tests first, then the wider checks."
    if can_run or "git_commit" in tools:
        yield "Do not commit, push, switch branches, stash or discard changes unless asked to."
    if not is_chat:
        yield "Your answer may be used without anyone checking it."
    yield "Answer in the form asked for. Say what failed, what is left and what you did not verify."
    if "give_up" in tools:
        yield "If the task cannot honestly be done, call give_up with the reason."


def _environment(bench: Workbench, tools: Collection[str]) -> Iterator[str]:
    yield f"The workspace is {bench.workspace}. Relative paths start there."
    if bench.is_worktree:
        yield "It is a git worktree, made for this work. Files that git ignores may be missing."
    if bench.copy_of:
        yield "It started from a commit of all the files, including uncommitted changes."
    if bench.linked:
        shared = _listed(map(str, bench.linked))
        yield f"These are links to the user's own files, so changes affect the originals: {shared}"
    if read_only := bench.access.description():
        yield read_only
    system = platform.system()
    yield f"The platform is {_SYSTEMS.get(system, system)} on {platform.machine()}."
    if "run_command" in tools:
        yield f"Commands run under {find_shell()}, with no terminal."
        for patterns in bench.grant.command_patterns:
            yield f"A command must match one of these: {_listed(patterns)}"
        if venv := bench.variables().get("VIRTUAL_ENV") or bench.environment.get("VIRTUAL_ENV"):
            yield f"The Python environment {venv} is active already."
        yield from _sandbox(bench)
    if bench.protect and ("run_command" in tools or not _WRITING.isdisjoint(tools)):
        yield f"These are protected, and changing them fails the step: {_listed(bench.protect)}"


def _sandbox(bench: Workbench) -> Iterator[str]:
    sandbox = bench.sandbox
    more = "".join(f", {path}" for path in sandbox.paths)
    if sandbox.mode == "writes":
        yield (
            "Commands should write only to the workspace, its git folder, temporary folders, the"
            f" active environment{more} and caches. A sandbox may block other writes, and sudo."
        )
    elif sandbox.mode == "workspace":
        network = "" if sandbox.network else " They have no network."
        yield f"Commands can write only to the workspace, temporary folders{more}.{network}"


def _listed(patterns: Iterable[str]) -> str:
    return head_and_tail(", ".join(f"`{pattern}`" for pattern in patterns), 2000)
