"""Stands in for bash under Wine: it writes the same files, but its scripts are Python."""

import shlex
import subprocess
import sys

sys.stdin.buffer.readline()  # the preamble
lexer = shlex.shlex(sys.stdin.buffer.readline().decode(), posix=True, punctuation_chars=True)
lexer.whitespace_split = True
words = list(lexer)


def after(word):
    return words[words.index(word) + 1]


err, out = (words[at + 1] for at, word in enumerate(words) if word == ">>")
code_file = next(word for word in words if word.endswith(".exit"))
with open(err, "ab") as stderr, open(out, "ab") as stdout:
    code = subprocess.call(
        [sys.executable, "-c", after("eval")],
        cwd=after("-P"),
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
    )
with open(code_file, "xb") as file:
    file.write(b"%d\n" % code)
print("saage-done", flush=True)
