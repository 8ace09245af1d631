"""Skills that a climb's candidates may rewrite.

The rest of a flow is fixed when it is loaded. Once such a climb starts, these skills are read from
wherever the agent works: a candidate's worktree, or the workspace after the winner is applied. The
climb's own proposers and reviewers keep using the text that was loaded.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from saage.documents.parse_context import ParseContext
from saage.documents.text import decode, read_bytes
from saage.engine.scope import Scope
from saage.errors import InvalidFile, StepError, UsageError, did_you_mean
from saage.runs.effect_kinds import Kind
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.spec import steps
from saage.spec.flow import Flow, Skill
from saage.spec.skills import read_skill
from saage.threads import to_its_end
from saage.values import listed

if TYPE_CHECKING:
    from saage.workspace.run_repository import Repository

_CLIMBED: Kind[list[str]] = Kind("climbed_skills", list)  # their files, on the climb's step
_TEXTS: Kind[dict[str, str]] = Kind("skill_texts", dict)  # by file, on an agent's step
_OBJECTION = Kind("objection", str)


# For the climb


async def begin(scope: Scope, step: steps.HillClimb, repository: Repository) -> Scope:
    """Return the scope for a climb's steps, with the skills that its candidates may rewrite."""
    files, chosen = set(), _chosen(scope.flow, step)
    copied = await to_its_end(_copied, repository) if chosen else set()
    for name, skill in chosen:
        if _in_run(scope, skill.file) in copied:
            files.add(skill.file)
        elif step.rewrite:
            message = (
                f"rewrite: cannot rewrite {name}, because {skill.file} is outside the workspace's "
                "repository or is git-ignored. Move it there, or copy its flow: "
                f"saage new FOLDER --from {scope.flow.name}"
            )
            raise StepError("expression", message)
    if files:
        names = sorted(map(str, files))
        if scope.effects.at("skills").update(_CLIMBED, names) and step.rewrite is None:
            scope.warn(
                f"candidates may rewrite {listed(names)}, which `evaluate` runs. "
                "If one of them is a grader, list only the others under the climb's `rewrite`."
            )
        _begun(scope).update(files)
    return replace(scope, climbed=scope.climbed | files)


async def objection(scope: Scope, start: str, proposal: str) -> str:
    """Why this worktree's proposal cannot be scored, or "" if it can."""
    worktree = scope.isolation.worktrees[0]
    copies = {_copy_of(scope, file): file for file in scope.run.flow.files}
    if not any(copy.is_relative_to(worktree.top) for copy in copies):
        return ""
    place = scope.this_try().at("objection")
    if (known := place.recorded(_OBJECTION)) is not None:
        return known
    changes = await to_its_end(worktree.repository.git.changes, start, proposal)
    changed = (copies.get(worktree.top / name) for name in changes)
    return place.record(_OBJECTION, _first_problem(scope, filter(None, changed)))


def _first_problem(scope: Scope, changed: Iterable[Path]) -> str:
    """Edits to other flow files are refused, because they would be applied without being tested."""
    skills = {s.file: s for flow in scope.run.flow.with_subflows() for s in flow.skills.values()}
    for file in changed:
        if file not in scope.climbed:
            hint = "; to allow that, list it under `rewrite`" if file in skills else ""
            name = _shown(scope, _copy_of(scope, file))
            return f"it changed {name}, a flow file that candidates may not edit{hint}"
        try:
            _rewritten(scope, skills[file], _text(scope, file))
        except StepError as error:
            return str(error)
    return ""


def _chosen(flow: Flow, step: steps.HillClimb) -> list[tuple[str, Skill]]:
    """The skills to rewrite. By default the first agent's, because a grader runs after the work."""
    leaves = list(_leaves(flow, step.evaluate))
    agents = [(each, leaf) for each, leaf in leaves if isinstance(leaf, steps.Agent)]
    if step.rewrite is not None:
        known = [pair for agent in agents for pair in _skills_of(*agent)]
        names = [name for name, _ in known]
        if unknown := [name for name in step.rewrite if name not in names]:
            hint = did_you_mean(unknown[0], names)
            raise StepError("expression", f"rewrite: `evaluate` runs no skill {unknown[0]!r}{hint}")
        return [(name, skill) for name, skill in known if name in step.rewrite]
    if not agents:
        return []
    its_flow, first = agents[0]
    tools = (
        its_flow.skills[first.skill].tools if first.skill and first.tools is None else first.tools
    )
    sees_work = tools != () or leaves[0][1] is not first
    is_grader = sees_work and (step.metric in first.set or leaves[-1][1] is first)
    if is_grader and any(leaf.type == "agent" for _, leaf in _leaves(flow, step.propose)):
        return []
    return _skills_of(*agents[0])


def _leaves(flow: Flow, body: Iterable[steps.Step]) -> Iterator[tuple[Flow, steps.Step]]:
    """The agents and commands, in order, with those of sub-flows."""
    for step in steps.walk(body):
        if isinstance(step, steps.SubFlow):
            subflow = flow.subflows[step.flow]
            yield from _leaves(subflow, subflow.spec.workflow)
        elif isinstance(step, (steps.Agent, steps.Command)):
            yield flow, step


