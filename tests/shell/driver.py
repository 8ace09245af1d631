"""A minimal engine for tests to kill: runs the scripts that it is given, and prints the results."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import msgspec
from support.recording import open_step

from saage.errors import Halt
from saage.runs.records import Intent
from saage.shell.commands import Command, run_command


async def main(scripts, secrets=None, die_at_intent=False):
    def listener(record):
        if die_at_intent and isinstance(record, Intent):
            os.kill(os.getpid(), signal.SIGKILL)

    environment = dict(os.environ)
    with open_step(secrets=secrets, listener=listener) as effects, effects.recorder.closing:
        print("ready", file=sys.stderr, flush=True)
        for number, script in enumerate(scripts):
            command = Command(script, script, Path.cwd(), environment)
            try:
                output = await run_command(effects.at(str(number) if number else ""), command)
            except Halt as halt:
                output = {"halt": halt.kind}
            print(msgspec.json.encode(output).decode(), flush=True)


asyncio.run(main(**json.loads(sys.argv[1])))
