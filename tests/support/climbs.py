"""A `hill_climb` whose score is the number in the file `x`."""

import yaml
from support.steps import sh

SCORE = "echo score=$(cat x)"


def climb(project, proposals, evaluate=SCORE, top=None, **keys):
    """Round n runs the n-th of `proposals`."""
    cases = "".join(f"{number}) {run};; " for number, run in enumerate(proposals, 1))
    if isinstance(evaluate, str):
        evaluate = sh("eval", evaluate, set={"score": r"score=(\S+)"})
    step = {
        "id": "climb",
        "type": "hill_climb",
        "propose": {
            "id": "idea",
            "type": "command",
            "run": f"case {{{{ iteration }}}} in {cases}esac",
        },
        "evaluate": evaluate,
        "metric": "score",
        "max_iterations": len(proposals),
        **keys,
    }
    project.write("flow.yaml", yaml.safe_dump({"workflow": [step], **(top or {})}))
    project.write("x", "5\n")
    return project


def fates(outcome):
    experiments = outcome.shared["results"]["climb"]["experiments"]
    return [(experiment["score"], experiment["kept"]) for experiment in experiments]


def reasons(outcome):
    return [
        experiment["reason"] for experiment in outcome.shared["results"]["climb"]["experiments"]
    ]
