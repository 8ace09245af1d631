"""A large value costs the ledger what is added to it, and reads back exactly as if kept whole."""

import json
import math
import random
import shutil
import tracemalloc
from pathlib import Path

import pytest
from support.marks import slow

import saage
from saage.masking import Masker
from saage.runs import value_diffs
from saage.runs.codec import Codec
from saage.runs.records import StepFinished
from saage.values import Spelled

PASSES = 100
PIECE = "(iteration | string).ljust(1000, '.')"
SECRET = "hunter2-hunter3"


def assign(step_id="add", **values):
    return {"id": step_id, "type": "assign", "values": values}


def loop(body, passes=PASSES, step_id="loop"):
    return {"id": step_id, "type": "counting_loop", "max_iterations": passes, "body": body}


def write_flow(project, start, *steps, **keys):
    flow = {"shared": {"acc": start}, "workflow": steps, "outputs": {"acc": "acc"}, **keys}
    project.write("flow.yaml", json.dumps(flow))


def ledger(project):
    return project.run_folder() / "ledger.jsonl"


def pieces(passes=PASSES):
    return [str(number).ljust(1000, ".") for number in range(1, passes + 1)]


ALL = pieces()
KEYED = {f"k{number}": piece for number, piece in enumerate(ALL, 1)}
GROWTH = {
    "append to a list": ([], f"acc + [{PIECE}]", ALL),
    "prepend to a list": ([], f"[{PIECE}] + acc", ALL[::-1]),
    "equal items": ([], "acc + ['x' * 1000]", ["x" * 1000] * PASSES),
    "records": ([], f"acc + [{{'a': [{PIECE}]}}]", [{"a": [piece]} for piece in ALL]),
    "append to text": ("", f"acc ~ {PIECE}", "".join(ALL)),
    "prepend to text": ("", f"{PIECE} ~ acc", "".join(ALL[::-1])),
    "both ends": ("", f"'<' ~ acc ~ {PIECE}", "<" * PASSES + "".join(ALL)),
    "last key": ({}, f"dict(acc, **{{'k' ~ iteration: {PIECE}}})", KEYED),
    "first key": ({}, f"dict({{'k' ~ iteration: {PIECE}}}, **acc)", dict(reversed(KEYED.items()))),
    "in a mapping": (
        {"n": 0, "in": {"list": [], "text": ""}},
        f"{{'n': iteration, 'in': {{'list': acc.in.list + [{PIECE}], 'text': acc.in.text ~ 'x' * 99}}}}",
        {"n": PASSES, "in": {"list": ALL, "text": "x" * 99 * PASSES}},
    ),
    "in a list": ([0, ""], f"[iteration, acc[1] ~ {PIECE}]", [PASSES, "".join(ALL)]),
    "window": ([], f"(acc + [{PIECE}])[-50:]", ALL[-50:]),
    "window from the front": ([], f"([{PIECE}] + acc)[:50]", ALL[::-1][:50]),
    "from a knob": (["k" * 30_000], f"acc + [{PIECE}]", ["k" * 30_000, *ALL]),
    "unchanged": ("k" * 50_000, "acc", "k" * 50_000),
}


@pytest.mark.parametrize(("start", "expression", "end"), GROWTH.values(), ids=GROWTH)
def test_each_way_to_grow(project, start, expression, end):
    write_flow(project, start, loop(assign(acc=expression)))
    assert repr(project.run().json["outputs"]["acc"]) == repr(end)
    assert repr(saage.get_run("r").shared["acc"]) == repr(end)
    assert ledger(project).stat().st_size < 400_000  # kept whole, each is over 3 MB
    for format_ in ("text", "json", "html"):
        assert len(project.saage("report", "r", "--format", format_, code=0).stdout) < 500_000


ADD = assign(acc=f"acc ~ {PIECE}")
CARRY = [assign("piece", piece=PIECE), assign(acc="acc ~ piece")]
NESTING = {
    "sequence": {"id": "s", "type": "sequence", "body": ADD},
    "parallel": {"id": "p", "type": "parallel", "body": [ADD, assign("other", b="acc ~ 'b'")]},
    "inner loop": [CARRY[0], loop(CARRY[1], 1, "inner")],
    "retry_loop": [
        CARRY[0],
        {"id": "r", "type": "retry_loop", "action": CARRY[1], "check": assign("ok", ok="true")},
    ],
    "sometimes": [ADD, assign("copy", old="acc") | {"when": "iteration % 3 == 0"}],
    "private stores": [
        ADD,
        {"id": "e", "type": "for_each", "over": [1, 2], "body": assign("own", acc="acc ~ item")},
    ],
    "sub-flow": [
        {
            "id": "s",
            "type": "sequence",
            "body": {
                "id": "sub",
                "type": "flow",
                "flow": "sub.yaml",
                "with": {"log": "{{ acc }}", "piece": f"{{{{ {PIECE} }}}}"},
            },
        },
        assign(acc="results.s.log"),
    ],
}


