import pytest
from support.steps import agent, mark

import saage


@pytest.mark.parametrize("value", [{"a", "b"}, b"bytes", (n for n in "ab"), object()])
def test_a_knob_that_is_no_store_value_is_refused_not_turned_into_its_repr(project, value):
    with pytest.raises(saage.UsageError):
        saage.run_flow({"workflow": [mark("c")], "shared": {"x": None}}, knobs={"x": value})


def test_an_async_callback_is_refused(project):
    async def on_event(record):
        pass

    with pytest.raises(saage.UsageError, match="cannot be async"):
        saage.run_flow({"workflow": [mark("c")]}, on_event=on_event)


def test_a_run_on_an_own_provider_is_not_resumed_on_the_users_default(project, model):
    class Own:
        async def complete(self, conversation):
            return saage.Reply("Private.")

    flow = {
        "workflow": [
            agent("a"),
            {"id": "g", "type": "gate", "prompt": "?"},
            agent("b", "{{ results.a }}"),
        ]
    }
    saage.run_flow(flow, provider=Own(), run_id="r")
    model.queue("Done.")
    project.saage("approve", "r")
    assert not model.requests
