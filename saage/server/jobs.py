"""Starts and controls jobs. Every method blocks, so call it on a thread."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from starlette.exceptions import HTTPException

from saage import api
from saage.api.flows import check_start, typed_values
from saage.api.runs import remote_progress
from saage.errors import UsageError
from saage.remote.protocol import Unreachable
from saage.runs.budget import parse_budget
from saage.server.background import log
from saage.server.flow_list import FlowList, Listed
from saage.server.knob_fields import changed_values, fields_of
from saage.server.replies import Conflict
from saage.server.run_cache import RunCache
from saage.server.run_list import RunList
from saage.server.settings import Settings

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Jobs:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.flows = FlowList(settings)
        self.listing = RunList()
        self.runs = RunCache(self.listing)

    def launch(
        self,
        name: str,
        overrides: Mapping[str, Any],
        *,
        from_form: bool = False,
        **options: Unpack[api.RunOptions],
    ) -> str:
        """Start a detached run, and return its id. `UsageError` means that nothing was started.

        `from_form` says that `overrides` has the text of each field, as a person saw it.
        """
        listed = self.flows.named(name)
        options = _checked(listed, overrides, from_form, options)
        options["run_id"] = run_id = options.get("run_id") or secrets.token_hex(5)
        with self.listing.handing_over(run_id):
            return api.launch_flow(listed.info.path, **options)

    def steer(self, call: Callable[..., object], run_id: str, **options: Any) -> None:
        """Make an API call that may resume the job, such as `api.say`, without waiting for it."""
        with self.http_errors(run_id), self.listing.handing_over(run_id):
            call(run_id, detach=True, **options)

    @contextmanager
    def http_errors(self, run_id: str) -> Iterator[None]:
        """Turn the errors of an API call on a job into HTTP statuses."""
        self.listing.info(run_id)  # requires the full id, not a prefix
        remote_progress.set(log)
        try:
            yield
        except Unreachable as error:
            raise HTTPException(502, error.web) from None
        except UsageError as error:
            raise Conflict.of(error) from None


def _checked(
    listed: Listed, overrides: Mapping[str, Any], from_form: bool, options: api.RunOptions
) -> api.RunOptions:
    """Add the knobs to `options`, or raise one error that names every invalid field."""
    if (flow := listed.flow) is None:
        return {**options, "knobs": overrides}  # starting it will report its errors
    fields, problems = fields_of(flow), []
    values: dict[str, Any] = {}
    for field in fields if from_form else ():
        # A script's own value must not replace the default that the form showed.
        is_set = field.value is not None or options.get("provider") == "scripted"
        if is_set and field.name in overrides and field.name in (listed.script_sets or {}):
            values[field.name] = field.value
    read = partial(changed_values, fields) if from_form else partial(typed_values, listed.info)
    for name, given in overrides.items():
        try:
            values |= read({name: given})
        except UsageError as error:
            problems.append(error)
    budget = dict(options.get("budget", {}))
    for key in list(budget):
        try:
            parse_budget([f"{key}={budget[key]}"])
        except UsageError as error:
            problems.append(error)
            del budget[key]
    options = {**options, "knobs": values, "budget": budget}
    if not problems:
        return options
    try:
        check_start(flow, options)
    except UsageError as error:
        known = UsageError.of(*problems).fields
        problems += [UsageError(why, field=f) for f, why in error.fields.items() if f not in known]
    raise UsageError.of(*problems)
