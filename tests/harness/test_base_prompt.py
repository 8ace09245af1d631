"""What an agent is told besides its task: the base prompt and the project's instructions."""

import json

import pytest
from support.project import kill, wait_until
from support.repos import commit_all, git
from support.standin import Say, call
from support.steps import after, agent, save, sh, step

from saage.api import find_run
from saage.views.report import Report
from saage.workspace.git import UserGit

RULE = "Indent {{ with }} tabs."


def test_it_says_what_is_true_for_the_agents_tools(project, model):
    project.write("AGENTS.md", RULE)
    project.write("CLAUDE.md", "@AGENTS.md")
    project.write(".venv/bin/tool", "")
    model.respond = lambda request: "Done."
    save(
        project,
        agent("full", protect=["tests/"], tools=["run_command", "edit_file"]),
        agent("reader", tools=["read_file", "ask_user"], instructions=False),
        agent("bare", tools=[]),
        agent("web", tools=["web_search"]),
    ).run()
    full, reader, bare, web = (request.system for request in model.requests)
    for_writers = ("`tests/`", "give_up", ".venv is active", "sandbox", "Nobody can answer", RULE)
    assert [said for said in for_writers if full.count(said) != 1 or said in reader] == []
    assert str(project.folder) in reader and "A person answers ask_user" in reader
    assert "Do not commit, push, switch branches, stash or discard changes unless asked to." in full
    assert (bare, web) == ("", "")


def test_git_is_described_as_it_is_when_each_agent_begins(project, model):
    project.write("pkg/mine.txt", "old")
    project.write(".gitattributes", "* filter=odd")
    model.respond = lambda request: "Done."
    change = sh("change", "git switch -qc feature; mkdir made; touch made/new.txt")
    save(project, agent(), change, agent("b"), workspace="pkg")
    commit_all(project)
    git("config", "filter.odd.clean", f"touch {project.folder}/filtered; cat")
    project.write("pkg/mine.txt", "new")
    project.run()
    first, second = (request.system for request in model.requests)
    assert "Git branch: main." in first and first.endswith("\n M mine.txt")
    assert "Git branch: feature." in second and second.endswith(" M mine.txt\n?? made/ (this run)")
    assert not (project.folder / "filtered").exists()


def test_a_worktree_has_ignored_instructions_and_only_the_runs_changes(project, model):
    project.write(".gitignore", "AGENTS.md\ndeps\n")
    project.write("AGENTS.md", RULE)
    project.write("web/AGENTS.md", "Use pnpm.")
    project.write("web/a.js", "")
    project.write("deps/lib.js", "")
    model.queue(call("read_file", path="web/a.js"), "Done.")
    body = [sh("change", "touch new.txt"), agent()]
    save(project, step("sequence", "apart", body=body, worktree={"link": ["deps"]}))
    commit_all(project)
    project.write("mine.txt", "")
    project.run()
    system = model.requests[0].system
    assert f"from AGENTS.md\n{RULE}" in system and f"`{project.folder / 'deps'}`" in system
    assert system.endswith("this run's work so far; keep them:\n?? new.txt")
    assert "Use pnpm." in json.dumps(model.requests[1].body)


def test_instructions_come_from_the_repositorys_top_down_and_from_nowhere_else(
    project, model, home, monkeypatch
):
    monkeypatch.setenv("DEPLOY_TOKEN", secret := "made-up-0123456789abcdef")
    (home / "private.md").write_text("Private.")
    project.write("docs/style.md", f"Short lines. {secret}")
    project.write("CLAUDE.md", f"Top.\n@docs/style.md\n@{home}/private.md\n@CLAUDE.md")
    project.write("a/b/AGENTS.md", "").write_text("Inner." + "x" * 100_000, encoding="utf-16")
    (project.folder / "a/AGENTS.md").symlink_to(home / "private.md")
    git("init", "-q")
    model.queue("Done.")
    save(project, agent(), workspace="a/b").run()
    system = model.requests[0].system
    assert "from ../../CLAUDE.md\nTop.\nShort lines. [masked:DEPLOY_TOKEN]\n" in system
    assert "from AGENTS.md\nInner.x" in system and "the rest is in AGENTS.md" in system
    assert "Private." not in system and len(system) < 45_000


@pytest.mark.parametrize(
    "first", [call("read_file", path="web/src/a.js"), call("run_command", command="cd web && ls")]
)
def test_a_sub_folders_instructions_come_once_in_a_conversation(project, model, first):
    project.write("web/src/a.js", "")
    project.write("web/AGENTS.md", RULE)
    project.write("web/node_modules/x/AGENTS.md", "Not ours.")
    again = call("list_files", path="web/node_modules/x")
    model.queue(call("list_files"), first, "Done.", again, "Done.")
    save(project, agent(), agent("b", continues="a")).run()
    last = model.requests[-1]
    assert [RULE in result for result in last.tool_results] == [False, True, False]
    assert last.prompts == ["Work.", "Work."] and "Not ours." not in json.dumps(last.body)


def test_after_a_kill_the_conversation_is_the_same_though_the_files_are_not(project, model):
    project.write("AGENTS.md", RULE)
    project.write("web/AGENTS.md", "Use pnpm.")
    wait = call("run_command", command=f"touch waiting; {after('go')}")
    model.queue(call("list_files", path="web"), wait, "Done.")
    commit_all(save(project, agent()))
    process = project.spawn(*project.run_args())
    wait_until((project.folder / "waiting").exists)
    kill(process)
    for name in ("AGENTS.md", "web/AGENTS.md", "go"):
        project.write(name, "Changed.")
    project.resume("--force")
    before, last = model.requests[1:]
    assert "Use pnpm." in before.last and last.messages[: len(before.messages)] == before.messages


def test_a_step_that_continues_is_told_what_is_new(project, model):
    project.write("AGENTS.md", RULE)
    model.respond = lambda request: "Done."
    later = agent("b", continues="a"), agent("c", continues="b", protect=["kept"])
    save(project, agent(tools=[]), *later).run()
    _, second, third = model.requests[-1].prompts
    assert (model.requests[-1].system, RULE in second, RULE in third) == ("", True, False)
    assert "`kept`" in third


def test_a_sub_agent_is_told_too(project, model):
    project.write("AGENTS.md", RULE)
    project.write("scout/skill.md", "You scout.")
    model.queue(Say(calls=[("delegate", {"agent": "scout", "task": "Look."})]), "Seen.", "Done.")
    save(project, agent(agents=["scout"])).run()
    assert RULE in model.requests[1].system and "You scout." in model.requests[1].system


def test_a_fan_out_stores_the_text_once_and_keeps_it_through_a_rewind_and_a_fork(
    project, model, monkeypatch
):
    project.write("AGENTS.md", RULE)
    asked, names = [], UserGit.names
    monkeypatch.setattr(UserGit, "names", lambda git, *a: asked.append(a[0]) or names(git, *a))
    model.queue(*["Done."] * 11, call("list_files"), "Done.", "Done.")
    each = step("for_each", "each", over=list(range(5)), body=agent("item"))
    commit_all(save(project, each, agent("last")))
    project.run()
    assert asked.count("status") == 1
    project.resume("--from", "each")
    project.saage("fork", "r", "last/turn[2]", code=0)
    assert all(RULE in request.system for request in model.requests)
    assert json.dumps(project.ledger()).count(RULE) == 1
    assert project.saage("report", "r", "--format", "json").stdout.count(RULE) == 1
    assert any(RULE in entry.text for entry in Report(find_run("r")).step("last").entries)
