"""A box is destroyed, and the run finishes on another."""

import json

from support.marks import slow
from support.project import wait_until
from support.trees import tree

from saage import api

# It stops on the first box alone, half-way through its writes.
STALL = 'case $HOME in *" a") touch "$HOME/stalled"; sleep 600;; esac'


def checkpoint_holds(storage, text):
    objects = {key.rpartition("/")[2]: data for key, data in storage().items()}
    if "manifest.json" in objects:
        chunks = json.loads(objects["manifest.json"])["checkpoint"]["ledger"]
        return text.encode() in b"".join(objects.get(chunk, b"") for chunk in chunks)
    return False


@slow
def test_from_the_last_fetch_without_half_done_writes(laptop):
    first, second = laptop.box("a"), laptop.box("b")
    laptop.write("doomed", "x")
    laptop.write(".gitignore", "*.bin\n")
    laptop.flow(f"""
        shared: {{data: ~/data}}
        artifacts: [trace]
        snapshots: true
        workflow:
          - id: done
            type: command
            run: |
              echo done >> trace; rm doomed; mkdir empty; ln -s "$PWD/trace" link; echo w > w.bin
              truncate -s 101M huge.bin; printf 'echo ran' > tool; chmod +x tool; seq 1000; pwd
            set: {{place: '(/.*)'}}
          - id: torn
            type: command
            run: |
              echo begun >> trace
              {STALL}
              test -d empty; test ! -e doomed; test -e w.bin; ./tool >> link
              echo {{{{ data }}}} {{{{ results.done.stdout[:1] }}}} >> {{{{ place }}}}/trace
    """)
    laptop.handoff("--ws-setup", "echo set-up > trace")
    wait_until((first.home / "stalled").exists)
    assert "still running on a" in laptop.remote("resume", "r", "--target", "b", code=2).stderr
    laptop.remote("fetch")
    assert laptop.lines("results/r/trace") == ["set-up", "done", "begun"]
    assert not list((laptop.folder / "results").rglob("contents"))
    live = laptop.saage("diff", "r", code=0).stdout
    assert "\n set-up\n+done\n" in live and "begun" not in live
    first.destroy()
    fetched = laptop.saage("diff", code=0)
    assert fetched.stdout == live and "as it was fetched" in fetched.stderr
    assert "Nothing was changed" in laptop.saage("undo", code=2).stderr
    assert laptop.status()["status"] == "unknown"
    assert "--target OTHER" in laptop.remote("resume", "r", code=2).stderr

    assert "huge.bin" in laptop.remote("resume", "r", "--target", "b").stderr
    laptop.wait()
    laptop.remote("fetch")
    expected = ["set-up", "done", "begun", "ran", f"{second.home}/data 1"]
    assert laptop.lines("results/r/trace") == expected

    there, here = second.file(laptop.folder), tree(laptop.folder)
    torn = laptop.saage("diff", "r", "torn", code=0).stdout
    assert torn.count("+begun\n") == 1 and "huge.bin" not in torn and "link" not in torn
    laptop.saage("resume", "r", "--from", "torn", "--set", "data=other", code=0)
    assert laptop.lines(there / "trace") == [*expected[:-1], "other 1"]
    assert f"in b:{there}: doomed, link, tool, trace" in laptop.saage("undo", code=0).stderr
    assert tree(there).keys() == {".gitignore", "doomed", "flow.yaml", "trace", "w.bin"}
    assert (laptop.read(there / "trace"), laptop.read(there / "doomed")) == ("set-up\n", "x")
    assert tree(laptop.folder) == here


