"""A real run folder and ledger with one open step, for testing what lies below the engine."""

from contextlib import contextmanager

from saage.masking import Masker
from saage.runs.effects import Effects
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.ledger import LedgerReader, LedgerWriter
from saage.runs.recorder import Recorder
from saage.runs.records import FORMAT, RunCreated, RunOpened, Settings, StepStarted


@contextmanager
def open_step(run_id="test", secrets=None, listener=None):
    """Yields the step's Effects. Open the same id again to see what a resume would see."""
    folder = RunFolder.create(run_id)
    history, reader = History(), LedgerReader(folder)
    list(history.follow(reader))
    writer = LedgerWriter(folder, reader.offset)
    recorder = Recorder(folder, history, writer, Masker(secrets or {}), history.clock)
    recorder.listeners += [listener] if listener else []
    if not history.is_started:
        for record in (
            RunCreated(
                format=FORMAT, version="0", run_id=run_id, flow="f", flow_path=None, flow_dir="."
            ),
            RunOpened(host="h", pid=0, settings=Settings(".", ".venv"), definition={}),
            StepStarted(path="", id="", type="flow"),
            StepStarted(path="step", id="step", type="agent"),
        ):
            recorder.append(record)
    try:
        yield Effects(recorder, "step")
    finally:
        writer.close()
