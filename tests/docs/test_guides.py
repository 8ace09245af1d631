"""The README and the guides work as written, in a repository that has uncommitted work."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from support.project import Outcome
from support.repos import commit_all, git
from support.standin import StandIn, call

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^(?:[^\n]*`(\S+)`:\n\n)?```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)

CALC = "def add(a, b):\n    return a - b\n\n\ndef double(a):\n    return 2 * a\n"
MINE = "\n\ndef half(a):\n    return a / 2\n"
FIX = (call("edit_file", path="calc.py", old="a - b", new="a + b"), "Make add() add")
FINDING = {"file": "calc.py", "line": 2, "severity": "high", "problem": "Wrong.", "fix": "Add."}


class Reader:
    """Types a page's commands in order, and saves the files that it shows."""

    def __init__(self, project, shell, page):
        self._project, self._shell, self._steps = project, shell, []
        for file, language, text in BLOCK.findall((ROOT / page).read_text("utf-8")):
            if language == "sh":
                self._steps += text.replace("\\\n", "").splitlines()
            elif file:
                self._steps.append((file, text))

    def skip_to(self, start):
        while not str(self._steps[0]).startswith(start):
            del self._steps[0]

    def through(self, start):
        """Up to the next command that starts so, whose output it returns."""
        while True:
            if isinstance(step := self._steps.pop(0), tuple):
                self._project.write(*step)
                continue
            done = self._type(step)
            assert done.code == (3 if " is waiting " in done.stderr else 0), done.stderr
            if step.startswith(start):
                return done.stdout

    def _type(self, line):
        program, *words = shlex.split(line, comments=True)
        if program == "saage" and ">" not in words:
            return self._project.saage(*words)  # in this process, which is quicker
        done = self._shell(line)
        return Outcome(done.returncode, done.stdout, done.stderr)


@pytest.fixture
def read(project, shell):
    return lambda page: Reader(project, shell, page)


@pytest.fixture
def model(home):
    with StandIn() as server:
        provider = {"type": "local", "model": "m", "base_url": server.url()}
        provider["price"] = {"input": 1, "output": 1}
        (home / ".saage").mkdir()
        (home / ".saage/config.yaml").write_text(yaml.safe_dump({"provider": provider}))
        yield server


@pytest.fixture
def before(project):
    """Work that is staged, unstaged, untracked, and in the file that the agent will edit."""
    project.write(".gitignore", "__pycache__\n")
    project.write("conftest.py", "")
    project.write("calc.py", CALC)
    project.write("tests/unit/test_calc.py", "import calc\ndef test(): assert calc.add(2, 3) == 5")
    project.write("bench.py", "import calc\nprint(f'seconds={calc.double(4)}')")
    project.write("notes.txt", "committed\n")
    commit_all(project, "user.name=t", "user.email=t@example.com")
    project.write("notes.txt", "staged\n")
    git("add", "notes.txt")
    project.write("notes.txt", "not staged\n")
    project.write("calc.py", CALC + MINE)
    project.write("untracked.txt", "mine\n")
    return uncommitted(project)


def uncommitted(project):
    changes = [changed_lines(git("diff")), changed_lines(git("diff", "--cached"))]
    return changes, project.read("untracked.txt")


def changed_lines(diff):
    return re.findall(r"^[-+](?![-+]{2} ).*", diff, re.MULTILINE)


def is_only_the_fix(diff):
    return changed_lines(diff) == ["-    return a - b", "+    return a + b"]


def test_the_readmes_job(project, read, model, before):
    model.queue(*FIX)
    readme = read("README.md")
    readme.skip_to("saage run")
    assert is_only_the_fix(readme.through("saage diff"))
    readme.through("saage undo")
    assert uncommitted(project) == before


def test_the_readmes_flow(project, model, before):
    model.queue(call("write_file", path="new.py", content=""), *FIX)
    blocks = BLOCK.findall((ROOT / "README.md").read_text("utf-8"))
    project.write(*next((file, text) for file, _, text in blocks if file == "flow.yaml"))
    project.run(code=3)
    project.saage("approve", "r", code=0)
    assert git("show", "--name-only", "--format=%s") == "Make add() add\n\ncalc.py\nnew.py"
    assert is_only_the_fix(git("show")) and uncommitted(project) == before


def test_fix_tests(project, read, model, before):
    model.queue(*FIX, *FIX)
    guide = read("docs/guides/fix_tests.md")
    assert "1 passed" in guide.through("saage logs")
    assert is_only_the_fix(guide.through("saage diff"))
    assert is_only_the_fix(guide.through("saage diff parser"))
    assert uncommitted(project) == before
    guide.through("saage apply")
    assert project.read("calc.py") == CALC.replace("a - b", "a + b") + MINE


