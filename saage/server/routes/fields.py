"""Types that several requests share."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from saage.config.provider import provider_types, type_problem

Budget = dict[Literal["usd", "tokens", "seconds"], float | str]
ModelName = Annotated[str, Field(max_length=200)]
StepName = Annotated[str, Field(max_length=2000)]


def _known_provider(name: str) -> str:
    if problem := type_problem(name):
        raise ValueError(problem)
    return name


ProviderName = Annotated[
    str,
    AfterValidator(_known_provider),
    Field(json_schema_extra=lambda schema: schema.update(enum=[*provider_types()])),
]
