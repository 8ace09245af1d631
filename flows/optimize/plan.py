"""Chooses what a climb protects, and how often it repeats a run.

It runs in the copy in which the commands have just been tried.
"""

import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import PurePosixPath

TEST_FOLDERS = ("tests", "test", "__tests__", "spec", "testdata")
TEST_STEMS = ("test_*", "*_test", "*.test", "*.spec", "conftest", "pytest")
# The files that say what a program does when it is given a task's name.
RECIPES = {
    **dict.fromkeys(("make", "gmake"), ("Makefile", "makefile", "GNUmakefile")),
    **dict.fromkeys(("npm", "yarn", "pnpm", "bun"), ("package.json",)),
    "just": ("justfile", "Justfile"),
    "rake": ("Rakefile",),
    "tox": ("tox.ini",),
    "nox": ("noxfile.py",),
}
EVALUATOR = re.compile(
    r"bench|(?<![a-z])(eval(uat\w+)?|scor(e|er|ing)|measure|perf|grade[rs]?|metrics?)(?![a-z])",
    re.I,
)
BENCHMARK = re.compile(r"(?<![a-z])bench(es|marks?)?(?![a-z])", re.I)
CODE = re.compile(
    r"\.(py|pyx|[cm]?[jt]sx?|c|cc|cpp|cu|h|hpp|rs|go|java|kt|scala|cs|rb|php|pl|lua|jl|r|swift|zig"
    r"|hs|ml|ex|f90|sh|awk|sql)$",
    re.I,
)
DATA = re.compile(r"\.(csv|tsv|jsonl|np[yz]|parquet|pkl|bin|dat|gz|zip)$", re.I)


def main(samples: str, run: str, check: str) -> None:
    readings, start = json.loads(samples), os.environ["SAAGE_WORKTREE_START"]
    # What the commands write cannot be protected, since every evaluation would break the rule.
    written = {
        *git("diff", "--name-only", "--relative", start),
        *git("ls-files", "--others", "--directory", "--exclude=__pycache__"),
    }
    files = set(git("ls-tree", "-r", "--name-only", start)) - written
    refuse_absolute_paths(f"{run} {check}", files)
    evaluator = evaluator_of(run, files)
    globs = {file: literal(file) for file in evaluator | evaluator_of(check, files)}
    globs |= {file: glob for file in files if (glob := usual_glob(file))}
    exposed = set()
    if not has_subject(files - globs.keys(), evaluator):
        exposed = {file for file in evaluator if CODE.search(file)}
        exposed = {file for file in exposed if not EVALUATOR.search(file)} or exposed
    protect = sorted({glob for file, glob in globs.items() if file not in exposed})
    freed = (file for file in sorted(written | exposed) if usual_glob(file) in protect)
    plan = {
        "protect": [*protect, *(f"!{literal(file)}" for file in freed)],
        "exposed": sorted(exposed),
        "repeats": repeats_for([reading["score"] for reading in readings]),
        "timeout": max(60, round(10 * max(reading["seconds"] for reading in readings))),
    }
    print(json.dumps(plan))


def repeats_for(scores: list[float]) -> int:
    if len(set(scores)) == 1:
        return 1
    noise, size = statistics.stdev(scores), abs(statistics.mean(scores))
    return 3 if noise < 0.02 * size else 5 if noise < 0.1 * size else 7


def evaluator_of(command: str, files: set[str]) -> set[str]:
    """The files that a command names, less the code that it builds or trains on the way."""
    named = named_in(command, files)
    recipes = {file for file in named if is_recipe(file)}
    for recipe in recipes:
        named |= {file for file in named_in(text_of(recipe), files) if EVALUATOR.search(file)}
    code = {file for file in named if CODE.search(file)}
    # As in `python train.py && python eval.py`, or `cc sort.c bench.c`.
    if judges := {file for file in code if EVALUATOR.search(file)}:
        return (named - code) | judges | recipes
    return named


def named_in(command: str, files: set[str]) -> set[str]:
    words = words_of(command)
    names = {name for word in words for name in (word, *RECIPES.get(base_name(word), ()))}
    for module in re.findall(r"\s-m\s*([\w.]+)", command):
        path = module.replace(".", "/")
        names |= {f"{top}{path}{end}" for top in ("", "src/") for end in (".py", "/__main__.py")}
    folders = (".", *re.findall(r"(?:\bcd|\s-C|--prefix)\s+['\"]?([^\s;&|'\"]+)", command))
    return files & {os.path.normpath(f"{folder}/{name}") for folder in folders for name in names}


def words_of(command: str) -> set[str]:
    quoted = (one or two for one, two in re.findall(r"'([^']*)'|\"([^\"]*)\"", command))
    return {*quoted, *re.findall(r"[^\s;&|<>()'\"=:,`]+", command)}


def has_subject(free: set[str], evaluator: set[str]) -> bool:
    """Whether there is anything to improve: other code, or settings that the evaluator reads."""
    if any(CODE.search(file) and base_name(file) != "setup.py" and text_of(file) for file in free):
        return True
    read = {base_name(word) for file in evaluator for word in words_of(text_of(file))}
    return any(base_name(file) in read and not DATA.search(file) for file in free)


def refuse_absolute_paths(command: str, files: set[str]) -> None:
    tops = os.environ["SAAGE_WORKTREE"].split(os.pathsep)
    workspace = os.path.normpath(os.path.join(tops[-1], os.path.relpath(".", tops[0])))
    for word in sorted(words_of(command)):
        path = os.path.expanduser(word)
        name = os.path.relpath(os.path.realpath(path), workspace) if os.path.isabs(path) else ""
        if name == "." or name in files:
            sys.exit(
                f"{word} is your own copy, so no experiment's change would be run. "
                f"Write {name} in its place, and start a new run."
            )


def usual_glob(file: str) -> str:
    """One that covers this file, if its name or its folder's is that of a test or a benchmark."""
    path = PurePosixPath(file)
    for folder in reversed(path.parents):
        if folder.name in TEST_FOLDERS:
            return f"{literal(str(folder))}/"
        if BENCHMARK.fullmatch(folder.name) and CODE.search(file):  # results are often put there
            return f"{literal(str(folder))}/**/*{path.suffix}"
    if path.name == "pytest.ini" or CODE.search(file):
        for glob in (stem + path.suffix for stem in TEST_STEMS):
            if fnmatch(path.name, glob):
                return glob
    return literal(file) if BENCHMARK.search(path.stem) and CODE.search(file) else ""


def is_recipe(file: str) -> bool:
    return file.endswith(".sh") or any(base_name(file) in names for names in RECIPES.values())


def base_name(path: str) -> str:
    return PurePosixPath(path).name


def text_of(file: str) -> str:
    if not os.path.isfile(file):
        return ""
    with open(file, encoding="utf-8", errors="replace") as opened:
        return opened.read(2**20).strip()


def literal(path: str) -> str:
    return "/" + re.sub(r"([\\*?\[])", r"\\\1", path)


def git(command: str, *arguments: str) -> Iterator[str]:
    output = subprocess.check_output(["git", command, "-z", *arguments])
    return filter(None, os.fsdecode(output).split("\0"))


if __name__ == "__main__":
    main(*sys.argv[1:])
