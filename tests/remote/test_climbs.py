"""A climb on a box is fetched while it is stopped, finished, and continued."""

import subprocess

from support.marks import slow
from support.project import wait_until
from support.repos import git


@slow
def test_a_stopped_climb_is_fetched_finished_and_continued(laptop):
    box = laptop.box()
    laptop.write("x", "1\n")
    laptop.write(".gitignore", "out/\n")
    laptop.flow("""
        workflow:
          - id: climb
            type: hill_climb
            metric: acc
            keep: [out/]
            propose:
              id: idea
              type: command
              run: |
                case {{ iteration }} in
                  1) echo 5 > x ;;
                  2) echo 0 > x ;;
                  *) touch ~/stalled; until [ -e ~/go ]; do sleep 0.05; done; echo 7 > x ;;
                esac
            evaluate:
              id: train
              type: command
              run: mkdir -p out; cp x out/model.pt; echo acc=$(cat x)
              set: {acc: 'acc=(\\d)'}
    """)
    laptop.commit()
    laptop.handoff("--ws-setup", "echo DB_PASSWORD=made-up-for-a-test > .env")
    wait_until((box.home / "stalled").exists)
    laptop.remote("kill", "r")
    said = laptop.remote("fetch").stderr
    assert "kept/climb-1/out/model.pt" in said and f"{laptop.run_folder()}/git show" in said
    assert laptop.lines("results/r/kept/climb-1/out/model.pt") == ["5"]
    records = (each["value"] for each in laptop.ledger() if each.get("kind") == "experiment")
    show = ("--git-dir", laptop.run_folder() / "git", "show")
    assert [git(*show, f"{each['commit']}:x") for each in records] == ["1", "5", "0"]
    objects = subprocess.check_output(["git", "cat-file", "--batch-all-objects", "--batch"])
    assert b"made-up-for-a-test" not in objects
    laptop.write("results/r/kept/climb-1/out/model.pt", "my own\n")
    assert "not written" in laptop.remote("fetch").stderr

    done = laptop.saage("finish", "r", "--json", code=0)
    assert done.shared["step_metrics"]["climb"]["exit_reason"] == "finish"
    (box.home / "stalled").unlink()
    laptop.remote("resume", "r", "--more", "50")
    wait_until((box.home / "stalled").exists)
    assert "running experiments end" in laptop.saage("finish", "r", code=0).stderr
    (box.home / "go").touch()
    assert "4 iterations: finish" in laptop.wait()
    assert "kept/" not in laptop.remote("fetch").stderr
    assert laptop.lines("results/r/changed/out/model.pt") == ["7"]
    assert laptop.saage("prune", "--older-than", "0s", code=0).stdout == "r\n"
