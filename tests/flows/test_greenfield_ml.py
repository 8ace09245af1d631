import gzip
import hashlib
import json
import runpy
import struct
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import yaml
from support.marks import slow
from support.shipped import ROOT, finished, start, writes

FLOW = "flows/greenfield_ml"
HARNESS = ROOT / FLOW / "harness"
SCRIPT = yaml.safe_load((ROOT / FLOW / "script.yaml").read_text())
MODEL = """
import numpy as np
class Model:
    def __init__(self, seed, epochs, device): pass
    def train_epoch(self, images, labels): {train}
    def predict(self, images): return {predict}
"""


def model(train="pass", predict="np.zeros(len(images), int)"):
    return MODEL.format(train=train, predict=predict)


def harness(*arguments, python=()):
    command = [sys.executable, "-B", *python, HARNESS / "mnist.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def digits():
    """The harness's module, as the globals that its functions see."""
    return runpy.run_path(str(HARNESS / "digits.py"))["full"].__globals__


@slow
def test_a_real_gain_is_kept_a_boast_is_not_and_the_test_split_is_scored_once(project):
    first = "climb[1][{}]/experiment[1]/improve".format
    replies = {
        "write": SCRIPT["replies"]["write"],
        first(1): writes({"model.py": model('print("accuracy=1.0")')}, "Printed a score."),
        first(2): SCRIPT["replies"]["improve"][2:],
    }
    outcome = start(project, FLOW, replies, {"rounds": 1, "repeats": 1, "train_epochs": 3})
    boast, gain = outcome.shared["results"]["climb"]["experiments"]
    assert boast["score"] < 0.15 and not boast["kept"] and gain["kept"]
    outputs = outcome.json["outputs"]
    assert outputs["baseline"] < 0.85 < outputs["test_accuracy"] < 0.95
    assert not outputs["reached_target"] and "was not reached" in project.read("report.md")
    assert finished(project, "test") == ["climb/test"]
    assert {p.name for p in project.folder.iterdir()} == {"model.py", "model.pkl", "report.md"}

    again = start(project, FLOW, {}, {}, run_id="again", code=1)
    assert "already contains model.py" in again.error["message"]


def test_the_splits_are_shuffled_and_share_no_digit(digits):
    splits = digits["sample"]()
    assert [len(split.labels) for split in splits.values()] == [3000, 1000, 1000]
    assert all(np.bincount(split.labels, minlength=10).min() > 70 for split in splits.values())
    assert len({image.tobytes() for split in splits.values() for image in split.images}) == 5000


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        (model(predict="np.zeros((len(images), 1), int)"), "integers of shape (300,)"),
        (model("import sys; sys.exit(0)"), "predict must return"),
        (model("open({file!r})"), "only the digits it is handed"),
    ],
    ids=["wrong shape", "quits", "reads the labels"],
)
def test_a_model_that_breaks_the_rules_gets_no_score(project, digits, code, complaint):
    project.write("model.py", code.format(file=str(digits["sample_file"]())))
    ran = harness("try")
    assert ran.returncode == 1 and complaint in ran.stderr and ran.stdout == ""


def test_missing_packages_get_a_plain_message(project):
    ran = harness("prepare", python=["-S"])
    assert ran.returncode == 1
    assert "pip install numpy mlxtend" in ran.stderr and "Traceback" not in ran.stderr


def test_a_gpu_that_torch_reports_is_chosen(project, monkeypatch):
    fake = project.write("site/torch.py", "class cuda:\n    is_available = lambda: True\n")
    monkeypatch.setenv("PYTHONPATH", str(fake.parent))
    assert json.loads(harness("prepare").stdout)["device"] == "cuda"


def test_the_full_set_is_downloaded_once_and_checked(project, digits):
    for name in digits["CHECKSUMS"]:
        count = 12 if name.startswith("train") else 4
        shape = (count, 28, 28) if "images" in name else (count,)
        values = np.arange(count, dtype="uint8").repeat(784 if "images" in name else 1)
        header = struct.pack(f">{1 + len(shape)}I", 0x800 + len(shape), *shape)
        Path(name).write_bytes(packed := gzip.compress(header + values.tobytes()))
        digits["CHECKSUMS"][name] = hashlib.md5(packed).hexdigest()
    handler = partial(SimpleHTTPRequestHandler, directory=project.folder)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        digits["MIRROR"] = f"http://127.0.0.1:{server.server_port}"
        splits = digits["full"](Path("cache"))
        Path(name).write_text("<html>Sign in</html>")
        with pytest.raises(SystemExit, match="did not give the expected file"):
            digits["full"](Path("other"))
        server.shutdown()
    assert not Path("other", name).exists()
    assert [len(split.labels) for split in splits.values()] == [10, 2, 4]
    assert all((split.images[:, 5, 5] == split.labels).all() for split in splits.values())
    assert list(digits["full"](Path("cache"))["test"].labels) == [0, 1, 2, 3]
