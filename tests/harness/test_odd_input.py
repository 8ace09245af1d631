import pytest
from support.standin import Say
from support.steps import agent, assign, mark, save, sh, step

DEEP = "[" * 600 + "]" * 600
LIST = {"type": "array"}
TREE = {"type": "array", "items": {"$ref": "#"}}


def test_a_time_budget_may_be_a_template(project):
    save(project, mark("c"), shared={"limit": "1h"}, budget={"seconds": "{{ limit }}"})
    assert project.run().json["status"] == "completed"


FLOWS = {
    "deep assign": [
        step("counting_loop", "l", max_iterations=1100, body=assign("s", x="[x | default(0)]"))
    ],
    "deep fromjson": [assign("s", x="('[' * 600 ~ ']' * 600) | fromjson")],
    "deep stdout": [sh("c", f"echo '{DEEP}'", schema=LIST), assign("s", x="results.c.json")],
    "deep stdout, tree": [sh("c", f"echo '{DEEP}'", schema=TREE)],
    "long number": [sh("c", "printf %05000d 1 | tr 0 9", set={"n": r"\d+"})],
    "long json number": [sh("c", "printf %05000d 1 | tr 0 9", schema={"type": "integer"})],
    "growing number": [assign("s", x="10 ** 3000"), assign("t", y="x * x")],
    "multipleOf": [sh("c", "echo 1e999", schema={"multipleOf": 0.1})],
    "surrogate": [
        assign("s", x=r"'\ud800'"),
        sh("c", r"echo {{ x }} {{ '\ud800' }}", env={"V": r"{{ '\ud800' }}"}),
    ],
    "surrogate json": [
        sh("c", r"""printf %s '"\ud800"'""", schema={"type": "string"}),
        sh("d", "echo {{ results.c.json }}"),
    ],
    "env name": [sh("c", "true", env={"A=B": "x"})],
    "huge env": [sh("c", "/bin/true", env={"V": "{{ 'x' * 3000000 }}"})],
    "workspace gone": [sh("c", 'mv "$PWD" "$PWD.moved"'), sh("d", "true")],
    "run folder gone": [sh("c", "mv ~/.saage/runs/r ~/moved"), sh("d", "true")],
    "huge cap": [
        step(
            "counting_loop", "l", max_iterations="{{ 10 ** 400 }}", exit_when="true", body=mark("c")
        )
    ],
    "huge timeout": [sh("c", "true", timeout="{{ 10 ** 400 }}")],
    "inf timeout": [sh("c", "true", timeout="{{ 'inf' | float }}")],
    "over mapping": [step("for_each", "e", over="{1: 2, (1, 2): 3}", body=mark("c"))],
    "assign results": [
        mark("c"),
        assign("s", x="results", y="step_metrics", z="run", f="len", d="{1.5: 1, none: 2}"),
    ],
    "own run": [assign("s", run=1, results=2, step_metrics=3), mark("c")],
}


@pytest.mark.parametrize("name", FLOWS)
def test_no_flow_causes_a_traceback(project, name):
    outcome = save(project, *FLOWS[name], workspace="work", finally_=[mark("tidy")]).run(code=None)
    assert outcome.code == 2 or outcome.json["status"]


REPLIES = {
    "deep answer": ({"schema": LIST}, DEEP),
    "deep tree": ({"schema": TREE}, DEEP),
    "deep arguments": ({}, Say(calls=[("read_file", '{"path": %s}' % ("[" * 900 + "]" * 900))])),
    "long number": ({"schema": {"type": "integer"}}, "9" * 5000),
    "long argument": ({}, Say(calls=[("read_file", '{"path": "a", "offset": %s}' % ("9" * 5000))])),
    "surrogate answer": ({"schema": {"type": "string"}}, r'"\ud800"'),
    "surrogate argument": (
        {},
        Say(calls=[("write_file", r'{"path": "\ud800", "content": "\ud800"}')]),
    ),
    "nan argument": ({}, Say(calls=[("run_command", '{"command": "true", "timeout": NaN}')])),
    "overflow": ({"schema": {"multipleOf": 0.1}}, "1e999"),
    "protect empty": ({"protect": ["{{ '' }}"]}, "Done."),
    "protect outside": ({"protect": ["{{ '../x' }}"]}, "Done."),
    "protect bad": ({"protect": ["{{ 'a\\\\' }}", "{{ '[z-a]' }}"]}, "Done."),
}


@pytest.mark.parametrize("name", REPLIES)
def test_no_reply_causes_a_traceback(project, model, name):
    keys, reply = REPLIES[name]
    model.respond = lambda request: reply
    assert save(project, agent(max_steps=2, **keys)).run(code=None).json["status"]
