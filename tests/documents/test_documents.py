import math
from typing import Any

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from saage.config import Config, ProviderSpec, Retry
from saage.documents import load
from saage.errors import InvalidFile, UsageError


@pytest.fixture
def read(tmp_path):
    def read(content, type_=dict[str, Any]):
        path = tmp_path / "file.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path, type_)

    return read


def problems(read, *arguments):
    with pytest.raises(InvalidFile) as caught:
        read(*arguments)
    return [(problem.line, problem.message) for problem in caught.value.problems]


@pytest.mark.parametrize(
    ("written", "value"),
    [
        *[(text, text) for text in ("12:30", "007", "2024-01-02", "1.2.3", "y", "=", "0b2", "1_")],
        ("1e-3", 0.001),
        (".5", 0.5),
        ("-7", -7),
        ("1_000", 1000),
        ("0x1F", 31),
        ("-.inf", -math.inf),
        ("yes", True),
        ("Off", False),
        ("~", None),
        ("", None),
        ("'7'", "7"),
        ("''", ""),
        ("!!str 7", "7"),
        ("{on: 1, 2: b, null: c}", {"on": 1, "2": "b", "null": "c"}),
    ],
)
def test_scalars(read, written, value):
    found = read(f"x: {written}")["x"]
    assert found == value
    assert isinstance(found, type(value))


def test_numbers_keep_their_spelling(read):
    values = read("version: 3.10\nbad: nan")
    assert (values["version"], str(values["version"])) == (3.1, "3.10")
    assert math.isnan(values["bad"])


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n"])
def test_an_empty_file_is_an_empty_mapping(read, text):
    assert read(text, Config) == Config()


def test_unambiguous_values_are_accepted(read):
    config = read(
        "provider: {model: 4.10, retry: {max_attempts: '3'}, max_tokens: 1e3}\n"
        "command_policy: {deny: rm, allow: , use_defaults: 'false'}\n"
        "mcp_servers:\n",
        Config,
    )
    assert config.provider == ProviderSpec(model="4.10", retry=Retry(3), max_tokens=1000)
    policy = config.command_policy
    assert (policy.deny, policy.allow, policy.use_defaults) == (("rm",), (), False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(read, encoding, newline):
    text = "a: café\nb: |\n  one\n  two\n".replace("\n", newline)
    assert read(text.encode(encoding)) == {"a": "café", "b": "one\ntwo\n"}


def test_anchors_and_merge_keys(read):
    text = "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}\nd: *a\n"
    assert read(text) == yaml.safe_load(text)


def test_a_merge_key_in_quotes_is_text(read):
    text = "a: {'<<': {x: 1}}\nb: {\"<<\": left, <<: {y: 2}}\n"
    assert read(text) == {"a": {"<<": {"x": 1}}, "b": {"<<": "left", "y": 2}}


def test_every_problem_is_reported_at_its_line(read):
    text = (
        "provider:\n  type: opnai\n  max_tokens: many\n  price: {input: 1}\n"
        "sandbx: {}\nsandbox: []\nsandbox: {}\n"
    )
    found = problems(read, text, Config)
    assert [line for line, _ in found] == [2, 3, 4, 5, 6, 7]
    expected = [
        "mean 'openai'",
        "whole number",
        "key 'output'",
        "mean 'sandbox'",
        "list",
        "duplicate",
    ]
    for (_, message), part in zip(found, expected, strict=True):
        assert part in message


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("a:\n\tb: 1", 2, "tab"),
        ("a:\n  b: 1\n\tc: 1", 3, "tab"),
        ("a: 1\nb: {{ x }}", 2, "quotes"),
        ("a: 1\nb: {{ x }} train.py", 2, "quotes"),
        ("a: 1\nb: {run: echo {{ x }}}", 2, "quotes"),
        ("a: echo ACTION: pass", 1, "needs quotes"),
        ('a: "\\d+"', 1, "single quotes"),
        ("a: ! grep -q x file", 1, "tag"),
        ("a: !!python/name:os.getcwd ''", 1, "tag"),
        ("a: [*.html]", 1, "needs quotes"),
        ("a: 'open\nb: 1\nc: 2\n", 1, "end of stream"),
        ("a: [ -f x ] && ls", 1, "quotes"),
        ("a: 1\nb:\xa0x\nc: 2", 2, "no-break space"),
        ("```yaml\na: 1\n```", 1, "Markdown fence"),
        ("a: &a [*a]", 1, "anchor"),
        ("a: 1\n---\nb: 2", 3, "second YAML document"),
        ("a: 1\nb: \x07", 2, "control characters"),
        ("a: '{{ x }}'\nb: {{ \x1b", 2, "remove it"),
        ("a: {<<: 1}", 1, "merges a mapping"),
        ("- a", 1, "must be a mapping"),
        (b"a: 1\nb: caf\xe9", 2, "UTF-8"),
    ],
)
def test_bad_yaml_names_its_cause(read, text, line, cause):
    [(found_line, message)] = problems(read, text)
    assert found_line == line
    assert cause in message


def laughs():
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    return "\n".join(["a0: &a0 []", *levels])


def alias_chain():
    return "\n".join(["a0: &a0 []", *(f"a{n}: &a{n} [*a{n - 1}]" for n in range(1, 2000))])


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: "a: " + "x" * 11_000_000, "10 MB"),
        (laughs, "aliases"),
        (lambda: "a: " + "[" * 1_000_000, "limit of 64"),
        (lambda: "a: " + "[" * 65 + "]" * 65, "limit of 64"),
        (alias_chain, "limit of 64"),
    ],
)
def test_limits_are_refused_by_name(read, make, limit):
    [(_, message)] = problems(read, make())
    assert limit in message


def test_a_missing_file_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match=r"cannot read .*gone\.yaml"):
        load(tmp_path / "gone.yaml", Config)


WORDS = st.text("abc é:#'\"\n{}-", max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=10,
)


@given(VALUES)
def test_reads_what_pyyaml_writes(read, value):
    assert read(yaml.safe_dump({"x": value})) == {"x": value}
