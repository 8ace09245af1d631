"""Renders a command step's text and `env`, and refuses what it would be wrong to run."""

from __future__ import annotations

from typing import NamedTuple

from saage.engine.scope import Scope
from saage.errors import StepError
from saage.spec import steps, templates


class CommandText(NamedTuple):
    script: str
    shown: str
    env: dict[str, str]


def command_text(scope: Scope, step: steps.Command) -> CommandText:
    rendered = templates.render_command(step.run, scope.store, scope.warn)
    if rendered.used_undefined:
        from saage.harness.policy import refusal

        if reason := refusal(rendered.shown, scope.run.config.command_policy):
            message = f"it reads an undefined name, and would run as `{rendered.shown}`"
            raise StepError("expression", f"{message}: {reason}")
    env = {name: scope.render(text) for name, text in step.env.items()}
    return CommandText(rendered.script, rendered.shown, env)
