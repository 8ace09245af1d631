"""The user's default provider: what to suggest, one live check, and saving it with its key."""

from __future__ import annotations

import re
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
from saage.providers.catalog import PLACES, SERVICES, is_plugin, key_variable_of
from saage.providers.pool import Providers, choose
from saage.runs.messages import UserMessage
from saage.setup import provider_yaml, toml_text
from saage.setup.text_file import TextFile

_GEMINI = re.compile(r"gemini-[\d.]+-[a-z]+")  # no preview, and no variant for speech or images


def offered_types() -> list[str]:
    return [name for name in provider_types() if name != "scripted"]


def suggested_models(provider_type: str | None) -> tuple[str, ...]:
    """The head of the installed SDK's list, which has the newest first."""
    if provider_type in ("anthropic", "bedrock", "vertex", "foundry"):
        from anthropic.types import Model

        prefix = "global.anthropic." if provider_type == "bedrock" else ""
        return tuple(prefix + name for name in get_args(get_args(Model)[0])[:6])
    if provider_type == "gemini":  # it has no SDK here, so use the price list
        from genai_prices.data import providers

        listed = (m for each in providers if each.id == "google" for m in each.models)
        names = [m.id for m in listed if (m.context_window or 0) >= 10**6]
        return tuple(sorted(filter(_GEMINI.fullmatch, names), reverse=True)[:6])
    if provider_type in ("openai", "azure"):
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
    # Under its own variable's name, a key that is exported would be sent in place of the new one.
    variable = f"SAAGE_TRIAL_{key_variable_of(spec)}"
    saved = load_config().provider
    saved = saved if saved and saved.type in (None, spec.type) else ProviderSpec()
    trial = replace(
        spec,
        api_key_env=variable if key else None,
        headers=saved.headers,
        max_tokens=16,  # the least that OpenAI takes; a cut reply still shows that it works
        timeout=120,  # a local server may have to load the model
        retry=Retry(max_attempts=2),
    )
    if is_plugin(spec):  # it reads its own key, and may need the options that are saved for it
        trial = replace(trial, api_key_env=spec.api_key_env, options=saved.options)
    credentials = Credentials(keys=load_credentials().keys | {variable: key or ""})
    providers = Providers(trial, Config(), lambda: credentials, lambda warning: None)
    async with aclosing(providers):
        try:
            model = providers.get(providers.choose(None, None, None))
            providers.sign_in([trial])
            await model.complete(Conversation("setup", "Be brief.", [UserMessage("Say OK.")]))
        except UsageError as error:
            return str(error)
        except (Halt, ContextOverflow) as error:
            return str(error).partition("\n")[0]  # the rest is advice on resuming a run
    return None


@dataclass(frozen=True)
class ConfigChange:
    file: TextFile
    text: str
    dropped: list[str]  # settings of the former provider or model, now comments


def plan_config(spec: ProviderSpec) -> ConfigChange:
    """The edit to config.yaml that saves `spec`'s type, model, address and key variable."""
    current, file = load_config().provider or ProviderSpec(), TextFile(saage_home() / "config.yaml")
    stays = current.type in (None, spec.type)
    beneath = replace(
        current, base_url=None, api_key_env=None, fallback=(), **dict.fromkeys(PLACES)
    )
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
