"""Runs the shipped flows on a test's own workspace, with only the model scripted."""

import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
PASS = "ACTION: pass"


def start(project, flow, replies, knobs, run_id="r", code=0):
    script = project.folder.parent / f"{run_id}.yaml"
    script.write_text(yaml.safe_dump({"replies": replies, "set": knobs}))
    scripted = ("--provider", "scripted", "--script", script, "--run-id", run_id, "--json")
    return project.saage("run", ROOT / flow, "--workspace", project.folder, *scripted, code=code)


def writes(files, say="Done.", **more):
    calls = [{"write_file": {"path": path, "content": text}} for path, text in files.items()]
    return [{"calls": calls}, {"text": say, **more}]


def git(*arguments):
    ran = subprocess.run(["git", *map(str, arguments)], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.rstrip("\n")


def commit_all(message="Start"):
    git("add", "-A")
    git("commit", "-qm", message)
    return git("rev-parse", "HEAD")


def make_repository(project, files):
    for name, text in files.items():
        project.write(name, text)
    git("init", "-qb", "main")
    git("config", "user.name", "test")
    git("config", "user.email", "test@example.com")
    return commit_all()


def question(outcome):
    (gate,) = outcome.json["gates"]
    return gate["prompt"]


def finished(project, step_id, run_id="r"):
    """The paths at which that step has run."""
    records = (r for r in project.ledger(run_id) if r["t"] == "finished")
    return [r["path"] for r in records if r.get("id") == step_id and r.get("status") != "skipped"]