def test_in_mid_climb_from_storage(laptop, storage, tmp_path):
    first, _ = laptop.box("a"), laptop.box("b")
    laptop.write("score", "0\n")
    laptop.write(".gitignore", "*.pt\n")
    laptop.flow(f"""
        artifacts: ["*.pt", score]
        workflow:
          - id: climb
            type: hill_climb
            metric: value
            max_iterations: 3
            candidates: 2
            keep: ["*.pt"]
            propose:
              id: idea
              type: command
              run: |
                echo {{{{ iteration }}}} >> {tmp_path}/proposed
                echo {{{{ iteration }}}} >> score
                [ {{{{ iteration }}}} != 3 ] || {STALL}
            evaluate:
              id: measure
              type: command
              run: cp score model.pt; echo value=$(( $(tail -1 score) % 3 ))
              set: {{value: 'value=(\\d)'}}
    """)
    laptop.commit()
    laptop.handoff()
    wait_until((first.home / "stalled").exists)
    wait_until(lambda: checkpoint_holds(storage, '"iteration":3'))
    first.destroy()

    laptop.remote("resume", "r", "--target", "b")
    laptop.wait()
    laptop.remote("fetch")
    assert laptop.lines("results/r/score") == laptop.lines("results/r/model.pt") == ["0", "1", "2"]
    assert laptop.git("show", "saage/r:score").split() == ["0", "1", "2"]
    assert laptop.git("rev-list", "--count", "main..saage/r") == "2"
    assert [n for n in laptop.lines(tmp_path / "proposed") if n != "3"] == ["1", "1", "2", "2"]


@slow
def test_an_undo_and_a_diff_outlast_the_box(laptop, storage, monkeypatch):
    monkeypatch.chdir(laptop.folder)
    first, second = laptop.box("a"), laptop.box("b")
    laptop.write("notes", "mine\n")
    laptop.flow("""
        snapshots: true
        shared: {word: first}
        workflow:
          - {id: one, type: command, run: "echo DB_PASSWORD=made-up-$$ > .env; printf '\\\\351' > odd"}
          - {id: two, type: command, run: 'echo {{ word }} >> notes; cut -d= -f2 .env > copy'}
    """)
    laptop.run("--run-id", "earlier")  # which a bare `diff` or `undo` must not mean
    for name in ("odd", "copy"):
        (laptop.folder / name).unlink()
    here = tree(laptop.folder)
    laptop.handoff()
    laptop.wait()
    assert "copy, notes" in laptop.saage("undo", "r", "two", code=0).stderr
    patch = api.diff_run().patch
    assert "+[masked:DB_PASSWORD]" in patch and "made-up" not in patch
    assert "# .env was added, but is secret" in patch
    first.destroy()
    mirrored = api.diff_run("r", "two")
    assert mirrored.files == {"copy": "added", "notes": "changed"}
    assert "made-up" not in mirrored.patch and "since been undone" in mirrored.notes[0]
    assert api.diff_run().patch == patch and "+\udce9" in patch

    laptop.write("../word", "@second")
    flags = ("--from", "two", "--keep-files", "--set", "word=@../word")
    laptop.remote("resume", "r", "--target", "b", *flags)
    laptop.wait()
    assert laptop.lines(second.file(laptop.folder / "notes")) == ["mine", "first", "@second"]
    assert tree(laptop.folder) == here


@slow
def test_an_open_worktree_of_a_plain_folder_and_a_gate(laptop):
    first, _ = laptop.box("a"), laptop.box("b")
    laptop.flow(f"""
        artifacts: [trace]
        workflow:
          - id: apart
            type: sequence
            worktree: true
            body:
              - {{id: one, type: command, run: echo one >> trace}}
              - id: two
                type: command
                run: |
                  echo two >> trace
                  {STALL}
                  git status --short >> trace
          - {{id: gate, type: gate, prompt: "Sure?"}}
    """)
    laptop.handoff()
    wait_until((first.home / "stalled").exists)
    laptop.remote("kill", "r")  # which leaves `two` half done
    laptop.remote("resume", "r", "--target", "b")
    laptop.wait("waiting")
    assert "has moved" in laptop.remote("ps").stdout
    assert laptop.remote("cleanup").stdout == "removed run r on a\n"
    assert laptop.saage("approve", "r", "--json", code=0).json["run_id"] == "r"
    laptop.wait()
    laptop.remote("fetch")
    assert laptop.lines("results/r/trace") == ["one", "two", "?? trace"]
