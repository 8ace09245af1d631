import json
import os
import shlex
import shutil
import subprocess

import pytest
from support.project import finish, kill, wait_until
from support.repos import commit_all, git, make_dirty, run_until_killed, users_own
from support.trees import tree

import saage

LINES = "".join(f"line {n}\n" for n in range(20))


def commands(project, *runs, **keys):
    """A flow with snapshots whose steps are a, b, c…; None is a gate."""
    steps = [
        {"id": id_, **({"type": "command", "run": run} if run else {"type": "gate", "prompt": "?"})}
        for id_, run in zip("abcdefg", runs, strict=False)
    ]
    project.flow(json.dumps({"snapshots": True, "workflow": steps, **keys}))


def agent(project, *calls, **keys):
    replies = [*({"calls": [call]} for call in calls), "done"]
    flow = {"workflow": [{"id": "a", "type": "agent", "prompt": "Work."}], **keys}
    project.flow(json.dumps(flow), json.dumps({"replies": {"a": replies}}))


def edit(project, name, old, new):
    project.write(name, project.read(name).replace(old, new))


def test_an_undo_that_names_no_run_leaves_other_projects_alone(project, tmp_path, monkeypatch):
    agent(project, {"write_file": {"path": "new.txt", "content": "new\n"}}, workspace="work")
    project.run()
    (other := tmp_path / "other").mkdir()
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir(other)
        refusal = project.saage("undo", code=2).stderr
        assert "The latest run elsewhere is r" in refusal and "saage undo r" in refusal
        assert "+new" in project.saage("diff", code=0).stdout
    assert project.read("work/new.txt") == "new\n"
    project.saage("undo", code=0)  # where it was started, though it works further down
    assert not (project.folder / "work/new.txt").exists()


def test_a_run_can_start_from_a_folder_that_has_been_deleted(project, tmp_path, monkeypatch):
    agent(project, {"write_file": {"path": "new.txt", "content": "new\n"}})
    (gone := tmp_path / "gone").mkdir()
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir(gone)
        gone.rmdir()
        saage.run_flow(project.folder / "flow.yaml", provider="scripted", run_id="r")
    assert saage.diff_run("r").files == {"new.txt": "added"}


def test_an_agents_changes_are_shown_and_undone_and_the_users_work_is_in_neither(project):
    agent(
        project,
        {"write_file": {"path": "notes.txt", "content": "replaced\n"}},
        {"delete_file": {"path": "untracked.txt"}},
        {"run_command": {"command": "mkdir pkg && echo new > pkg/new.py"}},
    )
    project.write("other.txt", "committed\n")
    make_dirty(project)
    project.write("other.txt", "my own edit\n")
    before, own = tree(project.folder), users_own(project)
    objects = tree(project.folder / ".git/objects")
    result = project.run()
    assert result.shared["step_metrics"]["a"]["files"] == [
        "notes.txt",
        "pkg/new.py",
        "untracked.txt",
    ]
    assert "files deleted: untracked.txt" in result.stderr
    assert "saage undo r" in result.stderr
    assert "untracked.txt" in project.saage("report", "r").stdout.partition("Files deleted")[2]
    patch = project.saage("diff", code=0).stdout
    assert "-and not staged\n+replaced\n" in patch
    assert "other.txt" not in patch
    assert "3 files changed" in project.saage("diff", "r", "--stat").stdout
    assert saage.diff_run("r", "a/turn[2]").files == {"untracked.txt": "deleted"}
    after = tree(project.folder)
    project.saage("undo", code=0)
    assert (tree(project.folder), users_own(project)) == (before, own)
    assert tree(project.folder / ".git/objects") == objects
    assert "Restored" in project.saage("undo", "r", code=0).stderr
    assert tree(project.folder) == after
    project.saage("undo", "r", code=0)
    assert tree(project.folder) == before