def test_deliver_a_feature(project, read, model, before):
    checks = {"commands": ["grep -q 'a + b' calc.py"], "protect": []}
    plan = json.dumps({"message": "Add", "stages": [[{"task": "Add.", "fixes": [1]}]]})
    model.queue(json.dumps(checks), plan, plan, *FIX, "ACTION: pass")
    guide, start = read("docs/guides/deliver_a_feature.md"), git("rev-parse", "HEAD")
    assert is_only_the_fix(guide.through("saage diff"))
    guide.through("git show")
    assert is_only_the_fix(git("show")) and uncommitted(project) == before
    guide.through("git reset")
    assert git("rev-parse", "HEAD") == start and uncommitted(project) == before


def test_optimize_a_metric(project, read, model, before, shell):
    project.write("tests/unit/test_calc.py", "def test(): pass")
    before = uncommitted(project)
    model.queue(call("edit_file", path="calc.py", old="2 * a", new="a"), "Faster.")

    def approve_and_finish(request):
        shell("saage finish night")
        return "ACTION: pass"

    model.respond = approve_and_finish
    guide = read("docs/guides/optimize_a_metric.md")
    assert changed_lines(guide.through("saage diff")) == ["-    return 2 * a", "+    return a"]
    assert "Faster." in project.read("report.html")
    guide.through("saage undo")
    assert uncommitted(project) == before


def review(request):
    """An answer that fits every agent of code_review."""
    return json.dumps({"findings": [FINDING], "groups": [], "reason": "It is.", "real": True})


def test_review_a_branch(project, read, model, before):
    model.respond = review
    assert "calc.py:2 (high)" in read("docs/guides/review_in_ci.md").through("cat")


@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq, which GitHub's runners have")
def test_the_github_job(project, shell, model, tmp_path):
    origin = tmp_path / "origin"
    project.write("calc.py", CALC)
    commit_all(project)
    git("switch", "-qc", "topic")
    project.write("calc.py", CALC + MINE)
    project.flow("workflow: [{id: a, type: command, run: exit 9}]")
    git("add", "-A")
    git("commit", "-qm", "Add half")
    git("switch", "-q", "main")
    project.write("theirs.py", "theirs = 1\n")
    git("add", "-A")
    git("commit", "-qm", "Theirs")
    # actions/checkout leaves GitHub's trial merge checked out, and no local branch.
    git("switch", "-q", "--detach")
    git("merge", "-q", "topic", "-m", "Merge")
    origin.mkdir()
    for file in list(project.folder.iterdir()):
        file.rename(origin / file.name)
    git("init", "-q", "pr")
    git("remote", "add", "origin", str(origin), cwd="pr")
    git("fetch", "-q", "origin", "+refs/heads/*:refs/remotes/origin/*", "HEAD:pull", cwd="pr")
    git("switch", "-q", "--detach", "pull", cwd="pr")

    text = "It's `half`: $(touch ran) {{ x }}\r\nEND\ntouch ran"
    event = project.write("event.json", json.dumps({"pull_request": {"title": "T", "body": text}}))
    runner = {
        "GITHUB_BASE_REF": "main",
        "GITHUB_EVENT_PATH": str(event),
        "GITHUB_RUN_ID": "77",
        "GITHUB_STEP_SUMMARY": "summary.md",
        "ANTHROPIC_API_KEY": "made-up-key",
        "ANTHROPIC_BASE_URL": model.url("anthropic"),
    }
    blocks = BLOCK.findall((ROOT / "docs/guides/review_in_ci.md").read_text("utf-8"))
    job = next(yaml.safe_load(text) for file, _, text in blocks if file)["jobs"]["review"]
    scripts = {step["name"]: step["run"] for step in job["steps"] if "run" in step}
    assert "${{" not in "".join(scripts.values())
    model.respond = review
    reviewed = shell(scripts["Review"], **runner)
    assert reviewed.returncode == 1 and "high or worse: 1" in reviewed.stderr, reviewed.stderr
    assert shell(scripts["Show the report"], **runner).returncode == 0
    assert "calc.py:2 (high)" in project.read("summary.md")
    asked = json.dumps(model.requests[0].body)
    assert "$(touch ran) {{ x }}" in asked and "def half" in asked and "theirs" not in asked
    assert not list(project.folder.rglob("ran"))


def test_write_a_flow(project, read):
    read("docs/guides/write_a_flow.md").through("saage report")
    assert project.lines("note/work/RELEASES.md") == ["Uploads resume after a lost connection."]
    assert "Shortened." in project.read("report.html")
