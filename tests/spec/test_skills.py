import pytest
from support.flow_files import problems_of, write

from saage.spec.loader import load_flow


def using(**keys):
    return {"workflow": {"id": "a", "type": "agent", "skill": "s", **keys}}


@pytest.fixture
def skill_from(tmp_path):
    def skill_from(text):
        (tmp_path / "s").mkdir(exist_ok=True)
        (tmp_path / "s/SKILL.md").write_bytes(text.encode())
        return load_flow(using(), folder=tmp_path).skills["s"]

    return skill_from


PUBLISHED = """---
name: pdf
description: Fill forms. Use when: the user's file is a PDF,
  or: a scan
argument-hint: [file] [page]
license: |
  One
  ---
  Two
metadata: {version: 1.0}
allowed-tools: Read, Bash(git diff:*)
---

# PDF

---
More.
"""


@pytest.mark.parametrize(
    "text", [PUBLISHED, "\ufeff" + PUBLISHED.replace("\n", "\r\n"), "\n\n" + PUBLISHED]
)
def test_a_published_skill_loads_unchanged(skill_from, tmp_path, text):
    skill = skill_from(text)
    assert (skill.name, skill.folder) == ("pdf", tmp_path / "s")
    assert skill.description == "Fill forms. Use when: the user's file is a PDF, or: a scan"
    assert skill.tools == ("Read", "Bash(git diff:*)")
    assert skill.body == "# PDF\n\n---\nMore."


@pytest.mark.parametrize(
    ("header", "tools"),
    [
        ("", None),
        ("name: x\n", None),
        ("tools:\n", ()),
        ("tools: ''\n", ()),
        ("tools: []\n", ()),
        ("tools: [read_file]\n", ("read_file",)),
        ("allowed_tools: Read Grep\n", ("Read", "Grep")),
    ],
)
def test_omitted_tools_are_the_defaults_and_empty_ones_are_none(skill_from, header, tools):
    assert skill_from(f"---\n{header}---\nBody").tools == tools


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("---\ntools: [read_file]\nBody", 1),
        ("--- \ntools: [read_file]\n--\nBody", 1),
        ("----x\ntools: [read_file]\n---\nBody", 1),
        ("", 1),
        ("+++\ntools = []\n+++\nBody", 1),
        ("---\ntools:read_file\n---\nBody", 2),
        ("---\nname: x\ntools: [read_file\n---\nBody", 3),
        ("---\ndescription: a: b\n  tools: [read_file]\n---\nBody", 3),
        ("---\ndescription: 'open\ntools: [read_file]\n---\nBody", 2),
        ("---\ntools: {read_file: true}\n---\nBody", 2),
        ("---\ntools: []\nallowed-tools: Bash\n---\nBody", 3),
        ("---\ntools:\n  - read_file\n  - read_fil\n---\nBody", 4),
        ("---\nname: x\n---\n\nBody\n{{ 1 + }}", 6),
    ],
)
def test_a_skill_that_cannot_be_read_is_an_error(tmp_path, text, line):
    file = write(tmp_path / "s/skill.md", text)
    [problem] = problems_of(using(), folder=tmp_path)
    assert (problem.file, problem.line) == (str(file), line)


def test_a_misspelled_allow_list_is_an_error(tmp_path):
    write(tmp_path / "s/skill.md", "---\nalowed-tools: Read\n---\nBody")
    assert "did you mean 'allowed-tools'" in problems_of(using(), folder=tmp_path)[0].message


def test_literal_and_offered_skills_are_not_templates(tmp_path):
    write(tmp_path / "s/skill.md", "Write {{ like this")
    assert load_flow(using(template=False), folder=tmp_path).warnings == ()
    assert "s" in load_flow(using(skill=None, prompt="x", skills="s"), folder=tmp_path).skills
    [problem] = problems_of(using(skill=None, prompt="x", agents="s"), folder=tmp_path)
    assert "template: false" in problem.message


def test_a_step_can_only_narrow_its_skills_tools(tmp_path):
    write(tmp_path / "s/skill.md", "---\ntools: Read, Grep\n---\nBody")
    assert load_flow(using(tools=None), folder=tmp_path).spec.workflow[0].tools == ()
    [problem] = problems_of(using(tools=["read_file", "write_file"]), folder=tmp_path)
    assert "does not allow write_file" in problem.message


def test_skills_are_found_beside_the_flow_then_in_the_project_then_at_home(tmp_path, home):
    (tmp_path / ".git").mkdir()
    folder = tmp_path / "flows/demo"
    shelves = [
        root / name / "skills" for root in (tmp_path, home) for name in (".claude", ".agents")
    ]
    for place in reversed([folder, *shelves]):
        write(place / "s/SKILL.md", "Body")
        assert load_flow(using(), folder=folder).skills["s"].folder == place / "s"
    path = "../../.claude/skills/s"
    assert load_flow(using(skill=path), folder=folder).skills[path].folder == shelves[0] / "s"


EXAMPLE = 'Context: A test fails.\nuser: "Why: now?"\nassistant: "I will look \\ see."'


@pytest.mark.parametrize(
    "description",
    [
        f"Use when: it fails.\\n<example>\n{EXAMPLE}\n</example>\n\n<example>\n{EXAMPLE}\n</example>",
        "Finds bugs.\nuser: Why?\nassistant: I will look.",
        "Finds bugs.\n\nExamples:\n- one\n  - two\n- three",
    ],
)
def test_a_description_may_run_over_unindented_lines(skill_from, tmp_path, description):
    header = f"---\nname: x\ndescription: {description}\ncategory: test\n"
    skill = skill_from(f"{header}tools:\n- Read\nmodel: opus\n---\nBody")
    assert (skill.description, skill.tools) == (description, ("Read",))
    for limit in ("alowed-tools: Read", "tools:Read", "tools: Raed"):
        write(tmp_path / "s/SKILL.md", f"{header}{limit}\n---\nBody")
        assert problems_of(using(), folder=tmp_path)[0].line >= header.count("\n") + 1
