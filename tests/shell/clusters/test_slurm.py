import os
import re
import signal
import time

import pytest
from support.marks import slow
from support.project import Project, finish, kill, wait_until
from support.slurm import Slurm

pytestmark = pytest.mark.skipif(
    not os.environ.get("SAAGE_SLURM_TESTS"), reason="set SAAGE_SLURM_TESTS=1"
)

CONFIG = """
executors:
  cluster: {type: slurm, poll: 0.2, lag: 30, time: 90s, mem: 10M}
  hasty: {type: slurm, poll: 0.2, lag: 0.5, reruns: 0}
  closed: {type: slurm, poll: 0.2, partition: closed}
  wrong: {type: slurm, poll: 0.2, partition: nowhere}
  apart: {type: slurm, poll: 0.5, partition: apart, time: 1h}
"""
GATED = "echo ran >>count; echo before; until [ -e go ]; do sleep 0.05; done; echo n=7"
SILENT = "echo 'Unable to contact slurm controller' >&2; exit 1"


def one_job(project, run=GATED, on="cluster", more=""):
    project.write("engine.yaml", CONFIG)
    step = f"{{id: job, type: command, runs_on: {on}, run: '{run}', set: {{n: 'n=(.*)'}}, {more}}}"
    return project.flow(f"workflow: [{step}]\noutputs: {{result: results.job}}")


def start(project, **popen):
    return project.spawn(*project.run_args("--config", "engine.yaml"), **popen)


def run(project, code=0):
    return project.run("--config", "engine.yaml", code=code)


def running(project, **options):
    engine = start(one_job(project, **options))
    wait_until(lambda: project.lines("count"))
    return engine


@pytest.fixture(scope="module")
def daemons():
    slurm = Slurm()
    try:
        slurm.wait_until_ready()
        yield slurm
    finally:
        slurm.close()


@pytest.fixture(scope="module", autouse=True)
def overdue(daemons, tmp_path_factory):
    """A run whose job is past its time. Slurm looks only every 30 s, so other tests go on."""
    project = one_job(Project(tmp_path_factory.mktemp("overdue")), on="apart")
    shims = project.folder / "bin"
    shims.mkdir()
    for shim in daemons.programs.iterdir():  # which no other test can count or break
        lines = shim.read_text().splitlines()
        project.write(f"bin/{shim.name}", "\n".join(lines[::2])).chmod(0o755)
    environment = {"HOME": str(project.folder), "PATH": f"{shims}:{os.environ['PATH']}"}
    engine = start(project, env=environment)
    wait_until(lambda: project.lines("count"))
    (job,) = daemons.jobs(partitions="apart")
    daemons("scontrol", "update", f"JobId={job}", "EndTime=now+1")
    yield engine
    project.close()


@pytest.fixture(autouse=True)
def slurm(daemons, monkeypatch):
    daemons.reset()
    monkeypatch.setenv("PATH", f"{daemons.programs}:{os.environ['PATH']}")
    return daemons


def test_a_job_has_its_output_code_variables_and_gpus(project, slurm, monkeypatch, tmp_path):
    monkeypatch.setenv("SAAGE_HOME", str(tmp_path / "it's 100%j"))
    monkeypatch.setenv("HF_TOKEN", "hf-made-up-secret")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up-key")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    monkeypatch.setenv("SQUEUE_PARTITION", "closed")
    project.write("engine.yaml", CONFIG)
    project.flow("""
        secrets: [HF_TOKEN]
        shared: {text: "it's $(data)", where: cluster}
        workflow:
          - id: job
            type: command
            runs_on: "{{ where }}"
            gpus: 2
            env: {OWN: "{{ text }}"}
            set: {devices: 'devices=(.*)'}
            on_failure: continue
            run: |
              echo {{ text }} "$OWN" "$HF_TOKEN" "[$OPENAI_API_KEY]" "$PWD"
              echo "devices=$CUDA_VISIBLE_DEVICES"
              echo one >&2; echo two >/dev/stderr
              exit 3
        outputs: {result: results.job}
    """)
    done = run(project)
    said = f"it's $(data) it's $(data) [masked:HF_TOKEN] [] {project.folder}\ndevices=0,1\n"
    assert done.json["outputs"]["result"] == {"exit": 3, "stdout": said, "stderr": "one\ntwo\n"}
    assert done.shared["devices"] == "0,1"
    (job,) = slurm.jobs("FAILED")
    shown = slurm("scontrol", "show", "job", job) + slurm.calls("sbatch")[0]
    shown += slurm("scontrol", "write", "batch_script", job, "-")
    assert "TimeLimit=00:02:00" in shown and "made-up" not in shown
    assert not list((project.run_folder() / "spool").iterdir())


