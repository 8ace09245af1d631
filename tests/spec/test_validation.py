import copy
import random
from itertools import combinations

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support.flow_files import EVERY_STEP, command, problems_of, write, write_every_step

from saage.errors import InvalidFile, UsageError
from saage.spec.loader import load_flow
from saage.views.graph import render_graph

BAD = """
shard: {}                                    # did you mean 'shared'
shared: {target: 1}
defaults: {max_step: 3}                      # did you mean 'max_steps'
inputs: {n: {type: integer, default: x}}     # has a default that must be a whole number
workflow:
  - id: a
    type: command
    run: |
      echo one
      echo {{ 1 + }}                         # does not compile
    timeout: soon                            # must be a duration
    set: {x: "("}                            # 'regex' does not compile
    when: targt > 1                          # did you mean 'target'
  - id: a                                    # duplicate step id 'a'; the first is on line 6
    type: agent
    skill: writr                             # did you mean 'writer'
    tools: [read_fil]                        # did you mean 'read_file'
    max_steps: 0                             # must be 1 or more
    prompt: "{{ nobody }}"                   # warning: nothing defines 'nobody'
    schema:
      properties:
        a: {type: strng}                     # invalid schema at properties.a.type
  - id: b
    type: comand                             # did you mean 'command'
    set: {from_b: x}
  - id: c
    type: gate
    prompt: Go?
    prompt: Go!                              # duplicate key
    when: from_b and results.b
    needs: [a]                               # only in a parallel
outputs: {o: results.cc}                     # no step has the id 'cc'
"""


def test_every_problem_comes_in_one_pass_at_its_line(tmp_path):
    write(tmp_path / "writer/skill.md", "Write.")
    file = write(tmp_path / "flow.yaml", BAD)
    lines = enumerate(BAD.lstrip().splitlines(), 1)
    expected = [(number, line.split("# ")[1]) for number, line in lines if "# " in line]
    found = problems_of(file)
    assert [problem.line for problem in found] == [number for number, _ in expected]
    for problem, (number, part) in zip(found, expected, strict=True):
        assert str(problem).startswith(f"{file}:{number}: ")
        assert part in str(problem)


def composite(kind, **keys):
    return {"id": "outer", "type": kind, **keys}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (command("a/b"), "letters, digits"),
        (command("a", None), "needs a value"),
        (command("a", " "), "is empty"),
        (command("a", timeout=0), "more than 0"),
        (command("a", timeout=-1), "duration"),
        (command("a", gpus=1.5), "whole number or a template"),
        (command("a", gpus=True), "whole number or a template"),
        (command("a", schema="gone.json"), "cannot read"),
        (command("a", schema={"$ref": "#/$defs/gone"}), "points at nothing"),
        (command("a", schema={"pattern": "("}), "regex"),
        (command("a", when="iteration > 1"), "nothing defines 'iteration'"),
        ({"id": "a", "run": "true"}, "'type' is missing"),
        ("echo hi", "must be a mapping"),
        ([], "is empty"),
        (composite("agent"), "a skill or a prompt"),
        (composite("agent", prompt="x", provider={"timeout": "soon"}), "duration"),
        (composite("assign", values={"a": "two words"}), "does not compile"),
        (composite("retry_loop", action=command("a")), "missing key 'check'"),
        (composite("retry_loop", action=command("a"), check=[]), "is empty"),
        (composite("for_each", over=None, body=command("a")), "needs a value"),
        (composite("for_each", over="item", body=command("a")), "nothing defines 'item'"),
        (composite("flow", flow="nowhere"), "no flow"),
        (composite("parallel", body=[command("a", needs="outer")]), "not its sibling"),
        (composite("parallel", body=[command("a", needs="a")]), "cycle: a -> a"),
        (
            composite("hill_climb", propose=command("a"), evaluate=command("b"), metric="m"),
            "sets the metric 'm'",
        ),
    ],
)
def test_one_fault_gives_one_error(step, message):
    [problem] = problems_of({"workflow": [step]})
    assert message in problem.message
    assert not problem.warning


def test_names_that_are_given_or_guarded_are_defined():
    steps = [command("a", when="mine and other | default(1) and more is defined")]
    assert load_flow({"workflow": steps}, given=["mine"]).warnings == ()
    assert len(problems_of({"workflow": steps})) == 1


