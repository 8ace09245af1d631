"""Reviewing, undoing, comparing and applying changes, in a browser."""

import json

from playwright.sync_api import expect
from support import reviewed
from support.marks import slow
from support.pages import button
from support.project import wait_until
from support.reviewed import command
from support.standin import StandIn, call

from saage import api

start, work = reviewed.start, reviewed.work

REVIEWED = """
    workflow:
      - id: fix
        type: retry_loop
        max_iterations: 3
        action: {id: write, type: agent, prompt: Write it., tools: [write_file]}
        check: {id: review, type: gate, prompt: Is it right?}
"""


def row(page, text):
    return page.locator(".row").filter(has=page.get_by_text(text, exact=True))


def gate_of(served, job):
    return served.until(job, "waiting")["gates"][0]["id"]


def test_comments_become_the_note_that_the_agent_gets(page, served, start, work):
    (work / "a.py").write_text("kept\nold\n")
    lines = "".join(f"line {n}\n" for n in range(2, 200))
    with StandIn() as model, served.using(model):
        model.queue(call("read_file", path="a.py"))
        model.queue(call("write_file", path="a.py", content=f"kept\n{lines}"), "Done.")
        model.queue(call("write_file", path="b.py", content="again\n"), "Done.")
        job = start(REVIEWED.replace("[write", "[read_file, write"))
        page.set_viewport_size({"width": 390, "height": 700})
        page.goto(f"/jobs/{job}/changes?gate={(first := gate_of(served, job))}")

        page.locator(".lines").focus()
        for key in ("ArrowDown", "ArrowDown", "Enter"):
            page.keyboard.press(key)
        page.keyboard.type("Keep this.")
        page.keyboard.press("Control+Enter")
        expect(row(page, "-old")).to_be_focused()
        row(page, "+line 150").locator("code").dispatch_event("click", {"pointerType": "touch"})
        page.get_by_label("Comment on a.py, line 150").fill(long := "Rename it. " * 1000)

        page.reload()
        expect(page.get_by_label("Comment on a.py, removed line 2", exact=True)).to_have_value(
            "Keep this."
        )
        row(page, "+line 199").scroll_into_view_if_needed()
        expect(page.get_by_text("Is it right?")).to_be_in_viewport()
        assert page.locator("#asked").bounding_box()["height"] < 700 / 3
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        page.locator("[name=note]").fill("Nearly.")
        button(page, "Reject").click()

        expect(page.get_by_text("These changes are out of date.")).to_be_visible()
        expect(page.get_by_role("link", name="Review it")).to_be_visible()
        assert (
            "Nearly.\n\nComments on lines of the changes:\n\n"
            f"a.py, removed line 2:\n> old\nKeep this.\n\na.py, line 150:\n> line 150\n{long.strip()}"
        ).replace("\n", "\\n") in json.dumps(model.requests[-1].messages)
        expect(page.locator(".file")).to_have_count(1)  # the diff has not moved
        expect(page.locator("#asked button:enabled")).to_have_count(0)
        page.get_by_role("link", name="Review it").click()
        expect(page.locator(".file")).to_have_count(2)
        assert first not in page.url
        expect(page.locator(".comment")).to_have_count(0)

        row(page, "+again").click(position={"x": 5, "y": 5})
        page.keyboard.type("Fine, but odd.")
        page.goto(f"/jobs/{job}")
        button(page, "Approve").click()
        page.locator("dialog button.primary").click()
        served.until(job, "completed")
        answer = served.get(f"/api/jobs/{job}/step", path="fix[2]/review")["entries"][-1]["text"]
        assert answer.endswith("b.py, line 1:\n> again\nFine, but odd.")


@slow
def test_a_large_diff_comes_in_parts(page, start):
    job = start(command("seq 30000 > big; for n in $(seq 100 249); do seq $n 280 > f$n; done"))
    page.goto(f"/jobs/{job}/changes")
    expect(page.locator(".total")).to_contain_text("151 files")
    assert page.locator(".row").count() < 3000
    big = page.locator(".file").first
    button(big, "Show more").click()
    expect(big.locator("[data-new='400']")).to_be_focused()
    big.get_by_label("Go to line").fill("29999")
    page.keyboard.press("Enter")
    expect(row(page, "+30000")).to_be_in_viewport()
    expect(big.locator(".gap")).to_contain_text("Lines 1,400 to 29,993")

    page.get_by_role("link", name="f198").click()
    expect(page.locator(".file").last.get_by_text("+198", exact=True)).to_be_in_viewport()
    page.get_by_role("link", name="Next").last.click()
    expect(page.locator(".file")).to_have_count(51)
    page.get_by_label("Filter the files").fill("f12")
    expect(page.locator(".file")).to_have_count(10)
    button(page, "Fold all").click()
    expect(page.locator(".row").first).to_be_hidden()


