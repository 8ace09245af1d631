import json
import math
import subprocess
import sys
from collections.abc import Mapping

import pytest
from hypothesis import given
from hypothesis import strategies as st

from saage.errors import Halt, StepError
from saage.spec.templates import (
    TemplateProblem,
    evaluate,
    expression_names,
    holds,
    mentioned_names,
    render,
    render_command,
    render_value,
    step_ids_read,
    template_names,
)
from saage.values import Spelled


class Table(Mapping):
    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Store(Table):
    def __iter__(self):
        pytest.fail("the store was iterated")

    __len__ = __iter__


@pytest.fixture
def names():
    return Store(
        n=3,
        max=9,
        text="a\r\n\nb c\n",
        version=Spelled("3.10"),
        xs=[1, Spelled("2.50"), "é<"],
        rows=[{"k": 1}, {"k": 2}, {}],
        d={"items": 5, "_id": 1},
        nothing=None,
        results=Table(build=Table(exit=0, stdout="ok\n"), values="v"),
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("plain {a} }} ${#x} {# kept #}\n\n", "plain {a} }} ${#x} {# kept #}\n\n"),
        ("{{ n + 1 }} ${#x} {# kept #}\n\n", "4 ${#x} {# kept #}\n\n"),
        ("{% raw %}{{ n }}{% endraw %}", "{{ n }}"),
        ("{{ version }} {{ 'v' ~ version }} {{ version | string }}", "3.10 v3.10 3.10"),
        ("{{ xs }}", '[1, 2.50, "é<"]'),
        ("{{ xs | tojson }} {{ '' ~ xs }}", '[1, 2.50, "é<"] [1, 2.50, "é<"]'),
        ("{{ results.build }}", '{"exit": 0, "stdout": "ok\\n"}'),
        ("{{ rows[:1] | tojson(indent=1) }}", '[\n {\n  "k": 1\n }\n]'),
        ("{{ [('nan' | float), 1e-5] }}", '["nan", 1e-05]'),
        ("{{ d.items }} {{ d._id + 0 }} {{ results['values'] }}", "5 1 v"),
        ("{% for k, v in d.items() %}{{ loop.index }}{{ k }}{% endfor %}", "1items2_id"),
        ("{{ text | lines }} {{ text | split }}", '["a", "b c"] ["a", "b", "c"]'),
        ("{{ ('{\"a\": 1.10}' | fromjson).a }}", "1.10"),
        ("{{ rows | selectattr('k') | join(', ') }}", '{"k": 1}, {"k": 2}'),
        ("{{ rows | map(attribute='k') | select('defined') | length }}", "2"),
        ("{{ nope.a | upper | default(n) }} {{ nope.split() | d(1) }}", "3 1"),
        ("{% if nope is defined %}{{ nope }}{% endif %}{{ 'a' if nothing }}", ""),
        ("{% set s = namespace(n=0) %}{% set s.n = s.n + n %}{{ s.n }}", "3"),
        (
            "{{ n > 1 }} {{ nothing }} {{ true | tojson }} {{ text | raw | length }}",
            "True None true 8",
        ),
        ("{{ '%.1f' | format(n) }} {{ '{:>3}'.format(n) }}", "3.0   3"),
    ],
)
def test_rendering(text, expected, names):
    result = render(text, names, pytest.fail)
    assert (result, type(result)) == (expected, str)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("{{ nope }}{{ nope }}", "nope"),
        ("{{ results.nope.stdout }}", "results.nope.stdout"),
        ("{{ results.items }}", "results.items"),
        ("{{ nothing.a }}", "nothing.a"),
        ("{{ xs[7] }}", "xs[7]"),
        ("{{ nope | round(2) }}{{ nope + 1 }}{{ -nope }}{{ nope.strip() }}{{ nope[:2] }}", "nope"),
        ("{% if nope > 1 %}a{% endif %}{% for a in nope %}a{% endfor %}", "nope"),
        ("{{ rows[2:] | map(attribute='k') | join }}", "k"),
        ("{{ len }}", "len"),
    ],
)
def test_undefined_renders_empty_and_warns(text, name, names):
    warnings = []
    assert render(text, names, warnings.append) == ""
    assert f"'{name}'" in warnings[0]