def test_a_callers_tools_are_known():
    flow = {"workflow": composite("agent", prompt="x", tools=["lookup"])}
    assert load_flow(flow, extra_tools=["lookup"]).spec.workflow[0].tools == ("lookup",)
    assert "unknown tool" in problems_of(flow)[0].message


def test_what_an_item_writes_is_private():
    body = [command("a", set={"x": "."}), command("b", when="x")]
    each = composite("for_each", over=[1], body=body)
    branches = {"id": "p", "type": "parallel", "body": [each, command("d", set={"x": "."})]}
    assert load_flow({"workflow": branches}).warnings == ()
    [warning] = load_flow({"workflow": [each, command("c", when="x")]}).warnings
    assert "private" in warning.message


@given(st.data())
def test_writers_in_parallel_must_be_ordered(data):
    count = data.draw(st.integers(2, 6))
    needs = [data.draw(st.sets(st.integers(0, n - 1))) if n else set() for n in range(count)]
    writers = data.draw(st.sets(st.integers(0, count - 1)))
    before = []
    for direct in needs:
        before.append(direct.union(*(before[n] for n in direct)))
    ordered = all(a in before[b] for a, b in combinations(sorted(writers), 2))
    body = [
        command(f"s{n}", needs=[f"s{m}" for m in needs[n]], set={"x": "."} if n in writers else {})
        for n in data.draw(st.permutations(range(count)))
    ]
    flow = {"workflow": composite("parallel", body=body)}
    if ordered:
        assert len(load_flow(flow).spec.workflow[0].body) == count
    else:
        assert "both write 'x'" in problems_of(flow)[0].message


ODD_VALUES = [
    *(
        None,
        True,
        0,
        -1,
        1.5,
        float("nan"),
        10**400,
        "",
        " ",
        "a",
        "\0",
        "{{",
        "{{ x }}",
        "~x/",
        "..",
    ),
    *("." * 5000, "(" * 300, "inner", "writer", "command", [], [[]], [None], [{}], {}, {"a": None}),
    *({"type": []}, {"$ref": 1}, {"$ref": "#/title/x", "title": 1}, {"$schema": "x", "$id": "//["}),
    *(command("twin"), [command("twin")] * 2, {"verify": command("v")}),
]
KEYS = "id type needs schema tools skill skills agents flow with worktree provider set".split()  # noqa: SIM905
KEYS += ["defaults", "inputs", "choices", "default", "when", "timeout", "body", "description"]


def containers(value):
    if isinstance(value, (dict, list)) and value:
        yield value
        for part in value.values() if isinstance(value, dict) else value:
            yield from containers(part)


def outcome(source, **options):
    try:
        flow = load_flow(source, **options)
    except InvalidFile as error:
        assert any(not problem.warning for problem in error.problems)
        return "refused"
    except UsageError:
        return "refused"
    assert all(render_graph(flow, format) for format in ("text", "mermaid", "json"))
    return "loaded"


def test_no_value_crashes_the_loader(tmp_path):
    write_every_step(tmp_path)
    chance, sound, outcomes = random.Random(1), yaml.safe_load(EVERY_STEP), set()
    for _ in range(400):
        flow = copy.deepcopy(sound)
        for _ in range(chance.randint(1, 3)):
            place = chance.choice(list(containers(flow)))
            keys = range(len(place)) if isinstance(place, list) else chance.choice([[*place], KEYS])
            place[chance.choice(keys)] = copy.deepcopy(chance.choice(ODD_VALUES))
        outcomes.add(outcome(flow, folder=tmp_path))
    assert outcomes == {"loaded", "refused"}


def test_no_text_crashes_the_loader(tmp_path):
    flow = write_every_step(tmp_path)
    chance, outcomes = random.Random(2), set()
    files = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    pieces = [*(bytes([c]) for c in b"\0\t\n \"'#%&*,-:<>?@[]`{|}!\\\xff"), b"", b"---\n", b"<<: "]
    for _ in range(400):
        file = chance.choice([flow, *files])
        sound = text = file.read_bytes()
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(text))
            text = text[:at] + chance.choice(pieces) + text[at + chance.randint(0, 3) :]
        file.write_bytes(text)
        outcomes.add(outcome(flow))
        file.write_bytes(sound)
    assert outcomes == {"loaded", "refused"}
