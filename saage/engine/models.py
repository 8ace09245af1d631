"""Which model answers each agent step of a run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from saage import documents
from saage.config import PROGRAMS, ProviderSpec
from saage.errors import UsageError
from saage.harness.context_window import Model
from saage.providers.base import Provider
from saage.providers.pool import Providers
from saage.runs.records import Record, Settings
from saage.spec import steps
from saage.spec.flow import Budget, Flow
from saage.spec.script_yaml import SCRIPT_FILE, Script


class Use(NamedTuple):
    """An agent step, with what it inherits from the flows that enclose it."""

    flow: Flow
    pin: ProviderSpec | None  # its own flow's, or else that of an enclosing flow
    step: steps.Agent
    budgets: frozenset[str]  # the kinds of budget that apply to it


class Models:
    """Made before the first step, so that a missing key or price is found then."""

    def __init__(
        self, flow: Flow, settings: Settings, providers: Providers, own: Provider | None
    ) -> None:
        self._providers, self._own = providers, own
        self._scripted: Provider | None = None
        self._chosen: dict[tuple[int, int], ProviderSpec] = {}
        self._models: dict[tuple[int, int], Model] = {}
        self.script_file = Path(settings.script or flow.folder / SCRIPT_FILE)
        self.script: Script | None = None
        self.programs: list[tuple[Use, ProviderSpec]] = []  # the steps that agent programs do
        if own is not None:
            return
        uses = list(_agent_steps(flow, None, _kinds(settings.budget), set()))
        for use in uses:
            self._chosen[id(use.pin), id(use.step)] = _choose(providers, use)
        providers.warm(self._chosen.values())
        for use in uses:
            spec = self._chosen[id(use.pin), id(use.step)]
            if spec.type in PROGRAMS:
                self.programs.append((use, spec))
            elif "usd" in use.budgets and not providers.has_price(spec):
                raise UsageError(
                    f"the price of {_label(spec)} (or of a fallback) is unknown, so a usd budget "
                    "cannot be kept. Give the provider a `price: {input: .., output: ..}` in USD "
                    "per million tokens, or set a budget in tokens."
                )
        if settings.script or any(spec.type == "scripted" for spec in self._chosen.values()):
            self.script = documents.load(self.script_file, Script)
        elif settings.provider.type == "scripted" and self.script_file.exists():
            self.script = documents.load(self.script_file, Script)  # for its knobs

    @property
    def labels(self) -> tuple[str, ...]:
        if self._own is not None:
            return (type(self._own).__name__,)
        return tuple(dict.fromkeys(map(_label, self._chosen.values())))

    @property
    def specs(self) -> list[ProviderSpec]:
        return list(self._chosen.values())

    def pick_up(self, earlier: Iterable[Record]) -> None:
        """Tell a scripted model what the run has already heard from it."""
        if self.script is not None:
            from saage.providers.scripted import ScriptedProvider

            self._scripted = ScriptedProvider(self.script, self.script_file, earlier)

    def program_for(self, pin: ProviderSpec | None, step: steps.Agent) -> ProviderSpec | None:
        spec = self._chosen.get((id(pin), id(step)))
        return spec if spec and spec.type in PROGRAMS else None

    def for_step(self, pin: ProviderSpec | None, step: steps.Agent) -> Model:
        if self._own is not None:
            return Model(self._own)
        key = id(pin), id(step)
        if key not in self._models:
            spec, providers = self._chosen[key], self._providers
            if spec.type == "scripted" and self._scripted is not None:
                self._models[key] = Model(self._scripted, is_scripted=True)
            else:
                window = partial(providers.context_window, spec)
                tariff = cache(partial(providers.tariff, spec))
                self._models[key] = Model(providers.get(spec), window, tariff)
        return self._models[key]


def _choose(providers: Providers, use: Use) -> ProviderSpec:
    step = use.step
    if step.uses is None:
        return providers.choose(use.pin, step.provider, step.model)
    name = "acp" if isinstance(step.uses, steps.Acp) else step.uses
    return providers.choose_program(name, use.pin, step.provider, step.model)


def _agent_steps(
    flow: Flow, pin: ProviderSpec | None, budgets: frozenset[str], seen: set[object]
) -> Iterator[Use]:
    pin = flow.spec.provider or pin
    budgets |= _kinds(flow.spec.budget)
    if (key := (id(flow), id(pin), budgets)) in seen:
        return
    seen.add(key)
    for step in flow.steps():
        if isinstance(step, steps.Agent):
            yield Use(flow, pin, step, budgets)
    for subflow in flow.subflows.values():
        yield from _agent_steps(subflow, pin, budgets, seen)


def _kinds(budget: Budget) -> frozenset[str]:
    return frozenset(kind for kind in ("usd", "tokens") if getattr(budget, kind) is not None)


def _label(spec: ProviderSpec) -> str:
    return "scripted" if spec.type == "scripted" else f"{spec.type} {spec.model or ''}".rstrip()
