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
_ASSIGNED = re.compile(rf"""\b(\w+)=["']?({templates.UNSET})["']?(?![^\s;&])""")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")


class CommandText(NamedTuple):
    script: str
    shown: str
    env: dict[str, str]


def command_text(scope: Scope, step: steps.Command) -> CommandText:
    rendered = templates.render_command(step.run, scope.store, scope.warn)
    env, unset = {}, rendered.unset
    for name, text in step.env.items():
        env[name], lacking = templates.render_noting(text, scope.store, scope.warn)
        unset += lacking
    if unset:
        _refuse_unset(scope, step, rendered, unset[0])
    masker = scope.run.masker
    if mask := masker.mask_in([rendered.inserted, *(env[n] for n in env if env[n] != step.env[n])]):
        raise StepError(
            "expression",
            f"it would get {mask} instead of a secret, so it was not run. Output is masked before"
            " other steps see it, so make this command read the variable or file itself",
        )
    masker.watch(rendered.shown, scope.workspace)
    return CommandText(rendered.script, rendered.shown, env)


def _refuse_unset(
    scope: Scope, step: steps.Command, command: templates.RenderedCommand, name: str
) -> None:
    from saage.harness.policy import file_changer, refusal

    if command.unset and (reason := refusal(command.shown, scope.run.config.command_policy)):
        message = f"it reads an undefined name ({', '.join(command.unset)}), and would run as"
        raise StepError("expression", f"{message} `{command.shown}`: {reason}")
    run = templates.with_unset_marked(step.run, scope.store)
    env = [f"{k}={templates.with_unset_marked(v, scope.store)}" for k, v in step.env.items()]
    marked = "\n".join([*env, run])
    empty = {found[1]: found[2] for found in _ASSIGNED.finditer(marked)}
    refuse_unset_in_path(_VARIABLE.sub(lambda v: empty.get(v[1] or v[2], v[0]), marked))
    if program := file_changer(command.shown):
        raise _refusal(name, f"the command deletes, moves or copies files ({program})")


def refuse_unset_in_path(marked: str) -> None:
    if found := _BESIDE_A_PATH.search(marked):
        raise _refusal(found[1] or found[2], "it is next to a / or a wildcard")


def _refusal(name: str, why: str) -> StepError:
    return StepError(
        "expression",
        f"'{name}' is undefined and {why}, so the step was not run. Set it, skip the step with"
        f" `when: {name} is defined`, or give it a fallback: {{{{ {name} | default('...') }}}}",
    )
