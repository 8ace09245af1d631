"""Renders a command step's text and `env`, and refuses what it would be wrong to run."""

from __future__ import annotations

import re
from typing import NamedTuple

from saage.engine.scope import Scope
from saage.errors import StepError
from saage.spec import steps, templates

# `[{{ x }}]` is not beside a wildcard, as `[0-9]{{ x }}` and `{{ x }}[0-9]` are.
_BESIDE_A_PATH = re.compile(
    rf"""[/*?\]]["']*{templates.UNSET}|{templates.UNSET}["']*[/*?\[]""",
)


class CommandText(NamedTuple):
    script: str
    shown: str
    env: dict[str, str]


def command_text(scope: Scope, step: steps.Command) -> CommandText:
    rendered = templates.render_command(step.run, scope.store, scope.warn)
    unset = {step.run: rendered.unset}
    env = {}
    for name, text in step.env.items():
        env[name], unset[text] = templates.render_noting(text, scope.store, scope.warn)
    if any(unset.values()):
        _refuse_unset(scope, rendered, unset)
    masker = scope.run.masker
    if mask := masker.mask_in([rendered.inserted, *(env[n] for n in env if env[n] != step.env[n])]):
        raise StepError(
            "expression",
            f"it would get {mask} in place of a secret, so it was not run. Output is masked before"
            " another step sees it: have this command read the variable or the file itself",
        )
    masker.watch(rendered.shown, scope.workspace)
    return CommandText(rendered.script, rendered.shown, env)


def _refuse_unset(
    scope: Scope, command: templates.RenderedCommand, unset: dict[str, tuple[str, ...]]
) -> None:
    """`unset` has the names that each of the step's templates lacks."""
    from saage.harness.policy import refusal
    from saage.harness.policy.file_changes import file_changer

    if command.unset and (reason := refusal(command.shown, scope.run.config.command_policy)):
        message = f"it reads an undefined name ({', '.join(command.unset)}), and would run as"
        raise StepError("expression", f"{message} `{command.shown}`: {reason}")
    for text in filter(unset.get, unset):
        refuse_unset_in_path(templates.with_unset_marked(text, scope.store))
    if program := file_changer(command.shown):
        name = next(name for names in unset.values() for name in names)
        raise _refusal(name, f"the command deletes, moves or copies files ({program})")


def refuse_unset_in_path(marked: str) -> None:
    if found := _BESIDE_A_PATH.search(marked):
        raise _refusal(found[1] or found[2], "it stands next to a / or a wildcard")


def _refusal(name: str, why: str) -> StepError:
    return StepError(
        "expression",
        f"'{name}' is undefined and {why}, so the step was not run. Set it, skip the step with"
        f" `when: {name} is defined`, or give it a fallback: {{{{ {name} | default('...') }}}}",
    )
