"""`saage setup` and `saage doctor`: set this machine up, and check it."""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from saage import extras, plugins
from saage.api.doctor import Finding, examine
from saage.cli.options import provider_options
from saage.cli.output import styled
from saage.config import PROGRAMS, ProviderSpec, credentials_path, load_config, load_credentials
from saage.errors import UsageError
from saage.harness.external.driver_protocol import missing_program
from saage.providers.catalog import (
    SERVICES,
    is_plugin,
    key_variable_of,
    name_and_url,
    place_of,
    service_of,
    url_of,
)
from saage.providers.pool import choose
from saage.runs.narration import Line, Tone
from saage.setup import agents, provider, skills
from saage.values import printable

_LOCAL_VARIABLE = "LOCAL_API_KEY"
_MARKS: dict[str, tuple[str, Tone]] = {
    "ok": ("ok     ", "good"),
    "note": ("note   ", "warning"),
    "error": ("ERROR  ", "bad"),
}
_SKILL_MESSAGES = {
    "missing": "installed {}",
    "outdated": "updated {}",
    "current": "{} is up to date",
    "changed": "kept your changes in {}; delete it and run setup again to get the latest version",
}


@click.command()
@click.option(
    "--provider",
    "type_",
    metavar="TYPE",
    shell_complete=lambda _, __, typed: [
        t for t in provider.offered_types() if t.startswith(typed)
    ],
    help=f"The default provider: {', '.join(SERVICES)}, claude, codex, or a plug-in.",
)
@click.option("--model", help="Its model.")
@click.option("--base-url", metavar="URL", help="Its address, if not the usual. '' removes it.")
@click.option("--region", metavar="NAME", help="For bedrock and vertex. '' removes it.")
@click.option("--project", metavar="ID", help="For vertex. '' removes it.")
@click.option("--resource", metavar="NAME", help="For foundry and azure. '' removes it.")
@click.option("--api-key-env", metavar="NAME", help="Its key's variable, if not the usual.")
@click.option("--key-stdin", is_flag=True, help="Read the key from stdin, not from its variable.")
@click.option("--no-check", is_flag=True, help="Save without making a test call.")
@click.option(
    "--wire",
    type=click.Choice([*agents.NAMES, "all"]),
    multiple=True,
    help="A coding agent to connect to saage, or all that are found. Repeatable.",
)
def setup(key_stdin: bool, no_check: bool, wire: tuple[str, ...], **flags: Any) -> None:
    """Save a provider and its key, and connect coding agents.

    It is interactive unless you pass --provider, --model, --key-stdin or --wire.

    \b
    Example:
      saage setup
      saage setup --provider openai --model gpt-6.2-sol --key-stdin --wire all < key.txt
      saage setup --provider bedrock --model global.anthropic.claude-opus-5-6 --region us-east-1
    """
    asks = not (flags["type_"] or flags["model"] or key_stdin or wire)
    try:
        if asks or key_stdin or any(value is not None for value in flags.values()):
            load_credentials()  # report a broken file before asking anything
            _save(_choose_provider(asks, **flags), asks, key_stdin, no_check)
        chosen = _choose_agents(asks, wire)
    except click.Abort:
        if sys.stdin.isatty():
            click.echo(err=True)
            raise KeyboardInterrupt from None
        raise UsageError("stdin ended at a question; `saage setup -h` lists the flags") from None
    wired = [_wire(agent) for agent in chosen]
    if any(wired):
        if needed := extras.missing("mcp"):
            click.echo(f"One step is left: saage mcp needs {needed}")
        else:
            click.echo("Restart each agent to use saage.")
    sys.exit(not all(wired))