@slow
def test_undo_asks_first_and_never_turns_into_a_redo(page, served, start, work):
    job = start(command("echo a > a; echo b > b"))
    (work / "b").write_text("mine\n")
    page.goto(f"/jobs/{job}/changes")
    button(page, "Undo").click()
    button(page, "Undo the changes").dblclick()
    expect(page.locator("dialog")).to_contain_text("later edits conflict in b.")
    assert (work / "a").exists()
    button(page, "Keep them and continue").click()
    expect(page.locator(".done")).to_contain_text(f"Undid the changes to 1 file in {work}: a")
    expect(page.locator(".done")).to_contain_text("because later edits conflict: b")
    expect(page.locator(".done")).to_be_focused()
    assert not (work / "a").exists() and (work / "b").read_text() == "mine\n"

    button(page, "Restore").click()
    served.post(f"/api/jobs/{job}/undo")  # from elsewhere, while the question is open
    expect(page.locator(".actions button")).to_have_text("Undo")
    button(page, "Restore them").click()
    expect(page.locator(".actions .problem")).to_contain_text("nothing was changed")
    assert (work / "a").exists()


@slow
def test_compare_with_a_fork_and_apply_it(page, start, work):
    flow = command("echo {{ word }} > a") + "shared: {word: one}\noutputs: {said: word}\n"
    job, other = start(flow), start(flow)
    fork = api.fork_run(job, "edit", knobs={"word": "two"}).run_id
    page.goto(f"/compare?a={fork}")
    expect(page.locator(".candidates a").first).to_contain_text(job)
    page.goto(f"/compare?a={job}")
    expect(page.locator(".candidates a").nth(1)).to_contain_text(other)
    page.locator(".candidates a").first.click()
    for title in ("knob word", "output said"):
        expect(page.get_by_role("row", name=title).get_by_role("cell")).to_have_text(["one", "two"])
    expect(page.locator(".row:not(.hunk)")).to_have_text(["-one", "+two"])

    for name, yes in (("Undo", "Undo the changes"), ("Apply", "Apply the changes")):
        button(page, name).click()
        button(page, yes).click()
        expect(button(page, name)).to_have_count(0)
    assert (work / "a").read_text() == "two\n"
    expect(page.locator("#stale")).to_be_empty()
    button(page, "Undo the apply").click()
    page.locator("dialog button.primary").click()
    expect(button(page, "Apply")).to_be_visible()
    assert not (work / "a").exists()


def test_approving_a_diff_that_is_out_of_date_asks_first(page, served, start, work):
    job = start(
        """
        snapshots: true
        workflow:
          - id: both
            type: parallel
            body:
              - {id: ask, type: gate, prompt: Well}
              - {id: late, type: command, run: "until [ -e ../go ]; do sleep 0.02; done; echo 1 > a"}
        """,
        detach=True,
    )
    (gate,) = wait_until(lambda: served.get(f"/api/jobs/{job}")["gates"])
    page.goto(f"/jobs/{job}/changes?gate={gate['id']}")
    expect(page.get_by_text("No file has changed so far")).to_be_visible()
    (work.parent / "go").touch()
    expect(page.locator("#stale")).to_contain_text("out of date")
    button(page, "Approve").click()
    expect(page.locator("dialog")).to_contain_text("Approve changes that you have not seen?")
    button(page, "Go back").click()
    page.get_by_role("link", name="Show the newest").click()
    expect(row(page, "+1")).to_be_visible()
    button(page, "Approve").click()
    served.until(job, "completed")


@slow
def test_a_long_gates_question_is_in_view_and_its_answer_outdates_nothing(page, served, start):
    job = start(
        r"""
        snapshots: true
        workflow:
          - id: apart
            type: sequence
            worktree: true
            body:
              - {id: edit, type: command, run: seq 50 | tee a}
              - {id: ask, type: gate, prompt: "{{ results.edit.stdout }}\nPush it?\nOr say why not."}
        """
    )
    page.set_viewport_size({"width": 390, "height": 700})
    for address in (f"/jobs/{job}", f"/jobs/{job}/changes?gate={gate_of(served, job)}"):
        page.goto(address)
        card = page.locator(".gate").get_by_text("Push it?")
        assert card.evaluate("part => part.scrollHeight <= part.clientHeight")
        expect(card).to_be_in_viewport()
    button(page, "Approve").click()
    expect(page.locator("#subject")).to_contain_text("completed")
    assert page.locator("#stale").inner_text() == ""
