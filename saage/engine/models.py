"""Which model answers each agent step of a run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from saage import documents
from saage.config import ProviderSpec
from saage.errors import UsageError
from saage.harness.context import Model
from saage.providers.base import Provider
from saage.providers.pool import Providers
from saage.runs.records import Record, Settings
from saage.spec import steps
from saage.spec.flow import Flow
from saage.spec.script import SCRIPT_FILE, Script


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
        if own is not None:
            return
        uses = list(_agent_steps(flow, None, settings.budget.usd is not None, set()))
        for pin, step, _ in uses:
            self._chosen[id(pin), id(step)] = providers.choose(pin, step.provider, step.model)
        providers.warm(self._chosen.values())
        for pin, step, has_usd_budget in uses:
            spec = self._chosen[id(pin), id(step)]
            if has_usd_budget and not providers.has_price(spec):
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

    def for_step(self, pin: ProviderSpec | None, step: steps.Agent) -> Model:
        if self._own is not None:
            return Model(self._own)
        key = id(pin), id(step)
        if key not in self._models:
            spec, providers = self._chosen[key], self._providers
            if spec.type == "scripted" and self._scripted is not None:
                self._models[key] = Model(self._scripted)
            else:
                self._models[key] = Model(
                    providers.get(spec), lambda: providers.context_window(spec)
                )
        return self._models[key]


def _agent_steps(
    flow: Flow, pin: ProviderSpec | None, has_usd_budget: bool, seen: set[tuple[int, int, bool]]
) -> Iterator[tuple[ProviderSpec | None, steps.Agent, bool]]:
    """Each with the pin that it runs under: its own flow's, or else that of a flow round it."""
    pin = flow.spec.provider or pin
    has_usd_budget |= flow.spec.budget.usd is not None
    if (key := (id(flow), id(pin), has_usd_budget)) in seen:
        return
    seen.add(key)
    for step in flow.steps():
        if isinstance(step, steps.Agent):
            yield pin, step, has_usd_budget
    for subflow in flow.subflows.values():
        yield from _agent_steps(subflow, pin, has_usd_budget, seen)


def _label(spec: ProviderSpec) -> str:
    return "scripted" if spec.type == "scripted" else f"{spec.type} {spec.model}"
