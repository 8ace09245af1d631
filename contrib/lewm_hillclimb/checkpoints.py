"""Names and clears checkpoints. All of a run's names start with its family, which no other has."""

import hashlib
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path


def prepare(given: str, run_id: str) -> None:
    for name in ("train.py", "eval.py", "config/eval/cube.yaml"):
        if not Path(name).is_file():
            sys.exit(
                f"{Path.cwd()} has no {name}. Give your LeWorldModel checkout with --set repo=PATH."
            )
    home = Path(given or os.environ.get("STABLEWM_HOME") or "~/.stable-wm").expanduser().resolve()
    if home.is_relative_to(Path.cwd().resolve()):
        asked = subprocess.run(["git", "check-ignore", f"{home}/x"], capture_output=True)
        if asked.returncode:
            sys.exit(f"Each experiment would copy {home}. Have git ignore it, or move it out.")
    print(f"home={home}")
    print(f"family=saage_{re.sub('[^A-Za-z0-9]', '', run_id)}_{secrets.token_hex(3)}")


def fresh(family: str, round_: str) -> None:
    """Each candidate has its own folder. Training would resume from what a killed try left."""
    name = f"{family}_round{round_}_{hashlib.sha256(os.getcwdb()).hexdigest()[:8]}"
    for folder in _folders(family):
        if folder.name == name:
            shutil.rmtree(folder)
    print(name)


def keep(family: str, winner: str) -> None:
    folders = _folders(family)
    if not any(folder.name == winner for folder in folders):
        sys.exit(f"The winner's checkpoint, {winner}, is gone, so no other was deleted.")
    for folder in folders:
        if folder.name != winner:
            shutil.rmtree(folder)


def _folders(family: str) -> list[Path]:
    """train.py writes under checkpoints/, and eval.py puts its videos beside that."""
    home = Path(os.environ["STABLEWM_HOME"])
    return [*home.glob(f"checkpoints/{family}_round*"), *home.glob(f"{family}_round*")]


if __name__ == "__main__":
    {"prepare": prepare, "fresh": fresh, "keep": keep}[sys.argv[1]](*sys.argv[2:])
