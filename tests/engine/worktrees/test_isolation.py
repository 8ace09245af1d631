"""A step in a worktree: what it sees, what comes back, and what is left alone."""

import os
import stat
from pathlib import Path

import pytest
from support.repos import commit_all, git, make_dirty, users_own, worktrees_left
from support.steps import save, sh, step


def one_step(project, run, worktree="true", top=""):
    lines = "".join(f"\n      {line.strip()}" for line in run.strip().splitlines())
    project.write(
        "flow.yaml",
        f"{top}\nworkflow:\n  - id: edit\n    type: command\n    worktree: {worktree}\n"
        f"    run: |{lines}\n",
    )


def stdout(outcome):
    return outcome.shared["results"]["edit"]["stdout"]


@pytest.mark.parametrize("code", [0, 1])
def test_with_merge_false_its_changes_are_dropped(project, code):
    run = f"""
        echo x > new.txt && git add new.txt && git -c user.name=a -c user.email=a@b commit -qm new
        git diff --name-only "$SAAGE_WORKTREE_START"
        exit {code}
    """
    one_step(project, run, worktree="{merge: false}")
    make_dirty(project)
    assert stdout(project.run(code=code)) == "new.txt\n"
    assert not Path("new.txt").exists() and git("for-each-ref", "refs/saage") == ""
    assert not worktrees_left(project)


def test_it_starts_from_the_files_as_they_are_and_disturbs_nothing(project):
    one_step(
        project,
        """
        test "$PWD" = {{ workspace }} && test "$PWD" != {{ flow_dir }}
        cat notes.txt untracked.txt > seen.txt
        git log -1 --format=%s main
        git status --short
        git stash -uq && git stash pop >&2 && git branch side
        """,
    )
    make_dirty(project)
    before = users_own(project)
    outcome = project.run()
    assert project.lines("seen.txt") == ["staged", "and not staged", "mine"]
    assert stdout(outcome) == "first\n?? seen.txt\n"
    assert outcome.shared["workspace"] == str(project.folder)
    assert users_own(project) == before
    assert git("for-each-ref", "--format=%(refname)").split() == ["refs/heads/main", "refs/stash"]
    assert not worktrees_left(project)


@pytest.mark.parametrize("kind", ["none", "no commits", "sub-folder", "ignored", "sha256"])
def test_every_kind_of_workspace(project, kind):
    one_step(project, "cat a > b; rm gone; ls .. | grep -x outside || :", top="workspace: work")
    for name in ("work/a", "work/gone", "outside"):
        project.write(name, "text\n")
    project.write(".gitignore", "work/\n" * (kind == "ignored"))
    if kind != "none":
        git("init", "-q", *["--object-format=sha256"] * (kind == "sha256"))
    if kind not in ("none", "no commits"):
        commit_all(project)
    outcome = project.run()
    assert sorted(os.listdir("work")) == ["a", "b"]
    assert ("outside" in stdout(outcome)) == (kind in ("sub-folder", "sha256"))


def test_bytes_modes_links_and_odd_names_come_through(project):
    one_step(
        project,
        r"""
        cp crlf.txt copy.txt; printf 'c\n' >> lf.txt; printf '\0\377' >> blob; echo x >> private
        chmod +x tool; ln -sf lf.txt link; echo new > "$(printf -- '-é *\n\377')"
        rm becomes; mkdir becomes; echo in > becomes/file; rm -r folder; echo flat > folder
        """,
    )
    files = {"crlf.txt": b"a\r\nb\r\n", "lf.txt": b"a\n", "blob": b"\0\r\n", "private": b""}
    for name, data in {**files, "tool": b"", "becomes": b""}.items():
        (project.folder / name).write_bytes(data)
    project.write("folder/deep/file", "x")
    project.write(".gitattributes", "*.txt text eol=crlf\n")
    os.chmod("private", 0o600)
    os.symlink("crlf.txt", "link")
    commit_all(project, "core.autocrlf=true")
    project.run()
    read = [(project.folder / name).read_bytes() for name in ("copy.txt", "lf.txt", "blob")]
    assert read == [b"a\r\nb\r\n", b"a\nc\n", b"\0\r\n\0\xff"]
    assert stat.S_IMODE(os.stat("private").st_mode) == 0o600
    assert os.access("tool", os.X_OK) and os.readlink("link") == "lf.txt"
    assert os.path.exists(b"-\xc3\xa9 *\n\xff")
    assert (project.read("becomes/file"), project.read("folder")) == ("in\n", "flat\n")


def test_a_repository_inside_the_workspace_is_files_like_any_other(project):
    one_step(project, "echo more >> lib/code; test ! -e lib/junk")
    project.write("lib/code", "one\n")
    project.write("lib/junk", "")
    project.write("lib/.gitignore", "junk\n")
    git("init", "-q", "lib")
    project.run()
    assert project.lines("lib/code") == ["one", "more"]


def test_the_users_edits_meanwhile_are_merged(project):
    project.write("text", "1\n2\n3\n4\n5\n")
    one_step(project, "sed -i s/1/step/ text; sed -i s/5/user/ {{ flow_dir }}/text")
    project.run()
    assert project.lines("text") == ["step", "2", "3", "4", "user"]


