"""Home's launch forms: what they show is what runs."""

import json
import re
import shutil
import threading

import pytest
from playwright.sync_api import expect
from support.marks import slow
from support.project import wait_until
from support.standin import Fail, Say, StandIn

from saage.runs.folder import RunFolder
from saage.runs.history import History

BIG = 12345678901234567890
DEPLOY = """
    inputs:
      target: {required: true, type: string}
      count: {default: 3}
      tone: {choices: [warm, dry], default: dry}
      label: {default: blue}
      unset: {type: integer}
    shared:
      dry_run: true
      version: 3.10
      letter: "\\nDear you,\\r\\n{{ not_a_template }}\\r\\n"
      folder: ~/data
      nested: {ids: [12345678901234567890], 1: .5}
      extra: null
    workflow: [{id: a, type: command, run: "echo {{ version }}"}]
"""
DEMO = """
    shared: {rounds: 5, topic: cats, size: 1}
    workflow: [{id: a, type: agent, prompt: "{{ rounds }} {{ topic }} {{ size }}", tools: []}]
"""


@pytest.fixture
def flow(served, page):
    """Makes a flow, and gives its opened row on Home."""
    folders = []

    def flow(name, text, script=None):
        folders.append(served.flow(name, text, script))
        page.goto("/")
        page.click(f"#flow-{name} summary")
        return page.locator(f"#flow-{name}")

    yield flow
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def knob(row, name):
    return row.locator(f"[name='overrides.{name}']")


def beside(field):
    return field.locator("xpath=..")


def launched(page, served, button="Launch"):
    """The run's id, and its record of how it was started."""
    page.get_by_role("button", name=button).click()
    page.wait_for_url(re.compile("/jobs/"))
    job = page.url.rpartition("/")[2]
    served.until(job, "completed")
    return job, History.read(RunFolder(served.home / "runs" / job)).opened


def test_what_is_shown_runs_also_after_an_edit_after_back_and_again(page, served, flow):
    row = flow("deploy", DEPLOY)
    knob(row, "target").fill("prod")
    _, first = launched(page, served)
    assert first.given == {"target": "prod"}  # to send a default is to leave it

    page.go_back()
    expect(knob(row, "target")).to_have_value("prod")
    knob(row, "count").fill(str(BIG))
    knob(row, "extra").fill(f'{{"id": {BIG}, "long": "{"x" * 50_000}"}}')
    knob(row, "label").fill("")
    knob(row, "version").fill("")
    knob(row, "tone").select_option("warm")
    row.get_by_label("Budget, USD").fill("2.5")
    edited = DEPLOY.replace("dry_run: true", "dry_run: false\n      added: 7")
    served.flow("deploy", edited.replace("Dear", "Hi").replace("~/data", "/x").replace("3.10", "4"))
    expect(row).to_contain_text("knobs have changed")
    expect(knob(row, "added")).to_have_value("7")
    expect(knob(row, "dry_run")).to_have_value("true")
    job, second = launched(page, served)
    typed = {"count": BIG, "extra": {"id": BIG, "long": "x" * 50_000}, "label": "", "tone": "warm"}
    assert second.knobs == first.knobs | typed | {"added": 7}
    assert "unset" not in second.knobs and second.knobs["letter"].count("\r\n") == 2
    assert served.get(f"/api/jobs/{job}/step", path="a")["entries"][-1]["text"] == "3.10\n"

    page.go_back()
    for name, text in {"count": str(BIG), "tone": "warm", "dry_run": "true", "label": ""}.items():
        expect(knob(row, name)).to_have_value(text)
    expect(row.get_by_label("Budget, USD")).to_have_value("2.5")

    page.goto(f"/?again={job}")
    expect(row).to_contain_text(f"Filled in from run {job}")
    _, third = launched(page, served)
    assert third.knobs == second.knobs
    assert third.settings.budget.usd == 2.5
    shutil.rmtree(served.folder / "flows/deploy")
    page.goto(f"/?again={job}")
    expect(page.locator("#flows")).to_contain_text("its flow deploy is gone")