@pytest.mark.parametrize("body", NESTING.values(), ids=NESTING)
def test_each_place_to_grow_in(project, body):
    sub = {"shared": {"log": "", "piece": ""}, "workflow": [assign(log="log ~ piece")]}
    project.write("sub.yaml", json.dumps(sub | {"outputs": {"log": "log"}}))
    write_flow(project, "", loop(body))
    assert project.run().json["outputs"] == {"acc": "".join(ALL)}
    assert ledger(project).stat().st_size < 800_000


def test_items_that_grow_their_own_at_once(project):
    body = [loop(assign(acc=f"acc ~ item ~ {PIECE}"), 40), assign("keep", size="acc | length")]
    each = {"id": "e", "type": "for_each", "over": "range(12)", "max_concurrency": 12, "body": body}
    write_flow(project, "", each)
    ends = []
    saage.run_flow("flow.yaml", run_id="r", on_event=ends.append)
    ends = {
        r.path: r.writes["acc"]
        for r in ends
        if getattr(r, "id", "") == "loop" and isinstance(r, StepFinished)
    }
    assert ends == {f"e[{i}]/loop": "".join(f"{i}{p}" for p in pieces(40)) for i in range(12)}
    assert ledger(project).stat().st_size < 1_000_000


def test_a_climb_that_keeps_notes(project):
    propose = [assign(acc="acc ~ 'x' * 9000"), {"id": "p", "type": "command", "run": "echo >> f"}]
    evaluate = {
        "id": "e",
        "type": "command",
        "run": "touch f; cat f | wc -l",
        "set": {"score": r"\d+"},
    }
    climb = {"id": "c", "type": "hill_climb", "metric": "score", "repeats": 2, "max_iterations": 6}
    write_flow(project, "", climb | {"propose": propose, "evaluate": evaluate})
    assert project.run().json["outputs"] == {"acc": "x" * 54_000}
    sizes = [len(json.dumps(line)) for line in project.ledger() if "c[6]" in line.get("path", "")]
    assert max(sizes) < 12_000


def test_a_resume_in_each_pass_adds_no_copy(project):
    write_flow(project, "k" * 20_000, loop([ADD, {"id": "g", "type": "gate", "prompt": "?"}], 10))
    result = saage.run_flow("flow.yaml", run_id="r")
    while result.status == "waiting":
        result = saage.answer_gate("r", True)
    assert result.outputs == {"acc": "k" * 20_000 + "".join(pieces(10))}
    written = [line for line in project.ledger() if line["t"] == "finished" and line.get("path")]
    assert len(json.dumps(written)) < 20_000


@slow
def test_memory_grows_with_what_is_added(project):
    write_flow(project, "", loop(ADD, 1200))  # past the depth of Python's stack, too
    tracemalloc.start()
    try:
        project.run()
        assert project.resume("--from", "add").json["outputs"] == {"acc": "".join(pieces(1200))}
        project.saage("report", "r", code=0)
        project.saage("logs", "r", code=0)
        assert tracemalloc.get_traced_memory()[1] < 60_000_000  # all the values make 720 MB
    finally:
        tracemalloc.stop()


def test_the_report_tells_what_was_added_and_to_what(project):
    write_flow(project, ["k" * 3000], loop(assign(acc="acc + [iteration]"), 2))
    project.run()
    steps = project.saage("report", "r", "--format", "json").json["steps"]
    assert [step["writes"] for step in steps[1:]] == [
        {"acc": ["[... from the knob acc ...]", 1]},
        {"acc": ["[... from acc of loop[1]/add ...]", 2]},
    ]


@pytest.mark.parametrize("first", [1, 7, len(SECRET) - 1])
def test_a_secret_across_a_joint_is_masked(project, monkeypatch, first):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    head, tail = SECRET[:first], SECRET[first:]
    steps = (assign("a", acc=f"'{tail}' ~ acc ~ '{head}'"), assign("b", acc=f"acc ~ '{tail}'"))
    write_flow(
        project, "." * 3000, *steps, assign("c", acc=f"'{head}' ~ acc"), secrets=["MY_TOKEN"]
    )
    mask = "[masked:MY_TOKEN]"
    assert project.run().json["outputs"] == {"acc": mask + "." * 3000 + mask}


