"""Cards for gates and questions, and the rest of Home and History."""

import re

import pytest
from playwright.sync_api import expect
from support.marks import slow
from support.pages import MARKUP, button
from support.project import wait_until

REVIEWED = """
    workflow:
      - id: both
        type: parallel
        body:
          - {id: busy, type: command, run: sleep 100}
          - id: fix
            type: retry_loop
            max_iterations: 5
            action: {id: edit, type: command, run: "echo {{ iteration }} > edited"}
            check: {id: review, type: gate, prompt: "Good enough?"}
"""


@pytest.fixture
def home(browser, own_server):
    """Home on a server that has no other runs."""
    own_server.start()
    with browser.new_context(base_url=own_server.url, reduced_motion="reduce") as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(own_server.link)
        yield page
        assert faults == []


def cards(page, job):
    return page.locator(f".gate[data-job='{job}']")


def point_at(page, control):
    control.hover()
    box = control.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def stays(card):
    """Asserts, each time that it is called, that the card is where it was."""
    first = card.bounding_box()

    def check():
        assert card.bounding_box() == pytest.approx(first, abs=1)

    return check


def test_on_home_a_click_goes_to_the_card_that_was_pointed_at(home, own_server):
    page, server = home, own_server
    first = server.launch("gated", question="Staging?")
    expect(cards(page, first)).to_contain_text(re.compile(rf"run {first}\s+asked just now"))
    expect(cards(page, first)).to_contain_text("If you reject, the run fails.")
    place = point_at(page, button(cards(page, first), "Approve"))
    is_still = stays(cards(page, first))
    second = server.launch("gated", question="Production?")
    expect(cards(page, second)).to_be_visible()
    is_still()
    second_is_still = stays(cards(page, second))
    page.mouse.click(*place)
    expect(page.locator(f"#recent #row-{first}")).to_contain_text("completed")
    expect(cards(page, first).get_by_role("status")).to_have_text("Approved")
    expect(cards(page, first)).to_be_focused()
    is_still()
    second_is_still()
    page.mouse.click(*place)
    page.keyboard.press("Enter")

    cards(page, second).get_by_label("Note").fill("half a note")
    assert server.saage("reject", second).returncode == 1  # so nothing had approved it
    expect(cards(page, second).get_by_role("status")).to_have_text("Answered elsewhere: rejected")
    expect(cards(page, second).get_by_role("textbox")).to_have_value("half a note")
    second_is_still()

    page.reload()
    expect(page.locator(".gate")).to_have_count(0)
    page.mouse.move(place[0] + 1, place[1])  # where a first card's Approve will be
    third = server.launch("gated", question="Staging?")
    button(cards(page, third), "Approve").wait_for()
    wait_until(lambda: not cards(page, third).evaluate("card => card.getAnimations().length"))
    page.mouse.click(*place)
    expect(cards(page, third).locator(".problem")).to_contain_text("came up under the pointer")
    server.post(f"/api/jobs/{third}/cancel")
    expect(cards(page, third).get_by_role("status")).to_have_text("No longer asked")


@pytest.mark.parametrize("width", [1280, pytest.param(390, marks=slow)])
def test_on_a_runs_page_each_asking_has_its_own_card(page, served, width):
    served.flow("reviewed", REVIEWED)
    page.set_viewport_size({"width": width, "height": 900})
    page.goto(f"/jobs/{(job := served.launch('reviewed'))}")
    first, second, third = (cards(page, job).nth(n) for n in range(3))
    expect(first).to_contain_text("fix starts attempt 2 of 5")
    first.get_by_label("Note").fill("shorter")
    is_still = stays(first)
    page.keyboard.press("Tab")
    page.keyboard.press("Control+Enter")
    expect(second).to_contain_text("attempt 3 of 5")
    expect(first.get_by_role("status")).to_have_text("Rejected")
    expect(first).to_be_focused()
    is_still()

    second.get_by_label("Note").fill("not yet")
    page.keyboard.press("Control+Enter")
    expect(button(page, "Go back")).to_be_focused()
    page.keyboard.press("Control+Enter")
    expect(second.get_by_label("Note")).to_be_focused()
    second.evaluate("c => localStorage[`comments ${c.dataset.job} ${c.dataset.gate}`] = '[]'")
    button(second, "Approve").click()
    expect(page.locator("#confirm")).to_contain_text("You have comments")
    button(page, "Go back").click()

    # The page has not heard of the other answer when this one is sent.
    page.route(page.url, lambda route: route.abort())
    served.post(f"/api/jobs/{job}/reject")
    button(second, "Reject").click()
    expect(second.locator(".problem")).to_contain_text("no longer waits")
    page.unroute(page.url)
    expect(second.get_by_role("status")).to_have_text("Answered elsewhere: rejected")
    expect(third).to_contain_text("attempt 4 of 5")

    button(page, "Cancel").press("Enter")
    is_still = stays(first)
    button(page, "Cancel the run").press("Enter")
    expect(page.locator("#status")).to_have_text("cancelled")
    expect(page.locator("#heading:focus, #heading :focus:not(button)")).to_have_count(1)
    is_still()


