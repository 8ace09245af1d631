"""Short ways to write steps and scripted replies, and to save them as a flow."""

import yaml


def step(type_, id_, /, **keys):
    """A key that Python reserves takes a trailing underscore: `as_`, `with_`."""
    return {"id": id_, "type": type_} | {key.rstrip("_"): value for key, value in keys.items()}


def sh(id_, run, **keys):
    return step("command", id_, run=run, **keys)


def mark(id_, **keys):
    """A command that adds its id to the file `trace`."""
    return sh(id_, f"echo {id_} >> trace", **keys)


def assign(id_, **values):
    return step("assign", id_, values=values)


def agent(id_="a", prompt="Work.", **keys):
    return step("agent", id_, prompt=prompt, **keys)


def gate(id_="g", prompt="Ship it?", **keys):
    return step("gate", id_, prompt=prompt, **keys)


def after(file):
    """Shell text that waits for a file, so that a test can fix an order without sleeping."""
    return f"n=0; until [ -e {file} ]; do n=$((n+1)); [ $n -lt 2000 ] || exit 99; sleep 0.01; done"


def use(tool, /, **arguments):
    """A scripted reply that calls one tool."""
    return {"calls": [{tool: arguments}]}


def save(project, *steps, file="flow.yaml", replies=None, **keys):
    """Write a flow of these steps and top-level keys, and a script if there are replies."""
    flow = {key.rstrip("_"): value for key, value in keys.items()} | {"workflow": list(steps)}
    project.write(file, yaml.safe_dump(flow, sort_keys=False))
    if replies is not None:
        project.write("script.yaml", yaml.safe_dump({"replies": replies}))
    return project


def failure(outcome):
    """The kind of a run's error, and its step."""
    return outcome.error["kind"], outcome.error["step"]


def receipts(outcome):
    return [(receipt["kind"], receipt["step"]) for receipt in outcome.json["tolerated"]]
