"""Agent programs as members of a step's team."""

from support.standin import call
from support.steps import agent, save

TEAM = [
    {"name": "claude", "uses": "claude"},
    {"name": "codex", "uses": "codex"},
    {"name": "other", "uses": {"acp": ["fake-acp"]}},
]


def test_a_program_is_consulted_read_only_and_another_takes_over(project, model, fakes):
    fakes.plan(["Use a set."], [{"run": "echo x > made"}, {"fail": "Not logged in"}], ["Done."])
    model.queue(
        call("consult", agent="other", question="How?"),
        call("consult", agent="codex", question="How?"),
        call("hand_off", agent="claude", note="Codex says a set."),
    )
    assert save(project, agent(agents=TEAM)).run(code=1).error["kind"] == "provider"
    assert project.resume().shared["results"]["a"] == "Done." and project.read("made") == "x\n"
    refusal, opinion = model.requests[-1].tool_results
    assert "cannot be consulted" in refusal and opinion == "Use a set."
    consulted, taker, resumed = fakes.starts
    assert "read-only" in consulted["argv"] and "--resume=s1" in resumed["argv"]
    assert "Work." in taker["prompt"] and "Codex says a set." in taker["prompt"]
    report = project.saage("report", "r", "--format", "markdown", code=0).stdout
    billed = next(line for line in report.splitlines() if "billed" in line)
    assert all(f"{name}: " in billed for name in ("small", "codex", "claude-opus-4-8"))
    assert "claude: reply" in report and '"role"' not in report + project.saage("logs", "r").stdout
    assert "Fork at the whole step" in project.saage("fork", "r", "a/turn[3]", code=2).stderr


def test_what_a_member_cannot_enforce_is_found_before_the_run(project, model, fakes):
    ran = save(project, agent(agents=TEAM, tools=["read_file"])).run(code=2)
    said = ran.stdout + ran.stderr
    assert "codex in step a uses codex, which cannot enforce" in said and "claude in" not in said


def test_a_step_starts_over_when_a_resume_makes_its_member_a_model(project, model, fakes):
    fakes.plan(["Half.", {"fail": "Not logged in"}])
    model.queue(call("hand_off", agent="x", note="Yours."), "Done alone.")
    save(project, agent(team="team"), inputs={"team": {"type": "array"}})
    project.run("--set", "team=[{name: x, uses: claude}]", code=1)
    assert project.resume("--set", "team=[{name: x}]").shared["results"]["a"] == "Done alone."
    assert model.requests[-1].prompts == ["Work."]
