"""Members with models of their own, `consult`, `hand_off`, and a team that a knob gives."""

import pytest
from support.project import kill, wait_until
from support.standin import Fail, Say, call
from support.steps import after, agent, failure, save, sh, step

BIG = {"name": "big", "description": "Thinks hard.", "model": "large"}
TEAM = """
implementers:
  - {name: quick, model: tiny}
  - {name: big, model: large}
reviewers:
  - {name: strict, model: judge}
  - {name: kind}
"""


def hand_off(to="big", note="Over to you."):
    return call("hand_off", agent=to, note=note)


def asked(model):
    return [request.body["model"] for request in model.requests]


def test_a_member_has_its_own_model_and_one_that_is_consulted_only_reads(project, model):
    project.write("scout/skill.md", "---\ndescription: Looks.\nmodel: sonnet\n---\nYou scout.")
    model.queue(
        *(call("delegate", agent="scout", task="Look."), "Line 3."),
        call("consult", agent="big", question="Is it?"),
        *(call("write_file", path="trace", content="x"), Say("It is.", usage=(700, 7))),
        "Done.",
    )
    ran = save(project, agent(agents=["scout", BIG])).run()
    assert asked(model) == ["small", "small", "small", "large", "large", "small"]
    assert "- scout: Looks.\n- big: Thinks hard." in model.requests[0].system
    assert "read_file" in model.requests[3].tools and not project.lines("trace")
    assert not {"write_file", "run_command", "hand_off"}.intersection(model.requests[3].tools)
    assert model.requests[-1].tool_results == ["Line 3.", "It is."]
    assert "a (big): write_file(trace)" in ran.stderr
    report = project.saage("report", "r", "--format", "markdown", code=0).stdout
    assert "sub-agent big: reply" in report


def test_a_report_lists_every_model_that_was_billed(project, model):
    model.queue(
        Say(calls=[("consult", {"agent": "big", "question": "Is it?"})], usage=(1, 1)),
        *(Say("It is.", usage=(20, 2)), Fail(), Fail(), Say("Done.", usage=(300, 3))),
    )
    members = [BIG, {"name": "idle", "model": "never"}]
    save(project, agent(agents=members), provider={"fallback": [{"model": "spare"}]}).run()
    report = project.saage("report", "r", "--format", "markdown", code=0).stdout
    billed = next(line for line in report.splitlines() if "billed" in line)
    for name, tokens in ("small", 1), ("large", 20), ("spare", 300):
        assert f"{name}: {tokens} tokens in" in billed
    assert "never" not in billed


def test_the_one_that_takes_over_answers_for_the_step_under_its_rules(project, model):
    project.write("lead/skill.md", "---\ntools: [read_file, list_files]\n---\nBe exact.")
    project.write("sums/skill.md", "---\ntools: [read_file, run_command]\n---\nYou add.")
    model.queue(call("read_file", path="flow.yaml"), hand_off("sums"), "Seven.", '{"n": 7}')
    members = [{"skill": "sums", "model": "large"}]
    ran = save(project, agent(skill="lead", agents=members, schema={"required": ["n"]})).run()
    assert ran.shared["results"]["a"] == {"n": 7}
    taker = model.requests[2]
    assert taker.tools == ["read_file", "delegate", "consult", "hand_off"]
    assert "Be exact." in taker.system and "You add." in taker.system
    assert all(text in taker.last for text in ("Work.", "read_file(flow.yaml)", "Over to you."))
    assert "a (sums): takes over: Over to you." in ran.stderr


def test_hand_offs_are_bounded_and_a_recording_replays_them(project, model):
    model.queue(hand_off("nobody"), hand_off(), hand_off("a", "Yours."), hand_off(), "Done.")
    ran = save(project, agent(agents=[BIG], max_hand_offs=2)).run()
    assert asked(model) == ["small", "small", "large", "small", "small"]
    assert "max_hand_offs" in model.requests[-1].last and ran.shared["results"]["a"] == "Done."
    assert all(note in model.requests[-1].prompts[0] for note in ("Over to you.", "Yours."))
    project.saage("test", ".", "--record", "r", code=0)
    project.saage("test", ".", code=0)
    assert len(model.requests) == 5


