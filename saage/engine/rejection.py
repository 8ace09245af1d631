"""Describes what rejecting a gate will do. Each step that handles failures adjusts the text."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from saage.spec.steps import BaseStep

_AS_FEEDBACK = "Your note is used as feedback."


class Rejection(Struct, frozen=True):
    then: str = "the run fails"  # empty where it is not known
    of_note: str = ""  # a sentence about what adding a note does
    in_branch: bool = False  # `then` waits until the other branches have ended
    is_judged: bool = False  # its verdict may count even where its failure is tolerated

    @property
    def sentence(self) -> str:
        when = " once the other branches have ended" if self.in_branch else ""
        return f"If you reject, {self.then}{when}. {self.of_note}".strip() if self.then else ""

    def instead(self, then: str, of_note: str = "") -> Rejection:
        return Rejection(then, of_note, is_judged=self.is_judged)

    def after(self, first: str) -> Rejection:
        return replace(self, then=f"{first}, and {self.then}") if self.then else self

    def as_other_failure(self) -> Rejection:
        """For a step that fails with its own error, so that enclosing steps see no rejection."""
        return replace(self, of_note="")

    def judged(self) -> Rejection:
        return replace(self, is_judged=True)

    def within(self, step: BaseStep) -> Rejection:
        """Only a step's own `on_failure` tolerates a rejection, never the flow's default."""
        if step.on_failure != "continue":
            return self
        return self._tolerated(f"{step.id} fails, but the run continues")

    def in_fan_out(self, step_id: str, items: int, max_failures: int) -> Rejection:
        if max_failures >= items:
            return self._tolerated("this item fails, but the run continues")
        if max_failures:
            limit = f"{step_id} fails too if more than {max_failures} of its items do"
            return self._tolerated(f"this item fails, and {limit}")
        return self.among(items)

    def among(self, branches: int) -> Rejection:
        return replace(self, in_branch=True) if branches > 1 else self

    def in_attempt(self, step_id: str, number: int, cap: int, stop_on_failure: bool) -> Rejection:
        outer = self.as_other_failure()
        if number >= cap:
            return outer.after(f"{step_id} has no attempts left")
        again = f"{step_id} starts attempt {number + 1} of {cap}"
        if not stop_on_failure:
            return self.instead(again, _AS_FEEDBACK)
        return replace(outer, of_note=f"With a note, {again} instead. {_AS_FEEDBACK}")

    def in_verify(self, step_id: str, reworks_left: int) -> Rejection:
        if reworks_left > 0:
            return self.instead(f"{step_id or 'this item'} runs again", _AS_FEEDBACK).judged()
        return self.after("the changes are not merged").judged()

    def _tolerated(self, then: str) -> Rejection:
        return self.instead("" if self.is_judged else then)
