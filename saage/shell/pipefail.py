"""Makes a pipeline fail if any of its commands does, except one that a closed pipe cut off.

`pipefail` alone would fail `yes | head`, and turn `if git log | grep -q x` false. So each command
before a `|` runs in a subshell, whose exit trap checks its code and names the command that failed.
"""

from __future__ import annotations

import re
from functools import cache, lru_cache
from pathlib import Path

from saage.shell.script import quoted
from saage.spec.templates.shell_scanner import Producer, producers

_FAILED = re.compile(r"^saage: `(.*)` exited with (\d+) in a pipeline$", re.MULTILINE)
_LONGEST_NAME = 100
# These read what a subshell or its trap would change.
_NEEDS_THIS_SHELL = re.compile(r"\A(?:jobs|trap)\b|\$\{?(?:\?|_\b|PIPESTATUS)")
_GREP = r"\s*(?:\w+=\S* +)*(?:git\s+)?(?:[ez]?grep|rg)\s"
_WORDS = r"""(?:[<>]&|\\.|'[^']*'|"(?:[^"\\]|\\.)*"|[^|;&\n'"()\\])*"""
_ONWARD = rf"(?:\|&?\s*{_WORDS})*?\|&?(?:\s|\\\n)*"
_INTO_WC = re.compile(rf"{_ONWARD}wc\b", re.DOTALL)
_INTO_GREP = re.compile(rf"{_ONWARD}{_GREP}({_WORDS})(&&|[;)\n]|\|\||\Z)", re.DOTALL)

_PIPEFAIL = "command set -o pipefail 2>/dev/null"
# In a shell with no `pipefail`, a failing command ends the script with a signal instead.
_OR_SIGNAL = """ || { _saage_shell=$(exec /bin/sh -c 'echo $PPID'); trap 'exit 1' USR1; }"""
# Its arguments: the command's code, its number, and a pattern for other codes that are no failure.
_JUDGE = (
    "_saage_judge() { set +eux; case $1 in 0|$3) exit 0;; "
    "141) (echo) 2>/dev/null || exit 0;; "
    '*) "${SAAGE_PYTHON:-python3}" -ISc %s "$1" && exit 0;; esac; '
    '[ "$_saage_shell" ] || [ -o pipefail ] || exit "$1"; eval "_saage_name=\\$_saage_name_$2"; '
    """printf 'saage: `%%s` exited with %%s in a pipeline\\n' "$_saage_name" "$1" >&2; """
    '[ -z "$_saage_shell" ] || kill -USR1 "$_saage_shell"; exit "$1"; }'
)


def with_pipefail(script: str, shown: str) -> str:
    """`shown` is the script as people read it. No line is added, so errors name the right one."""
    spans = _producers(script) if "|" in script else ()
    if not spans:
        return f"{_PIPEFAIL} || :; {script}"
    names = [shown[start:end] for start, end, _ in _producers(shown)]
    if len(names) != len(spans):
        names = [script[start:end] for start, end, _ in spans]
    prelude, insertions = [_PIPEFAIL + _OR_SIGNAL, _judge()], []
    # An ERR trap must run once, for the whole pipeline, and not again in each subshell.
    no_err_trap = "trap - ERR; " if "ERR" in script else ""
    if "export -f" in script:
        prelude.append("export -f _saage_judge")
    for number, (producer, name) in enumerate(zip(spans, names, strict=True)):
        start, end, _ = producer
        if _NEEDS_THIS_SHELL.search(script[start:end]):
            continue
        judge = f"_saage_judge $? {number} {_fine_codes(script, producer)}"
        stderr = " 2>&1" if script.startswith("|&", end) else ""
        prelude.append(f"_saage_name_{number}={quoted(_shortened(name))}")
        insertions += [
            (start, start, f" ( trap '{judge}' EXIT; {no_err_trap}( "),
            (end, end + len("|&" if stderr else "|"), f" ){stderr} ) |"),
        ]
    pieces, at = [], 0
    for start, end, text in sorted(insertions):
        pieces += [script[at:start], text]
        at = end
    return "; ".join([*prelude, "".join([*pieces, script[at:]])])


def failed_command(stderr: str, code: int) -> str | None:
    """The message for a script that exited with `code` because a command in a pipeline failed."""
    failures = _FAILED.findall(stderr)
    if not failures or failures[-1][1] != str(code):
        return None
    name = failures[-1][0]
    return (
        f"`{name}` exited with {code} in a pipeline. "
        f"If that is expected, write `{{ {name} || true; }} | ...`"
    )


def without_notes(stderr: str) -> str:
    return _FAILED.sub("", stderr).strip("\n")


def _fine_codes(script: str, producer: Producer) -> str:
    """A `case` pattern for the exit codes of this command that do not count as a failure."""
    if found := _INTO_GREP.match(script, producer.end):
        # `if pytest | grep -q FAILED` asks what was printed, and must not turn false on a failure.
        is_quiet = re.search(r"(?<!\S)(?:-\w*q|--quiet)", found[1])
        if producer.is_in_a_condition or (is_quiet and found[2] == "&&"):
            return '"*"'
    # grep exits with 1 if nothing matches, and for `grep x | wc -l` that is a count of 0.
    is_a_search = re.compile(_GREP).match(script, producer.start)
    return "1" if is_a_search and _INTO_WC.match(script, producer.end) else "0"


@lru_cache(maxsize=8)
def _producers(script: str) -> tuple[Producer, ...]:
    return tuple(producers(script))


@cache
def _judge() -> str:
    source = Path(__file__).with_name("broken_pipe_check.py").read_text(encoding="utf-8")
    return _JUDGE % quoted(f"exec({source!r})")


def _shortened(command: str) -> str:
    line = " ".join(command[: 10 * _LONGEST_NAME].split())
    return line if len(line) <= _LONGEST_NAME else line[:_LONGEST_NAME] + "..."
