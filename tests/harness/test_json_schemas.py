"""A step's schema: the files that it refers to, and its patterns."""

import json
import shlex

import pytest
from support.steps import agent, save, sh


def printing(value, schema, id_="a", **keys):
    return sh(id_, f"printf %s {shlex.quote(json.dumps(value))}", schema=schema, **keys)


@pytest.mark.parametrize("schema", ["schemas/main.json", {"$ref": "schemas/main.json"}])
def test_a_schema_is_joined_with_the_files_that_it_refers_to(project, model, schema):
    main = {
        "$id": "https://example.com/main.json",
        "$defs": {"name": {"type": "string"}},
        "properties": {"$ref": {"const": {"$ref": "x"}}, "tree": {"$ref": "parts/t.yaml#/$defs/t"}},
    }
    project.write("schemas/main.json", json.dumps(main))
    project.write(
        "schemas/parts/t.yaml",
        """
        $defs:
          t: {properties: {name: {$ref: ../main.json#/$defs/name}, kids: {items: {$ref: '#/$defs/t'}}}}
          unused: {title: Left out}
        """,
    )
    model.queue(*(json.dumps({"tree": {"kids": [{"name": name}]}}) for name in (1, "a")))
    save(project, agent(schema=schema), sh("stop", "false")).run(code=1)
    asked, again = model.requests[1].prompts
    assert '"kids"' in asked and "t.yaml" not in asked and "Left out" not in asked
    assert "$.tree.kids[0].name: 1 is not of type 'string'" in again
    project.write("schemas/parts/t.yaml", "$defs: {t: {}}")
    assert "t.yaml" in project.resume(code=2).stderr


@pytest.mark.parametrize(
    ("ref", "said"),
    [
        ("gone.json", "cannot read"),
        ("b.json#/gone", "points at nothing"),
        ("b.json", "'strng'"),
        ("https://example.invalid/b.json", "URLs are not fetched"),
    ],
)
def test_a_reference_that_will_not_do_is_refused(project, ref, said):
    project.write("b.json", '{"items": {"type": "strng"}}')
    assert said in save(project, printing(1, {"$ref": ref})).run(code=2).stderr


def keyed(pattern, **more):
    return {"patternProperties": {pattern: {"type": "integer"}}, **more}


DRAFT_7 = "http://json-schema.org/draft-07/schema#"
PATTERNS = [  # a schema, what fits it, and what does not
    ({"pattern": r"^\p{L}+$"}, "Zoë", "Zo3"),
    ({"pattern": r"^(?<x>a|b)\k<x>$"}, "aa", "ab"),
    ({"pattern": r"^\d+$"}, "42", "\N{ARABIC-INDIC DIGIT FOUR}"),
    ({"pattern": "^a$"}, "a", "a\n"),
    ({"pattern": r"^[\w-.]+\@$"}, "a-b.c@", "a b@"),
    ({"pattern": r"(?i)\A(?P<x>yes)\Z"}, "YES", "no"),
    ({"$schema": DRAFT_7, "pattern": r"\p{Lu}", "items": {"$ref": "#"}}, ["É"], ["é"]),
    (keyed(r"^\p{Lu}"), {"É": 1, "é": ""}, {"É": ""}),
    (keyed(r"^\p{Lu}", additionalProperties=False), {"É": 1}, {"é": 1}),
    ({"allOf": [keyed(r"^\p{Lu}")], "unevaluatedProperties": False}, {"É": 1}, {"é": 1}),
]


@pytest.mark.parametrize(("schema", "good", "bad"), PATTERNS)
def test_patterns_are_read_as_json_schema_defines_them(project, schema, good, bad):
    error = save(project, printing(good, schema), printing(bad, schema, "b")).run(code=1).error
    assert (error["kind"], error["step"], "(?!)" in error["message"]) == ("schema", "b", False)