@slow
def test_a_card_is_held_still_while_what_is_above_it_grows_and_shrinks(page, served):
    job = served.launch("gated")
    served.until(job, "waiting")
    above = [100]

    def with_more_above(route):
        filler = f'<p id="filler" style="height:{above[0]}px">{above[0]}</p><div id="gates">'
        route.fulfill(
            response=(r := route.fetch()), body=r.text().replace('<div id="gates">', filler)
        )

    page.route(f"**/jobs/{job}", with_more_above)
    page.goto(f"/jobs/{job}")
    is_still = stays(cards(page, job))
    for above[0] in (400, 20):
        page.evaluate("import('/static/live.js').then(live => live.refresh())")
        expect(page.locator("#filler")).to_have_text(str(above[0]))
        is_still()
    page.unroute_all(behavior="ignoreErrors")
    served.post(f"/api/jobs/{job}/cancel")


@slow
def test_a_question_is_answered_on_its_card_once_the_server_is_back(home, own_server):
    page, server = home, own_server
    server.flow(
        "asks",
        "workflow: [{id: a, type: agent, prompt: Go., tools: ask_user}]",
        f"replies: {{a: [{{calls: [{{ask_user: {{prompt: '{MARKUP}'}}}}]}}, Done.]}}",
    )
    job = server.post("/api/jobs", 201, flow="asks", provider="scripted")["job_id"]
    card = cards(page, job)
    expect(card.locator(".question")).to_have_text(MARKUP)
    card.get_by_label("Answer").fill("Ada")
    is_still = stays(card)
    server.stop()
    button(card, "Answer").click()
    expect(card.locator(".problem")).to_contain_text("cannot be reached")
    is_still()
    server.start()
    expect(card.locator(".problem")).to_be_empty()
    card.get_by_label("Answer").press("Control+Enter")
    expect(card.get_by_role("status")).to_have_text("Answered")
    server.until(job, "completed")
    assert "Ada" in str(server.get(f"/api/jobs/{job}/step", path="a")["entries"])


@slow
def test_failures_are_on_home_until_dismissed_and_can_be_searched_for(home, own_server):
    page, server = home, own_server
    name = "nightly-evaluation-of-the-ranking-model-for-europe"
    server.flow(
        name,
        """
        shared: {code: 0, region: west}
        workflow: [{id: work, type: command, run: "echo disk is full >&2; exit {{ code }}"}]
        """,
    )
    for run_id, code in (("bad", 1), ("good", 0)):
        server.saage("run", name, "--run-id", run_id, "--set", f"code={code}")
    runs = server.home / "runs"
    for source, count in (("bad", 5), ("good", 7)):
        for number in range(count):
            (copy := runs / f"{source}{number}").mkdir()
            (copy / "ledger.jsonl").write_bytes((runs / source / "ledger.jsonl").read_bytes())
    expect(page.locator("#attention li")).to_have_count(6)
    expect(page.locator("#attention #row-bad")).to_contain_text("disk is full")
    button(page, "Dismiss all 6").press("Enter")
    expect(page.locator("#attention")).to_have_count(0)
    expect(page.locator("#main")).to_be_focused()
    server.post("/api/jobs/bad/resume")
    expect(page.locator("#attention li")).to_have_count(1)

    for q, count in (("DISK full", 6), ("code=0", 8), ("west", 14), ("completed", 8), ("east", 0)):
        assert len(server.get("/api/jobs", q=q)) == count, q

    server.until(job := server.launch("gated"), "waiting")
    server.post(f"/api/jobs/{server.launch('held')}/cancel")
    server.launch("held")
    page.context.clear_cookies()
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto("/history?status=failed&q=full")
    for token in ("wrong", server.token):
        page.get_by_label("Token").fill(token)
        button(page, "Sign in").click()
    expect(page).to_have_url(f"{server.url}/history?status=failed&q=full")
    assert page.locator(".rows b").first.evaluate("name => name.scrollWidth <= name.clientWidth")
    page.get_by_label("Search").fill("")
    expect(page.locator("#statuses a")).to_have_count(6)
    for tab in page.locator("#statuses a").all():
        expect(tab).to_be_in_viewport(ratio=1)
    page.click("#status-waiting")
    expect(page.locator(".rows li")).to_have_count(1)  # to_have_id does not wait for that
    expect(page.locator(".rows li")).to_have_id(f"row-{job}")
