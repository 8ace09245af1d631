"""The user's default provider: what to suggest, one live check, and saving it with its key."""

from __future__ import annotations

from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from msgspec import to_builtins
from msgspec.structs import replace

from saage.config import (
    Config,
    Credentials,
    ProviderSpec,
    Retry,
    credentials_path,
    load_config,
    load_credentials,
    saage_home,
)
from saage.config.provider import provider_types
from saage.errors import Halt, UsageError
from saage.providers.base import ContextOverflow, Conversation
from saage.providers.catalog import SERVICES, is_plugin
from saage.providers.pool import Providers, choose
from saage.runs.messages import UserMessage
from saage.setup import provider_yaml, toml_text
from saage.setup.text_file import TextFile

# Under its own variable's name, a key that is exported would be sent in place of the new one.
_TRIAL_VARIABLE = "SAAGE_KEY_ON_TRIAL"


def offered_types() -> list[str]:
    return [name for name in provider_types() if name != "scripted"]


def suggested_models(provider_type: str | None) -> tuple[str, ...]:
    """The head of the installed SDK's list, which has the newest first."""
    if provider_type == "anthropic":
        from anthropic.types import Model

        return get_args(get_args(Model)[0])[:6]
    if provider_type == "openai":
        from openai.types import ChatModel

        return get_args(ChatModel)[:8]
    return ()


def saved_key(variable: str) -> str | None:
    keys = load_credentials().keys
    return keys.get(_entry_for(variable, keys), "").strip() or None


def _entry_for(variable: str, keys: dict[str, str]) -> str:
    """A key may be saved under its provider's name too, and the last entry counts."""
    names = {variable, *(n for n, s in SERVICES.items() if s.key_variable == variable)}
    return next((name for name in reversed(keys) if name in names), variable)


async def problem_with(spec: ProviderSpec, key: str | None) -> str | None:
    """Ask the model for a few tokens. What went wrong, if anything did."""
    trial = replace(
        spec,
        api_key_env=_TRIAL_VARIABLE if key else None,
        max_tokens=16,  # the least that OpenAI takes; a cut reply still shows that it works
        timeout=120,  # a local server may have to load the model
        retry=Retry(max_attempts=2),
    )
    if is_plugin(spec):  # it reads its own key, and may need the options that are saved for it
        saved = load_config().provider
        options = saved.options if saved and saved.type in (None, spec.type) else {}
        trial = replace(trial, api_key_env=spec.api_key_env, options=options)
    credentials = Credentials(keys={_TRIAL_VARIABLE: key or ""})
    providers = Providers(trial, Config(), lambda: credentials, lambda warning: None)
    async with aclosing(providers):
        try:
            model = providers.get(providers.choose(None, None, None))
            await model.complete(Conversation("setup", "Be brief.", [UserMessage("Say OK.")]))
        except (Halt, ContextOverflow, UsageError) as error:
            return str(error).partition("\n")[0]  # the rest is advice on resuming a run
    return None


@dataclass(frozen=True)
class ConfigChange:
    file: TextFile
    text: str
    dropped: list[str]  # settings of the former provider or model, now comments


def plan_config(spec: ProviderSpec) -> ConfigChange:
    """`spec` gives the type, the model, the base URL and the key's variable."""
    current, file = load_config().provider or ProviderSpec(), TextFile(saage_home() / "config.yaml")
    stays = current.type in (None, spec.type)
    beneath = replace(current, base_url=None, api_key_env=None, fallback=())
    carried = replace(choose(beneath, spec), fallback=current.fallback if stays else ())
    values, kept = to_builtins(spec), to_builtins(carried)
    dropped = [name for name in to_builtins(current) if name not in kept]
    try:
        return ConfigChange(file, provider_yaml.with_provider(file.text, values, dropped), dropped)
    except ValueError as error:
        raise UsageError(f"{file.path}: {error}; change `provider:` there by hand") from None


def save_key(variable: str, key: str) -> Path:
    entry, file = _entry_for(variable, load_credentials().keys), TextFile(credentials_path())
    try:
        file.save(toml_text.update(file.text, {"keys": {entry: key}}))
    except ValueError as error:
        raise UsageError(f"{file.path}: {error}; add {variable} under [keys] by hand") from None
    return file.path
