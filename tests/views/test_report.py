import json
import re
import shutil
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from saage import api
from saage.errors import UsageError
from saage.providers.base import ContextOverflow
from saage.views import formats
from saage.views.formats import render
from saage.views.report import Report

FORMATS = ("text", "markdown", "json", "jsonl", "html")
MARKUP = "<script>x()</script> </pre><img src=x>\n```\n# big [a](b) | \x1b[2J"
FLOW = """
    workflow:
      - id: work
        type: agent
        prompt: Find the bug.
        agents: [finder]
        set: {line: 'line=(\\d+)'}
      - id: each
        type: for_each
        over: "['a', 'b']"
        max_failures: 1
        body: [{id: lint, type: command, run: "seq 9000; test {{ item }} = a"}]
      - {id: ship, type: gate, prompt: Ship it?}
      - {id: deploy, type: command, run: test -f ready}
    outputs: {line: line, lints: results.each}
"""
REPLIES = [
    {"text": "Asking.", "calls": [{"delegate": {"agent": "finder", "task": "Where?"}}]},
    {"calls": [{"read_file": {"path": "missing.py"}}]},
    MARKUP,
    "Found it.",
    "line=7",
]


@pytest.fixture
def parked(project):
    project.write("finder/skill.md", "---\ndescription: Finds.\n---\nYou find things.\n")
    project.flow(FLOW, json.dumps({"replies": {"work": REPLIES}})).run(code=3)
    return project


def report(project, format_="text"):
    return project.saage("report", "--format", format_, code=0).stdout


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.open, self.ids, self.links = set(), "", [], set(), set()
        self.feed(html)
        assert self.open == []

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.ids.update(value for name, value in attributes if name == "id")
        self.links.update(value for name, value in attributes if name in ("href", "src"))
        if tag != "meta":
            self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.text += data


def test_a_transcript_has_sub_agents_and_re_asks_in_order(parked):
    step = Report(api.find_run()).step("work")
    said = [e for e in step.entries if e.kind not in ("system", "context")]
    assert [(e.depth, e.kind, e.text[:13]) for e in said] == [
        (0, "task", "Find the bug."),
        (0, "reply", "Asking."),
        (0, "call", "agent: finder"),
        (1, "task", "Where?"),
        (1, "reply", ""),
        (1, "call", "path: missing"),
        (1, "result", said[6].text[:13]),
        (1, "reply", MARKUP[:13]),
        (0, "result", MARKUP[:13]),
        (0, "reply", "Found it."),
        (0, "follow_up", "Your answer m"),
        (0, "reply", "line=7"),
    ]
    assert said[6].text.startswith("ERROR:")
    assert step.writes == {"line": 7}
    with pytest.raises(UsageError, match="did you mean 'work'"):
        Report(api.find_run()).step("wrok")


def test_conclusions_come_first_and_a_partial_result_says_so(parked):
    text = report(parked)
    order = ["r: waiting", "partial", "Ship it?", "each[1]/lint failed", "Time and cost", "Trace"]
    assert sorted(order, key=text.index) == order
    assert "ship: waiting" in text

    parked.saage("approve", "r", code=1)
    assert re.search(r"r: failed\n(?s:.*)deploy failed as exit(?s:.*)Time and", report(parked))

    parked.write("ready", "")
    parked.resume()
    data = json.loads(report(parked, "json"))
    assert (data["status"], data["partial"], data["outputs"]["line"]) == ("completed", True, 7)
    assert [(s["path"], s["depth"], s["status"], s["retired"]) for s in data["steps"]] == [
        ("work", 0, "ok", False),
        ("each", 0, "ok", False),
        ("each[0]/lint", 1, "ok", False),
        ("each[1]/lint", 1, "failed", False),
        ("ship", 0, "ok", False),
        ("deploy", 0, "failed", True),
        ("deploy", 0, "ok", False),
    ]
    assert {total["name"]: total["runs"] for total in data["totals"][2:]} == {
        "each/lint": {"ok": 1, "failed": 1},
        "ship": {"ok": 1},
        "deploy": {"retired": 1, "ok": 1},
    }
    assert data["usage"]["cost_usd"] == 0
    first, *steps = map(json.loads, report(parked, "jsonl").splitlines())
    assert first | {"steps": steps} == data
    for format_ in ("text", "markdown", "html"):
        assert "completed with failures" in report(parked, format_)

    assert "cut: 43,893 bytes in all" in report(parked)
    shutil.rmtree(parked.run_folder() / "logs")
    for format_ in FORMATS:
        assert "no longer in the run" in report(parked, format_)


