import os
import re
import shutil
import signal

import pytest
from playwright.sync_api import expect
from support.marks import slow
from support.pages import MARKUP, button
from support.project import wait_until

PHONE = {"width": 390, "height": 700}


def test_a_selected_step_follows_a_rejection_and_an_old_attempt_says_so(page, served):
    served.flow(
        "reviewed",
        """
        workflow:
          - id: fix
            type: retry_loop
            max_iterations: 3
            action: {id: draft, type: command, run: "echo draft number {{ iteration }}"}
            check: {id: review, type: gate, prompt: "Is draft {{ iteration }} good?"}
        """,
    )
    job = served.launch("reviewed")
    served.until(job, "waiting")
    page.goto(f"/jobs/{job}?step=fix[1]/draft")
    panel, older = page.locator("#panel .entry.stdout"), page.locator("#older")
    expect(panel).to_contain_text("draft number 1")
    served.post(f"/api/jobs/{job}/reject")
    expect(page.locator("#notices")).to_contain_text("Is draft 2 good?")
    assert "draft number 2" in panel.inner_text()  # at once, never a refresh later
    expect(older).to_have_count(0)
    page.reload()
    expect(panel).to_contain_text("draft number 2")

    page.locator(".cells a.failed").click()  # the step that failed, not the first of the pass
    expect(page.locator(".step-heading")).to_contain_text("fix[1]/review")
    page.click("[data-step=draft]")
    expect(panel).to_contain_text("draft number 1")
    expect(older).to_contain_text("earlier attempt, not the one under review")
    served.post(f"/api/jobs/{job}/reject")
    expect(page.locator("#notices")).to_contain_text("Is draft 3 good?")
    expect(panel).to_contain_text("draft number 1")
    older.get_by_role("link").click()
    expect(panel).to_contain_text("draft number 3")


@slow
def test_an_open_fork_form_keeps_the_selection_from_following(page, served):
    served.flow(
        "forked",
        """
        snapshots: true
        shared: {word: one}
        workflow:
          - id: fix
            type: retry_loop
            max_iterations: 2
            action: {id: draft, type: command, run: "echo {{ word }}"}
            check: {id: review, type: gate, prompt: "Is draft {{ iteration }} good?"}
        """,
    )
    served.until(job := served.launch("forked"), "waiting")
    page.goto(f"/jobs/{job}?step=fix[1]/draft")
    page.get_by_text("Fork from here").click()
    page.get_by_label("word").fill("half typed")
    served.post(f"/api/jobs/{job}/reject")
    expect(page.locator("#notices")).to_contain_text("Is draft 2 good?")
    assert page.get_by_label("word").input_value() == "half typed"
    expect(page.locator("#older")).to_contain_text("not the one under review")
    served.post(f"/api/jobs/{job}/cancel")


@slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_selected_step_follows_to_a_rework(page, served):
    served.flow(
        "reworked",
        """
        workflow:
          - id: task
            type: command
            run: "echo x >> {{ flow_dir }}/../tries; wc -l < {{ flow_dir }}/../tries | tee made"
            worktree: {rework: 1, verify: [{id: review, type: gate, prompt: "Merge it?"}]}
        """,
    )
    job = served.launch("reworked")
    first = wait_until(lambda: served.get(f"/api/jobs/{job}")["gates"])[0]["id"]
    page.goto(f"/jobs/{job}?step=task")
    expect(page.locator(".entry.stdout pre")).to_have_text("1")
    served.post(f"/api/jobs/{job}/reject", gate=first)
    expect(page.locator(".entry.stdout pre")).to_have_text("2")
    expect(page.locator(".step-heading")).to_contain_text("task/rework[1]")


@slow
def test_a_failure_shows_its_cause_and_its_item_also_on_a_phone(page, served):
    served.flow(
        "checks",
        f"""
        workflow:
          - id: each
            type: for_each
            over: [fine, "{MARKUP}"]
            body:
              - {{id: prepare, type: command, run: "true"}}
              - id: test
                type: command
                run: test {{{{ item }}}} = fine || {{ echo FAILED test_sum; echo old API >&2; exit 1; }}
        """,
    )
    shown = served.saage("run", "checks", "--run-id", "checks").stderr
    assert re.search(r"--- stdout\n.*FAILED test_sum\n.*--- stderr\n.*old API", shown)
    page.set_viewport_size(PHONE)
    page.goto("/jobs/checks")
    card, heading = page.locator(".notice.failed"), page.locator(".step-heading")
    expect(card).to_contain_text("FAILED test_sum")
    assert card.locator("pre").evaluate("pre => pre.scrollHeight <= pre.clientHeight")
    for link in (card.get_by_role("link"), page.locator(".cells a.failed")):
        page.goto("/jobs/checks")
        link.click()
        expect(heading).to_contain_text("each[1]/test")
        expect(heading).to_be_in_viewport()
        expect(page.locator(".entry.item pre")).to_have_text(MARKUP)
        expect(page.locator(".entry.failure")).to_contain_text("FAILED test_sum")
    page.goto("/jobs/checks?step=each[0]")
    expect(page.locator(".entry.item pre")).to_have_text("fine")
    expect(heading).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


