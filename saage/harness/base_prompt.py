"""What an agent with file or command tools is told besides the flow's own text.

It comes in sections, each under a heading. A run stores each section once, and a conversation
records which it was given, so that a replay says the same whatever has changed since.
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
_BEGAN = "# When you began"
_SYSTEMS = {"Darwin": "macOS"}


def system_text(sections: Sequence[str], own: str) -> str:
    """What agents have in common comes first, since providers cache by prefix."""
    if not sections:
        return own
    *stable, state = sections
    return "\n\n".join(filter(None, (*stable, own and f"# This step\n{own}", state)))


def heading(section: str) -> str:
    return section.partition("\n")[0]


class _Latest:
    key: object = None
    sections: list[str]


class BasePrompt:
    def __init__(
        self, bench: Workbench, tools: Collection[str], window: Callable[[], int | None]
    ) -> None:
        self._bench, self._tools, self._window = bench, tools, window
        self._applies = not _WORKSPACE_TOOLS.isdisjoint(tools)

    async def record(self, place: Effects, earlier: Iterable[str]) -> None:
        """Put its sections on record, less those that the conversation has had `earlier`."""
        if not self._applies:
            return
        told = {heading(section): section for section in earlier}
        sections = [each for each in self._stable(place) if told.get(heading(each)) != each]
        if _BEGAN not in told:
            sections.append(f"{_BEGAN}\nIt was {date.today()}. {await self._git(place)}".strip())
        shared_texts.record(place, sections)

    def _stable(self, place: Effects) -> list[str]:
        """Agents that are alike share these, until the run does something that may change them."""
        bench, recorder = self._bench, place.recorder
        alike = (bench.workspace, bench.protect, bench.grant, bench.instructions, self._window)
        key = (*alike, list(self._tools), not bench.chat, recorder.history.last_action_on)
        latest = recorder.shared(_Latest, _Latest)
        if latest.key != key:
            folders = project_instructions.folders_down_to(bench.workspace, self._top)
            sections = (
                "\n- ".join(("# How to work", *_conduct(self._tools, bool(bench.chat)))),
                *self._instructions(place, folders if bench.instructions else ()),
                "\n- ".join(("# Where you are", *_surroundings(bench, self._tools))),
            )
            latest.key, latest.sections = key, list(map(recorder.masker.text, sections))
        return latest.sections

    def record_sub_folders(
        self, place: Effects, calls: Sequence[ToolCall], is_known: Callable[[str], bool]
    ) -> None:
        """Put on record the instructions of the folders that these calls worked in, if new."""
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


def _conduct(tools: Collection[str], is_chat: bool) -> Iterator[str]:
    can_run = "run_command" in tools
    yield (
        "You are in a chat with a person, who reads Markdown. A reply with no tool call ends your"
        " turn, so keep going until you have done what was asked."
        if is_chat
        else "You are doing one step of an automated workflow. A reply with no tool call is your"
        " final answer, so keep going until the task is done. Where this step's instructions differ"
        " from this advice or the project's, they win."
    )
    if is_chat:
        yield "Change files only if you are asked to. If you cannot tell what is wanted, ask."
    elif "ask_user" in tools:
        yield (
            "A person answers ask_user, perhaps only after hours. Ask only what you cannot find out"
            " or sensibly decide."
        )
    else:
        yield "Nobody can answer a question. Decide sensibly, and say what you assumed."
    yield "Look before you conclude. Calls that do not depend on each other can go in one reply."
    if can_run or not _WRITING.isdisjoint(tools):
        yield (
            "If the task is to change something, fix the cause, follow the conventions around you,"
            " and change no more than it needs. Never weaken a test or a check to make it pass."
            " Leave no scratch files behind."
        )
    else:
        yield "The file tools that you have only read."
    if can_run:
        yield "Verify your work by running it: the nearest tests first, then the wider checks."
    if can_run or "git_commit" in tools:
        yield "Do not commit, push, switch branches, stash or discard changes unless told to."
    unchecked = "" if is_chat else "Your answer is acted on, perhaps with nobody checking it. "
    yield (
        f"{unchecked}Give {'your answer' if is_chat else 'it'} in the form asked for,"
        " and be plain about what failed, what is left and what you did not verify."
    )
    if "give_up" in tools:
        yield "If the task cannot honestly be done, call give_up with the reason."


def _surroundings(bench: Workbench, tools: Collection[str]) -> Iterator[str]:
    yield f"The workspace is {bench.workspace}. Relative paths start there."
    if bench.is_worktree:
        yield "It is a git worktree, made for this work. Files that git ignores may be missing."
    if bench.copy_of:
        yield "It began with a commit of all the files as they then were, committed or not."
    if bench.linked:
        shared = _listed(map(str, bench.linked))
        yield f"It has links to these, so a change there is a change to the user's own: {shared}"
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
            "Have commands write only to the workspace, its git folder, temp, the active"
            f" environment, caches{more}; a sandbox may refuse anything else, and sudo."
        )
    elif sandbox.mode == "workspace":
        network = "" if sandbox.network else " They have no network."
        yield f"Commands can write only to the workspace, temp{more}.{network}"


def _listed(patterns: Iterable[str]) -> str:
    return head_and_tail(", ".join(f"`{pattern}`" for pattern in patterns), 2000)
