"""Steps that agent programs do, with stand-ins for the programs."""

import psutil
import pytest
from support.project import finish, is_alive, kill, wait_until
from support.steps import agent, save, sh, step

ACP = "{acp: [fake-acp]}"
TOP_SECRET = "a-secret-0123456789"


def flow(project, uses, keys="", top=""):
    step = f"{{id: work, type: agent, uses: {uses}, prompt: '--help me', {keys}}}"
    return project.flow(f"{top}\nworkflow:\n  - {step}\n")


def parts(project, *kinds):
    return [r["part"] for r in project.ledger() if r["t"] == "effect" and r["kind"] in kinds]


@pytest.mark.parametrize(
    ("uses", "tokens", "cost", "goes_on"),
    [
        ("claude", 300, pytest.approx(0.00225), "--resume=s1"),
        ("codex", 300, None, "t1"),
        (ACP, 0, None, None),
    ],
)
def test_a_tool_call_a_second_asking_and_usage_counted_once(
    project, fakes, uses, tokens, cost, goes_on
):
    fakes.plan([{"run": "echo hello | tee made"}, "It is seven."], ['{"n": 7}'])
    project.write("json.py", "raise SystemExit('the workspace must not shadow our modules')")
    flow(project, uses, "schema: {type: object, required: [n]}")
    ran = project.run()
    assert ran.shared["results"]["work"] == {"n": 7} and project.read("made") == "hello\n"
    assert (ran.json["usage"]["input_tokens"], ran.json["usage"]["cost_usd"]) == (tokens, cost)
    assert parts(project, "model", "tool", "follow_up") == [
        *("turn[1]", "turn[1]/tool[0]", "turn[2]", "turn[2]/follow_up", "turn[3]")
    ]
    first, second = fakes.starts
    assert first["prompt"].startswith("--help me") and "--help" not in " ".join(first["argv"])
    assert "does not match the JSON schema" in second["prompt"]
    if goes_on:
        assert goes_on in second["argv"] and "--help me" not in second["prompt"]
    else:
        assert "--help me" in second["prompt"] and "It is seven." in second["prompt"]
    for view in ("logs", "r"), ("report", "r", "--format", "markdown"):
        shown = project.saage(*view, code=0).stdout
        assert "It is seven." in shown and '"role"' not in shown


@pytest.mark.parametrize(
    ("uses", "fault", "said"),
    [
        ("claude", {"fail": "Not logged in"}, "Not logged in"),
        ("codex", {"die": 0}, "without a result"),
        ("codex", {"die": 3}, "out of memory"),
    ],
)
def test_a_fault_halts_and_a_resume_goes_on(project, fakes, uses, fault, said):
    fakes.plan(["ACTION: pass", fault], ["Done."])
    flow(project, uses, "on_failure: continue")
    error = project.run(code=1).error
    assert error["kind"] == "provider" and said in error["message"]
    assert project.resume().shared["results"]["work"] == "Done."


@pytest.mark.parametrize(
    ("uses", "keys", "actions", "kind"),
    [
        ("claude", "", [{"say": "No.", "result": {"stop_reason": "refusal"}}], "refused"),
        ("claude", "", [{"say": "Done.", "result": {"permission_denials": [{"tool_name": "Bash"}]}}], "refused"),
        ("claude", "", [{"say": "", "result": {"subtype": "error_max_turns"}}], "max_steps"),
        ("codex", "", [{"fail": "Incomplete response returned, reason: max_output_tokens"}], "truncated"),
        ("codex", "protect: [kept]", [{"run": "echo x > kept"}, "Done."], "protected"),
        (ACP, "max_steps: 1", [{"run": "true"}, {"hold": "never"}], "max_steps"),
        (ACP, "", ["Half", {"fail": "bad key"}], "provider"),
    ],
)  # fmt: skip
def test_failure_is_not_taken_for_success(project, fakes, uses, keys, actions, kind):
    fakes.plan(actions)
    project.write("kept", "as it was")
    assert flow(project, uses, keys).run(code=1).error["kind"] == kind
    assert project.read("kept") == "as it was" and not psutil.pid_exists(fakes.starts[0]["pid"])


def test_a_turn_outlives_the_engine_and_one_that_died_too_goes_on(project, fakes):
    fakes.plan(
        [{"run": "echo 1 >> log"}, {"hold": "go"}, {"run": "echo 2 >> log"}, {"hold": "never"}],
        ["Done."],
    )
    engine = flow(project, "codex").spawn(*project.run_args())
    wait_until(lambda: project.lines("log") and parts(project, "tool"))
    tree = psutil.Process(engine.pid).children(recursive=True)
    kill(engine)
    project.write("go", "")
    engine = project.spawn("resume", "r")
    wait_until(lambda: len(parts(project, "tool")) == 2)
    kill(engine)
    for process in filter(is_alive, tree):
        process.kill()
    wait_until(lambda: not any(map(is_alive, tree)))
    ran = project.resume()
    assert ran.shared["results"]["work"] == "Done." and project.lines("log") == ["1", "2"]
    assert parts(project, "model") == ["turn[1]", "turn[2]", "turn[3]"]
    assert ran.json["usage"]["input_tokens"] == 300
    assert "t1" in fakes.starts[1]["argv"] and "interrupted" in fakes.starts[1]["prompt"]


def test_a_cancel_ends_the_tree_and_another_provider_starts_the_step_over(project, fakes):
    fakes.plan([{"run": "true"}, {"hold": "never"}])
    engine = flow(project, "codex").spawn(*project.run_args())
    wait_until(lambda: fakes.starts and parts(project, "tool"))
    program = psutil.Process(fakes.starts[0]["pid"])
    project.saage("cancel", "r", code=0)
    assert finish(engine).json["status"] == "cancelled" and not is_alive(program)
    project.write("script.yaml", "replies: {work: [Scripted.]}")
    assert project.resume("--provider", "scripted").shared["results"]["work"] == "Scripted."


