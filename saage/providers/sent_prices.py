"""The prices that travel with a handed-off run, since a box's own list can be older."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec
from msgspec import Struct

from saage.config import ProviderSpec
from saage.providers.prices import Listing, look_up
from saage.runs.messages import Usage

VARIABLE = "SAAGE_SENT_PRICES"
_MILLION = 1_000_000


class Rates(NamedTuple):
    """USD per million tokens."""

    input: float
    output: float
    cache_read: float
    cache_write: float


class SentPrice(Struct, frozen=True):
    """Plain numbers, because the list's own format changes between its versions."""

    rates: Rates
    long_rates: Rates  # for a request of `long_from` input tokens or more
    long_from: int
    context_window: int | None

    def cost(self, usage: Usage) -> float:
        rates = self.long_rates if usage.input_tokens >= self.long_from else self.rates
        read, written = usage.cache_read_tokens, usage.cache_write_tokens
        counts = (usage.input_tokens - read - written, usage.output_tokens, read, written)
        return sum(count * rate for count, rate in zip(counts, rates, strict=True)) / _MILLION


def listing_of(spec: ProviderSpec) -> Listing:
    """The price that was sent with the run, or else the one in this machine's list."""
    sent = msgspec.json.decode(os.environ.get(VARIABLE) or "{}", type=dict[str, SentPrice])
    price = sent.get(_name(spec))
    return Listing(price.cost, price.context_window) if price else look_up(spec)


def prices_to_send(specs: Iterable[ProviderSpec]) -> dict[str, SentPrice]:
    unique = {_name(spec): spec for spec in specs}
    listings = {name: listing_of(spec) for name, spec in unique.items()}
    return {name: _measured(x.cost, x.context_window) for name, x in listings.items() if x.cost}


def _name(spec: ProviderSpec) -> str:
    tier = (spec.options[key] for key in ("service_tier", "speed") if key in spec.options)
    return " ".join(map(str, (spec.type, spec.model, *tier)))


def _measured(cost: Callable[[Usage], float], context_window: int | None) -> SentPrice:
    def rates_at(size: int) -> Rates:
        fresh = cost(Usage(size))
        output = cost(Usage(size, size)) - fresh
        read, written = cost(Usage(size, 0, size)), cost(Usage(size, 0, 0, size))
        return Rates(*(round(usd / size * _MILLION, 6) for usd in (fresh, output, read, written)))

    rates = rates_at(1000)
    long_from = bisect_left(range(_MILLION), True, 1000, key=lambda size: rates_at(size) != rates)
    return SentPrice(rates, rates_at(_MILLION), long_from, context_window)