@slow
def test_a_wide_fan_out_outlives_its_engine_and_shares_each_query(project, slurm):
    project.write("engine.yaml", CONFIG)
    project.flow("""
        workflow:
          - id: all
            type: for_each
            over: range(12) | list
            max_concurrency: 12
            body:
              id: job
              type: command
              runs_on: cluster
              run: echo {{ item }} | tee -a count; until [ -e go ]; do sleep 0.3; done
        outputs: {said: "results.all | map(attribute='result.stdout') | join"}
    """)
    began = time.monotonic()
    engine = start(project)
    wait_until(lambda: len(project.lines("count")) == 12)
    kill(engine)
    asked = len(slurm.calls("squeue"))
    assert asked <= (time.monotonic() - began) / 0.2 + 1
    assert len(project.saage("runs", "--json").json[0]["commands_running"]) == 12
    assert len(slurm.calls("squeue")) < asked + 6
    follower = project.spawn("logs", "-f", "r")
    assert any("| 11" in line for line in follower.stdout)
    project.write("go", "")
    assert finish(follower).code == 0
    assert project.resume().json["outputs"]["said"].split() == [str(n) for n in range(12)]
    assert len(project.lines("count")) == len(slurm.calls("sbatch")) == 12


def test_an_engine_killed_during_sbatch_adopts_the_job_that_arrives_later(project, slurm):
    slurm.before("sbatch", "touch asked; until [ -e answer ]; do sleep 0.05; done")
    engine = start(one_job(project, "echo ran >>count; echo n=7"))
    wait_until((project.folder / "asked").exists)
    kill(engine)
    asked = len(slurm.calls("squeue"))
    engine = project.spawn("resume", "r", "--json")
    wait_until(lambda: len(slurm.calls("squeue")) > asked + 4)
    project.write("answer", "")
    assert finish(engine).shared["n"] == 7
    assert len(project.lines("count")) == len(slurm.calls("sbatch")) == 1


def test_jobs_that_waited_their_turn_to_be_submitted_use_no_rerun(project, slurm):
    slurm.before("sbatch", "until [ -e answer ]; do sleep 0.05; done")
    project.write("engine.yaml", CONFIG)
    project.flow("""
        workflow:
          - id: all
            type: for_each
            over: range(6) | list
            body: {id: job, type: command, runs_on: hasty, run: "echo {{ item }} >>count"}
            max_concurrency: 6
    """)
    engine = start(project)
    wait_until(lambda: len(slurm.calls("sbatch")) == 4)
    kill(engine)
    project.write("answer", "")
    project.resume()
    assert sorted(project.lines("count")) == list("012345")
    assert not slurm.calls("scancel")


def test_a_job_that_turns_up_after_it_was_given_up_does_nothing(project, slurm):
    late = f'cat >late.sh; printf "%s\\n" "$@" >late.args; {SILENT}'
    slurm.before("sbatch", f"if [ ! -e late.sh ]; then {late}; fi")
    assert run(one_job(project, "echo ran >>count; echo n=7")).shared["n"] == 7
    job = slurm("sbatch", "--parsable", *project.lines("late.args"), project.folder / "late.sh")
    wait_until(lambda: job.strip() in slurm.jobs("FAILED"))
    assert project.lines("count") == ["ran"]


def test_a_silent_scheduler_is_waited_for_and_a_forgotten_job_is_read_from_disk(project, slurm):
    engine = running(project)
    slurm.before("squeue", SILENT)
    assert any("does not answer" in line for line in engine.stderr)
    kill(engine)
    assert project.saage("runs", "--json").json[0]["commands_running"] == ["job"]
    project.write("go", "")
    wait_until(lambda: not slurm.jobs())
    slurm.before("squeue", "exit 0")
    assert project.resume().shared["n"] == 7
    assert len(slurm.calls("sbatch")) == 1


def test_output_that_a_shared_disk_shows_late_is_waited_for(project, slurm):
    kill(running(project))
    project.write("go", "")
    wait_until(lambda: not slurm.jobs())
    (out,) = (project.run_folder() / "spool").glob("*.out")
    whole, asked = out.read_bytes(), len(slurm.calls("squeue"))
    out.write_bytes(whole[:3])
    engine = project.spawn("resume", "r", "--json")
    wait_until(lambda: len(slurm.calls("squeue")) > asked + 3)
    out.write_bytes(whole)
    assert finish(engine).shared["n"] == 7


