"""Untracked files travel with `--dirty commit`, but in no commit that could come back."""

import subprocess

from support.repos import commit_all, git

from saage.remote.git_bundle import Repository


def test_the_handoffs_commit_has_only_tracked_files(project, tmp_path):
    project.write("kept", "old\n")
    commit_all(project)
    for name in ("kept", "staged", "conf/prod.yaml", ".env"):
        project.write(name, f"{name}, as it is\n")
    git("add", "staged")
    repository = Repository(top := project.folder.resolve())
    (sent := tmp_path / "sent").mkdir()
    repository.pack(sent, "commit")
    assert repository.outside_git() == [top / "conf/prod.yaml"]
    git("fetch", "-q", str(sent / "bundle"), "HEAD:back")
    assert git("diff", "--name-only", "main", "back").split() == ["kept", "staged"]
    objects = subprocess.check_output(["git", "cat-file", "--batch-all-objects", "--batch"])
    assert b"prod.yaml" not in objects and b".env" not in objects
