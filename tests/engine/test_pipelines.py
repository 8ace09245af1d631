import os
import shlex
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.steps import agent, save, sh, use

from saage.shell.pipefail import with_pipefail

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX programs")
bash = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
PYTHON = shlex.quote(sys.executable) + " -E"
ENDLESS = "-c 'while True: print(1)'"


def results(project, *scripts):
    """The exit code and the words on stdout of each."""
    steps = [sh(f"s{n}", script, on_failure="continue") for n, script in enumerate(scripts)]
    found = save(project, *steps).run().shared["results"].values()
    return {s: (r["exit"], r["stdout"].split()) for s, r in zip(scripts, found, strict=True)}


def test_a_failure_anywhere_in_a_pipeline_fails_the_step(project, any_shell):
    failing = results(
        project,
        "false | cat",
        "true | sh -c 'exit 3' | cat",
        "cat missing | sort | head -1",
        "grep x missing | wc -l >/dev/null",
        "{ false; echo unreached; } | cat\ntrue",
        "x=$(false | cat)\necho unreached",
        "false | cat && echo unreached",
        "f() { return 4; }; f | cat",
        "sh -c 'kill -PIPE $$' | cat",
        f"{PYTHON} -c 'print(1); 1 / 0' | head -1 >/dev/null",
        f"{PYTHON} -c 'print(1); 1 / 0' | true",
        f"{PYTHON} -c 'raise BrokenPipeError' 2>&1 | tee log >/dev/null",
        f"{PYTHON} {ENDLESS} | head -1 >/dev/null; sh -c 'sleep 0.1; exit 1' | true",
    )
    assert [script for script, (code, _) in failing.items() if code == 0] == []
    has_pipefail = os.path.basename(os.environ["SAAGE_SHELL"]) == "bash"
    assert not has_pipefail or not any(words for _, words in failing.values())


def test_a_command_that_a_closed_pipe_cut_off_is_no_failure(project, any_shell):
    passing = results(
        project,
        "yes 1 | head -1",
        "yes 1 | cat | sed s/a/b/ | head -1",
        "while :; do echo 1; done | head -1",
        "x=$(yes 1 | head -1)\ny=`yes | head -1`\necho $x",
        "if seq 1000000 | grep -q 2; then echo 1; fi",
        "seq 1000000 | xargs -n 1000 printf '%s\\n' | head -1",
        f"{PYTHON} {ENDLESS} | head -1",
        f"{PYTHON} -u {ENDLESS} | head -1",
        f"{PYTHON} {ENDLESS} 2>&1 | head -1",
        "{ false || true; } | echo 1",
        "false; echo $? | cat",
        "cat <<EOF | cat\n1\nEOF",
    )
    assert {script: result for script, result in passing.items() if result != (0, ["1"])} == {}


def test_counting_no_matches_gives_zero(project):
    counts = results(
        project, "grep TODO /dev/null | wc -l", "LC_ALL=C grep a /dev/null | grep -v b |\n wc -l"
    )
    assert list(counts.values()) == [(0, ["0"])] * 2


def test_a_condition_that_ends_in_grep_asks_only_what_was_printed(project, any_shell):
    tests = "sh -c 'echo FAILED; exit 1' 2>&1"
    expected = {
        f"if {tests} | sort | grep -Eq 'FAILED|ERROR'; then echo bad; fi": (0, ["bad"]),
        f"! {tests} | grep FAILED": (1, ["FAILED"]),
        f"{tests} | grep -q FAILED && echo bad || echo good": (0, ["bad"]),
        f"{tests} | grep -q FAILED": (1, []),
    }
    assert results(project, *expected) == expected


@bash
def test_output_by_way_of_a_child_arrives(project):
    late = "exec > >(sleep 0.05; cat); echo 1"
    assert results(project, late, f"{late}; sleep 0.3") == {
        late: (0, ["1"]),
        f"{late}; sleep 0.3": (0, ["1"]),
    }


def test_the_failure_names_the_command_and_its_advice_works(project):
    project.write("train.sh", "echo loss=1; exit 3")
    flow = {"shared": {"name": "a b"}}
    error = (
        save(project, sh("c", "sh train.sh {{ name }} 2>&1 | tee log"), **flow).run(code=1).error
    )
    assert "`sh train.sh 'a b' 2>&1` exited with 3 in a pipeline" in error["message"]
    assert error["message"].endswith("\nloss=1")
    advised = error["message"].split("write `")[1].split("...`")[0]
    save(project, sh("c", advised + "tee log")).resume("--force")
    assert project.lines("log") == ["loss=1"]


@bash
def test_what_bash_offers_still_works(project):
    expected = {
        "set +o pipefail; false | echo 1": (0, ["1"]),
        "sh -c 'exit 3' | cat; echo ${PIPESTATUS[@]}": (0, ["3", "0"]),
        "sleep 5 & jobs -p | wc -l; kill $!": (0, ["1"]),
        "if [[ -d . ]]; then exit 1; fi": (1, []),
        "if false | tee log; then echo ships; fi": (0, []),
        "shopt -s extglob\nmkdir d; cd d; touch a b c; rm !(a|b); ls | cat": (0, ["a", "b"]),
        "set -E; trap 'echo undone >&9' ERR; exec 9>&1; yes 1 | head -1": (0, ["1"]),
        "echo 'a\\nb'": (0, ["a\\nb"]),
        "true\nnosuch 2>&1 | grep -o 'line [0-9]*'": (127, ["line", "2"]),
    }
    assert results(project, *expected) == expected


@bash
def test_an_agents_command_has_bash_and_its_usual_pipeline_status(project):
    project.write("env.sh", "X=1")
    call = use("run_command", command="source env.sh && [[ $X = 1 ]] && false | true")
    save(project, agent(), replies={"a": [call, "Done."]}).run()
    assert [r["value"] for r in project.ledger() if r.get("kind") == "tool"] == ["exit code: 0"]


COMMANDS = ["cat", "awk '{ print $0 \"|\" } END { print NR }'", "awk 'END { exit 3 }'"]
FORMS = [  # each reads all of its input, so that no pipe closes early
    "{0} | {1}",
    "{0} && {1}",
    "{0} || {1}",
    "{{ {0}; {1}; }}",
    "( {0} # |\n{1} )",
    "{{ ! {{ {0}; }} |\n{1}; }}",
    "if {0}; then {1}; fi",
    "for i in 1 2; do {0}; {1}; done",
    "case a in b|a) {0};; c) {1};; esac",
    '{{ x="$( {0} )"; echo "$x" | {1}; }}',
    "{{ f() {{ {0}; }}; f | {1}; }}",
]
SCRIPTS = st.recursive(
    st.sampled_from(COMMANDS),
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner),
    max_leaves=6,
)


@bash
@settings(max_examples=60)
@given(st.sampled_from(["", "set -e; "]), SCRIPTS)
def test_it_is_pipefail_where_no_pipe_closes_early(errexit, script):
    def outcome(text):
        done = subprocess.run(["bash", "-c", text], capture_output=True, input=b"")
        return done.returncode, done.stdout

    script = errexit + script
    assert outcome(with_pipefail(script, script)) == outcome(f"set -o pipefail; {script}")
