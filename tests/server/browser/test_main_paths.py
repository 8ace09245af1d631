import re
import shutil

import pytest
from playwright.sync_api import expect
from support.marks import slow
from support.pages import MARKUP, button, step
from support.project import wait_until
from support.standin import StandIn


def test_launch_answer_a_gate_and_redo_a_step(page, served):
    page.click("#flow-gated summary")
    page.get_by_label("question").fill(MARKUP)
    button(page, "Launch").click()
    page.wait_for_url("**/jobs/*")
    expect(page.locator("#status")).to_have_text("waiting")
    expect(page.locator(".question")).to_have_text(MARKUP)
    expect(step(page, "ship")).to_have_accessible_name("pending")
    page.get_by_label("Note").fill(MARKUP)
    button(page, "Approve").click()
    expect(page.locator("#status")).to_have_text("completed")
    expect(page.locator("#log")).to_contain_text(f"shipped with {MARKUP}")
    assert page.locator("#log").inner_text().count("> build") == 1
    page.click("[data-step=ship]")
    expect(page.locator(".entry.stdout")).to_contain_text(MARKUP)
    assert page.locator("#injected, main img").count() == 0

    with (served.folder / "flows/gated/flow.yaml").open("a") as flow:
        flow.write("\n# changed\n")
    page.click("[data-step=build]")
    expect(page.locator(".step-heading")).to_contain_text("build")
    for name in ("Redo from here", "Redo", "Continue"):
        button(page, name).click()
    expect(page.locator("#status")).to_have_text("waiting")
    job = re.search(r"/jobs/(\w+)", page.url)[1]
    assert (served.folder / f"flows/gated/{job}.builds").read_text() == "x\nx\n"

    page.goto("/")
    page.locator(f"[id='gate-{job}-sign_off']").get_by_role("button", name="Reject").click()
    expect(page.locator(f"#recent #row-{job}")).to_contain_text("failed")


def test_a_live_run_keeps_focus_scroll_and_a_half_typed_note_until_cancelled(page, served):
    folder = served.flow(
        "busy",
        """
        workflow:
          - id: both
            type: parallel
            body:
              - {id: ask, type: gate, prompt: "Well?"}
              - id: work
                type: sequence
                body:
                  - {id: first, type: command, run: "seq 200; until [ -e go ]; do sleep 0.05; done"}
                  - {id: second, type: command, run: "seq 201 400; sleep 100"}
        """,
    )
    page.goto(f"/jobs/{served.launch('busy')}")
    log, note = page.locator("#log"), page.get_by_label("Note")
    expect(log).to_contain_text("200\n")
    expect(step(page, "second")).to_have_accessible_name("pending")
    wait_until(lambda: log.evaluate("log => log.scrollTop") > 500)  # it follows the end
    log.evaluate("log => log.scrollTop = 100")
    note.press_sequentially("half a note")
    note.press("ArrowLeft")
    (folder / "go").touch()
    expect(step(page, "second")).to_have_accessible_name("running")
    expect(log).to_contain_text("400\n")
    page.keyboard.type("!")
    expect(note).to_have_value("half a not!e")
    assert log.evaluate("log => log.scrollTop") == 100

    button(page, "Cancel").click()
    button(page, "Cancel the run").click()
    expect(page.locator("#status")).to_have_text("cancelled")
    expect(step(page, "second")).to_have_accessible_name("unfinished")


def test_plain_words_fill_in_a_form_and_wait_for_a_person(page, served):
    before = served.client.get("/api/jobs").headers["x-total-count"]
    page.keyboard.press("/")
    page.keyboard.type("greet Ada\n")
    expect(page.locator("#words .problem")).to_contain_text("need a model")
    with StandIn() as model, served.using(model):
        model.queue('{"flow": "greet", "knobs": [{"name": "name", "value": "Ada"}], "note": ""}')
        page.keyboard.press("Enter")
        expect(page.locator("#flow-greet .filled")).to_have_value("Ada")
    assert served.client.get("/api/jobs").headers["x-total-count"] == before
    form = page.locator("#flow-greet")
    form.get_by_label("times").fill("many")
    button(page, "Launch").click()
    expect(form.locator(".problem")).to_contain_text("must be a number")
    form.get_by_label("times").fill("3.10")
    form.get_by_label("tone").select_option("dry")
    form.get_by_label("extra").fill('["a", "b"]')
    page.keyboard.press("Control+Enter")
    expect(page.locator("#outputs")).to_contain_text(re.compile(r"hello Ada dry 3\.10 \w+ a b"))


@slow
def test_a_fan_out_and_the_history_work_by_keyboard_on_a_phone(page, served):
    served.flow(
        "wide",
        """
        workflow:
          - {id: fan, type: for_each, over: range(3000) | list, body: [{id: note, type: assign, values: {n: item * 2}}]}
        """,
    )
    served.saage("run", "wide")  # long enough that its page comes before its steps
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto("/history")
    page.get_by_label("Search").fill("wide")
    expect(page.locator(".rows li")).to_have_count(1)
    page.get_by_label("Search").blur()
    page.keyboard.type("j\n")
    page.wait_for_url("**/jobs/*")
    page.get_by_label("Go to item").fill("421")
    page.keyboard.press("Enter")
    expect(page.locator(".passes b")).to_have_text("item 421")
    assert page.locator(".cells a").count() == 100
    page.locator(".cells a[aria-current]").press("ArrowRight")
    expect(page.locator(".passes b")).to_have_text("item 422")
    page.keyboard.type("jj\n")
    expect(page.locator("#panel")).to_contain_text("844")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_role("link", name="Log", exact=True).click()
    expect(page.locator("#log")).to_contain_text("+ fan ok")


@slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_point_on_a_climbs_chart_opens_its_diff(page, served):
    folder = served.flow(
        "climb",
        """
        workflow:
          - id: climb
            type: hill_climb
            metric: score
            max_iterations: 1
            propose: {id: idea, type: command, run: echo 2 > value}
            evaluate: {id: judge, type: command, run: cat value, set: {score: '\\d+'}}
        """,
    )
    (folder / "value").write_text("1\n")
    job = served.launch("climb")
    served.until(job, "completed")
    page.goto(f"/jobs/{job}")
    page.locator("svg.climb .point").last.click()
    expect(page.locator(".added").last).to_be_visible()
    expect(page.locator(".added").last).to_have_text("+2")
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    assert (
        download.value.path().read_text() == served.saage("report", job, "--format", "csv").stdout
    )
