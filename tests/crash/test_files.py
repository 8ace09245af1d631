"""Tools, commands and the user edit files at random, with kills between. The run's edits can then be
taken back to any step, or forked at any turn, and give the files that the same edits make when the
later ones are left out."""

import json
import os
import random
import shutil
import subprocess
import time

import pytest
from support.marks import IS_LONG
from support.project import wait_until
from support.trees import tree

import saage

SEEDS = int(os.environ.get("SAAGE_FILE_SEEDS", 4 if IS_LONG else 1))
NAMES = ("a", "b", "d/a", "d/e/a", "f/b")
SHARED = "".join(f"line {n}\n" for n in range(30))

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def shell_edit(rng, folder):
    """A command that cannot fail, whatever is there."""
    name, word = f"{folder}/{rng.choice(NAMES)}", rng.randrange(10**6)
    parent = os.path.dirname(name)
    edit = rng.choice([
        f"mkdir -p {parent}; rm -f {name}; printf '{word}\\r\\n\\0' > {name}",
        f"[ -L {name} ] || echo {word} >> {name}",
        f"[ -L {name} ] || chmod {rng.choice((600, 644, 755))} {name}",
        f"mkdir -p {parent}; ln -sfn nowhere{word} {name}",
        f"mkdir -p {folder}/empty{word}",
        f"mv {name} {folder}/moved{word}",
        f"rm -r {name}",
        f"rm -r {folder}/d",
    ])  # fmt: skip
    return f"({edit}) 2>/dev/null; :"


def run_edit(rng):
    """A tool's call, and a command that does the same."""
    name, word = f"tools/{rng.choice('xyz')}", f"{rng.randrange(10**6)}\n"
    write = f"mkdir -p tools; printf '{word}'"
    command = rng.choice([shell_edit(rng, "run"), f"printf '{word}' >> shared"])
    return rng.choice([
        ({"write_file": {"path": name, "content": word}}, f"{write} > {name}"),
        ({"append_file": {"path": "shared", "content": word}}, f"printf '{word}' >> shared"),
        ({"delete_file": {"path": name}}, f"rm -f {name}"),
        *[({"run_command": {"command": command}}, command)] * 3,
    ])  # fmt: skip


class Scenario:
    def __init__(self, folder, seed):
        self.rng, self.folder, self.work = random.Random(seed), folder, folder / "work"
        self.edits = []  # the command for each of the run's edits, with its place in the run
        self.mine = []  # the user's commands
        self.mine_from = []  # for each, how many lines the ledger had by then
        steps, replies = [], {}
        for number in range(5):
            id_, calls = f"s{number}", [run_edit(self.rng) for _ in range(3)]
            if number % 2:
                steps.append(
                    {"id": id_, "type": "command", "run": calls[0][1].replace("\n", "\\n")}
                )
                self.edits.append((id_, calls[0][1]))
            else:
                steps.append({"id": id_, "type": "agent", "prompt": "Work."})
                replies[id_] = [*({"calls": [call]} for call, _ in calls), "done"]
                self.edits += [(f"{id_}/turn[{n}]", c) for n, (_, c) in enumerate(calls, 1)]
            steps.append({"id": f"g{number}", "type": "gate", "prompt": "?"})
        (folder / "flow.yaml").write_text(json.dumps({"workflow": steps}))
        (folder / "script.yaml").write_text(json.dumps({"replies": replies}))
        self.fill(self.work)

    def fill(self, top):
        for name in (f"{folder}/{name}" for folder in ("run", "user") for name in NAMES):
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(name)
        (top / "shared").write_text(SHARED)

    def expected(self, before=None, mine=None):
        """The files after the user's edits, and the run's up to the place `before`."""
        shutil.rmtree(top := self.folder / "expected", ignore_errors=True)
        self.fill(top)
        theirs = [command for place, command in self.edits if before is None or place < before]
        script = "\n".join([*(self.mine if mine is None else mine), *theirs])
        subprocess.run(script, shell=True, cwd=top, check=True)
        return tree(top)

    def ledger(self):
        return saage.find_run("r").ledger.read_text().splitlines()

    def fork_at(self, place):
        """The files that a fork begins with, and those that it should begin with."""
        step, _, turn = place.partition("/")
        mark = f'"step":"{step}","part":"{turn}"' if turn else f'"path":"{step}"'
        line = next(n for n, text in enumerate(self.ledger()) if mark in text)
        mine = [command for command, n in zip(self.mine, self.mine_from, strict=True) if n <= line]
        began = []
        fork = saage.fork_run(
            "r", place, on_open=lambda run: began.append(tree(run.opened.settings.workspace))
        )
        assert fork.status == "waiting"
        after = tree(fork.shared["workspace"])
        return (began[0], after), (self.expected(place, mine), self.expected(f"{step}~", mine))

    def edit_as_user(self, is_parked):
        # After a kill, a file that both a command and the user have changed counts as the user's.
        line = f"sed -i '{self.rng.randint(1, 20)}s/$/ mine/' shared"
        self.mine.append(
            line if is_parked and self.rng.random() < 0.5 else shell_edit(self.rng, "user")
        )
        self.mine_from.append(len(self.ledger()))
        time.sleep(0.02)  # file times come from a coarse clock
        subprocess.run(self.mine[-1], shell=True, cwd=self.work, check=True)

    def go_on(self, on_event):
        if not saage.list_runs():
            options = {"run_id": "r", "workspace": self.work, "provider": "scripted"}
            saage.run_flow(self.folder / "flow.yaml", on_event=on_event, **options)
        elif saage.get_run("r").status == "waiting":
            saage.answer_gate("r", True, on_event=on_event)
        else:
            saage.resume_run("r", on_event=on_event)

    def play(self):
        """To the end, and at each stop the user edits. Returns how often the engine was killed."""
        kills = 0
        while not saage.list_runs() or saage.get_run("r").status != "completed":
            records = iter(range(self.rng.randint(1, 25), -1000, -1))
            if (child := os.fork()) == 0:
                try:
                    self.go_on(lambda _, records=records: next(records) or os.kill(os.getpid(), 9))
                    os._exit(0)
                finally:
                    os._exit(1)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            assert code in (0, -9)
            wait_until(
                lambda: (
                    (run := saage.list_runs()[0]).status != "running" and not run.commands_running
                )
            )
            assert saage.get_run("r").status != "failed"
            kills += code != 0
            self.edit_as_user(is_parked=code == 0)
        return kills


@pytest.mark.parametrize("seed", range(SEEDS))
def test_undo_from_and_fork_give_the_right_bytes(tmp_path, seed):
    scenario = Scenario(tmp_path, seed)
    assert scenario.play() > 0
    assert tree(scenario.work) == scenario.expected()
    for place in scenario.rng.sample([place for place, _ in scenario.edits], 2):
        found, expected = scenario.fork_at(place)
        assert found == expected, place
    saage.undo_run("r")
    assert tree(scenario.work) == scenario.expected(before="s0")
    saage.undo_run("r")
    assert tree(scenario.work) == scenario.expected()
    for number in (3, 1, 0):
        saage.resume_run("r", from_step=f"g{number}")
        assert tree(scenario.work) == scenario.expected(before=f"s{number + 1}")
