import pytest
from support.served import Served

FLOWS = {
    "greet": """
        # Say hello.
        inputs:
          name: {default: world, description: Whom to greet.}
          tone: {choices: [warm, dry], default: warm}
        shared: {times: 1, loud: false, extra: null}
        workflow:
          - {id: say, type: command, run: "echo hello {{ name }} {{ tone }} {{ times }} {{ loud }} {{ extra }}"}
        outputs: {said: results.say.stdout}
    """,
    "gated": """
        shared: {question: "Ship it?"}
        workflow:
          - {id: build, type: command, run: "echo built; echo x >> {{ run.id }}.builds"}
          - {id: sign_off, type: gate, prompt: "{{ question }}"}
          - {id: ship, type: command, run: "echo shipped with {{ results.sign_off.note }}"}
        finally:
          - {id: tidy, type: command, run: "echo {{ run.status }} > {{ run.id }}.tidied"}
    """,
    # It goes on when the test lets it.
    "held": """
        workflow:
          - id: work
            type: command
            run: |
              echo x >> {{ run.id }}.starts; printf 'first hälf, '; echo warm >&2
              until [ -e {{ run.id }}.go ]; do sleep 0.05; done
              echo second half
          - {id: after, type: command, run: echo done}
    """,
    "broken": "workflow: [{id: a, type: comand}]",
}


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """One server for most tests, since each start costs a second."""
    server = Served(tmp_path_factory.mktemp("served"), DEPLOY_TOKEN="made-up-secret-value")
    for name, text in FLOWS.items():
        server.flow(name, text)
    yield server.start()
    server.close()
    assert "Traceback" not in server.output


@pytest.fixture
def own_server(tmp_path):
    """Not started, for a test that sets it up or stops it."""
    server = Served(tmp_path)
    for name, text in FLOWS.items():
        server.flow(name, text)
    yield server
    if server.process and server.process.poll() is None:
        server.close()
        assert "Traceback" not in server.output
