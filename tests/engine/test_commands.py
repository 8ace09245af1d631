import pytest
from support.steps import assign, failure, mark, save, sh


def test_a_result_holds_the_exit_code_and_both_streams(project):
    shared = save(project, sh("c", "echo out; echo err >&2")).run().shared
    assert shared["results"]["c"] == {"exit": 0, "stdout": "out\n", "stderr": "err\n"}
    metrics = shared["step_metrics"]["c"]
    assert metrics.pop("wall_seconds") >= 0
    assert metrics == {"status": "ok", "exit": 0}


@pytest.mark.parametrize(
    ("run", "code"), [("exit 7", 7), ("false\ntrue", 1), ("no-such-program", 127), ("kill $$", 143)]
)
def test_a_failed_command_stops_the_run(project, run, code):
    outcome = save(project, sh("c", f"echo why >&2\n{run}"), mark("next")).run(code=1)
    assert failure(outcome) == ("exit", "c")
    metrics = outcome.shared["step_metrics"]["c"]
    assert (metrics["status"], metrics["exit"]) == ("failed", code)
    assert "why" in metrics["stderr_tail"]
    assert not project.lines("trace")


def test_there_is_no_stdin_and_no_denylist(project):
    project.write("build/x", "x")
    outcome = save(project, sh("c", "cat; rm -rf build")).run()
    assert outcome.shared["results"]["c"]["stdout"] == ""
    assert not (project.folder / "build").exists()


def test_a_command_with_an_undefined_name_must_pass_the_denylist(project):
    project.write("build/x", "x")
    outcome = save(project, sh("c", "rm -rf ./build/{{ typo }}")).run(code=1)
    assert failure(outcome) == ("expression", "c")
    assert "typo" in outcome.stderr
    assert project.read("build/x") == "x"


def test_values_stay_data_in_the_command_and_its_environment(project):
    text = "a  'b' \"c\" $(touch ran) `touch ran` \\ é *\n$HOME"
    command = sh("c", """printf '%s|' {{ v }} "{{ v }}" "$V" {{ l }}""", env={"V": "{{ v }}"})
    outcome = save(project, command, shared={"v": text, "l": ["x y", 2]}).run()
    assert outcome.shared["results"]["c"]["stdout"] == f"{text}|" * 3 + "x y|2|"
    assert not (project.folder / "ran").exists()


@pytest.mark.parametrize(
    "keys",
    [{"run": "echo {{ nul }}"}, {"run": "echo $(( {{ word }} ))"}, {"env": {"V": "{{ nul }}"}}],
)
def test_what_cannot_be_passed_safely_fails_the_step(project, keys):
    save(project, sh("c", "true") | keys, shared={"nul": "a\0b", "word": "x"})
    assert failure(project.run(code=1)) == ("expression", "c")


def test_captures_and_logs_see_all_of_a_long_stream(project):
    command = sh("c", "seq 200000; echo n=42; seq 200000", set={"n": r"n=(\d+)"})
    assert save(project, command).run().shared["n"] == 42
    files = (file for file in project.run_folder().rglob("*") if file.is_file())
    assert any(b"200000\nn=42\n1\n" in file.read_bytes() for file in files)


def test_output_that_is_not_text_is_no_error(project):
    outcome = save(project, sh("c", r"printf 'a\377\000b'")).run()
    assert outcome.shared["results"]["c"]["stdout"] == "a\ufffd\0b"


@pytest.mark.parametrize(
    ("stdout", "fits"),
    [('{"n": 2}', True), ('{"n": "two"}', False), ("{}", False), ("words", False), ("", False)],
)
def test_a_schema_checks_stdout(project, stdout, fits):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    save(project, sh("c", "echo {{ text }}", schema=schema), shared={"text": stdout})
    outcome = project.run(code=0 if fits else 1)
    if fits:
        assert outcome.shared["results"]["c"]["json"] == {"n": 2}
    else:
        assert failure(outcome) == ("schema", "c")


def test_the_workspace_is_made_and_its_venv_counts_once_it_exists(project):
    make = "mkdir -p .venv/bin; echo 'echo mine' > .venv/bin/python3; chmod +x .venv/bin/python3"
    steps = sh("make", make), sh("c", "{{ python }}; pwd"), assign("s", me="run.id")
    shared = save(project, *steps, workspace="work").run().shared
    work = str(project.folder / "work")
    assert shared["results"]["c"]["stdout"].splitlines() == ["mine", work]
    assert (shared["workspace"], shared["flow_dir"]) == (work, str(project.folder))
    assert shared["me"] == "r"


def test_measure_hw_adds_the_load(project):
    outcome = save(project, sh("c", "true", measure_hw=True)).run()
    assert outcome.shared["step_metrics"]["c"]["load_avg"] >= 0


def test_long_output_is_whole_as_data(project):
    steps = (
        sh("list", "seq -f 'data/%060g.jpg' 40000 | tee listed; cat listed >&2"),
        sh("copy", "printf %s {{ results.list.stdout }} > copied"),
        assign("count", lines="results.list.stderr | lines | length"),
    )
    shared = save(project, *steps).run().shared
    assert project.read("copied") == project.read("listed") == shared["results"]["list"]["stdout"]
    assert shared["lines"] == 40000


@pytest.mark.parametrize(
    "use", ["results.big.stdout | length", "results.big.stdout", "results.big | tojson"]
)
def test_output_past_the_limit_fails_the_step_that_reads_it(project, use):
    steps = (
        sh("big", "head -c 67108865 /dev/zero"),
        assign("fine", code="results.big.exit"),
        assign("read", x=use),
    )
    outcome = save(project, *steps).run(code=1)
    assert failure(outcome) == ("expression", "read")
    assert "over the limit of 64 MiB" in outcome.error["message"]
