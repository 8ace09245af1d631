import pytest


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run goal --json", "no provider"),
        ("run flow.yaml --json", "flow.yaml:1:"),
        ("run --json", "Missing argument"),
        ("run goal --mode odd --json", "--mode"),
        ("resume nothing --json", "nothing"),
        ("flows list --odd --json", "--odd"),
        ("remote status nothing --json", "nothing"),
        ("odd --json", "No such command"),
        ("--json runs", "--json"),
    ],
)
def test_exit_2_prints_the_error_as_json(project, command, message):
    project.flow("workflow: [{id: a}]")
    outcome = project.saage(*command.split(), code=2)
    assert outcome.error["kind"] == "usage"
    assert message in outcome.error["message"]
    assert outcome.error["message"] in outcome.stderr


def test_without_the_flag_stdout_stays_empty(project):
    assert project.saage("run", "nothing", "--", "--json", code=2).stdout == ""
