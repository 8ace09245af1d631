"""What a model costs and how much it can read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from saage.config import ProviderSpec
from saage.providers.catalog import service_of
from saage.runs.messages import Usage


class Listing(NamedTuple):
    cost: Callable[[Usage], float] | None = None
    context_window: int | None = None


def look_up(spec: ProviderSpec) -> Listing:
    """The model's entry in the price list that ships with genai-prices. Slow the first time."""
    model, price_list = str(spec.model), service_of(spec).price_list
    if price_list is None:  # the list would give a local model the price of a hosted namesake
        return Listing()
    import genai_prices

    if price_list in ("aws", "google"):  # an ARN ends in the model's id, as does `models/...`
        model = model.rpartition("/")[2]
    try:
        found = genai_prices.calc_price(genai_prices.Usage(), model, provider_id=price_list)
    except LookupError:
        return Listing()
    tier: Any = {key: spec.options[key] for key in ("service_tier", "speed") if key in spec.options}

    def cost(usage: Usage) -> float:
        counts = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
        )
        return float(found.model.calc_price(counts, found.provider, price_context=tier).total_price)

    return Listing(cost, found.model.context_window)


def cost_of(usage: Usage, spec: ProviderSpec, listing: Listing) -> float | None:
    """The user's own price, else what the provider says it charged, else the listed price."""
    if price := spec.price:
        return (usage.input_tokens * price.input + usage.output_tokens * price.output) / 1e6
    if usage.cost_usd is not None:
        return usage.cost_usd
    return listing.cost(usage) if listing.cost else None
