"""The command loop on DBOS, with SQLite."""

import subprocess
import sys

from dbos import DBOS

BASH = "/bin/bash"  # the shell that saage uses


@DBOS.step()
def command(number):
    return subprocess.run(
        f"echo {number}", shell=True, executable=BASH, capture_output=True, check=True
    ).stdout


@DBOS.workflow()
def commands(count):
    for number in range(count):
        stdout = command(number)
    return int(stdout) + 1


DBOS(config={"name": "bench", "system_database_url": "sqlite:///state/dbos.sqlite"})
DBOS.launch()
print(commands(int(sys.argv[2])))
DBOS.destroy()
