"""Chooses the model for each agent step, and for each member of its team."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from saage import documents
from saage.config import PROGRAMS, ProviderSpec
from saage.errors import StepError, UsageError
from saage.harness.context_window import Model
from saage.providers.base import Provider
from saage.providers.pool import Providers
from saage.runs.records import Record, Settings
from saage.spec import knobs, members, steps, templates
from saage.spec.flow import Budget, Flow
from saage.spec.knob_types import Input
from saage.spec.script_yaml import SCRIPT_FILE, Script

_Key = tuple[int, int, str]
_KNOBS = "a team is checked before the first step, so it can come only from knobs"


class Use(NamedTuple):
    """An agent step or a member of its team, with what it inherits from the flows around it."""

    flow: Flow
    pin: ProviderSpec | None  # its own flow's, or else that of an enclosing flow
    step: steps.Agent
    budgets: frozenset[str]  # the kinds of budget that apply to it
    member: steps.Member | None = None

    @property
    def key(self) -> _Key:
        return _key(self.pin, self.step, self.member)

    @property
    def label(self) -> str:
        name = self.member and members.name_of(self.member, self.flow.skills)
        return f"{name} in step {self.step.id}" if name else f"step {self.step.id}"


class Models:
    """Made before the first step, so that a missing key or price is found then."""

    def __init__(
        self,
        flow: Flow,
        settings: Settings,
        providers: Providers,
        own: Provider | None,
        given: Mapping[str, Any],
    ) -> None:
        self._providers, self._own = providers, own
        self._scripted: Provider | None = None
        self._chosen: dict[_Key, ProviderSpec] = {}
        self._models: dict[_Key, Model] = {}
        self.script_file = Path(settings.script or flow.folder / SCRIPT_FILE)
        self.script: Script | None = None
        self.programs: list[tuple[Use, ProviderSpec]] = []  # those run by agent programs
        budgets = _kinds(settings.budget)
        uses = list(_uses(flow, None, budgets, None, set()))
        self._choose(uses, settings)
        has_knob = any(use.step.team for use in uses)
        if has_knob or any(use.step.agents for use in uses):
            given = {**(self.script.set if self.script else {}), **given}  # hence a second walk
            values = knobs.first_values(flow, given) if has_knob else {}
            uses = list(_uses(flow, None, budgets, values, set()))
            self._choose(uses, settings)
        self._known = {use.key for use in uses}
        if own is not None:
            return
        providers.warm(self._chosen.values())
        for use in uses:
            spec = self._chosen[use.key]
            if spec.type in PROGRAMS:
                self.programs.append((use, spec))
            elif "usd" in use.budgets and not providers.has_price(spec):
                raise UsageError(
                    f"the price of {_label(spec)} (or of a fallback) is unknown, so a usd budget "
                    "cannot be enforced. Give the provider a `price: {input: .., output: ..}` in "
                    "USD per million tokens, or set a budget in tokens."
                )

    def _choose(self, uses: list[Use], settings: Settings) -> None:
        """Choose a provider for each use that has none, and load the script if one is needed."""
        if self._own is not None:
            return
        for use in (use for use in uses if use.key not in self._chosen):
            if use.member is None:
                self._chosen[use.key] = _for_step(self._providers, use)
            else:
                base = self._chosen[_key(use.pin, use.step, None)]
                self._chosen[use.key] = _for_member(self._providers, use, use.member, base)
        is_played = settings.script or any(spec.type == "scripted" for spec in self.specs)
        has_knobs = settings.provider.type == "scripted" and self.script_file.exists()
        if self.script is None and (is_played or has_knobs):
            self.script = documents.load(self.script_file, Script)

    @property
    def labels(self) -> tuple[str, ...]:
        if self._own is not None:
            return (type(self._own).__name__,)
        return tuple(dict.fromkeys(map(_label, self._chosen.values())))

    @property
    def specs(self) -> list[ProviderSpec]:
        return list(self._chosen.values())

    def load_replies(self, earlier: Iterable[Record]) -> None:
        """Set up the scripted model, skipping the replies that the run has already received."""
        if self.script is not None:
            from saage.providers.scripted import ScriptedProvider

            self._scripted = ScriptedProvider(self.script, self.script_file, earlier)

    def members(
        self, flow: Flow, pin: ProviderSpec | None, step: steps.Agent, store: Mapping[str, Any]
    ) -> dict[str, steps.Member]:
        """A step's team. Earlier steps cannot add members, because a member may name a command."""
        team = members.of_step(flow, step, store)
        for name, member in team.items():
            if _key(pin, step, member) not in self._known:
                message = (
                    f"`team: {step.team}`: the knobs do not define the member {name!r}; {_KNOBS}"
                )
                raise StepError("expression", message)
        return team

    def program_for(
        self, pin: ProviderSpec | None, step: steps.Agent, member: steps.Member | None
    ) -> ProviderSpec | None:
        spec = self._chosen.get(_key(pin, step, member))
        return spec if spec and spec.type in PROGRAMS else None

    def for_step(
        self, pin: ProviderSpec | None, step: steps.Agent, member: steps.Member | None
    ) -> Model:
        if self._own is not None:
            from saage.providers.scripted import ScriptedProvider

            return Model(self._own, is_scripted=isinstance(self._own, ScriptedProvider))
        key = _key(pin, step, member)
        if key not in self._models:
            spec, providers = self._chosen[key], self._providers
            if spec.type == "scripted" and self._scripted is not None:
                self._models[key] = Model(self._scripted, is_scripted=True)
            else:
                window = partial(providers.context_window, spec)
                tariff = cache(partial(providers.tariff, spec))
                self._models[key] = Model(providers.get(spec), window, tariff)
        return self._models[key]