def test_a_pre_empted_job_runs_again_although_it_left_with_0(project, slurm):
    engine = running(project, run=f'trap "echo n=1; exit 0" TERM; {GATED}', more="gpus: 1")
    slurm("sbatch", "--partition=urgent", "--gres=gpu:2", "--wrap=:")
    wait_until(lambda: len(project.lines("count")) == 2)
    project.write("go", "")
    done = finish(engine)
    assert done.json["outputs"]["result"]["stdout"] == "before\nn=7\n"
    assert "was pre-empted" in done.stderr


@slow
def test_a_requeued_job_is_followed_and_only_its_last_run_counts(project, slurm):
    engine = running(project)
    (job,) = slurm.jobs()
    slurm("scontrol", "requeue", job)
    wait_until(lambda: slurm.jobs("PENDING"))
    project.write("go", "")
    assert finish(engine).json["outputs"]["result"]["stdout"] == "before\nn=7\n"
    assert (len(project.lines("count")), len(slurm.calls("sbatch"))) == (2, 1)


def test_ctrl_c_cancels_the_job_and_resume_submits_it_again(project, slurm):
    engine = running(project)
    engine.send_signal(signal.SIGINT)
    assert finish(engine).code == 130
    assert not slurm.jobs()
    project.write("go", "")
    assert project.resume().shared["n"] == 7


def test_cancel_needs_no_engine_and_no_config_and_says_if_it_could_not(project, slurm):
    kill(running(project))
    (project.folder / "engine.yaml").unlink()
    slurm.before("scancel", SILENT)
    assert "may still be running" in project.saage("cancel", "r", code=2).stderr
    assert slurm.jobs()
    slurm.before("scancel")
    project.saage("cancel", "r", code=0)
    assert not slurm.jobs()


def test_a_timeout_cancels_a_job_that_is_still_queued(project, slurm):
    done = run(one_job(project, on="closed", more="timeout: 1.5"), code=1)
    assert done.error["kind"] == "timeout"
    assert not slurm.jobs()


def test_a_job_has_the_same_shell_and_pipelines(project):
    script = '[[ -d . ]] && echo n=1 && yes | head -1 >/dev/stdout && sh -c "exit 3" | cat'
    outcome = one_job(project, script).run("--config", "engine.yaml", code=1)
    assert outcome.shared["results"]["job"]["stdout"] == "n=1\ny\n"
    assert "exited with 3 in a pipeline" in outcome.error["message"]


def test_a_timeout_cancels_a_job_with_no_engine(project, slurm):
    kill(running(project, more="timeout: 4"))
    wait_until(lambda: not slurm.jobs(states="running", partitions="main"))
    assert project.resume(code=1).error["kind"] == "timeout"
    assert project.lines("count") == ["ran"]


def test_a_job_that_someone_else_cancels_has_failed(project, slurm):
    engine = running(project)
    slurm("scancel", *slurm.jobs())
    error = finish(engine).error
    assert error["kind"] == "job_failed" and "cancelled from outside" in error["message"]


@pytest.mark.parametrize(
    ("state", "words"), [("OUT_OF_MEMORY", "out of memory"), ("NODE_FAIL", "node.*used up")]
)
def test_what_slurm_says_beats_the_exit_code(project, slurm, state, words):
    slurm.before("squeue", f'real "$@" | sed s/^COMPLETED/{state}/; exit')
    error = run(one_job(project, "echo n=7", on="hasty"), code=1).error
    assert error["kind"] == "job_failed" and re.search(words, error["message"])


def test_a_refusal_and_a_missing_scheduler_fail_the_step_with_the_cause(project, slurm):
    assert "invalid partition" in run(one_job(project, on="wrong"), code=1).error["message"]
    slurm.before("squeue", SILENT)
    assert "Unable to contact" in project.resume(code=1).error["message"]


def test_a_full_queue_is_waited_out(project, slurm):
    slurm.before("sbatch", "mkdir once && echo QOSMaxSubmitJobPerUserLimit >&2 && exit 1")
    assert run(one_job(project, "echo n=7", on="hasty")).shared["n"] == 7


def test_slurms_time_limit_is_a_timeout_that_says_so(overdue):
    error = finish(overdue).error
    assert error["kind"] == "timeout" and "time limit" in error["message"]
