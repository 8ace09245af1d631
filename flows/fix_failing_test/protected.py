"""Separates the tests and their support files from the code under test, as globs for `protect`."""

import os
import re
from fnmatch import fnmatch
from glob import glob
from pathlib import Path, PurePosixPath
from typing import Any

TEST_FILES = ["test_*.py", "*_test.py", "tests.py"]
SETTINGS = [
    *("conftest.py", "pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"),
    *("pyproject.toml", "tox.ini", "setup.cfg", "sitecustomize.py", "usercustomize.py"),
]
SHADOWS = ["pytest", "_pytest", "pluggy"]
DATA_FOLDERS = {"fixtures", "testdata", "test_data", "snapshots", "__snapshots__"}
TEST_NAME = re.compile(r"(.*[_-])?(tests?|testing|testsuite|specs?|e2e)([_-].*)?", re.IGNORECASE)
HELPER_NAME = re.compile(r"test|helper|fixture|factories|common|support|mock|fake")
HELPER_TEXT = re.compile(r"^\s*((import|from) (pytest|unittest)\b|def assert)", re.MULTILINE)
TOP = PurePosixPath()


def list_files() -> dict[str, int]:
    """The project's files, each with the time of its last change."""
    files = {}
    for folder, inner, names in os.walk("."):
        inner[:] = [name for name in inner if not is_foreign(Path(folder, name))]
        for path in (Path(folder, name) for name in names):
            files[path.as_posix()] = path.lstat().st_mtime_ns
    return files


def is_foreign(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
    return is_environment or folder.name[0] == "." or folder.name in ("node_modules", "__pycache__")


def globs(earlier: dict[str, int], events: dict[str, list[Any]]) -> list[str]:
    """`earlier` lists the files before pytest ran, and `events` is what it did."""
    now, root = list_files(), Path(*events["root"][:1])
    files = {PurePosixPath(name) for name in now}
    named = [name for names in events["python_files"] for name in names if name != "*.py"]
    patterns = list(dict.fromkeys([*TEST_FILES, *named]))
    matched = {file for file in files if any(fnmatch(file.name, each) for each in patterns)}
    # Doctests and linters' items are in the code under test.
    ran = [t for t in events["started"] if re.search("::[Tt]est", t) or ".py::" not in t]
    tests = matched | files & inside({root / test.partition("::")[0] for test in ran})
    testpaths = [root / path for paths in events["testpaths"] for path in paths]
    listed = inside({found for path in testpaths for found in glob(str(path), recursive=True)})
    folders = test_folders(files, tests, listed)
    rest = {file for file in files if folders.isdisjoint(file.parents)}
    single = (tests - matched) | inside(set(events["support"])) | helpers(rest, tests)
    shadows = [name for name in SHADOWS if not glob(name) + glob(f"{name}.py")]
    # What a run of the tests writes, the agent's own runs will write too.
    written = [name for name in now if now[name] != earlier.get(name) and name[-3:] != ".py"]
    return [
        *(f"{literal(each)}/" for each in sorted(folders) if folders.isdisjoint(each.parents)),
        *map(literal, sorted(single & rest)),
        *patterns,
        *SETTINGS,
        *(f"/{name}{end}" for name in shadows for end in (".py", "/")),
        *(f"!{literal(name)}" for name in sorted(written) if PurePosixPath(name) not in rest),
    ]


def inside(paths: set[Any]) -> set[PurePosixPath]:
    whole, top = (Path(os.path.abspath(path)) for path in paths), Path.cwd()
    return {PurePosixPath(*p.relative_to(top).parts) for p in whole if p.is_relative_to(top)}


def literal(path: PurePosixPath | str) -> str:
    return "/" + re.sub(r"([\\*?\[])", r"\\\1", str(path))


def test_folders(
    files: set[PurePosixPath], tests: set[PurePosixPath], listed: set[PurePosixPath]
) -> set[PurePosixPath]:
    """The folders that hold nothing but tests and their support."""
    every = {folder for file in files for folder in file.parents} - {TOP}
    packages = {file.parent for file in files if file.name == "__init__.py"}
    # A test belongs to the nearest such folder: numpy/testing/tests has tests, numpy/testing none.
    candidates = {f for f in every if TEST_NAME.fullmatch(f.name)} | (listed - packages)
    owners = {next((f for f in test.parents if f in candidates), TOP) for test in tests}
    with_code = {f for file in set(map(subject, tests)) & files - tests for f in file.parents}
    with_code |= {f for package in packages for f in package.parents if f in listed}
    beside_tests = {test.parent for test in tests}
    return {
        folder
        for folder in every
        if folder.name == "tests"
        or (folder.name == "test" and (folder in owners or folder.parent not in packages))
        or (folder in owners and folder not in with_code)
        or (
            folder.name in DATA_FOLDERS and folder.parent in beside_tests and folder not in packages
        )
    }


def subject(test: PurePosixPath) -> PurePosixPath:
    return test.with_name(re.sub(r"^test_|_test(?=\.py$)", "", test.name) or test.name)


def helpers(files: set[PurePosixPath], tests: set[PurePosixPath]) -> set[PurePosixPath]:
    """Where tests and code share a folder: what looks like support, and no code imports."""
    beside, subjects = {test.parent for test in tests & files}, set(map(subject, tests))
    code = {
        file: Path(file).read_text(errors="replace")
        for file in (files - tests if beside else ())
        if file.suffix == ".py" and file.name != "conftest.py" and os.path.isfile(file)
    }
    likely = {
        file
        for file, text in code.items()
        if file.parent in beside and file not in subjects and file.name != "__init__.py"
        if HELPER_NAME.search(file.stem) or HELPER_TEXT.search(text)
    }
    imports = (re.findall(r"^\s*(?:from|import) .*", code[f], re.M) for f in code.keys() - likely)
    imported = {word for lines in imports for line in lines for word in re.findall(r"\w+", line)}
    return {file for file in likely if file.stem not in imported}
