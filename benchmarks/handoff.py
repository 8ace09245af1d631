"""Times a handoff, `status` and `fetch` against a real sshd on loopback.

python benchmarks/handoff.py [FILES ...]
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.sshd import Box, Client

FILE_BYTES = 4000
FLOW = """\
artifacts: [out.txt]
workflow:
  - {id: gate, type: gate, prompt: Start}
  - id: loop
    type: counting_loop
    max_iterations: 100
    body: {id: write, type: command, run: echo line >> out.txt}
"""


def make_repository(folder, files):
    chance = random.Random(0)
    for number in range(files):
        path = folder / f"d{number // 100}" / f"f{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(chance.randbytes(FILE_BYTES // 2).hex())
    (folder / "flow.yaml").write_text(FLOW)
    git = ["git", "-c", "user.name=T", "-c", "user.email=t@example.org", "-c", "gc.auto=0"]
    for step in ("init -q", "add -A", "commit -qm Start", "repack -qad"):
        subprocess.run([*git, *step.split()], cwd=folder, check=True)


def measure(scratch, sizes):
    client = Client(scratch / "ssh")
    box = Box(scratch / "box", "box", client)
    variables = {"HOME": str(scratch), "PATH": f"{client.bin}{os.pathsep}{os.environ['PATH']}"}

    def saage(line, folder=scratch):
        began, command = time.perf_counter(), [sys.executable, "-m", "saage", *line.split()]
        subprocess.run(command, cwd=folder, env=variables, check=True, capture_output=True)
        return time.perf_counter() - began

    try:
        saage("remote add-target box --host box")
        make_repository(scratch / "first", 10)
        first = saage("remote handoff flow.yaml --target box", scratch / "first")
        print(f"first handoff, with the install: {first:.1f} s\n")
        print("files   handoff  status  first fetch  100 steps  next fetch")
        for files in sizes:
            make_repository(folder := scratch / str(files), files)
            handoff = saage(f"remote handoff flow.yaml --target box --run-id r{files}", folder)
            saage("remote logs --live")
            status, fetch = min(saage("remote status") for _ in range(5)), saage("remote fetch")
            steps = saage(f"approve r{files}")
            figures = (handoff, status, fetch, steps, saage("remote fetch"))
            print(f"{files:>6,}", *(f"{figure:8.2f} s" for figure in figures))
    finally:
        box.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder).resolve(), [int(size) for size in sys.argv[1:]] or [10, 2000, 20000])
