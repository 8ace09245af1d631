import pytest
from support.flow_files import write

from saage.errors import UsageError
from saage.spec.knobs import first_values, parse_sets
from saage.spec.loader import load_flow


@pytest.fixture
def flow(tmp_path):
    text = """
        shared:
          name: x
          count: 1
          fast: false
          files: [$HOME/a]
          anything:
          data: ~/data
          other: ~bob/data
        inputs:
          topic: {type: string, required: true, description: What to write about}
          free: {description: Has no type}
          size: {type: integer}
          rate: {default: 0.5}
          answer: {type: string, choices: [yes, no], default: no}
        workflow: {id: a, type: command, run: "echo {{ prompt | default('') }}"}
        """
    return load_flow(write(tmp_path / "flow.yaml", text))


@pytest.mark.parametrize(
    ("pair", "shown"),
    [
        ("name=3.10", "'3.10'"),
        ("name=a=b", "'a=b'"),
        ("name=", "''"),
        ("name=@@me", "'@me'"),
        ("count=7", "7"),
        ("count=0.50", "0.50"),
        ("fast=Yes", "True"),
        ("fast=0", "False"),
        ('files=["a", 1.10]', "['a', 1.10]"),
        ("anything=007", "'007'"),
        ("anything=.5", ".5"),
        ('anything={"a": null}', "{'a': None}"),
        ("prompt=fix it", "'fix it'"),
        ("free=3", "3"),
        ("size=1e3", "1000"),
        ("rate=1e-3", "1e-3"),
        ("answer=yes", "'yes'"),
    ],
)
def test_a_set_is_read_as_its_knobs_type(flow, pair, shown):
    [value] = parse_sets(flow, [pair]).values()
    assert repr(value) == shown


def test_a_set_reads_a_file(flow, tmp_path):
    file = tmp_path / "value"
    file.write_bytes("\ufeff12\r\n".encode())
    assert parse_sets(flow, [f"name=@{file}", f"size=@{file}"]) == {"name": "12\n", "size": 12}


def test_every_bad_set_is_reported(flow, tmp_path):
    bad = {
        "count": "write key=value",
        "cont=1": "did you mean 'count'",
        "count=many": "must be a number",
        "size=1.5": "must be a whole number",
        "fast=maybe": "true or false",
        "files=a,b": "must be a list",
        "answer=yess": "did you mean 'yes'",
        f"name=@{tmp_path}/gone": "cannot read",
    }
    with pytest.raises(UsageError) as caught:
        parse_sets(flow, list(bad))
    for line, part in zip(str(caught.value).splitlines(), bad.values(), strict=True):
        assert part in line


def test_first_values_are_the_defaults_under_what_is_given(flow, home):
    values = first_values(flow, {"topic": 7, "rate": "2", "name": "~/mine"})
    assert values == {
        "name": "~/mine",
        "count": 1,
        "fast": False,
        "files": [f"{home}/a"],
        "anything": None,
        "data": f"{home}/data",
        "other": "~bob/data",
        "topic": "7",
        "rate": 2,
        "answer": "no",
    }
    assert flow.spec.shared["files"] == ["$HOME/a"]


def test_first_values_reports_every_problem(flow):
    with pytest.raises(UsageError) as caught:
        first_values(flow, {"sise": 1, "size": True})
    assert str(caught.value).splitlines() == [
        f"flow {flow.name} never mentions 'sise'; did you mean 'size'?",
        "input 'topic' (What to write about) is required; give it with --set topic=VALUE",
        "input 'size' must be a whole number, not True",
    ]
