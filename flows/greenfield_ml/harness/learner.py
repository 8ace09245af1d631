"""Runs model.py in a process of its own, which is handed no label that it is scored on.

A job comes pickled on stdin, and the guesses go to the file that it names.
"""

import os
import pickle
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np


def seal(paths: list[str]) -> None:
    """Stops the easy ways to the answers, such as a data set's loader. It is no sandbox."""
    sealed = {os.path.realpath(path) for path in paths}

    def watch(event: str, details: tuple[Any, ...]) -> None:
        if event in ("open", "os.remove", "os.rename"):
            named = (each for each in details[:2] if isinstance(each, (str, bytes, os.PathLike)))
            is_barred = any(os.path.realpath(os.fsdecode(path)) in sealed for path in named)
        else:
            is_barred = event == "socket.getaddrinfo"
        if is_barred:
            raise PermissionError(f"a model may use only the digits it is handed, not {details[0]}")

    sys.addaudithook(watch)


def main() -> None:
    job = pickle.load(sys.stdin.buffer)
    sys.path[0] = os.getcwd()
    seal(job["sealed"])
    weights = Path(job["weights"])
    if job["train"]:
        model = import_module("model").Model(job["seed"], job["epochs"], job["device"])
        for _ in range(job["epochs"]):
            model.train_epoch(*(array.copy() for array in job["train"]))
        weights.write_bytes(pickle.dumps(model))
    # What is scored is what was saved.
    guesses = pickle.loads(weights.read_bytes()).predict(job["images"].copy())
    np.save(job["guesses"], np.asarray(guesses), allow_pickle=False)


if __name__ == "__main__":
    main()