def test_bytes_modes_links_and_odd_names_come_back_and_the_patch_applies(project, tmp_path):
    odd = os.fsdecode(b'caf\xe9 "x"\n.txt')
    for name, data in {"crlf": b"a\r\nb\r\n", "bin": bytes(range(256)), odd: b"\xe9\n"}.items():
        (project.folder / name).write_bytes(data)
    project.write(".gitattributes", "* text=auto\n")
    project.write("key", "private").chmod(0o600)
    project.write("folder/inner/file", "x")
    project.write("plain", "a file")
    (project.folder / "empty").mkdir(0o700)
    (project.folder / "link").symlink_to("folder")
    commands(
        project,
        "printf 'c\\r\\n' >> crlf; printf '\\0' >> bin; printf '\\351' >> caf*; chmod 644 key;"
        "chmod +x crlf; rm -r folder link plain; rmdir empty; echo f > folder;"
        "mkdir plain made; echo x > plain/x; ln -s crlf link",
    )
    before = tree(project.folder)
    shutil.copytree(project.folder, copy := tmp_path / "copy", symlinks=True)
    project.run()
    after, patch = tree(project.folder), os.fsencode(saage.diff_run("r").patch)
    assert b"# the mode of key was changed from 600 to 644" in patch
    assert b"# the empty folder made/ was added" in patch
    subprocess.run(["git", "apply"], input=patch, cwd=copy, check=True, capture_output=True)
    assert {p: c for p, (_, c) in tree(copy).items() if c} == {
        p: c for p, (_, c) in after.items() if c
    }
    saage.undo_run("r")
    assert tree(project.folder) == before
    saage.undo_run("r")
    assert tree(project.folder) == after


def test_edits_while_parked_and_afterwards_are_not_the_runs(project):
    project.write("f", LINES)
    commands(project, "sed -i 's/^line 0/first/' f", None, "sed -i 's/^line 19/last/' f")
    assert "so far: f (changed)" in project.run(code=3).stderr
    edit(project, "f", "line 10", "mine")
    project.write("parked", "mine")
    project.saage("approve", "r", code=0)
    patch = project.saage("diff", "r").stdout
    assert [line for line in patch.splitlines()[4:] if line[0] == "+"] == ["+first", "+last"]
    edit(project, "f", "line 5", "mine too")
    project.saage("undo", "r", "c", code=0)
    assert project.lines("f")[::19] == ["first", "line 19"]
    project.saage("undo", "r", code=0)
    assert project.read("f") == LINES.replace("line 10", "mine").replace("line 5", "mine too")
    assert project.read("parked") == "mine"
    assert "To restore them: saage undo r" in project.saage("undo", "r", "a", code=2).stderr


@pytest.mark.parametrize(
    "later",
    ["echo mine > f", "rm f", "echo mine >> new", "mkdir gone; echo x > gone/x", "ln -s .. dir"],
)
def test_on_a_conflict_nothing_changes(project, later):
    for name in ("f", "g", "gone", "dir/file"):
        project.write(name, "old\n")
    commands(project, "echo run | tee f g new; rm -r gone dir")
    project.run()
    subprocess.run(later, shell=True, check=True)
    before = tree(project.folder)
    refusal = project.saage("undo", code=2).stderr
    assert "nothing was changed" in refusal
    assert tree(project.folder) == before
    project.saage(*shlex.split(refusal.rpartition(": saage")[2]), code=0)
    assert project.read("g") == "old\n"


def test_the_file_that_saage_prints_to_is_no_change(project):
    commands(project, "touch a", "touch b")
    with (project.folder / "run.log").open("w") as log:
        assert project.spawn(*project.run_args("-v"), stdout=log, stderr=log).wait() == 0
    assert list(saage.diff_run().files) == ["a", "b"]


def test_a_new_folder_stays_for_the_users_file_and_goes_with_its_caches(project):
    commands(project, "mkdir -p a b/__pycache__; touch a/x b/x b/__pycache__/x.pyc")
    project.run()
    project.write("a/mine", "")
    project.saage("undo", code=0)
    assert sorted(tree(project.folder)) == ["a", "a/mine", "flow.yaml"]


