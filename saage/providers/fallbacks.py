"""A model and its fallbacks, as one provider."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from saage.config import ProviderSpec
from saage.errors import Halt
from saage.providers.base import ContextOverflow, Conversation
from saage.providers.catalog import is_plugin, key_variable_of, name_of, shown, url_of
from saage.providers.errors import Fault
from saage.runs.messages import Reply

if TYPE_CHECKING:
    from saage.providers.model import PluginModel, ServiceModel

# A model that is down goes to the back for this long, so that every turn does not wait for it.
REST_SECONDS = 300


class Chain:
    def __init__(
        self,
        models: Sequence[ServiceModel | PluginModel],
        warn: Callable[[str], None],
        safe: Callable[[Fault], str],
    ) -> None:
        self._rests_until = dict.fromkeys(models, 0.0)
        self._warn, self._safe = warn, safe

    async def complete(self, conversation: Conversation) -> Reply:
        now = time.monotonic()
        waiting = sorted(self._rests_until, key=lambda model: self._rests_until[model] > now)
        failures = []
        while True:
            model = waiting.pop(0)
            try:
                return await model.complete(conversation)
            except Fault as fault:
                spec = model.spec
                where = f" at {shown(url)}" if (url := url_of(spec)) else ""
                failures.append(f"{name_of(spec)}{where}: {self._safe(fault)}")
                if fault.kind == "overflow":
                    raise ContextOverflow(failures[-1]) from None
                if fault.kind not in ("outage", "quota") or not waiting:
                    message = "\n".join([*failures, _advice(fault, spec)])
                    raise Halt("provider", message, conversation.step) from None
                self._rests_until[model] = time.monotonic() + max(REST_SECONDS, fault.wait)
                self._warn(f"{failures[-1]}; falling back to {name_of(waiting[0].spec)}")


def _advice(fault: Fault, spec: ProviderSpec) -> str:
    if is_plugin(spec):
        fix = "Check the plug-in and its settings"
    elif fault.kind == "key":
        variable = key_variable_of(spec)
        fix = f"Check the key in {variable}" if variable else "Name its key with `api_key_env`"
    elif fault.kind == "quota":
        fix = "Add credit or raise the account's spending limit"
    elif fault.kind == "rejected":
        fix = "Check the model's name, the base URL and the provider's settings"
    elif fault.wait:
        fix = f"Wait {fault.wait:,.0f} s, as the provider asks"
    else:
        fix = "Check that the server is up and can be reached"
    return f"{fix}, then continue with `saage resume`."
