"""A stand-in for LeWorldModel's eval.py. A higher `lr` truly helps; `luck` only on seed 42."""

import json
import os
import sys
from pathlib import Path

given = dict(word.split("=") for word in sys.argv[1:])
seed = int(given.pop("seed", 42))
assert list(given) == ["--config-name", "policy", "solver.n_steps"]
assert (given["--config-name"], given["solver.n_steps"]) == ("cube.yaml", "10")

home = Path(os.environ["STABLEWM_HOME"])
weights = json.loads((home / "checkpoints" / given["policy"]).read_text())
rate = 57.0 + round(weights["lr"] * 1e5) + (weights["luck"] if seed == 42 else -2)
results = (home / given["policy"]).with_name("ogb_cube_results.txt")
results.parent.mkdir(exist_ok=True)
results.write_text(f"{rate}\n")
print({"success_rate": rate, "seeds": None})