def test_ignored_and_large_files_are_named_and_left_alone(project):
    project.write(".gitignore", "data/\n*.log\n")
    for name in ("data/deep/rows.csv", "data/tracked.txt", "mine.txt"):
        project.write(name, "old\n")
    commands(
        project,
        "echo secret-row >> data/deep/rows.csv; echo x > out.log; truncate -s 40M big;"
        "echo new > data/tracked.txt; echo mine.txt >> .gitignore; echo new > mine.txt",
    )
    commit_all(project)
    git("add", "-f", "data/tracked.txt")
    result = project.run()
    files = [".gitignore", "data/tracked.txt", "mine.txt"]
    assert result.shared["step_metrics"]["a"]["files"] == files
    patch = project.saage("diff").stdout
    assert "# data/deep/rows.csv was changed, but is ignored" in patch
    assert "# big was added, but is too large" in patch
    assert "secret-row" not in patch
    assert "big, data/deep/rows.csv, out.log" in project.saage("undo", code=0).stderr
    assert project.read("data/tracked.txt") == project.read("mine.txt") == "old\n"
    assert project.lines("data/deep/rows.csv") == ["old", "secret-row"]
    assert (project.folder / "big").exists()


def test_an_ignored_file_that_a_file_tool_replaces_comes_back(project):
    project.write(".gitignore", "local.ini\n")
    project.write("local.ini", "mine\n")
    agent(
        project,
        {"write_file": {"path": "local.ini", "content": ""}},
        {"run_command": {"command": ":"}},
    )
    project.run()
    assert "mine" not in project.saage("diff").stdout
    project.saage("undo", code=0)
    assert project.read("local.ini") == "mine\n"


def test_a_folder_too_large_to_record_says_so_once_and_keeps_what_file_tools_replace(project):
    for number in range(40):
        with project.write(f"shard{number}", "").open("ab") as file:
            file.truncate(30 * 2**20)
    project.write("notes", "mine\n")
    project.write("doomed", "mine too\n")
    write = {"write_file": {"path": "notes", "content": "theirs"}}
    agent(project, write, {"run_command": {"command": ":"}}, {"delete_file": {"path": "doomed"}})
    assert project.run().stderr.count("too large for snapshots") == 1
    assert "only what file tools changed" in project.saage("undo", code=0).stderr
    assert (project.read("notes"), project.read("doomed")) == ("mine\n", "mine too\n")
    assert "too large for snapshots" not in project.resume("--from", "a").stderr


@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        ({"snapshots": False}, ()),
        ({"defaults": {"tools": ["read_file"]}}, ()),
        ({}, ("--mode", "plan")),
    ],
)
def test_a_run_that_cannot_write_or_says_no_takes_no_snapshots(project, keys, flags):
    agent(project, **keys)
    project.run(*flags)
    assert not (project.run_folder() / "snapshots").exists()
    assert "`snapshots: true`" in project.saage("diff", code=2).stderr


def test_a_patch_masks_the_secrets_of_an_env_file_that_is_gone(project):
    project.write(".env", "API_TOKEN=made-up-0123456789abcdef\n")
    commands(project, "cp .env copy.txt; rm .env")
    project.run()
    patch = project.saage("diff").stdout
    assert "copy.txt" in patch
    assert "0123456789abcdef" not in patch


def test_branches_are_recorded_together_and_a_landing_is_its_steps_change(project):
    project.flow("""
        snapshots: true
        workflow:
          - id: both
            type: parallel
            body:
              - {id: x, type: command, run: "touch x; until [ -e y ]; do sleep 0.01; done"}
              - {id: y, type: command, run: "touch y; until [ -e x ]; do sleep 0.01; done"}
          - {id: apart, type: command, worktree: true, run: echo z > z}
    """)
    assert project.run().shared["step_metrics"]["apart"]["files"] == ["z"]
    assert "It ran at the same time as both/y" in project.saage("diff", "r", "x").stderr
    assert "saage undo r both" in project.saage("undo", "r", "x", code=2).stderr
    assert "--from both" in project.resume("--from", "x", code=2).stderr
    project.saage("undo", "r", "both", code=0)
    assert sorted(tree(project.folder)) == ["flow.yaml", "z"]