def test_a_value_that_is_one_expression_keeps_its_type(names):
    value = {"a": ["{{ n }}", "{{ n + 1 }}\n", "{{ n }}{{ n }}", "{{ xs[:1] }}", 5, None, "n"]}
    assert render_value(value, names, pytest.fail) == {"a": [3, 4, "33", [1], 5, None, "n"]}
    assert render_value("{{ nope | default(12) }}", names, pytest.fail) == 12
    assert render_value(" {{ 'a' }}\n", names, pytest.fail) == " a\n"
    assert render_value("{{ '1' }}", names, pytest.fail) == "1"
    assert str(render_value("{{ version }}", names, pytest.fail)) == "3.10"
    warnings = []
    assert render_value("{{ nope }}", names, warnings.append) == ""
    assert len(warnings) == 1


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("n", 3),
        (" {{ n }}\n", 3),
        ("{{ n * 2 }}", 6),
        ("n +\n 1", 4),
        ("max(max, len(xs)) + abs(-1) + min([1, 2])", 11),
        ("range(n)", [0, 1, 2]),
        ("d.keys()", ["items", "_id"]),
        ("{'a': {'b': (range(1), 1)}}", {"a": {"b": [[0], 1]}}),
        ("results.build.items()", [["exit", 0], ["stdout", "ok\n"]]),
        ("xs[:2] | map('int') | reverse", [2, 1]),
        ("'<' | e", "&lt;"),
        ("n | raw", "3"),
    ],
)
def test_expressions(expression, expected, names):
    value = evaluate(expression, names)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("[[1, [2]], [], 'ab', {'k': 3}] | flatten", [1, [2], "ab", {"k": 3}]),
        ("[1, 2] | zip(['a', 'b'], range(2))", [[1, "a", 0], [2, "b", 1]]),
        ("dict(['a', 'b'] | zip([1, 2]))", {"a": 1, "b": 2}),
        ("[1, 2] | zip([3, 4]) | flatten", [1, 3, 2, 4]),
        ("10 ** 3999", 10**3999),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_lists_and_large_numbers(expression, expected):
    assert evaluate(expression, {}) == expected


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("[1, 2] | zip([1])", "lists of one length"),
        ("[{}] | map(attribute='found') | flatten", "'found' is undefined"),
        ("10 ** 4400", "4,000 digits"),
        ("[3 ** 13000]", "4,000 digits"),
        ("('f' * 5000) | int(base=16)", "4,000 digits"),
    ],
)
def test_what_the_store_cannot_take_fails_the_step(expression, message):
    with pytest.raises(StepError, match=message):
        evaluate(expression, {})


def test_a_mapping_is_left_as_it_is(names):
    assert evaluate("[results.build]", names)[0] is names["results"]["build"]


@pytest.mark.parametrize(
    "expression",
    ["nope", "[1, {'a': nope}]", "results.nope", "rows | map(attribute='k')", "text.upper"],
)
def test_an_expression_refuses_an_undefined_name(expression, names):
    with pytest.raises(StepError, match="is undefined") as caught:
        evaluate(expression, names)
    assert caught.value.kind == "expression"


@pytest.mark.parametrize(
    "condition",
    [
        "nope",
        "not nope",
        "nope != 1",
        "nope is none",
        "nope is not string",
        "1 not in nope",
        "nope or true",
        "len(nope) == 0",
        "nope | length == 0",
        "results.test.exit != 0",
        "not results.items",
        "results.keys",
        "([] | first) != 1",
        "rows | map(attribute='k') | max > 0",
        "n | default(nope) | default(1) and nope",
    ],
)
def test_a_condition_that_reads_what_is_not_set_is_false(condition, names):
    warnings = []
    assert holds(condition, names, warnings.append) is False
    assert len(warnings) == 1


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("true", True),
        ("false", False),
        ("{{ n > 2 }}", True),
        ("n == 3 or nope", True),
        ("n if n else nope", True),
        ("nope is defined and nope > 1", False),
        ("results.test.exit is not defined", True),
        ("not nope | default(false)", True),
        ("n | default(nope) == 3", True),
        ("xs | select('none')", False),
        ("version > 3 and 'build' in results", True),
    ],
)
def test_conditions(condition, expected, names):
    assert holds(condition, names, pytest.fail) is expected