@slow
def test_output_is_clean_text_and_a_progress_bar_takes_one_line(page, served):
    folder = served.flow(
        "noisy",
        """
        workflow: [{id: work, type: command, run: sh work.sh}]
        outputs: {printed: results.work.stdout}
        """,
    )
    (folder / "work.sh").write_text(
        r"""
        after() { until [ -e $1 ]; do sleep 0.02; done; }
        printf 'plain\033(B\033[m \033]8;;http://example.invalid/a'; after 1
        printf 'b\033\\link\033]8;;\033\\ \033]0;a title\007words\033('; after 2
        printf 'B\n'
        seq 6000 | sed 's/.*/\rstep &/' | tr -d '\n' >&2; after 3
        echo between
        seq 6001 12000 | sed 's/.*/\rstep &/' | tr -d '\n' >&2
        """
    )
    job = served.launch("noisy")
    page.goto(f"/jobs/{job}")
    log = page.locator("#log")
    for name, text in enumerate(("plain", "plain link words", "step 6000"), 1):
        expect(log).to_contain_text(text)
        (folder / str(name)).touch()
    expect(page.locator("#status")).to_have_text("completed")
    for _ in ("as it came", "when it is read afterwards"):
        expect(log).to_contain_text("completed")
        assert "> work" in log.inner_text()
        assert "".join(log.locator(".stdout").all_text_contents()) == "plain link words\nbetween\n"
        assert "".join(log.locator(".stderr").all_text_contents()) == "step 12000"
        page.reload()
    assert "| plain link words\n" in served.saage("logs", job).stdout
    expect(page.locator("#outputs pre")).to_have_text("plain link words between")
    for address in (f"/jobs/{job}?step=work", f"/jobs/{job}/report"):
        page.goto(address)
        expect(page.locator(".entry.stdout pre")).to_have_text("plain link words between")
        expect(page.locator(".entry.stderr pre")).to_have_text("step 12000")


@slow
def test_a_command_outlives_its_engine_and_every_tab_sees_the_cancel(page, served):
    folder = served.flow(
        "long",
        """
        workflow: [{id: train, type: command, run: "echo epoch 1; sleep 100"}]
        finally: [{id: tidy, type: command, run: "touch tidying; sleep 100"}]
        """,
    )
    job = served.launch("long")
    page.goto(f"/jobs/{job}?step=train")
    expect(page.locator("#panel")).to_contain_text("latest output")
    ledger = (served.home / "runs" / job / "ledger.jsonl").read_text()
    os.kill(int(re.findall(r'"t":"opened".*?"pid":(\d+)', ledger)[-1]), signal.SIGKILL)
    expect(page.locator("#left-running")).to_contain_text("a command is still running")
    expect(page.locator(".step-heading .badge")).to_have_text("still running")
    stopped = served.get(f"/api/jobs/{job}")
    assert (stopped["status"], stopped["commands_running"]) == ("interrupted", ["train"])
    wait_until(lambda: served.get(f"/api/jobs/{job}")["seconds"] > stopped["seconds"])

    other = page.context.new_page()
    other.goto(f"/jobs/{job}")
    page.bring_to_front()
    button(page, "Cancel").press("Enter")
    button(page, "Cancel the run").press("Enter")
    for tab in (page, other):
        expect(tab.locator("#status")).to_have_text("cancelling")
        expect(button(tab, "Cancel")).to_have_count(0)
    wait_until((folder / "tidying").exists)
    button(other, "Stop now").click()
    button(other, "Stop it").click()
    for tab in (page, other):
        expect(tab.locator("#status")).to_have_text("cancelled")
        expect(tab.locator("#left-running, #cancelling")).to_have_count(0)
    assert page.evaluate("heading.contains(document.activeElement)")


@slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_climb_with_a_crash_gets_more_rounds_and_its_report_fits_a_phone(page, served):
    folder = served.flow(
        "rounds",
        """
        workflow:
          - id: climb
            type: hill_climb
            metric: score
            max_iterations: 1
            propose: {id: idea, type: command, run: "echo {{ iteration * 1000.125 }} > value"}
            evaluate: {id: judge, type: command, run: "grep -v ^1000 value", set: {score: '\\S+'}}
        """,
    )
    (folder / "value").write_text("1\n")
    job = served.launch("rounds")
    served.until(job, "completed")
    page.set_viewport_size(PHONE)
    page.goto(f"/jobs/{job}")
    square = page.locator(".cells a").nth(1)
    expect(square).to_have_class("failed")
    square.click()
    expect(page.locator(".step-heading")).to_contain_text("climb[1]/judge")
    page.get_by_label("How many more rounds").fill("1")
    button(page, "More rounds").click()
    button(page, "Continue").click()
    expect(page.locator(".cells a").nth(2)).to_have_class("ok")
    served.until(job, "completed")
    assert (folder / "value").read_text() == "2000.25\n"

    page.get_by_role("link", name="Report").click()
    expect(page.locator("svg.climb")).to_be_visible()
    labels = [label.bounding_box() for label in page.locator("svg.climb text").all()]
    assert len(labels) > 4
    assert all(box["height"] >= 12 and 0 <= box["x"] <= 390 - box["width"] for box in labels)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.suggested_filename == f"saage-{job}.html"
    assert download.value.path().read_text().strip() == (
        served.saage("report", job, "--format", "html").stdout.strip()
    )
