import asyncio
import os
import sys

import pytest
from support.project import wait_until

from saage.server import streams
from saage.server.run_list import RunList
from saage.values import on_screen, printable


@pytest.mark.parametrize(
    ("output", "shown"),
    [
        ("a\x1b(B\x1b[m \x1b7b\x1b8\x1b=", "a b"),
        ("\x1b]0;title\x07a \x1b]8;id=1;http://x\x1b\\b\x1b]8;;\x1b\\\x1bPq#0\x1b\\", "a b"),
        ("\x1b]0;never ended\nnext", "]0;never ended\nnext"),
        ("1%\r2%\r\x1b[K3%\x1b[1G4%\r\ndone\r", "4%\ndone"),
        ("\x1b[31mfound\r\x1b[m\x1b[K\nkept\r\r\n", "found\nkept\n"),
        ("\router 1\n\rinner 1\x1b[A\n\rinner 2\x1b[A\router 2\n", "outer 2\n"),
    ],
)
def test_output_is_shown_as_a_terminal_leaves_it(output, shown):
    assert on_screen(output) == shown


def test_nothing_can_hide_in_a_diff_or_a_prompt():
    assert printable("ok \x1b]0;rm -r x\x07\rfine") == "ok ]0;rm -r x\nfine"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
def test_a_slow_bar_pushes_nothing_out_wherever_its_bytes_are_split(served, monkeypatch):
    folder = served.flow("bar", "workflow: [{id: work, type: command, run: cat pipe}]")
    os.mkfifo(folder / "pipe")
    job = served.launch("bar")
    monkeypatch.setenv("SAAGE_HOME", str(served.home))
    monkeypatch.setattr(streams, "_KEPT_CHARS", 15_000)
    monkeypatch.setattr(streams, "_FRESH_SECONDS", 0)
    feed, spool = streams.LogFeed(RunList(), job), served.home / "runs" / job / "spool"
    first = "é\x1b(B\x1b[m \x1b]8;;http://x\x1b\\link\x1b]8;;\x07\r\x1b[0m\n9%\r\x1b[K".encode()
    pieces = [bytes([byte]) for byte in first] + [b"%d%%\r" % number for number in range(150)]

    async def follow(pipe):
        size = 0
        for piece in pieces:
            size += pipe.write(piece)
            wait_until(lambda n=size: sum(f.stat().st_size for f in spool.glob("*.out")) == n)
            recent = await feed.latest()
        return recent

    with (folder / "pipe").open("wb", buffering=0) as pipe:
        recent = asyncio.run(follow(pipe))
        assert feed.printed_by("work") == "é link\n149%"
    assert recent.batches[1].entries[0].text.startswith("flow bar")
    served.until(job, "completed")