def test_a_secret_that_a_resume_brings_is_masked_in_what_is_kept(project, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "another-value")
    steps = (assign("a", acc=f"acc ~ '{SECRET}' ~ acc"), {"id": "g", "type": "gate", "prompt": "?"})
    write_flow(project, "." * 3000, *steps, assign(acc="acc ~ '!'"), secrets=["MY_TOKEN"])
    project.run(code=3)
    monkeypatch.setenv("MY_TOKEN", SECRET)
    assert SECRET not in project.saage("approve", "r", "--json", code=0).json["shared"]["acc"]


def test_paths_may_be_rewritten_as_when_a_run_moves(project):
    grow = assign(
        acc="'/old/box ' ~ acc ~ ' /old/box' * 100",
        seen="dict(seen | default({}), **{'/old/box' ~ iteration: acc[:900]})",
    )
    write_flow(project, "", loop(grow, 10))
    before = project.run().shared
    ledger(project).write_text(ledger(project).read_text().replace("/old/box", "/a/longer/place"))
    after = saage.get_run("r").shared
    for name in ("acc", "seen"):
        assert repr(after[name]) == repr(before[name]).replace("/old/box", "/a/longer/place")
    assert project.resume("--from", "add").shared["acc"].count("/a/longer/place") == 9 * 101


def test_a_change_to_nothing_is_damage(project):
    write_flow(project, "k" * 3000, ADD | {"values": {"acc": "acc ~ 'x'"}})
    project.run()
    ledger(project).write_text(ledger(project).read_text().replace('"of":[2,', '"of":[1,'))
    assert "ledger.jsonl:5: the ledger is damaged" in project.saage("report", "r", code=2).stderr


LOOKALIKES = (1, 1.0, True, "1", 3.1, Spelled("3.10"), 0.0, -0.0, math.nan, None, [], {}, "")
TEXTS = (SECRET, SECRET[:5], SECRET[5:], 'é\n"', "\ud800", "-" * 700, "=" * 2100)
KEYS = ("a", "b", "is", "$number", "drop", 1, True, None, *map(str, range(20)))


def any_value(rng, depth=0):
    kind = rng.randrange(4 if depth < 2 else 2)
    if kind < 2:
        return rng.choice(TEXTS if kind else LOOKALIKES)
    items = [any_value(rng, depth + 1) for _ in range(rng.randrange(8))]
    return items if kind == 2 else {rng.choice(KEYS): item for item in items}


def changed(rng, value):
    if isinstance(value, str):
        return rng.choice(("", *TEXTS)) + value + rng.choice(("", *TEXTS))
    if not isinstance(value, (list, dict)):
        return any_value(rng)
    pairs = list(value.items() if isinstance(value, dict) else enumerate(value))
    at = rng.choice((0, len(pairs), rng.randint(0, len(pairs))))
    match rng.randrange(7):
        case 0:
            del pairs[at : at + 1]
        case 1:
            pairs[at : at + 2] = pairs[at : at + 2][::-1]
        case 2 | 3:
            pairs[at : at + 1] = [(key, changed(rng, item)) for key, item in pairs[at : at + 1]]
        case _:
            pairs.insert(at, (rng.choice(KEYS), any_value(rng)))
    return dict(pairs) if isinstance(value, dict) else [item for _, item in pairs]


def test_edits_give_what_the_whole_value_would():
    codec, differ = Codec(Path(), Masker({"S": SECRET})), value_diffs.Differ(Masker({"S": SECRET}))

    def recorded(value):
        return codec.decode(codec.encode(StepFinished(result=value))).result

    found = 0
    for seed in range(150):
        rng = random.Random(seed)
        first = old = recorded(rng.choice(("." * 5000, ["." * 5000], {"a": ["." * 5000]})))
        chain = []
        for _ in range(25):
            new = changed(rng, old)
            edit, old = differ.edit(old, new), recorded(new)
            first, chain = (old, []) if edit is None else (first, [*chain, recorded(edit)])
            assert repr(value_diffs.edited(first, chain)) == repr(old), seed
            found += edit is not None
    assert found > 2000


