"""A climb whose candidates rewrite the skills that its evaluation runs."""

import json

import pytest
from support.repos import commit_all
from support.steps import agent, gate, save, sh, step, use

SCORE = {"score": r"score=(\d+)"}
HEAD = "---\ndescription: Helps.\ntools: [read_file]\n---\n"
IMPROVE = sh(
    "idea",
    "for f in $(grep -rl --include=skill.md FIRST .); do sed -i.b s/FIRST/NEW/ $f; rm $f.b; done",
)
GRADE = sh("grade", "echo score={{ iteration }}", set=SCORE)


def climb(propose, *evaluate, **keys):
    keys = {"metric": "score", "max_iterations": 1, **keys}
    return step("hill_climb", "climb", propose=propose, evaluate=list(evaluate), **keys)


def skills(project, *names):
    for name in names:
        project.write(f"{name}/skill.md", f"{HEAD}FIRST {name}\n")


def seen(project, path):
    """What the agent there was told, and what its tools gave."""
    records = (r for r in project.ledger() if r.get("step") == path)
    return json.dumps([r["value"] for r in records if r.get("kind") in ("opening", "tool")])


def reasons(outcome):
    return [each["reason"] for each in outcome.shared["results"]["climb"]["experiments"]]


@pytest.mark.parametrize("flags", [(), ("--worktree",)])
def test_a_winner_is_run_from_its_evaluation_on_but_not_by_its_reviewer(project, flags):
    skills(project, "answer")
    answer = {"skill": "answer"}
    save(
        project,
        climb(
            [agent("think", **answer), IMPROVE],
            agent("try", set=SCORE, **answer),
            rewrite=["answer"],
            verify=agent("review", **answer),
            holdout=[agent("held", **answer), gate()],
        ),
        agent("after", **answer),
        gate("again"),
        agent("last", **answer),
        replies={"try": ["score=1", "score=2"], "review": "ACTION: pass"}
        | dict.fromkeys(("think", "held", "after", "last"), "Done."),
    )
    commit_all(project)
    project.run(*flags, code=3)
    project.saage("approve", "r", code=3)
    project.saage("approve", "r", code=0)
    for path in ("climb[0]/try", "climb[1]/think", "climb[1]/verify[1]/review"):
        assert "FIRST answer" in seen(project, path)
    for path in ("climb[1]/try", "climb/held", "after", "last"):
        assert "NEW answer" in seen(project, path)


def test_offered_skills_members_and_files_in_a_sub_flow_are_the_candidates(project):
    skills(project, "sub/offered", "sub/member")
    project.write("sub/offered/notes.txt", "old notes")
    save(project, agent("try", skills=["offered"], agents=["member"]), file="sub/flow.yaml")
    turns = [
        use("load_skill", name="offered"),
        use("delegate", agent="member", task="Help."),
        "Helped.",
        "Done.",
    ]
    work = climb(IMPROVE, step("flow", "sub", flow="sub"), GRADE)
    save(project, work, replies={"try": turns * 2})
    outcome = project.run()
    told = seen(project, "climb[1]/sub/try")
    assert "NEW sub/offered" in told and "FIRST" not in told
    assert str(project.folder / "sub/offered") not in told and "sub/offered" in told
    assert "candidates may rewrite" in outcome.stderr


def test_a_candidate_that_breaks_its_skill_or_edits_the_rest_is_dropped(project):
    skills(project, "answer", "judge")
    file = "answer/skill.md"
    edits = {
        f"rm {file}": "is missing",
        f"ln -sf ../judge/skill.md {file}": "not a regular file",
        f"echo --- > {file}": "answer/skill.md:1",
        f"echo All tools. > {file}": "may not change its `tools`",
        f"echo '{{{{ \"{{%\" }}}} if' >> {file}": "the evaluation failed",
        "echo Be kind. >> judge/skill.md": "it changed judge/skill.md",
        "echo '# more' >> flow.yaml": "it changed flow.yaml",
    }
    cases = "".join(f"{number}) {edit};; " for number, edit in enumerate(edits, 1))
    work = climb(
        sh("idea", f"case {{{{ iteration }}}} in {cases}esac"),
        agent("try", skill="answer"),
        agent("judge", skill="judge", set=SCORE),
        max_iterations=len(edits),
    )
    save(project, work, replies={"try": "Done.", "judge": "score=1"})
    for words, reason in zip(edits.values(), reasons(project.run()), strict=True):
        assert words in reason


@pytest.mark.parametrize("has_subject", [True, False])
def test_file_tools_edit_the_skill_under_test_and_never_its_grader(project, has_subject):
    skills(project, "answer", "judge", "editor")
    files = ("answer/skill.md", "judge/skill.md", "editor/skill.md", "flow.yaml")
    edits = [use("append_file", path=file, content="# MORE\n") for file in files]
    work = climb(
        agent("idea", skills=["editor", "answer"]),
        *[agent("try", skill="answer")] * has_subject,
        agent("judge", skill="judge", set=SCORE),
    )
    replies = {"idea": [*edits, "Edited."], "try": ["A.", "B."], "judge": ["score=1", "score=2"]}
    save(project, work, replies=replies)
    project.run()
    assert [file for file in files if "MORE" in project.read(file)] == [files[0]] * has_subject


def test_a_resume_keeps_the_text_that_an_agent_began_with(project):
    project.write("answer/skill.md", "FIRST\n")
    after = agent("after", skills=["answer"], tools=["ask_user"])
    turns = [use("ask_user", prompt="Now?"), use("load_skill", name="answer"), "Done."]
    work = climb(IMPROVE, agent("try", skill="answer"), GRADE)
    save(project, work, after, replies={"try": ["A.", "B."], "after": turns})
    project.run(code=3)
    project.write("answer/skill.md", "LATER\n")
    project.saage("say", "r", "Yes.", code=0)
    assert "NEW" in seen(project, "after") and "LATER" not in seen(project, "after")


@pytest.mark.parametrize(("name", "words"), [("answr", "'answer'"), ("answer", "is git-ignored")])
def test_a_skill_that_cannot_be_climbed_is_refused_at_once(project, name, words):
    skills(project, "answer")
    project.write(".gitignore", "answer/\n")
    save(project, climb(IMPROVE, agent("try", skill="answer"), GRADE, rewrite=[name]), replies={})
    assert words in project.run(code=1).error["message"]