def test_a_retry_goes_back_to_the_first_agent_which_hears_what_became_of_it(project, model):
    model.queue(hand_off(), "It is 6.", call("write_file", path="ok", content=""), "It is 7.")
    check = sh("check", "test -e ok || { echo too low; exit 1; }")
    save(project, step("retry_loop", "fix", action=agent(agents=[BIG]), check=check)).run()
    before, again = model.requests[0], model.requests[2]
    assert again.body["model"] == "small" and again.messages[:2] == before.messages
    assert all(text in again.last for text in ("big", "It is 6.", "too low"))


def test_a_resume_and_a_fork_go_on_with_the_one_that_took_over(project, model):
    model.queue(hand_off(), call("list_files"), call("give_up", reason="No access."), "Done.")
    assert failure(save(project, agent(agents=[BIG])).run(code=1)) == ("gave_up", "a")
    assert project.resume().shared["results"]["a"] == "Done."
    assert "resumed" in model.requests[3].last
    model.queue("Forked.")
    forked = project.saage("fork", "r", "a/hand_off[1]/turn[2]", "--json", code=0)
    assert forked.shared["results"]["a"] == "Forked." and len(model.requests[4].tool_results) == 1
    assert asked(model) == ["small", *["large"] * 4]


def test_a_kill_after_a_hand_off_repeats_nothing(project, model):
    work = call("run_command", command=f"echo once >> trace; {after('go')}")
    model.queue(hand_off(), call("delegate", agent="a", task="Run it."), work, "Ran.", "Done.")
    engine = save(project, agent(agents=[BIG])).spawn(*project.run_args())
    wait_until(lambda: project.lines("trace"))
    kill(engine)
    project.write("go", "")
    assert project.resume().shared["results"]["a"] == "Done."
    assert project.lines("trace") == ["once"]
    assert asked(model) == ["small", "large", "small", "small", "large"]


def test_a_budget_stops_a_member_and_a_resume_goes_on_in_its_conversation(project, model):
    dear = Say(calls=[("list_files", {})], usage=(9000, 1))
    model.queue(call("consult", agent="big", question="Is it?"), dear, "It is.", "Done.")
    ran = save(project, agent(agents=[BIG])).run("--budget", "tokens=8000", code=1)
    assert failure(ran) == ("budget", "a") and len(model.requests) == 2
    project.resume("--budget", "tokens=100000")
    assert asked(model) == ["small", "large", "large", "small"]


def test_protect_holds_for_the_one_that_takes_over(project, model):
    project.write("kept", "as it was")
    model.queue(hand_off(), call("run_command", command="echo x > kept"), "Done.")
    ran = save(project, agent(agents=[BIG], protect=["kept"])).run(code=1)
    assert (failure(ran), project.read("kept")) == (("protected", "a"), "as it was")


@pytest.mark.parametrize(
    ("keys", "flags", "said"),
    [
        ({"agents": [{"model": "large"}]}, (), "needs a skill or a name"),
        ({"agents": [BIG, {"name": "big"}]}, (), "two members are called 'big'"),
        ({"agents": [BIG], "member": "bgi"}, (), "did you mean 'big'"),
        ({"agents": [BIG | {"provider": "openai"}]}, (), "big in step a: provider openai needs"),
        ({"agents": [BIG]}, ("--budget", "usd=1"), "price of local large"),
        ({"team": "team"}, ("--set", "team=[{name: x, modle: y}]"), "did you mean 'model'"),
        ({"team": "team"}, ("--set", "team=[big]"), "no skill 'big'"),
        ({"team": "team"}, ("--set", "team=- a\n b: ["), "on line 2"),
        ({"team": "results.a"}, (), "only from knobs"),
    ],
)
def test_a_team_is_checked_before_the_first_step(project, model, keys, flags, said):
    save(project, sh("first", "touch trace"), agent(**keys), inputs={"team": {"default": []}})
    ran = project.run(*flags, code=2)
    assert said in ran.stdout + ran.stderr and not (project.folder / "trace").exists()