def _skills_of(flow: Flow, step: steps.Agent) -> list[tuple[str, Skill]]:
    names = filter(None, (step.skill, *step.skills, *(member.skill for member in step.agents)))
    skills = ((name, flow.skills[name]) for name in names)
    return [(name, skill) for name, skill in skills if skill.file != flow.path]  # a WORKFLOW.md


def _copied(repository: Repository) -> set[Path]:
    """The files that worktrees have a copy of."""
    git = repository.user or repository.git.on(repository.top, repository.folder)
    names = repository.unignored(git, (), repository.prefix.as_posix())
    return {repository.top / name for name in names}


# For an agent step


def texts_for(scope: Scope, step: steps.Agent) -> dict[str, str]:
    """The skill texts to use instead of the loaded ones, by file. A resume gets the same texts."""
    live = _begun(scope)
    if scope.proposes or not scope.evaluates:
        live = live - scope.climbed
    if not live:
        return {}
    known = None if scope.run.forced else scope.effects.at("skills").recorded(_TEXTS)
    # A team from a knob may name any of the flow's skills.
    used = scope.flow.skills.items() if step.team else _skills_of(scope.flow, step)
    return known or {str(s.file): _text(scope, s.file) for _, s in used if s.file in live}


def record(scope: Scope, texts: dict[str, str]) -> None:
    if texts:
        scope.effects.at("skills").update(_TEXTS, texts)


def with_texts(scope: Scope, texts: dict[str, str]) -> Scope:
    if not texts:
        return scope
    skills = {
        name: _rewritten(scope, skill, texts[str(skill.file)])
        for name, skill in scope.flow.skills.items()
        if str(skill.file) in texts
    }
    return replace(scope, flow=replace(scope.flow, skills={**scope.flow.skills, **skills}))


def editable(scope: Scope) -> set[Path]:
    """The copies of flow files that file tools may change here."""
    return {_copy_of(scope, file) for file in scope.climbed} if scope.proposes else set()


# For a resume


def as_loaded(folder: RunFolder, history: History) -> dict[Path, bytes]:
    """The run's saved copies of these skills, so that a rewrite does not count as a flow change."""
    flow_dir = Path(history.created.flow_dir)
    copies = {file: folder.copy_of(file, flow_dir) for file in _recorded(history)}
    return {file: copy.read_bytes() for file, copy in copies.items() if copy.is_file()}


def _recorded(history: History) -> set[Path]:
    climbs = (history.steps[path] for path in history.paths_of("hill_climb"))
    effects = (state.effects["skills"][1] for state in climbs if "skills" in state.effects)
    return {Path(name) for effect in effects for name in _CLIMBED.read(effect)}


def _begun(scope: Scope) -> set[Path]:
    recorder = scope.effects.recorder
    return recorder.shared(_CLIMBED, partial(_recorded, recorder.history))


# Reading a copy


def _in_run(scope: Scope, file: Path) -> Path:
    """The run's path for one of the user's files. It differs with `--worktree`."""
    file, origin = file.resolve(), scope.run.settings.origin
    if origin is None or not file.is_relative_to(origin.top):
        return file
    from saage.workspace.run_worktree import place_in

    return place_in(scope.effects.recorder.folder) / file.relative_to(origin.top)


def _copy_of(scope: Scope, file: Path) -> Path:
    file = _in_run(scope, file)
    for worktree in scope.isolation.worktrees[:1]:
        if file.is_relative_to(top := worktree.repository.top):
            return worktree.top / file.relative_to(top)
    return file


def _shown(scope: Scope, copy: Path) -> str:
    return os.path.relpath(copy, scope.workspace)


def _text(scope: Scope, file: Path) -> str:
    copy = _copy_of(scope, file)
    # A symlink could lead to files hidden from candidates, and a pipe would block forever.
    if not copy.is_file() or copy.resolve() != copy:
        message = f"the skill {_shown(scope, copy)} is missing or is not a regular file"
        raise StepError("expression", message)
    try:
        return decode(read_bytes(copy), _shown(scope, copy))
    except UsageError as error:
        raise StepError("expression", f"invalid skill: {error}") from None


def _rewritten(scope: Scope, skill: Skill, text: str) -> Skill:
    copy = _copy_of(scope, skill.file)
    context = ParseContext(_shown(scope, copy))
    try:
        new = read_skill(copy, text, context, scope.run.own_tools).skill
        if problems := [problem for problem in context.problems if not problem.warning]:
            raise InvalidFile(problems)
    except InvalidFile as error:
        raise StepError("expression", f"invalid skill: {error}") from None
    if new.tools != skill.tools:
        message = f"the skill {context.file} may not change its `tools`"
        raise StepError("expression", message)
    has_own_folder = skill.folder != scope.flow.folder
    folder = _copy_of(scope, skill.folder) if has_own_folder else skill.folder
    return replace(skill, folder=folder, description=new.description, body=new.body)