def test_a_report_can_be_made_at_every_record(parked):
    parked.saage("approve", "r", code=1)
    ledger = parked.run_folder() / "ledger.jsonl"
    lines = ledger.read_bytes().splitlines(keepends=True)
    for end in range(2, len(lines)):
        ledger.write_bytes(b"".join(lines[:end]) + lines[end][:9])
        made = Report(api.find_run())
        assert made.overview.partial and made.overview.status in ("interrupted", "waiting")
        assert "partial" in "".join(render(made, "text"))
        assert len(json.loads("".join(render(made, "json")))["steps"]) <= 6
        if end < 5:
            Page("".join(render(made, "html")))
    ledger.write_bytes(lines[0])
    assert "never started" in parked.saage("report", "r", code=2).stderr


def test_a_models_text_stays_text(parked):
    page = Page(report(parked, "html"))
    assert not page.tags & {"script", "img", "link"}
    assert MARKUP.removesuffix("\x1b[2J") in page.text
    assert page.links and {link.removeprefix("#") for link in page.links} <= page.ids
    rendered = Page(MarkdownIt("commonmark").enable("table").render(report(parked, "markdown")))
    assert not rendered.tags & {"script", "img", "a"}
    assert MARKUP.removesuffix("\x1b[2J") in rendered.text
    assert "\x1b" not in report(parked)


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([*"`~|\\\n\r *#a", "```", "<b>", "[a](b)"]), max_size=9).map("".join)
)
def test_no_text_breaks_out_of_markdown(text):
    verbatim = formats.Verbatim(text)
    blocks = [
        formats.Paragraph((verbatim, ": ok"), 3),
        formats.Quote(text, (verbatim, " asks")),
        formats.Table([("step", "type"), (verbatim, "command")]),
        formats.Paragraph(("End",), 2),
    ]
    markdown = "".join(map(formats.as_markdown, blocks))
    html = MarkdownIt("commonmark").enable("table").render(markdown)
    own = {"h2", "h3", "p", "code", "pre", "table", "thead", "tbody", "tr", "th", "td"}
    assert Page(html).tags <= own
    assert "<td>command</td>" in html and html.endswith("<h2>End</h2>\n")


class Talkative:
    """A model of unknown price, whose context overflows once."""

    def __init__(self):
        self.calls = 0

    async def complete(self, conversation):
        self.calls += 1
        if self.calls == 2:
            raise ContextOverflow
        calls = (api.ToolCall("1", "list_files"),) if self.calls == 1 else ()
        return api.Reply(f"said {self.calls}", calls, usage=api.Usage(100, 10, cost_usd=None))


def test_summaries_are_in_the_trace_and_unknown_cost_is_not_zero(project):
    flow = {"workflow": [{"id": "work", "type": "agent", "prompt": "Go."}]}
    api.run_flow(flow, provider=Talkative())
    text = report(project)
    assert re.search(r"work +agent +1 ok +\S+ m?s +300 +30 +cost unknown", text)
    assert "summary of the conversation so far: said 3" in text
    data = json.loads(report(project, "json"))
    assert (data["partial"], data["totals"][0]["usage"]["cost_usd"]) == (False, None)


def test_the_summary_says_what_waits_and_what_it_left_out(project):
    project.flow("""
        workflow:
          - id: each
            type: for_each
            over: "range(13) | list"
            max_failures: 13
            body: [{id: lint, type: command, run: "false"}]
          - {id: last, type: sequence, body: [{id: ship, type: gate, prompt: Ship it?}]}
    """)
    told = project.run(code=3).stderr
    assert re.search(r"\n  last +1 waiting.*\n    ship +1 waiting\n", told)
    assert told.count("tolerated: ") == 10
    assert "and 3 more tolerated failures; see them all with: saage report r" in told
    assert len(json.loads(report(project, "json"))["tolerated"]) == 13


def test_a_machines_rent_is_in_the_report(project):
    project.flow("workflow: [{id: a, type: assign, values: {n: 1}}]").run()
    assert "rent" not in report(project).split()
    records = project.ledger()
    records[1]["hourly_usd"], records[-1]["clock"] = 3.0, records[1].get("clock", 0) + 1800
    lines = "".join(json.dumps(record) + "\n" for record in records)
    (project.run_folder() / "ledger.jsonl").write_text(lines)
    assert json.loads(report(project, "json"))["rent_usd"] == 1.5
    assert all("$1.50" in report(project, format_) for format_ in ("text", "markdown", "html"))