@pytest.mark.parametrize(
    "users", ["echo user > text", "rm text", "echo user > new", "mkdir new; touch new/x"]
)
def test_a_conflict_lands_nothing_and_is_left_on_a_ref(project, users):
    project.write("text", "old\n")
    one_step(project, "echo step | tee text new other; cd {{ flow_dir }}; " + users)
    commit_all(project)
    error = project.run(code=1).error
    assert error["kind"] == "conflict"
    assert project.lines("text") != ["step"] and not os.path.exists("other")
    ref = git("for-each-ref", "--format=%(refname)", "refs/saage")
    assert ref in error["message"] and git("show", f"{ref}:text") == "step"
    assert not worktrees_left(project)


def test_an_ignored_file_of_the_users_is_not_overwritten(project):
    project.write(".gitignore", "secret\n")
    project.write("secret", "mine\n")
    one_step(project, "rm .gitignore; echo step > secret")
    assert project.run(code=1).error["kind"] == "conflict"
    assert project.read("secret") == "mine\n"


def test_link_shares_keep_brings_back_and_the_rest_is_listed(project):
    project.write(".gitignore", "data/\n*.pt\n*.log\n")
    project.write("data/in", "input\n")
    project.write("model.pt", "the user's\n")
    project.write(".venv/bin/tool", "")
    one_step(
        project,
        "test ! -e model.pt; cp data/in model.pt; touch data/out train.log; ls .venv/bin",
        worktree="{link: [data], keep: ['*.pt']}",
    )
    outcome = project.run()
    assert stdout(outcome) == "tool\n"
    assert project.read("model.pt") == "input\n" and os.path.exists("data/out")
    assert "train.log" in outcome.stderr and not os.path.exists("train.log")
    [replaced] = project.run_folder().glob("replaced/*/model.pt")
    assert replaced.read_text() == "the user's\n"


def test_link_and_keep_are_templates(project):
    project.write(".gitignore", "a\nb\n*.pt\n")
    project.write("a/in", "1\n")
    project.write("b", "2\n")
    project.flow("""
        shared: {dirs: [a, b], none: ""}
        workflow:
          - id: each
            type: for_each
            over: [x, y]
            worktree: {link: ["{{ dirs }}", "{{ none }}"], keep: ["{{ item }}.pt"]}
            body: {id: edit, type: command, run: "cat a/in b | tee other.pt > {{ item }}.pt"}
    """)
    assert "warning" not in project.run().stderr
    assert project.read("x.pt") == project.read("y.pt") == "1\n2\n"
    assert not os.path.exists("other.pt")


def test_a_missing_link_is_made_only_if_it_is_written_as_a_folder(project):
    one_step(project, "test ! -L .env; touch cache/file", worktree="{link: [.env, cache/]}")
    assert "has no .env" in project.run().stderr
    assert os.path.exists("cache/file") and not os.path.lexists(".env")


def test_a_link_must_be_in_the_workspace(project):
    one_step(project, "true", worktree="{link: [../data]}")
    assert "../data" in project.run(code=1).error["message"]


def test_a_timeout_leaves_the_changes_on_a_ref(project):
    one_step(project, "echo half > done; sleep 60", top="defaults: {timeout: 3}")
    commit_all(project)
    assert project.run(code=1).error["kind"] == "timeout"
    ref = git("for-each-ref", "--format=%(refname)", "refs/saage")
    assert git("show", f"{ref}:done") == "half" and not os.path.exists("done")


def test_the_ref_has_what_a_step_did_after_an_outer_timeout(project):
    run = "echo half > done; test -e $HOME/again || sleep 600; echo all > done; false"
    outer = step("sequence", "outer", body=[sh("edit", run, worktree=True)])
    commit_all(save(project, outer | {"timeout": 2}))
    project.run(code=1)
    Path.home().joinpath("again").touch()
    save(project, outer).resume("--force", code=1)
    ref = git("for-each-ref", "--format=%(refname)", "refs/saage")
    assert git("show", f"{ref}:done") == "all"


def test_without_git_the_run_stops_and_says_so(project, monkeypatch):
    one_step(project, "true")
    monkeypatch.setenv("PATH", str(project.folder))
    assert "git" in project.run(code=1).error["message"]


def test_an_agent_reads_links_but_cannot_write_the_definition(project):
    project.write("data/in", "input\n")
    project.flow(
        "workflow: [{id: edit, type: agent, prompt: go, worktree: {link: [data]}}]",
        script="""
        replies:
          edit:
            - calls:
                - {read_file: {path: data/in}}
                - {write_file: {path: flow.yaml, content: mine}}
                - {write_file: {path: new, content: made}}
            - Done.
        """,
    )
    project.run()
    read, refused, _ = (
        r["value"] for r in project.ledger() if r.get("kind") == "tool" and r["t"] == "effect"
    )
    assert "input" in read and "definition" in refused
    assert project.read("new") == "made" and "workflow" in project.read("flow.yaml")


def test_a_worktree_in_a_worktree(project):
    project.write(".gitignore", "data/\n")
    project.write("data/in", "input\n")
    project.flow("""
        workflow:
          - id: outer
            type: sequence
            worktree: {link: [data]}
            body:
              - {id: first, type: command, run: echo 1 > a}
              - {id: inner, type: command, worktree: true, run: cat a data/in > b}
              - {id: last, type: command, run: 'cp b c; test ! -e {{ flow_dir }}/b'}
        """)
    project.run()
    assert project.lines("c") == ["1", "input"]
