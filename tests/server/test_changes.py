"""A job's changes over HTTP: the API, and what the pages hold."""

import html
import re
import subprocess

import pytest
from support import reviewed
from support.project import wait_until
from support.reviewed import command

from saage import api
from saage.values import head_and_tail
from saage.views.diff import Patch

start, work = reviewed.start, reviewed.work

TWO_STEPS = """
    snapshots: true
    shared: {word: one}
    workflow:
      - {id: first, type: command, run: echo a > a.txt}
      - {id: second, type: command, run: "echo {{ word }} > b.txt"}
    outputs: {word: word}
"""


def shown(served, address, **query):
    """Each file on the page: its heading, and its rows as (old, new, text)."""
    answer = served.client.get(address, params=query)
    assert answer.status_code == 200, answer.text

    def text(markup):
        return html.unescape(re.sub(r"<.*?>", "", markup)).strip("\n")

    row = r'<div class="row \w+"(?: data-old="(\d+)")?(?: data-new="(\d+)")?>(.*)</div>'
    return {
        text(re.search(r"<summary><span>(.*)</span><span class=.counts", file)[1]): [
            (old, new, text(line)) for old, new, line in re.findall(row, file) if old or new
        ]
        for file in answer.text.split('<details class="file"')[1:]
    }


def test_diff_undo_compare_and_apply(served, start, work):
    job = start(TWO_STEPS)
    at = f"/api/jobs/{job}"
    whole = served.get(f"{at}/diff")
    assert (whole["job_id"], whole["files"]) == (job, {"a.txt": "added", "b.txt": "added"})
    subprocess.run(
        ["git", "apply", "-R", "--check"], input=whole["patch"].encode(), cwd=work, check=True
    )
    assert served.get(f"{at}/diff", step="second")["files"] == {"b.txt": "added"}
    assert served.client.get(f"{at}/diff?step=third").status_code == 404
    assert served.post(f"{at}/undo", 422, keep=["a\0"])["fields"]
    assert "no worktree" in served.post(f"{at}/apply", 409)["detail"]

    fork = api.fork_run(job, "second", knobs={"word": "two"}).run_id
    compared = served.get(f"{at}/compare/{fork}")
    assert "-one\n+two\n" in compared["patch"] and compared["runs"][1]["forked_from"] == job
    assert served.client.get(f"{at}/compare/{fork[:5]}").status_code == 404
    assert "saage" not in served.post(f"/api/jobs/{fork}/apply", 409)["detail"].split("\n")[0][-60:]

    assert "not undone" in served.post(f"{at}/undo", 409, redo=True)["detail"]
    assert served.post(f"{at}/undo", step="second", redo=False)["files"] == ["b.txt"]
    assert "undone already" in served.post(f"{at}/undo", 409, step="second", redo=False)["detail"]
    assert not (work / "b.txt").exists() and "undone" in served.get(f"{at}/diff")["notes"][0]
    assert served.post(f"/api/jobs/{fork}/apply")["files"] == ["b.txt"]
    assert (work / "b.txt").read_text() == "two\n"
    assert not served.post(f"/api/jobs/{fork}/undo")["is_redo"]
    assert served.post(f"/api/jobs/{fork}/undo")["is_redo"]


def test_every_kind_of_file(served, start, work):
    for name in ("gone", "mode", "private", "kind", "dos"):
        (work / name).write_text("x\n")
    key = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASC\nBKcwggSjAgEAAoIBAQC7VJTUt9Us8cKj"
    (served.home / "credentials.toml").write_text(f"[secrets]\nPEM = '''{key}'''")
    (served.home / "credentials.toml").chmod(0o600)
    (work.parent / "key").write_text(key + "\n")
    try:
        job = start(
            command(r"""
                rm gone kind; ln -s mode kind; chmod +x mode; chmod 600 private; touch empty
                printf 'x\r\n++ y' > dos; printf '\0\1' > blob; cp ../key key
                echo '<b id=injected>' > 'a "b" b'; echo 1 > "$(printf 'caf\351\nz')"
                printf 'if \342\200\256ok\342\200\213\033[2J\351\n# no\ndiff --git a/x b/x\n' > é.py
            """)
        )
        files = shown(served, f"/jobs/{job}/changes")
    finally:
        (served.home / "credentials.toml").unlink()
    assert files == {
        'a "b" b new': [("", "1", "+<b id=injected>")],
        "blob new binary": [],
        "caf\\xe9<U+000A>z new": [("", "1", "+1")],
        "dos": [("1", "", "-x"), ("", "1", "+x"), ("", "2", "+++ y")],
        "empty new": [],
        "gone deleted": [("1", "", "-x")],
        "key new": [("", "1", "+[masked:PEM]"), ("", "2", "+[masked:PEM]")],
        "kind deleted": [("1", "", "-x")],
        "kind new link a later change": [("", "1", "+mode")],
        "mode made executable": [],
        "é.py new": [
            ("", "1", "+if <U+202E>ok<U+200B><U+001B>[2J\\xe9"),
            ("", "2", "+# no"),
            ("", "3", "+diff --git a/x b/x"),
        ],
    }
    page = served.client.get(f"/jobs/{job}/changes").text
    assert "<b id=injected>" not in page and 'class="cr"' in page and "No newline at end" in page
    assert "the mode of private was changed" in page


