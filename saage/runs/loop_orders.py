"""What a person has told a climb or a counting loop: to finish, or to go on. The latest holds."""

from __future__ import annotations

from itertools import count, takewhile

from msgspec import Struct

from saage.runs.effect_kinds import Kind
from saage.runs.effects import Effects


class Order(Struct, frozen=True, omit_defaults=True):
    more: int = 0  # further rounds; with none, it is to finish
    is_stopped: bool = False  # the run had no engine, so a climb's experiments were cut short


ORDER = Kind("order", Order)


def orders_of(loop: Effects) -> list[tuple[Effects, Order]]:
    """With their places, oldest first."""
    places = takewhile(lambda place: place.effect, (loop.at(f"order[{n}]") for n in count(1)))
    return [(place, place.recorded(ORDER) or Order()) for place in places]


def give(loop: Effects, order: Order) -> None:
    loop.at(f"order[{len(orders_of(loop)) + 1}]").record(ORDER, order)
