import json

from support.flow_files import command, write, write_every_step

from saage.spec.loader import load_flow
from saage.views.graph import render_graph

LOOP = {
    "description": "Fix it.",
    "workflow": [
        {"id": "end", "type": "retry_loop", "action": command("a"), "check": command("b")},
        command("c", 'echo "]\n<b> #1 `x` \x1b', when="false"),
    ],
}


def test_text():
    assert render_graph(load_flow(LOOP), "text").splitlines() == [
        "flow: Fix it.",
        "workflow:",
        "  - end (retry_loop)  max_iterations: 3",
        "    action:",
        "      - a (command)  run: true",
        "    check:",
        "      - b (command)  run: true",
        "    (loops back to a)",
        '  - c (command)  run: echo "] <b> #1 `x`  when: false',
    ]


def test_mermaid_keeps_ids_and_text_out_of_its_syntax():
    assert render_graph(load_flow(LOOP), "mermaid").splitlines() == [
        "flowchart TD",
        '  subgraph n1["end (retry_loop)<br/>max_iterations: 3"]',
        '    n2["action: a (command)<br/>run: true"]',
        '    n3["check: b (command)<br/>run: true"]',
        "  end",
        '  n4["c (command)<br/>run: echo #34;#93; #60;b#62; #35;1 #96;x#96;<br/>when: false"]',
        "  n2 --> n3",
        "  n3 -.->|again| n2",
        "  n1 --> n4",
    ]


def test_json_has_nesting_edges_and_sub_flows(tmp_path):
    graph = json.loads(render_graph(load_flow(write_every_step(tmp_path)), "json"))
    ids = {node["node"]: node["id"] for node in graph["nodes"]}
    edges = {(ids[edge["from"]], ids[edge["to"]], edge["kind"]) for edge in graph["edges"]}
    assert {
        ("early", "late", "needs"),
        ("judge", "idea", "loop"),
        ("climb", "tidy", "next"),
    } < edges
    assert ("late", "early", "next") not in edges
    parents = [ids[node["parent"]] for node in graph["nodes"] if node["id"] == "first"]
    assert parents == ["_seq_first", "second"]


def test_it_shows_who_does_a_step_and_where():
    agent = {"type": "agent", "prompt": "Go."}
    steps = [
        {"id": "a", **agent, "uses": "codex"},
        {"id": "b", **agent, "uses": {"acp": ["opencode", "acp"]}},
        command("c", runs_on="cluster"),
    ]
    flow = load_flow({"workflow": steps})
    assert render_graph(flow, "text").splitlines()[2:] == [
        "  - a (agent)  uses: codex",
        '  - b (agent)  uses: {"acp": ["opencode", "acp"]}',
        "  - c (command)  run: true  runs_on: cluster",
    ]
    nodes = json.loads(render_graph(flow, "json"))["nodes"]
    assert [node.get("uses") for node in nodes] == ["codex", {"acp": ["opencode", "acp"]}, None]


def test_json_survives_a_legacy_console():
    printed = render_graph(load_flow(LOOP | {"description": "Café 日本"}), "json")
    assert json.loads(printed.encode("cp1252", "replace"))["description"] == "Café 日本"


def test_a_sub_flow_is_drawn_once(tmp_path):
    write(tmp_path / "sub.yaml", f"workflow: {command('inner')}")
    steps = [{"id": name, "type": "flow", "flow": "sub.yaml"} for name in "ab"]
    text = render_graph(load_flow({"workflow": steps}, folder=tmp_path), "text")
    assert (text.count("inner"), text.count("drawn_above")) == (1, 1)
