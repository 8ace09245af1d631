"""Of several answers to one asking, one counts and the others are refused."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.project import finish, kill, wait_until
from support.steps import after, gate, save, sh, step

import saage
from saage.runs.history import History
from saage.runs.inbox import answer_to

LIVE = step("parallel", "both", body=[gate(), sh("busy", after("go"))])


def is_sent():
    folder = saage.find_run("r")
    return answer_to(History.read(folder).intents["both/g"]) in folder.inbox


@pytest.fixture
def frozen(project):
    """A live run at its gate, whose engine reads no answer until it is continued."""
    process = save(project, LIVE).spawn(*project.run_args())
    ledger = project.run_folder() / "ledger.jsonl"
    wait_until(lambda: ledger.exists() and ledger.read_text().count('"t":"intent"') == 2)
    process.send_signal(signal.SIGSTOP)
    yield process
    (project.folder / "go").touch()
    process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("is_live", [False, True])
def test_of_answers_at_once_only_one_counts(served, is_live):
    busy = ", {id: busy, type: command, run: 'sleep 100'}" * is_live
    served.flow(
        "contested",
        f"workflow: [{{id: both, type: parallel, body: [{{id: g, type: gate, prompt: Go}}{busy}]}}]",
    )
    at = f"/api/jobs/{(job := served.launch('contested'))}"
    card = wait_until(lambda: served.get(at)["gates"])[0]["id"]
    served.until(job, "running" if is_live else "waiting")
    assert job in [row["job_id"] for row in served.get("/api/jobs", status="waiting")]

    def answer(number):
        verb = ("approve", "reject")[number % 2]
        return served.client.post(f"{at}/{verb}", json={"gate": card, "note": str(number)})

    with ThreadPoolExecutor(6) as pool:
        codes = [response.status_code for response in pool.map(answer, range(6))]
    assert sorted(codes) == [200] + [409] * 5
    winner = codes.index(200)
    assert served.get(f"/jobs/{job}/receipt", gate=card) == {"approved": winner % 2 == 0}
    ledger = served.home / "runs" / job / "ledger.jsonl"
    wait_until(lambda: f'"note":"{winner}"' in ledger.read_text())
    assert job not in [row["job_id"] for row in served.get("/api/jobs", status="waiting")]
    assert answer(0).status_code == 409
    assert ledger.read_text().count('"t":"opened"') == (2 if is_live else 4)  # two for each start
    if is_live:
        served.post(f"{at}/cancel")


def test_the_answer_of_a_killed_sender_counts_only_if_an_engine_can_read_it(project, frozen):
    sender = project.spawn("approve", "r", "--note", "first")
    wait_until(is_sent)
    assert "a different answer" in project.saage("reject", "r", code=2).stderr
    kill(sender)
    assert "a different answer" in project.saage("reject", "r", code=2).stderr
    kill(frozen)
    (project.folder / "go").touch()
    assert saage.answer_gate("r", False, note="second").error.message == "it was rejected: second"


def test_an_answer_whose_gate_has_gone_meanwhile_resumes_nothing(project, frozen):
    sender = project.spawn("approve", "r", "--force")
    wait_until(is_sent)
    sender.send_signal(signal.SIGSTOP)
    kill(frozen)
    save(project, sh("other", "false")).resume("--force", code=1)
    before = project.ledger()
    sender.send_signal(signal.SIGCONT)
    outcome = finish(sender)
    assert outcome.code == 2 and "no longer waits" in outcome.stderr
    assert project.ledger() == before