def test_a_member_cannot_choose_where_a_key_goes(project, model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key-0123456789")
    provider = {"type": "openai", "base_url": f"{model.url()}/elsewhere"}
    ran = save(project, agent(agents=[BIG | {"provider": provider}])).run(code=2)
    assert "would send OPENAI_API_KEY" in ran.stdout + ran.stderr and not model.requests


def planned(project, file="flow.yaml"):
    """A planner assigns work to a knob's members, and each of its reviewers judges."""
    project.write("team.yaml", TEAM)
    work = agent("work", team="team.implementers", member="{{ item }}")
    review = agent("review", team="team.reviewers", member="{{ item.name }}", max_hand_offs=0)
    return save(
        project,
        agent("plan", schema={"type": "object"}),
        step("for_each", "parts", over="results.plan.who", body=work),
        step("for_each", "reviews", over="team.reviewers or [{'name': ''}]", body=review),
        inputs={"team": {"default": {"implementers": [], "reviewers": []}}},
        file=file,
    )


@pytest.mark.parametrize(
    ("sets", "models"),
    [
        (("--set", "team=@team.yaml"), ["mine", "large", "tiny", "judge", "mine"]),
        ((), ["mine"] * 4),
    ],
)
def test_a_knob_gives_the_team_and_a_plan_chooses_among_it(project, model, sets, models):
    model.queue('{"who": ["big", "quick"]}')
    model.respond = lambda request: "Done."
    planned(project).run(*sets, "--model", "mine")
    assert asked(model) == models and "hand_off" not in model.requests[-1].tools


def test_a_resume_and_a_fork_check_a_new_team_and_then_use_it(project, model):
    model.queue('{"who": ["new"]}')
    model.respond = lambda request: "Done."
    error = planned(project).run("--set", "team=@team.yaml", code=1).error
    assert "the team has no 'new'" in error["message"]
    team = "team={implementers: [{name: new, %s}], reviewers: []}"
    ran = project.resume("--set", team % "provider: openai, model: m", code=2)
    assert "OPENAI_API_KEY" in ran.stdout + ran.stderr
    project.resume("--set", team % "model: second")
    project.saage("fork", "r", "parts", "--set", team % "model: third", code=0)
    assert asked(model) == ["small", "second", "small", "third", "small"]


def test_a_sub_flow_takes_a_team_from_a_knob_but_not_from_a_step(project, model):
    model.respond = lambda request: '{"who": ["big"]}'
    planned(project, "inner.yaml")
    change = step("assign", "change", values={"crew": "dict(crew, reviewers=[{'name': 'x'}])"})
    uses = [
        step("flow", name, flow="inner.yaml", with_={"team": "{{ crew }}"}) for name in ("a", "b")
    ]
    save(project, uses[0], change, uses[1], inputs={"crew": {"type": "object"}})
    error = project.run("--set", "crew=@team.yaml", code=1).error
    assert asked(model)[:4] == ["small", "large", "judge", "small"]
    assert error["step"].startswith("b/reviews") and "only from knobs" in error["message"]


def test_a_script_plays_every_member_and_may_give_the_team(project):
    planned(project).write(
        "script.yaml",
        """
        set:
          team:
            implementers: [{name: x, uses: claude}, {name: y, provider: openai, model: m}]
            reviewers: []
        replies:
          plan: [{json: {who: [x]}}]
          work: [{calls: [{hand_off: {agent: y, note: Yours.}}]}, Done.]
          review: [Fine.]
        """,
    )
    assert "(y): takes over" in project.run().stderr
    project.saage("test", ".", code=0)
