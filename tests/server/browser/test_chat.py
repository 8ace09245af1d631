import json
import shlex
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.marks import slow
from support.standin import Events, Fail, StandIn, call

MARKDOWN = """\
1. See [this](https://example.com/a) and [that](javascript:alert(1))
2. ![a picture](https://example.com/a.png) <img src=x onerror=alert(1)>

```html
<script>alert(1)</script>
```

| a | b |
|--:|---|
| 1 | 2 |
"""


@pytest.fixture
def model(served):
    with StandIn() as standin, served.using(standin):
        yield standin


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_chat_from_its_first_message_to_its_end(page, served, model):
    pieces = [
        {"choices": [{"delta": {"content": each}}]}
        for each in ("Key: made-up-", "secret-value, so")
    ]
    model.queue(call("write_file", path="chatted.txt", content="x"), MARKDOWN)
    model.queue(Events(pieces, "hang"), Fail(400, "out of order"))
    page.get_by_role("link", name="Chat", exact=True).click()
    page.get_by_label("Message").fill("First <b>words</b>")
    page.reload()
    page.get_by_label("Message").press("Enter")
    page.wait_for_url("**/chat/*")
    job, reply = page.url.rpartition("/")[2], page.locator(".reply").first
    expect(reply.locator("pre")).to_have_text("<script>alert(1)</script>")
    expect(page.locator(".mine")).to_contain_text("First <b>words</b>")
    assert reply.locator("ol li").count() == 2 and reply.locator("img, script").count() == 0
    assert all(a.get_attribute("href").startswith("https:") for a in reply.locator("a").all())
    expect(page.get_by_text("write_file(chatted.txt)").first).to_be_visible()
    expect(page.locator(".calls pre").first).to_be_hidden()
    changed = page.get_by_role("link", name="Changed chatted.txt")
    expect(changed).to_have_attribute("href", f"/jobs/{job}/changes?step=chat[1]/reply")

    send(page, "Second")
    expect(page.locator(".reply").last).to_have_text("Key: [masked:DEPLOY_TOKEN], so")
    expect(page.get_by_label("Message")).to_have_value("")
    page.get_by_label("Message").fill("A draft")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_text("You stopped this reply.")).to_be_visible()
    page.get_by_role("link", name="Chat", exact=True).click()
    expect(page.get_by_label("Message")).to_have_value("")
    page.get_by_role("link", name="First <b>words</b>").click()
    expect(page.get_by_label("Message")).to_have_value("A draft")

    send(page, "x" * 20_001)
    expect(page.locator("#send .problem")).to_contain_text("20,000")
    expect(page.get_by_label("Message")).to_have_value("x" * 20_001)
    send(page, "Third")
    expect(page.locator(".card.failed")).to_contain_text("out of order")
    exchanges = served.get(f"/api/jobs/{job}/chat", after=1)
    assert [(each["message"], each["failure"]["kind"]) for each in exchanges] == [
        ("Second", "interrupted"),
        ("Third", "provider"),
    ]
    page.get_by_role("button", name="End the chat").click()
    page.get_by_role("button", name="End it").click()
    expect(page.get_by_text("This chat has ended.")).to_be_visible()
    assert "has ended" in served.post(f"/api/jobs/{job}/interrupt", 409)["detail"]


@slow
def test_asking_an_acp_program_about_a_run(page, served, tmp_path):
    fake = Path(__file__).parents[2] / "support" / "agent_programs_fake.py"
    plan = [[{"run": "echo '<ran>'", "ask": True}, {"say": "It greeted."}]]
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    served.until(run := served.launch("greet", name="Zed"), "completed")
    assert page.goto("/chat?about=nope").status == 404
    page.goto(f"/chat?about={run}")
    page.get_by_label("Agent program").fill("no-such-program")
    send(page, "What did it do?")
    expect(page.locator("#new-chat")).to_contain_text("there is no program 'no-such-program'")
    page.get_by_label("Agent program").fill(
        shlex.join([sys.executable, str(fake), "acp", str(tmp_path)])
    )
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".gate")).to_contain_text("echo '<ran>'")
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".reply")).to_have_text("It greeted.")
    assert "hello Zed" in (tmp_path / "starts.jsonl").read_text()
