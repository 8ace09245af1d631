import pytest

from saage.shell.windows import bash_beside


@pytest.mark.parametrize(
    ("git", "bash"),
    [
        ("Git/cmd/git.exe", "Git/bin/bash.exe"),
        ("Git/bin/git.exe", "Git/bin/bash.exe"),
        ("Git/mingw64/bin/git.exe", "Git/bin/bash.exe"),
        ("scoop/shims/git.exe", "scoop/apps/git/current/bin/bash.exe"),
    ],
)
def test_bash_is_found_from_git(tmp_path, git, bash):
    assert bash_beside(str(tmp_path / git)) is None
    (tmp_path / bash).parent.mkdir(parents=True)
    (tmp_path / bash).touch()
    assert bash_beside(str(tmp_path / git)) == str((tmp_path / bash).resolve())


def test_the_launcher_in_system32_is_never_taken(tmp_path):
    (tmp_path / "System32").mkdir()
    (tmp_path / "System32" / "bash.exe").touch()
    assert bash_beside(str(tmp_path / "System32" / "git.exe")) is None