def test_a_path_that_a_person_edited_between_two_steps(served, start, work):
    job = start("""
        snapshots: true
        workflow:
          - {id: first, type: command, run: echo a > a.txt}
          - {id: wait, type: gate, prompt: Go on}
          - {id: second, type: command, run: echo c > a.txt}
    """)
    (work / "a.txt").write_text("b\n")
    api.answer_gate(job, approved=True)
    assert shown(served, f"/jobs/{job}/changes") == {
        "a.txt new": [("", "1", "+a")],
        "a.txt a later change": [("1", "", "-b"), ("", "1", "+c")],
    }


def test_every_character_of_a_long_line_can_be_reached(served, start, work):
    (work.parent / "line").write_text(line := "".join(map(str, range(60_000))))
    job = start(command("cp ../line line"))
    part, found = served.client.get(f"/jobs/{job}/changes").text, ""
    while True:
        assert len(part) < 150_000
        found += "".join(re.findall(r'data-new="1"><code>(.*)</code>', part))
        if not (gap := re.search(r'data-from="(.*?)"', part)):
            break
        part = served.client.get(html.unescape(gap[1])).text
    assert found == f"+{line}"


ASK = "{id: ask, type: gate, prompt: Well}"
EDIT = "{id: edit, type: command, run: echo 2 > value}"
CLIMB = """type: hill_climb, metric: score, max_iterations: 1,
    evaluate: {id: judge, type: command, run: cat value, set: {score: '\\d+'}}"""


@pytest.mark.parametrize(
    "step",
    [
        f"type: sequence, worktree: true, body: [{EDIT}, {ASK}]",
        f"type: command, run: echo 2 > value, worktree: {{verify: {ASK}}}",
        f"{CLIMB}, propose: [{EDIT}, {ASK}]",
        f"{CLIMB}, propose: {EDIT}, verify: {ASK}",
    ],
    ids=["worktree", "its verify", "a proposal", "a climb's verify"],
)
def test_a_gate_in_a_worktree_shows_the_changes_made_there(served, start, work, step):
    (work / "value").write_text("1\n")
    before = "{id: before, type: command, run: echo x > other}"
    job = start(f"{{snapshots: true, workflow: [{before}, {{id: apart, {step}}}]}}")
    (gate,) = served.until(job, "waiting")["gates"]
    expected = {"value": [("1", "", "-1"), ("", "1", "+2")]}
    assert shown(served, f"/jobs/{job}/changes", gate=gate["id"]) == expected
    assert api.diff_run(job, gate["path"]).files == {"value": "changed"}
    assert list(shown(served, f"/jobs/{job}/changes")) == ["other new"]
    assert api.answer_gate(job, approved=True).status == "completed"
    assert (work / "value").read_text() == "2\n"
    later = served.client.get(f"/jobs/{job}/changes", params={"gate": gate["id"]}).text
    assert "no longer waits" in later and "/changes?step=apart" in later


def test_a_run_without_snapshots_and_a_step_in_a_worktree_say_why(served, start):
    flow = f"workflow: [{{id: apart, type: sequence, worktree: true, body: [{EDIT}]}}]"
    job = start(flow)
    page = served.client.get(f"/jobs/{job}/changes").text
    assert "does not record" in page and "<code>value</code>" in page
    assert "does not record" in served.client.get(f"/jobs/{job}/changes/files").text
    assert "no snapshots" in served.client.get(f"/api/jobs/{job}/diff").json()["detail"]
    assert "cannot be compared" in served.client.get(f"/compare?a={job}&b={job}").text
    assert "works in a worktree" in served.client.get(f"/jobs/{job}/changes?step=edit").text


def test_a_live_run_keeps_its_version_until_its_files_change(served, start, work):
    job = start(
        """
        snapshots: true
        workflow:
          - {id: one, type: command, run: echo 1 > a}
          - {id: idle, type: command, run: "until [ -e ../go ]; do sleep 0.02; done"}
          - {id: two, type: command, run: "until [ -e ../on ]; do sleep 0.02; done; echo 2 > b"}
        """,
        detach=True,
    )
    address = f"/jobs/{job}/changes"
    page = wait_until(lambda: "+1<" in (text := served.client.get(address).text) and text)
    have = {"Saage-Have": re.search(r'data-version="(diff-.*?)"', page)[1]}
    assert "Undo" not in page
    assert "saage " not in served.post(f"/api/jobs/{job}/undo", 409)["detail"]
    (work.parent / "go").touch()
    wait_until(lambda: served.get(f"/api/jobs/{job}")["position"] == "two")
    again = served.client.get(address, headers=have).text
    assert "out of date" not in again and 'class="row' not in again
    (work.parent / "on").touch()
    served.until(job, "completed")
    again = served.client.get(address, headers=have).text
    assert "out of date" in again and have["Saage-Have"] in again and " disabled>Undo" in again
    assert list(shown(served, f"{address}/files", step="two")) == ["b new"]
    forgotten = served.client.get(f"{address}/lines?version=0&file=0&start=0&end=9")
    assert forgotten.status_code == 409


def test_a_cut_diff_gives_no_wrong_numbers():
    whole = "diff --git a/a b/a\n--- a/a\n+++ b/a\n@@ -1,0 +1,200 @@\n" + "+x\n" * 200
    first, rest = Patch(head_and_tail(f"{whole}@@ -9 +300 @@\n+y\n", 300)).files
    assert (first.path, first.rows[1].new) == ("a", 1)
    assert [row.new for row in rest.rows if row.new] == [300]