def _choose_provider(
    asks: bool,
    type_: Any,
    model: str | None,
    base_url: str | None,
    api_key_env: str | None,
    **places: str | None,
) -> ProviderSpec:
    current = load_config().provider or ProviderSpec()
    offered = provider.offered_types()
    if type_ is not None and (problem := plugins.name_problem(type_, offered)):
        raise UsageError(f"--provider {problem}")
    type_ = type_ or (current.type if current.type in offered else None)
    if asks:
        type_ = click.prompt("Provider", type_ or "anthropic", type=click.Choice(offered))
    if type_ is None:
        raise UsageError("no provider is saved yet; pass --provider")
    if current.type not in (None, type_):
        current = ProviderSpec()
    if base_url is None:
        base_url = current.base_url
        if asks and type_ in SERVICES and (base_url or type_ == "local"):
            usual = url_of(ProviderSpec(type=type_))
            base_url = click.prompt("Base URL", base_url or usual).strip()
            base_url = None if base_url == usual else base_url
    spec = ProviderSpec(
        type=type_,
        model=_choose_model(asks, type_, model or current.model),
        base_url=(base_url or "").strip() or None,
        api_key_env=(current.api_key_env if api_key_env is None else api_key_env) or None,
    )
    for name, given in places.items():
        value = getattr(current, name) if given is None else given
        spec = replace(spec, **{name: (value or "").strip() or None})
        if asks and name in service_of(spec).places:
            spec = replace(spec, **{name: _ask_place(spec, name)})
    choose(None, spec)
    return spec


def _ask_place(spec: ProviderSpec, name: str) -> str | None:
    has_url = spec.base_url or service_of(spec).exported_url
    if name == "resource" and has_url and not spec.resource:
        return None
    known = place_of(spec, name)
    answer = click.prompt(
        name.capitalize(), known or ("" if name == "project" else None), show_default=bool(known)
    )
    return str(answer).strip() or None


def _choose_model(asks: bool, type_: str, model: str | None) -> str | None:
    if type_ in PROGRAMS:  # an agent program has its own default model
        return model
    if type_ not in SERVICES:  # a plug-in may need none
        if asks:
            model = click.prompt("Model, if it takes one", model or "", show_default=bool(model))
        return (model or "").strip() or None
    suggested = provider.suggested_models(type_) if asks or not model else ()
    if asks:
        if suggested:
            click.echo(f"Recent models: {', '.join(suggested)}")
        model = click.prompt("Model", model or next(iter(suggested), None))
    if not model:
        examples = f", such as {', '.join(suggested)}" if suggested else ""
        raise UsageError(f"pass --model{examples}")
    return model.strip()


def _save(spec: ProviderSpec, asks: bool, key_stdin: bool, no_check: bool) -> None:
    if key_stdin and is_plugin(spec):
        raise UsageError(
            f"--key-stdin: the plug-in '{spec.type}' reads its key from the environment. "
            "Export the key, and name its variable with --api-key-env"
        )
    key, is_new = _choose_key(spec, asks, key_stdin) if spec.type in SERVICES else (None, False)
    if key and not key_variable_of(spec):
        spec = replace(spec, api_key_env=_LOCAL_VARIABLE)
    elif key and not spec.api_key_env and key_variable_of(spec) == service_of(spec).token_variable:
        # A token may soon expire, so one that is only exported is not saved.
        is_new = key != os.environ[str(key_variable_of(spec))].strip()
        spec = replace(spec, api_key_env=key_variable_of(spec) if is_new else None)
    change = provider.plan_config(spec)
    if not no_check:
        _check(spec, key, asks)
    if key and is_new and (variable := key_variable_of(spec)):
        click.echo(f"Saved {variable} in {provider.save_key(variable, key)}")
        if os.environ.get(variable, "").strip() not in ("", key):
            click.echo(
                f"{variable} is exported with another key, which is used until you unset it."
            )
    was_saved = change.file.save(change.text)
    click.echo(f"{'Saved the provider in' if was_saved else 'No change to'} {change.file.path}")
    if change.dropped:
        click.echo(f"Commented out, as they no longer apply: {', '.join(change.dropped)}")


def _choose_key(spec: ProviderSpec, asks: bool, key_stdin: bool) -> tuple[str | None, bool]:
    """The key, and whether to save it. One that is only exported never replaces a saved one."""
    variable = key_variable_of(spec)
    exported = os.environ.get(variable or "", "").strip()
    saved = provider.saved_key(variable) if variable else None
    known, pasted = exported or saved, ""
    has_login = service_of(spec).extra and not spec.api_key_env
    is_needed = variable and not has_login
    if has_login and not variable:
        if key_stdin:
            raise UsageError(f"--key-stdin: {spec.type} takes no key. {service_of(spec).sign_in}")
        return None, False
    if key_stdin and not sys.stdin.isatty():
        pasted = sys.stdin.buffer.read(65536).decode("utf-8-sig", "replace").strip()
    elif asks or key_stdin or (is_needed and not known and sys.stdin.isatty()):
        kept = f"${variable}" if exported else "the saved one" if saved else "none"
        kept += ": use the cloud's login" if has_login and not known else ""
        pasted = _ask_hidden(f"API key (hidden) [{kept}]").strip()
    key = pasted or known
    if key_stdin and not pasted:
        raise UsageError("there was no key on stdin")
    if is_needed and not key:
        raise UsageError(f"no key: paste it at the prompt, pass --key-stdin, or set {variable}")
    if key and not (key.isascii() and key.isprintable() and " " not in key):
        raise UsageError("the key contains a space, a line break or a non-ASCII character")
    if not pasted and saved and key != saved:
        click.echo(f"Using the exported {variable}; the other key in {credentials_path()} stays.")
    # Bedrock's token may last only hours, and once saved it would hide the login for good.
    return key, bool(pasted) or not (saved or variable == SERVICES["bedrock"].key_variable)