def test_every_error_is_beside_its_field_on_a_phone(page, served, flow):
    page.set_viewport_size({"width": 390, "height": 600})
    row = flow("faulty", DEPLOY.replace('command, run: "echo {{ version }}"', "agent, prompt: Go."))
    knob(row, "count").fill("abc")
    row.get_by_label("Budget, USD").fill("lots")
    row.get_by_label("Provider").select_option("anthropic")
    row.get_by_role("button", name="Launch").click()
    expect(knob(row, "target")).to_be_focused()
    expect(knob(row, "target")).to_be_in_viewport()
    expect(beside(knob(row, "target"))).to_contain_text("is required")
    expect(beside(knob(row, "count"))).to_contain_text("must be a whole number, not 'abc'")
    expect(beside(row.get_by_label("Budget, USD"))).to_contain_text("not 'lots'")
    expect(beside(row.locator("[name=model]"))).to_contain_text("has no model")
    assert not re.search(r"--\w|saage \w", row.inner_text())
    knob(row, "count").fill("4")
    expect(row.locator("[aria-invalid]")).to_have_count(3)


@slow
def test_a_demo_offers_its_script_and_shows_what_that_sets(page, served, flow):
    row = flow("demo", DEMO, "{set: {rounds: 2, topic: dogs, size: 9}, replies: {a: Done.}}")
    provider = row.locator("[name=provider]")
    provider.select_option("scripted")
    expect(knob(row, "rounds")).to_have_value("2")
    provider.select_option("")
    expect(knob(row, "rounds")).to_have_value("5")
    knob(row, "topic").fill("owls")
    row.get_by_role("button", name="Launch").click()
    job, opened = launched(page, served, "Play its script")
    assert opened.knobs == {"rounds": 2, "topic": "owls", "size": 9}
    page.goto(f"/?again={job}")
    expect(provider).to_have_value("scripted")
    knob(row, "rounds").fill("5")
    assert launched(page, served)[1].knobs["rounds"] == 5  # the default, and not the script's


@slow
def test_flows_that_change_on_disk_show_and_spare_what_was_typed(page, served, flow):
    row, other = flow("edited", DEMO), page.locator("#flow-added")
    knob(row, "topic").fill("owls")
    served.flow("edited", "workflow: [{id: a, type: comand}]")
    added = served.flow("added", "workflow: [{id: a, type: comand}]")
    expect(row).to_contain_text("comand")
    expect(other).to_contain_text("1 error")
    served.flow("edited", DEMO.replace("rounds: 5", "rounds: 6"))
    served.flow("added", DEMO)
    expect(knob(other, "rounds")).to_have_value("5")
    expect(row).not_to_contain_text("comand")
    expect(knob(row, "topic")).to_be_focused()
    expect(knob(row, "rounds")).to_have_value("5")
    row.get_by_role("button", name="Use the new defaults").click()
    expect(knob(row, "rounds")).to_have_value("6")
    shutil.rmtree(added)
    shutil.rmtree(served.folder / "flows/edited")
    expect(other).to_have_count(0)
    expect(row).to_contain_text("is gone")
    expect(knob(row, "topic")).to_have_value("owls")


@slow
def test_plain_words_fill_in_what_they_can_and_can_be_cancelled(page, served, flow):
    row, words = flow("worded", DEPLOY), page.locator("#words")
    knob(row, "target").fill("prod")
    row.get_by_label("Provider").select_option("scripted")
    row.get_by_label("Budget, USD").fill("3")
    said = {"tone": "Warm", "count": BIG, "label": 2, "dry_run": "perhaps"}
    knobs = [{"name": name, "value": value} for name, value in said.items()]
    with StandIn() as model, served.using(model):
        model.queue(json.dumps({"flow": "Worded", "knobs": knobs}), Fail(401, "wrong key"))
        words.get_by_role("textbox").fill("deploy it warmly")
        words.get_by_role("button", name="Fill in").click()
        shown = {"tone": "warm", "count": str(BIG), "label": "2", "target": "prod"}
        for name, text in shown.items():
            expect(knob(row, name)).to_have_value(text)
        expect(beside(knob(row, "dry_run"))).to_contain_text("not 'perhaps'")
        expect(row.get_by_label("Provider")).to_have_value("scripted")
        expect(row.get_by_label("Budget, USD")).to_have_value("3")

        words.get_by_role("button", name="Fill in").click()
        expect(words.locator(".problem")).to_contain_text("wrong key")
        expect(words).not_to_contain_text("saage resume")

        before = set(threading.enumerate())
        model.queue(Say("{", cut=1, then="ping"))  # its thread ends only when the caller hangs up
        words.get_by_role("button", name="Fill in").click()
        wait_until(lambda: len(model.requests) == 3)
        (serving,) = set(threading.enumerate()) - before
        words.get_by_role("button", name="Cancel").click()
        wait_until(lambda: not serving.is_alive())
    expect(words.get_by_role("button", name="Cancel")).to_be_hidden()
    expect(words.locator(".problem")).to_be_empty()
