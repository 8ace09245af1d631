"""The plain-words box with a real llama.cpp. For setup, see providers/test_real_servers.py."""

import json
import os

import pytest
from playwright.sync_api import expect
from support.model_servers import llama_server
from support.project import wait_until
from support.served import Served
from support.shipped import ROOT

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]

GREET = """
    description: Greet a person by name.
    inputs:
      name: {default: world, description: The name of the person to greet.}
      tone: {choices: [warm, dry], default: warm}
    workflow: [{id: say, type: command, run: "echo hello {{ name }} {{ tone }}"}]
    outputs: {said: results.say.stdout}
"""


@pytest.fixture
def llama(tmp_path):
    names = ("SAAGE_LLAMA_SERVER", "SAAGE_LLAMA_MODEL")
    files = [os.environ.get(name) or pytest.skip(f"set {name}") for name in names]
    template = ROOT / "tests/providers/chatml_tools.jinja"
    with llama_server(*files, template, tmp_path, 2048) as root:
        yield f"{root}/v1"


@pytest.fixture
def served(llama, tmp_path):
    server = Served(tmp_path)
    server.flow("greet", GREET)
    provider = {"type": "local", "model": "smollm2", "base_url": llama, "max_tokens": 200}
    (server.home / "server.yaml").write_text(json.dumps({"parser_provider": provider}))
    yield server.start()
    server.close()


def test_a_real_model_fills_in_the_form_and_is_stopped_by_cancel(page, served, tmp_path):
    log = (tmp_path / "server.log").read_text
    page.get_by_label("What to run").fill("greet, with the name Ada")
    page.get_by_role("button", name="Fill in").click()
    wait_until(lambda: "processing task" in log())
    page.get_by_role("button", name="Cancel").click()
    wait_until(lambda: "cancel task" in log())

    page.get_by_role("button", name="Fill in").click()
    expect(page.locator("#words")).not_to_have_attribute("aria-busy", "true", timeout=120_000)
    assert page.locator("#words .problem").text_content() == ""
    expect(page.locator("[name='overrides.name']")).to_have_value("Ada")
    page.get_by_role("button", name="Launch").click()
    page.wait_for_url("**/jobs/*")
    job = served.until(page.url.rpartition("/")[2], "completed")
    assert job["outputs"]["said"].startswith("hello Ada")