def _key(pin: ProviderSpec | None, step: steps.Agent, member: steps.Member | None) -> _Key:
    return id(pin), id(step), repr(member)


def _for_step(providers: Providers, use: Use) -> ProviderSpec:
    step = use.step
    if step.uses is None:
        return providers.choose(use.pin, step.provider, step.model)
    return providers.choose_program(_program(step.uses), use.pin, step.provider, step.model)


def _for_member(
    providers: Providers, use: Use, member: steps.Member, step: ProviderSpec
) -> ProviderSpec:
    program = ProviderSpec(type=_program(member.uses)) if member.uses else None
    own = (program, member.provider, ProviderSpec(model=member.model))
    try:
        return providers.choose_member(use.pin, step, *own, is_knob=member not in use.step.agents)
    except UsageError as error:
        raise UsageError(f"{use.label}: {error}") from None


def _program(uses: str | steps.Acp) -> str:
    return "acp" if isinstance(uses, steps.Acp) else uses


def _uses(
    flow: Flow,
    pin: ProviderSpec | None,
    budgets: frozenset[str],
    values: Mapping[str, Any] | None,
    seen: set[object],
) -> Iterator[Use]:
    """With the `values` of the flow's knobs, each step is followed by its members."""
    pin = flow.spec.provider or pin
    budgets |= _kinds(flow.spec.budget)
    if (key := (id(flow), id(pin), budgets, repr(values))) in seen:
        return
    seen.add(key)
    for step in flow.steps():
        if isinstance(step, steps.Agent):
            yield (use := Use(flow, pin, step, budgets))
            try:
                team = {} if values is None else members.of_step(flow, step, values)
            except StepError as error:
                raise UsageError(f"step {step.id} has {error}\nNote that {_KNOBS}.") from None
            yield from (use._replace(member=member) for member in team.values())
        elif isinstance(step, steps.SubFlow):
            subflow = flow.subflows[step.flow]
            inner = None if values is None else _known_knobs(subflow, step, values)
            yield from _uses(subflow, pin, budgets, inner, seen)


def _known_knobs(subflow: Flow, step: steps.SubFlow, values: Mapping[str, Any]) -> dict[str, Any]:
    """The sub-flow's knobs that do not depend on any step."""
    every = (step for flow in subflow.with_subflows() for step in flow.steps())
    if not any(isinstance(each, steps.Agent) and each.team for each in every):
        return {}
    known = knobs.defaults(subflow)
    for name, written in step.knobs.items():
        known.pop(name, None)
        unset: list[str] = []
        with suppress(StepError, ValueError):
            value = templates.render_value(written, values, unset.append)
            if not unset:
                known[name] = subflow.spec.inputs.get(name, Input()).accept(value)
    return known


def _kinds(budget: Budget) -> frozenset[str]:
    return frozenset(kind for kind in ("usd", "tokens") if getattr(budget, kind) is not None)


def _label(spec: ProviderSpec) -> str:
    return "scripted" if spec.type == "scripted" else f"{spec.type} {spec.model or ''}".rstrip()