@pytest.mark.parametrize(
    "expression",
    [
        "n / 0",
        "text > 1",
        "n +",
        "text | fromjson",
        "text.nope()",
        "namespace()",
        "text.__class__",
        "d.__class__",
        "'{0.__class__}'.format(n)",
        "xs.append(1)",
        "xs.clear()",
        "d.pop('items')",
        "'x' * 10**10",
        "10**10 * [1]",
        "['x' * 10**6] * 10**6",
        "9**(9**9)",
        "9**9**9**9**9",
        "range(10**10)",
        "'x'.ljust(10**10)",
        "'x' | center(10**10)",
        "'%9999999999s' % 'x'",
        "'{:>9999999999}'.format('x')",
    ],
)
def test_an_error_quotes_its_source(expression, names):
    for attempt in (
        lambda: evaluate(expression, names),
        lambda: holds(expression, names, pytest.fail),
        lambda: render("{{ " + expression + " }}", names, pytest.fail),
        lambda: render_command("echo {{ " + expression + " }}", names, pytest.fail),
    ):
        with pytest.raises(StepError) as caught:
            attempt()
        assert caught.value.kind == "expression"
        assert expression in str(caught.value)


def test_a_template_cannot_change_the_store(names):
    render("{{ xs | indent }}{% set n = 4 %}", names, pytest.fail)
    for text in ("{% set d.a = 1 %}", "{% set d.a %}1{% endset %}", "{{ d.update(a=1) }}"):
        with pytest.raises(StepError):
            render(text, names, pytest.fail)
    assert (names["n"], len(names["xs"]), len(names["d"])) == (3, 3, 2)


def test_a_stream_is_loaded_only_if_read_and_a_halt_gets_through():
    class Result(Table):
        def __getitem__(self, key):
            if key == "stdout":
                raise Halt("storage", "disk")
            return 0

    names = Store(r=Result(exit=0, stdout=""))
    assert holds("r.exit == 0", names, pytest.fail)
    with pytest.raises(Halt):
        render("{{ r.stdout | trim }}", names, pytest.fail)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
).filter(lambda value: "Infinity" not in json.dumps(value))


@given(JSON, st.none() | st.integers(0, 4))
def test_tojson_agrees_with_the_standard_library(value, indent):
    text = render("{{ v | tojson(i) }}", {"v": value, "i": indent}, pytest.fail)
    assert text == json.dumps(value, indent=indent, ensure_ascii=False)


def test_a_spelling_that_json_lacks_is_written_as_json():
    values = [Spelled(".5"), Spelled("+1"), Spelled("1E3"), -math.inf]
    assert render("{{ v }}", {"v": values}, pytest.fail) == '[0.5, 1.0, 1E3, "-inf"]'


SPECIAL_NAMES = [
    *("self", "super", "loop", "caller", "varargs", "kwargs", "context", "environment", "missing"),
    *("range", "dict", "namespace", "len", "lipsum", "cycler", "joiner", "undefined", "if", "in"),
]


@pytest.mark.parametrize("name", SPECIAL_NAMES)
def test_a_name_that_jinja_treats_specially_is_read_from_the_store(name):
    def rendered(text, value="me"):
        return render(text.replace("NAME", name), {name: value}, pytest.fail)

    assert rendered("{{ NAME }} {{ NAME | upper }} {{ NAME is defined }}") == "me ME True"
    assert rendered("{{ NAME.a }} {{ NAME['a'] + 1 }}", {"a": 1}) == "1 2"
    assert rendered("{% for c in NAME %}{{ c }}.{% endfor %}{{ NAME }}") == "m.e.me"
    assert rendered("{% set NAME = NAME * 2 %}{% set x %}{{ NAME }}{% endset %}{{ x }}") == "meme"
    assert evaluate(f"{name} ~ '!'", {name: "me"}) == "me!"
    assert render_command(f"echo {{{{ {name} | upper }}}}", {name: "me"}, print).shown == "echo ME"
    assert template_names(f"{{{{ {name} | upper }}}}") == {name}


@pytest.mark.parametrize("name", SPECIAL_NAMES)
def test_a_name_that_jinja_treats_specially_can_be_unset(name):
    warnings = []
    assert render(f"{{{{ {name} | upper }}}}", {}, warnings.append) == ""
    assert warnings == [f"'{name}' is undefined, so it renders as \"\""]
    assert evaluate(f"{name} | default(1)", {}) == 1