def test_from_rewinds_the_files_and_keeps_the_users_edits(project):
    project.write("f", LINES)
    commands(project, "echo a >> f", "echo b >> f; echo b >> made")
    project.run()
    edit(project, "f", "line 0", "mine")
    assert project.resume("--from", "b").shared["step_metrics"]["b"]["files"] == ["f", "made"]
    assert (project.lines("f")[0], project.lines("f")[20:]) == ("mine", ["a", "b"])
    project.resume("--from", "b", "--keep-files")
    assert project.lines("made") == ["b", "b"]
    project.write("made", "mine\n")
    ledger = project.ledger()
    assert "--keep-files" in project.resume("--from", "a", code=2).stderr
    assert (project.ledger(), project.lines("f")[20:]) == (ledger, ["a", "b", "b"])
    project.write("made", "b\nb\n")
    project.resume("--from", "a")
    assert (project.lines("f")[20:], project.lines("made")) == (["a", "b"], ["b"])
    project.saage("undo", code=0)
    assert project.read("f") == LINES.replace("line 0", "mine")


def test_from_says_so_when_there_are_no_snapshots_to_rewind_to(project):
    commands(project, "echo a >> f", snapshots=None)
    project.run()
    assert "no files were rewound" in project.resume("--from", "a").stderr
    assert "needs --from" in project.resume("--keep-files", code=2).stderr


def test_a_resume_warns_that_finished_steps_were_undone(project):
    commands(project, "touch made", None, "touch later")
    project.run(code=3)
    project.saage("undo", code=0)
    advice = "To make them again: saage resume r --from a"
    assert advice in project.saage("approve", "r", code=0).stderr
    assert advice in project.saage("undo", "r", "a", code=2).stderr
    project.resume("--from", "a", code=3)
    assert (project.folder / "made").exists()


def test_a_command_that_outlives_its_engine_is_the_runs_and_later_edits_are_not(project, tmp_path):
    go = tmp_path / "go"
    commands(project, f"touch began; until [ -e {go} ]; do sleep 0.01; done; rm old; touch late")
    project.write("old", "old")
    project.write("mine/doomed", "")
    engine = project.spawn(*project.run_args())
    wait_until((project.folder / "began").exists)
    assert "another process" in project.saage("undo", code=2).stderr
    kill(engine)
    assert "saage cancel r" in project.saage("undo", code=2).stderr
    go.touch()
    wait_until(lambda: not saage.list_runs()[0].commands_running)
    subprocess.run("sleep 0.05; touch later; rm mine/doomed", shell=True, check=True)
    assert saage.diff_run().files == {"began": "added", "late": "added", "old": "deleted"}
    assert finish(project.spawn("resume", "r")).code == 0
    project.saage("undo", code=0)
    assert sorted(tree(project.folder)) == ["flow.yaml", "later", "mine", "old"]


@pytest.mark.parametrize("command", [("undo", "r"), ("resume", "r", "--from", "a")])
def test_a_kill_at_any_write_of_an_undo_or_a_rewind_is_made_good(project, command):
    for name in ("changed", "gone/file", "becomes_folder"):
        project.write(name, "old\n")
    script = "echo new >> changed; rm -r gone becomes_folder; mkdir -p becomes_folder/x; touch new"
    commands(project, script)
    before = tree(project.folder)
    project.run()
    after = tree(project.folder)
    for count in range(1, 100):
        was_killed = run_until_killed(project, "restoring", count, *command)
        if command[0] == "undo":
            if was_killed:
                assert "been interrupted" in project.saage("undo", "r", code=0).stderr
            assert tree(project.folder) == before
            project.saage("undo", "r", code=0)
        else:
            project.resume()
        assert tree(project.folder) == after
        if not was_killed:
            break
    assert count > 4


def test_the_default_run_is_the_latest_in_this_folder(project, tmp_path):
    commands(project, "touch made")
    project.run()
    saage.run_flow("flow.yaml", workspace=tmp_path / "elsewhere")
    project.saage("undo", code=0)
    assert not (project.folder / "made").exists()
    assert (tmp_path / "elsewhere/made").exists()


def test_a_tree_too_deep_to_name_or_a_pipe_does_not_stop_the_run(project):
    deep = "for _ in range(30): os.mkdir('x' * 200); os.chdir('x' * 200); open('f', 'w')"
    project.write("deep.py", f"import os\n{deep}")
    commands(project, "python3 deep.py; mkfifo pipe", "touch last")
    assert project.run().shared["step_metrics"]["b"]["files"] == ["last"]