@pytest.mark.parametrize(("uses", "session"), [("claude", "--resume=s1"), ("codex", "t1")])
def test_the_next_attempt_takes_up_its_session_once(project, fakes, uses, session):
    fakes.plan(["First."], ["Second."], ["Again."])
    check = sh("check", "echo miss; test {{ iteration }} = 2")
    ran = save(project, step("retry_loop", "fix", action=agent(uses=uses), check=check)).run()
    assert ran.json["usage"]["input_tokens"] == 200
    project.resume("--from", "fix[2]")
    _, second, again = fakes.starts
    assert session in second["argv"] and "miss" in second["prompt"]
    assert "Work." not in second["prompt"]
    assert (
        session not in again["argv"] and "Work." in again["prompt"] and "First." in again["prompt"]
    )


def test_it_can_give_up_and_a_resume_goes_on_in_its_session(project, fakes):
    fakes.plan(["I looked.\nGIVE UP: there is no key."], ["Done."])
    stopped = flow(project, "claude").run(code=1).error
    assert (stopped["kind"], stopped["message"]) == ("gave_up", "there is no key.")
    assert project.resume().shared["results"]["work"] == "Done."
    assert "--resume=s1" in fakes.starts[1]["argv"] and "resumed" in fakes.starts[1]["prompt"]


def test_a_budget_stops_it_part_way_and_nothing_counts_twice(project, fakes):
    fakes.plan([{"run": "true"}, {"run": "true"}, {"hold": "never"}], ["Done."])
    ran = flow(project, "claude", top="budget: {usd: 0.001}").run(code=1)
    assert ran.error["kind"] == "budget" and "--max-budget-usd=0.001" in fakes.starts[0]["argv"]
    usage = project.resume("--budget", "usd=1").json["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (300, 30)
    assert usage["cost_usd"] == pytest.approx(0.00225)
    assert "--max-turns=98" in fakes.starts[1]["argv"]


def test_programs_do_not_all_start_on_a_budget_that_covers_few(project, fakes):
    fakes.plan(*[["Done."]] * 8)
    project.flow("""
        budget: {usd: 0.001}
        workflow:
          - id: each
            type: for_each
            over: range(8)
            max_concurrency: 8
            body: {id: work, type: agent, prompt: Go., uses: claude}
    """)
    assert project.run(code=1).error["kind"] == "budget"
    assert len(fakes.starts) == 2


def test_the_flag_hands_over_a_run_with_its_own_key_and_the_policy(project, fakes, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "OTHER_TOKEN", "DB_PASS"):
        monkeypatch.setenv(name, TOP_SECRET + name)
    fakes.plan([{"run": "touch forbidden"}, {"run": "echo $ANTHROPIC_API_KEY"}, "Done."])
    project.write("engine.yaml", "command_policy: {deny: [forbidden]}")
    project.flow("""
        provider: {type: openai, model: gpt}
        workflow: [{id: work, type: agent, prompt: Go., tools: [Read, Bash]}]
    """)
    project.run("--provider", "claude", "--config", "engine.yaml")
    (start,) = fakes.starts
    assert [name for name, value in start["env"].items() if TOP_SECRET in value] == [
        "ANTHROPIC_API_KEY"
    ]
    assert "--tools=Read,Bash" in start["argv"] and "gpt" not in " ".join(start["argv"])
    assert not (project.folder / "forbidden").exists()
    files = [file for file in project.run_folder().rglob("*") if file.is_file()]
    assert not any(TOP_SECRET.encode() in file.read_bytes() for file in files)


@pytest.mark.parametrize("uses", ["claude", ACP])
def test_a_program_may_not_delete_what_no_snapshot_holds(project, fakes, uses):
    fakes.plan([{"run": "rm forbidden.csv"}, "Done."])
    project.write(".gitignore", "*.csv")
    project.write("forbidden.csv", "mine")
    assert flow(project, uses).run().shared["results"]["work"] == "Done."
    assert project.read("forbidden.csv") == "mine"


def test_a_run_is_recorded_as_a_script_that_needs_no_program(project, fakes):
    fakes.plan([{"run": "echo hello > made"}, "n=7"])
    flow(project, "codex", r"set: {n: 'n=(\d+)'}", "workspace: work").run()
    project.saage("test", ".", "--record", "r", code=0)
    assert "echo hello > made" in project.read("script.yaml")
    project.saage("test", ".", code=0)
    assert len(fakes.starts) == 1


@pytest.mark.parametrize(
    ("model", "last", "code", "cost"),
    [
        ("unlisted", {"die": 9}, 1, None),
        ("unlisted", "Done.", 0, pytest.approx(0.0015)),
        ("claude-opus-4-8", {"die": 9}, 1, pytest.approx(0.00075)),
    ],
)
def test_a_cost_that_was_never_told_is_unknown(project, fakes, model, last, code, cost):
    fakes.plan([{"run": "true"}, last])
    ran = flow(project, "claude", f"model: {model}").run(code=code)
    assert ran.json["usage"]["cost_usd"] == cost


@pytest.mark.parametrize(
    ("uses", "keys", "warnings"),
    [("claude", "", 1), ("claude", "tools: [read_file]", 0), ("codex", "", 0)],
)
def test_the_run_says_when_no_sandbox_holds_a_program(project, fakes, uses, keys, warnings):
    fakes.plan(["Done."])
    assert flow(project, uses, keys).run().stderr.count("sandbox does not cover") == warnings
