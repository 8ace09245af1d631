import json
import os
import re
import subprocess

import pytest
from support.project import finish, kill, wait_until
from support.ray_cluster import Ray

pytestmark = pytest.mark.skipif(
    not os.environ.get("SAAGE_RAY_TESTS"), reason="set SAAGE_RAY_TESTS=1"
)

CONFIG = """
executors:
  apart: {type: ray, address: "ADDRESS", poll: 0.2, keep: ["*.txt"]}
  shared: {type: ray, address: "ADDRESS/", poll: 0.2, shared: true}
"""
# Each run leaves a line; the lock is free again when its shell is dead.
GATED = "exec 8>lock; flock 8; echo ran >>count; until [ -e go ]; do sleep 0.05; done; echo n=7"


@pytest.fixture(scope="module")
def daemons():
    ray = Ray()
    try:
        ray.wait_until_ready()
        yield ray
    finally:
        ray.close()


@pytest.fixture(autouse=True)
def ray(daemons, project, monkeypatch):
    daemons.refused = None
    daemons.requests.clear()
    monkeypatch.setenv("RAY_AUTH_TOKEN", daemons.token)
    project.write("engine.yaml", CONFIG.replace("ADDRESS", daemons.address))
    return daemons


def one_job(project, run=GATED, more=""):
    step = f"id: job, type: command, runs_on: shared, run: '{run}', set: {{n: 'n=(.*)'}}, {more}"
    return project.flow(f"workflow: [{{{step}}}]")


def start(project):
    return project.spawn(*project.run_args("--config", "engine.yaml"))


def job_names(project):
    intents = (record for record in project.ledger() if record["t"] == "intent")
    return [intent["value"]["token"] for intent in intents if intent["kind"] == "command"]


def test_the_workspace_goes_out_and_kept_files_come_back(project, ray, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf-made-up-secret")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up-key")
    project.write(".gitignore", "private\n*.pt\n")
    project.write("private", "")
    project.write("src/tool.sh", "#!/bin/sh\necho tool é").chmod(0o755)
    (project.folder / "tool").symlink_to("src/tool.sh")
    project.flow("""
        secrets: [HF_TOKEN]
        workflow:
          - id: inside
            type: sequence
            worktree: {keep: ["*.pt"]}
            body:
              - id: train
                type: command
                runs_on: apart
                gpus: 1
                env: {OWN: "it's $(data)"}
                on_failure: continue
                run: |
                  ./tool; ls private 2>/dev/null || echo "$OWN" "[$OPENAI_API_KEY]"
                  mkdir out; head -c 3000000 /dev/urandom >out/model.pt; cksum <out/model.pt >sum.txt
                  touch scrap
                  echo "gpu=$CUDA_VISIBLE_DEVICES"; printf 'exit| 0\\n\\377%s' "$HF_TOKEN" >&2
                  exit 3
              - {id: check, type: command, runs_on: apart, run: cksum <out/model.pt | cmp - sum.txt}
        outputs: {result: results.train}
    """)
    result = project.run("--config", "engine.yaml").json["outputs"]["result"]
    assert re.fullmatch(r"tool é\nit's \$\(data\) \[\]\ngpu=[01]\n", result["stdout"])
    assert (result["exit"], result["stderr"]) == (3, "exit| 0\n\ufffd[masked:HF_TOKEN]")
    summed = subprocess.check_output("cksum <out/model.pt", shell=True, text=True)
    assert summed == project.read("sum.txt")
    assert not (project.folder / "scrap").exists()
    assert "made-up" not in json.dumps(ray.jobs())


def test_a_job_has_the_same_shell_and_pipelines(project):
    script = '[[ -d . ]] && echo n=1 && yes | head -1 >/dev/stdout && sh -c "exit 3" | cat'
    outcome = one_job(project, script).run("--config", "engine.yaml", code=1)
    assert outcome.shared["results"]["job"]["stdout"] == "n=1\ny\n"
    assert "exited with 3 in a pipeline" in outcome.error["message"]


