import psutil
import pytest
from support.project import wait_until


@pytest.fixture
def held(project):
    """Starts the flow in a real process, and returns once a command is inside `sh hold.sh`.

    That script marks each start in `holds`, and ends when the file `go` appears.
    """
    project.write(
        "hold.sh",
        """
        echo started >> holds
        [ -z "$LOUD" ] || echo holding
        echo $$ > pid.tmp; mv pid.tmp pid
        while [ ! -e go ]; do sleep 0.02; done
        echo value=42
        exit ${1:-0}
        """,
    )

    def start(*args):
        engine = project.spawn(*(args or project.run_args()))
        wait_until(lambda: project.lines("pid") or engine.poll() is not None)
        assert engine.poll() is None, engine.stderr.read()
        engine.command = psutil.Process(int(project.read("pid")))
        (project.folder / "pid").unlink()
        return engine

    yield start
    project.write("go", "")