def test_loops_and_macros_have_their_own_names_only_inside():
    names = {"self": "s", "loop": "l", "varargs": "v"}
    text = "{% for c in 'ab' %}{{ loop.index }}{{ self }}{{ varargs }}{% endfor %} {{ loop }}"
    assert render(text, names, pytest.fail) == "1sv2sv l"
    text = "{% macro m() %}{{ varargs }}{{ self }}{{ loop }}{% endmacro %}{{ m(1) }} {{ varargs }}"
    assert render(text, names, pytest.fail) == "[1]sl v"


def test_a_flow_with_no_template_does_not_import_jinja(tmp_path):
    (tmp_path / "flow.yaml").write_text("""
shared: {n: 1}
workflow:
  - id: twice
    type: counting_loop
    max_iterations: 2
    body: [{id: say, type: command, run: 'echo "${A}" | cat', env: {A: b}, set: {said: .+}}]
""")
    argv = [sys.executable, "-X", "importtime", "-m", "saage", "run", "."]
    imports = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "saage.spec.templates" in imports
    assert "jinja2" not in imports


@pytest.mark.parametrize(
    ("text", "required", "guarded"),
    [
        ("plain", "", ""),
        ("{{ a.b }} {{ c }} {{ true }}", "a c", ""),
        ("{{ a.b | trim | default(c) }} {{ d[e] | d(1) }}", "c e", "a d"),
        ("{{ a | default(1) }} {{ a }}", "a", ""),
        ("{{ a | default(b) | default(1) }}", "", "a b"),
        ("{% if a is defined %}{{ a }}{% endif %}", "", "a"),
        ("{% for a in b if a %}{{ a }}{{ loop.index }}{% endfor %}", "b", ""),
        ("{% for a in a %}{% set b = 1 %}{% endfor %}{{ b }}", "a b", ""),
        ("{% set a = a + 1 %}{% set b %}{{ c }}{% endset %}{{ b }}", "a c", ""),
        ("{% macro m(a, b=c) %}{{ a }}{{ b }}{{ d }}{% endmacro %}{{ m(1) }}", "c d", ""),
        ("{% with a = b %}{{ a }}{% endwith %}", "b", ""),
        ("{{ max(a, min) }} {% raw %}{{ b }}{% endraw %}", "a min", ""),
    ],
)
def test_names(text, required, guarded):
    assert template_names(text) == set(required.split())
    assert mentioned_names(text) == set(required.split() + guarded.split())


def test_names_of_an_expression():
    assert expression_names("a >= b if not c | default(false) else len(d)") == {"a", "b", "d"}
    assert expression_names("{{ a.b }}") == {"a"}
    assert mentioned_names("{{ {{ a + b }} }}") == {"a", "b"}
    assert mentioned_names("{{ a + }}") == set()


def test_step_ids():
    text = "{{ results.a.exit }} {{ step_metrics['b-1'] }} {{ results.get('c') }} {{ x.results.d }}"
    assert step_ids_read(text + "{{ results.items() }} {{ results[e] }}") == {"a", "b-1", "c"}
    assert step_ids_read("{{ results.a.exit }} {{ results }}") == {"a"}


@pytest.mark.parametrize(
    ("check", "text", "message", "line"),
    [
        (template_names, "a\n\n{{ b + }}", "unexpected", 3),
        (template_names, "a\n{% if b %}{{ b | uper }}{% endif %}", "did you mean 'upper'", 2),
        (template_names, "{{ a is defind }}", "unknown test 'defind'", 1),
        (template_names, "{{ a | map('nope') }}", "unknown filter 'nope'", 1),
        (template_names, "{{ length(a) }}", "unknown function 'length'", 1),
        (template_names, "\n{% include 'a' %}", "include", 2),
        (template_names, "{% for loop in a %}{% endfor %}", "loop", 1),
        (template_names, "docker ps --format '{{.Names}}'", "raw", 1),
        (template_names, "{{ " + "(" * 500 + "1" + ")" * 500 + " }}", "nested", 1),
        (template_names, "{{ 1" + " + 1" * 150 + " }}", "nested", 1),
        (expression_names, "", "empty", 1),
        (expression_names, "a\nb", "unexpected 'b'", 2),
        (expression_names, "a && b", "and", 1),
        (expression_names, "{{ a }} > {{ b }}", "one pair", 1),
        (expression_names, "'{{ a }}' == 'b'", "one pair", 1),
    ],
)
def test_problems(check, text, message, line):
    with pytest.raises(TemplateProblem) as caught:
        check(text)
    assert message in caught.value.message
    assert caught.value.line == line
