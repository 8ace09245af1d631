"""A stand-in for LeWorldModel's train.py: the same command line and checkpoints, and no model."""

import json
import os
import sys
from pathlib import Path

given = dict(word.split("=") for word in sys.argv[1:])
assert list(given) == ["data", "output_model_name", "subdir", "trainer.max_epochs", "wandb.enabled"]
assert (given["data"], given["wandb.enabled"]) == ("ogb", "False")

checkpoints = Path(os.environ["STABLEWM_HOME"], "checkpoints")
name = given["output_model_name"]
saved = checkpoints / given["subdir"] / f"{name}_weights.ckpt"
saved.parent.mkdir(parents=True, exist_ok=True)
lines = Path("config/train/lewm.yaml").read_text().splitlines()
settings = {key: float(value) for key, value in (line.split(":") for line in lines)}
# Like the real one, it resumes from whatever it finds under its name.
state = json.loads(saved.read_text()) if saved.exists() else {"epoch": 0, **settings}
while state["epoch"] < int(given["trainer.max_epochs"]):
    state["epoch"] += 1
    for file in (saved, checkpoints / name / f"weights_epoch_{state['epoch']}.pt"):
        file.write_text(json.dumps(state))