def test_a_new_key_with_a_secret_is_left_to_the_whole_value():
    """The ledger masks the keys of a mapping that JSON cannot hold; its edit may be plain JSON."""
    old = {1: "." * 5000}
    assert value_diffs.Differ(Masker({})).edit(old, old | {SECRET: 0}) == {"after": {SECRET: 0}}
    assert value_diffs.Differ(Masker({"S": SECRET})).edit(old, old | {SECRET: 0}) is None


EXPRESSIONS = (
    {"text": "text ~ iteration * 7 ~ 'hunter2'"},
    {"text": "'-hunter3' ~ text ~ '-hunter3'"},
    {"text": "text[5:]"},
    {"items": "items + [text[-30:], 1.0, version]"},
    {"items": "([true] + items)[:40]"},
    {"items": "items[:-1] + [1]"},
    {"map": "dict(map, **{'k' ~ items | length: version, 'log': map.log + [text[:9]]})"},
    {"map": "dict(map.items() | reverse)"},
    {"copy": "text", "text": "text"},
    {"copy": "results.sub.text | default(items)"},
)


def any_body(rng, ids, depth=0):
    steps = []
    for _ in range(rng.randint(1, 3)):
        head = {"id": f"s{next(ids)}"}
        kind = rng.choice(("assign", "assign", "sequence", "counting_loop", "for_each", "parallel"))
        if kind == "assign" or depth == 2:
            steps.append(assign(head["id"], **rng.choice(EXPRESSIONS)))
            continue
        body = any_body(rng, ids, depth + 1)
        if kind == "parallel":
            body = [{"id": f"s{next(ids)}", "type": "sequence", "body": body}]
        keys = {"counting_loop": {"max_iterations": 2}, "for_each": {"over": [1, 2]}}
        steps.append(head | {"type": kind, "body": body} | keys.get(kind, {}))
    return steps


@slow
@pytest.mark.parametrize("seed", range(12))
def test_random_flows_end_as_if_values_were_kept_whole(project, monkeypatch, seed):
    """Through kills, which leave a ledger cut at some byte, a failure, and rewinds."""
    rng = random.Random(seed)
    monkeypatch.setenv("MY_TOKEN", SECRET)
    sub = {"id": "sub", "type": "flow", "flow": "sub.yaml", "with": {"text": "{{ text }}"}}
    project.write(
        "sub.yaml",
        json.dumps(
            {
                "shared": {"text": ""},
                "workflow": [assign(text="text ~ '+'")],
                "outputs": {"text": "text"},
            }
        ),
    )
    check = {"id": "check", "type": "command", "run": "test -e mended", "when": "iteration == 3"}
    body = [*any_body(rng, iter(range(999))), sub, check]
    large = "." * 2500
    shared = {"text": large, "items": [large], "map": {"log": [large]}, "version": 3.125}
    flow = {"secrets": ["MY_TOKEN"], "shared": shared, "workflow": [loop(body, 4)]}
    project.write("flow.yaml", json.dumps(flow).replace("3.125", "3.10"))
    project.write("mended", "")

    def note(record):
        if isinstance(record, StepFinished) and record.id != "check" and record.status == "ok":
            heard.append((record.path, repr((record.writes, record.result))))

    def end(result):
        return repr({k: v for k, v in result.shared.items() if k != "step_metrics"})

    heard = []
    with monkeypatch.context() as patch:
        patch.setattr(value_diffs, "_LARGE", math.inf)
        expected = end(saage.run_flow("flow.yaml", run_id="r", on_event=note))
    whole, heard = dict(heard), []
    assert b'"changes"' not in ledger(project).read_bytes()
    shutil.rmtree(project.run_folder())
    (project.folder / "mended").unlink()

    assert saage.run_flow("flow.yaml", run_id="r", on_event=note).status == "failed"
    project.write("mended", "")
    assert end(saage.resume_run("r", on_event=note)) == expected
    for _ in range(4):
        start = ledger(project).stat().st_size
        path = rng.choice([path for path in whole if path])
        rewound = saage.resume_run("r", from_step=path, force=rng.random() < 0.5, on_event=note)
        assert end(rewound) == expected
        lines = ledger(project).read_bytes()
        ledger(project).write_bytes(lines[: rng.randrange(start, len(lines))])
        assert end(saage.resume_run("r", on_event=note)) == end(saage.get_run("r")) == expected
    assert set(heard) == set(whole.items())
    assert b'"of"' in ledger(project).read_bytes()
    assert SECRET not in ledger(project).read_text() + expected
