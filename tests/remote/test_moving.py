"""A box is destroyed, and the run finishes on another."""

import json

from support.project import wait_until

# It stops on the first box alone, half-way through its writes.
STALL = 'case $HOME in *" a") touch "$HOME/stalled"; sleep 600;; esac'


def checkpoint_holds(storage, text):
    objects = {key.rpartition("/")[2]: data for key, data in storage().items()}
    if "manifest.json" in objects:
        chunks = json.loads(objects["manifest.json"])["checkpoint"]["ledger"]
        return text.encode() in b"".join(objects.get(chunk, b"") for chunk in chunks)
    return False


def test_from_the_last_fetch_without_half_done_writes(laptop):
    first, second = laptop.box("a"), laptop.box("b")
    laptop.write("doomed", "x")
    laptop.write(".gitignore", "*.bin\n")
    laptop.flow(f"""
        shared: {{data: ~/data}}
        artifacts: [trace]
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
    assert "still at work on a" in laptop.remote("resume", "r", "--target", "b", code=2).stderr
    laptop.remote("fetch")
    assert laptop.lines("results/r/trace") == ["set-up", "done", "begun"]
    first.destroy()
    assert laptop.status()["status"] == "unknown"
    assert "--target OTHER" in laptop.remote("resume", "r", code=2).stderr

    assert "huge.bin" in laptop.remote("resume", "r", "--target", "b").stderr
    laptop.wait()
    laptop.remote("fetch")
    expected = ["set-up", "done", "begun", "ran", f"{second.home}/data 1"]
    assert laptop.lines("results/r/trace") == expected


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