def _ask_hidden(prompt: str) -> str:
    if sys.stdin.isatty():
        return str(click.prompt(prompt, "", hide_input=True, show_default=False))
    click.echo(f"{prompt}:")  # the answers are piped in, and a hidden prompt reads the terminal
    return str(sys.stdin.readline())


def _check(spec: ProviderSpec, key: str | None, asks: bool) -> None:
    if spec.type in PROGRAMS:
        problem = missing_program(spec.type, str(spec.type))
    else:
        click.echo(f"Checking {name_and_url(spec)} ...")
        problem = asyncio.run(provider.problem_with(spec, key))
    if problem is None:
        click.echo("Found it; it uses its own login." if spec.type in PROGRAMS else "It answers.")
        return
    click.echo(f"The check failed: {printable(problem)}", err=True)
    if not (asks and click.confirm("Save anyway?")):
        click.echo("Nothing was saved. Fix that and try again, or pass --no-check.")
        sys.exit(1)


def _choose_agents(asks: bool, names: Sequence[str]) -> list[agents.Agent]:
    found = [agent for agent in agents.all_agents() if agent.is_present()]
    if (asks or "all" in names) and not found:
        click.echo("Found no coding agent to connect. To name one: saage setup --wire NAME")
    if asks:
        return [a for a in found if click.confirm(f"Connect {a.title} ({a.file})?", default=True)]
    return [a for a in agents.all_agents() if a.name in names or ("all" in names and a in found)]


def _wire(agent: agents.Agent) -> bool:
    try:
        before = agent.entry()
        if not agent.wire():
            click.echo(f"{agent.title}: {agent.file} is up to date")
        elif before:
            click.echo(f"{agent.title}: updated {agent.file}, which ran {before['command']}")
        else:
            click.echo(f"{agent.title}: added saage to {agent.file}")
        for folder in agent.skill_folders:
            click.echo(f"{agent.title}: {_SKILL_MESSAGES[skills.install(folder)].format(folder)}")
    except UsageError as error:
        again = f"saage setup --wire {agent.name}"
        click.echo(f"{agent.title}: left alone: {error}. Fix it, then run: {again}", err=True)
        return False
    return True


@click.command()
@click.option("--live", is_flag=True, help="Check the provider with real calls, for a few cents.")
@provider_options
def doctor(live: bool, config: str | None, **flags: str | None) -> None:
    """Check this machine's setup, and show how to fix each problem. It calls no provider.

    With --live, check instead that agents can work on your provider and its fallbacks.

    \b
    Example:
      saage doctor
      saage doctor --live --provider local --model qwen3
    """
    if live:
        spec = ProviderSpec(flags["provider"], flags["model"], flags["base_url"])
        errors = asyncio.run(_examine_provider(spec, Path(config) if config else None))
    elif config or any(flags.values()):
        raise UsageError("--provider, --model, --base-url and --config need --live")
    else:
        errors = [_show(finding) for finding in examine()]
    sys.exit(any(errors))


async def _examine_provider(flags: ProviderSpec, config: Path | None) -> list[bool]:
    from saage.api.provider_checks import examine_provider

    return [_show(finding) async for finding in examine_provider(flags, config)]


def _show(finding: Finding) -> bool:
    """Print the finding. Returns whether it is an error."""
    mark, tone = _MARKS[finding.level]
    click.echo(f"{styled(Line(tone, mark))}{finding.subject}: {finding.detail}")
    return finding.level == "error"
