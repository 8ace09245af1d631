"""What can be checked only with the flows and the secrets at hand, before the server starts."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from saage.api.flows import typed_values
from saage.config import load_credentials, saage_home, secret_value, variable_in
from saage.documents.parser import parse
from saage.documents.problems import ParseContext
from saage.documents.text import decode, read_bytes
from saage.errors import InvalidFile, Problem, UsageError
from saage.server.jobs import Jobs
from saage.server.triggers.signatures import signing_key
from saage.server.triggers.spec import GitHubIssues, Trigger
from saage.spec import knobs
from saage.spec.loader import load_flow

_SHORTEST_SECRET = 16
_Fault = tuple[tuple[str, ...], str]  # the keys that lead to it, and what is wrong


def check_triggers(triggers: Mapping[str, Trigger], jobs: Jobs) -> None:
    faults = [
        (name, *fault) for name, one in triggers.items() for fault in _faults(name, one, jobs)
    ]
    if not faults:
        return
    file = saage_home() / "server.yaml"
    root, problems = parse(decode(read_bytes(file), str(file)), ParseContext(str(file))), []
    for name, keys, message in faults:
        node = root
        for key in ("triggers", name, *keys):
            node = node.at(key)
        problems.append(Problem(str(file), node.line, f"trigger {name!r}: {message}"))
    raise InvalidFile(sorted(problems))


def _faults(name: str, trigger: Trigger, jobs: Jobs) -> Iterator[_Fault]:
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,39}", name, re.ASCII):
        yield (), "its name must be up to 40 letters, digits, _ and -"
    if isinstance(trigger, GitHubIssues) and not (trigger.secret or trigger.poll):
        yield (), "it needs `secret`, to take GitHub's webhook, or `poll`, such as 5m"
    for key in ("secret", "token"):
        if (written := getattr(trigger, key, None)) and (problem := _secret_problem(key, written)):
            yield (key,), problem
    try:
        yield from _flow_faults(trigger, jobs)
    except UsageError as error:
        yield ("flow",), str(error)


def _secret_problem(key: str, written: str) -> str | None:
    if not (value := secret_value(written, load_credentials)):
        return f"{variable_in(written) or key} is not set, in the environment or under [secrets]"
    if not (value.isascii() and value.isprintable()):
        return f"its {key} holds a line break or a non-ASCII character; copy it anew"
    try:
        if key == "secret" and len(signing_key(value)) < _SHORTEST_SECRET:
            return f"its secret needs {_SHORTEST_SECRET} characters; try: openssl rand -hex 24"
    except ValueError:
        return "its secret starts with whsec_, so the rest must be Base64"
    return None


def _flow_faults(trigger: Trigger, jobs: Jobs) -> Iterator[_Fault]:
    info = jobs.flow(trigger.flow)
    flow = load_flow(info.path, given=list(trigger.knobs))
    for key in knobs.required_inputs(flow):
        if key not in trigger.knobs:
            yield ("with",), f"flow {flow.name} requires {key!r}; give it under `with`"
    for key, value in trigger.knobs.items():
        try:
            if key not in flow.mentions:
                yield ("with", key), knobs.unknown_knob(flow, key)
            elif not re.search(r"\{[{%]", str(value)):
                typed = typed_values(info, {key: value})[key]
                if declared := flow.spec.inputs.get(key):
                    declared.accept(typed)
        except UsageError as error:
            yield ("with", key), str(error)
        except ValueError as error:
            yield ("with", key), f"input {key!r} {error}"