def test_a_fan_out_outlives_its_engine_and_an_outage(project, ray):
    project.flow("""
        workflow:
          - id: all
            type: for_each
            over: [0, 1, 2]
            max_concurrency: 3
            body:
              id: job
              type: command
              runs_on: shared
              run: echo item {{ item }} | tee -a count; until [ -e go ]; do sleep 0.1; done; echo end
        outputs: {said: "results.all | map(attribute='result.stdout') | join"}
    """)
    engine = start(project)
    spool = project.run_folder() / "spool"
    wait_until(lambda: sum(bool(file.stat().st_size) for file in spool.glob("*.out")) == 3)
    kill(engine)
    fetches = [request for request in ray.requests if request.endswith("/logs")]
    assert len(fetches) <= ray.requests.count("GET /api/jobs/")
    assert len(project.saage("runs", "--json").json[0]["commands_running"]) == 3
    project.write("go", "")
    assert project.saage("logs", "-f", "r").stdout.count("    | end") == 3
    ray.refused = "."
    engine = project.spawn("resume", "r", "--json")
    assert any("does not answer" in line for line in engine.stderr)
    ray.refused = None
    said = finish(engine).json["outputs"]["said"]
    assert said == "".join(f"item {item}\nend\n" for item in range(3))
    assert len(project.lines("count")) == ray.requests.count("POST /api/jobs/") == 3


def test_a_submission_of_unknown_fate_has_its_name_taken_before_the_next(project, ray):
    ray.refused = "POST"
    engine = start(one_job(project, "echo ran >>count; echo n=7"))
    wait_until(lambda: "POST /api/jobs/" in ray.requests)
    kill(engine)
    ray.refused = None
    assert project.resume().shared["n"] == 7
    first, _ = job_names(project)
    assert ray.jobs()[first]["entrypoint"] == "true"
    assert project.lines("count") == ["ran"]


def test_a_job_whose_supervisor_dies_runs_again_and_cancel_needs_no_engine(project, ray):
    supervisor = '$(cut -d" " -f4 /proc/$PPID/stat)'
    dying = f"if mkdir once; then kill -9 {supervisor}; exit; fi"
    engine = start(one_job(project, f"{dying}; {GATED}"))
    wait_until(lambda: project.lines("count"))
    kill(engine)
    assert "lost its node or its supervisor" in engine.stderr.read()
    project.saage("cancel", "r")
    assert ray.jobs()[job_names(project)[-1]]["status"] == "STOPPED"
    assert subprocess.call(["flock", "--wait=30", "lock", "true"]) == 0


def test_a_job_that_timed_out_while_pending_does_not_run_later(project, ray):
    project.flow(f"""
        workflow:
          - id: both
            type: parallel
            body:
              - {{id: hog, type: command, runs_on: shared, gpus: 2, run: '{GATED}'}}
              - id: next
                type: sequence
                body:
                  - {{id: wait, type: command, run: 'until [ -e count ]; do sleep 0.05; done'}}
                  - {{id: late, type: command, runs_on: shared, gpus: 1, run: echo late >>count,
                     timeout: 1, on_failure: continue}}
                  - {{id: free, type: command, run: touch go}}
    """)
    assert project.run("--config", "engine.yaml").json["tolerated"][0]["kind"] == "timeout"
    wait_until(lambda: all(job["end_time"] for job in ray.jobs().values()))
    assert project.lines("count") == ["ran"]


def test_a_climb_evaluates_its_candidates_there_and_keeps_the_winners_files(project):
    project.write(".gitignore", "*.pt")
    project.write("level", "1")
    project.flow("""
        workflow:
          - id: climb
            type: hill_climb
            metric: score
            max_iterations: 1
            candidates: 2
            keep: [model.pt]
            propose: {id: idea, type: command, run: 'echo 2$(sh -c "echo \\$\\$") >level'}
            evaluate:
              {id: try, type: command, runs_on: apart, run: tee model.pt <level, set: {score: '\\d+'}}
        outputs: {best: results.climb.best}
    """)
    best = project.run("--config", "engine.yaml").json["outputs"]["best"]
    assert best > 1 and project.lines("model.pt") == project.lines("level") == [str(best)]


def test_force_follows_a_cluster_to_its_new_address(project, ray):
    engine = start(one_job(project))
    wait_until(lambda: project.lines("count"))
    kill(engine)
    ledger = project.run_folder() / "ledger.jsonl"
    ledger.write_text(ledger.read_text().replace(ray.address, f"{ray.address}/gone"))
    project.write("go", "")
    assert project.resume("--force").shared["n"] == 7
    assert project.lines("count") == ["ran"]


def test_a_missing_token_is_named(project, monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    done = one_job(project).run("--config", "engine.yaml", code=1)
    assert "RAY_AUTH_TOKEN" in done.error["message"]
