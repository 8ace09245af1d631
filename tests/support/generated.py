"""Random flows of every step type, in which each effect leaves a mark that can be counted."""

import zlib
from itertools import count, product

from hypothesis import strategies as st

from saage import Reply, ToolCall, Usage, say_async

# What the step can see, so that a store that is replayed wrongly shows in the marks too.
PLACE = "{{ iteration | default(0) }} {{ item | default('-') }} {{ n }} {{ results | sort | join(',') }}"
PLACE += " {{ experiment | default(0) }} {{ repeat | default(0) }}"
PLACE += " {{ log | length }} {{ log[-12:] }}"
LOG = "." * 3000  # large enough to be recorded as changes
LEAVES = ("command", "agent", "failing", "skipped", "assign", "gate", "commit")
NESTING = (
    *("sequence", "counting_loop", "retry_loop", "polling_loop"),
    *("parallel", "for_each", "flow", "worktree", "hill_climb"),
)
SHARED = "shared.txt"  # the user may have work in it too
# A commit cannot be made in a worktree, and beside other branches what it takes would be a race.
_NO_COMMITS = {*product(("worktree", "hill_climb", "parallel"), (True, False)), ("for_each", True)}


def shapes():
    """A tree of (kind, variant, children)."""
    leaf = st.tuples(st.sampled_from(LEAVES), st.booleans(), st.just(()))
    return st.recursive(
        leaf,
        lambda inner: st.tuples(
            st.sampled_from(NESTING), st.booleans(), st.lists(inner, min_size=1, max_size=2)
        ),
        max_leaves=3,
    )


class Builder:
    """Turns shapes into flow files. Marks go to `marks`, outside any workspace."""

    def __init__(self, marks):
        self.files = {}
        self._marks = marks
        self._ids = count()
        self._around = []  # the kind and variant of the step being built, and of those around it

    def flow(self, shapes, name="flow.yaml"):
        self.files[name] = {
            "shared": {"n": 0, "log": LOG},
            "snapshots": True,
            "workflow": self.body(shapes, alone=True),
            "finally": [self.command("echo {{ run.status }}")],
            "outputs": {"n": "n", "log": "log"},
        }
        return name

    def body(self, shapes, alone):
        steps = []
        for shape in shapes:
            self._around.append(shape[:2])
            steps.append(self.step(*shape, alone))
            self._around.pop()
        return steps

    def command(self, run, **keys):
        step_id = f"s{next(self._ids)}"
        mark = f'echo "{step_id} {PLACE}" >> {self._marks}'
        return {"id": step_id, "type": "command", "run": f"{mark}\n{run}", **keys}

    def search(self):
        """A race, a crash that is mended, a repeated tree, a close call, and a valley to cross."""
        edits = "1) touch c bad;; 2|3) touch d;; 9) touch a;; 10) touch b;; *) :;;"
        edit = f"if [ -e bad ]; then rm bad; else case {{{{ experiment }}}} in {edits} esac; fi"
        score = (
            "a=0; b=0; c=0; d=0; for f in ?; do case $f in [a-d]) export $f=1;; esac; done\n"
            "test ! -e bad; echo {{ experiment }} > model\n"
            "echo $((1000 + 100*a + b*(40 + {{ repeat }} % 2 * 9) - c - d + 200*c*d))"
        )
        idea = {"id": "idea", "type": "agent", "prompt": "idle"}
        return {
            "type": "hill_climb",
            "propose": [idea, self.command(edit)],
            "evaluate": self.command(score, set={"score": r"\d+"}),
            "verify": self.command("test -e model"),
            "holdout": self.command("cat model", set={"held": r"\d+"}),
            "metric": "score",
            "max_iterations": 5,
            "candidates": 2,
            "repeats": 2,
            "explore": 1,
            "keep": ["model"],
            "protect": [SHARED],
        }

    def step(self, kind, variant, children, alone):
        """`alone`: no step runs beside this one, so it may write `n` and `log`."""
        head = {"id": f"s{next(self._ids)}", "type": kind}
        name = "n" if alone else f"n_{head['id']}"
        match kind:
            case "command":
                long = "seq 500; " * variant  # too long for the ledger, so it goes to the logs
                return self.command(long + "echo n=$(({{ n }} + 1))", set={name: r"n=(\d+)"})
            case "failing":
                return self.command("exit 3", on_failure="continue" if variant else "stop")
            case "skipped":
                return self.command("true", when="n % 2 == 1")
            case "agent":
                task = f"{head['id']} {PLACE}"
                return head | {"prompt": task, "set": {name: r"n=(\d+)"} if variant else {}}
            case "team":  # a hand-off, or else out of steps
                limits = {} if variant else {"max_steps": 1, "on_failure": "continue"}
                team = {"type": "agent", "prompt": "team", "agents": [{"name": "other"}]}
                return head | team | limits
            case "search":
                return head | self.search()
            case "assign":
                log = "log" if alone else f"log_{head['id']}"
                grown = "log ~ n" if variant else "n ~ log"
                return head | {"values": {name: "n + 10", log: grown}}
            case "gate":
                return head | {"prompt": "yes" if variant else "no", "on_failure": "continue"}
            case "commit" if _NO_COMMITS.intersection(self._around):
                return self.command("true")
            case "commit":
                edit = self.command(f"echo run >> {SHARED if variant else head['id']}")
                commit = {"id": f"s{next(self._ids)}", "type": kind, "message": PLACE}
                return head | {"type": "sequence", "body": [edit, commit]}
            case "flow":
                inner = self.flow(children, f"{head['id']}.yaml")
                return head | {"flow": inner, "with": {"n": "{{ n }}", "log": "{{ log }}"}}
        body = self.body(children, alone=kind == "for_each" or (alone and kind != "parallel"))
        match kind:
            case "worktree":
                body.append(self.command(f"echo changed >> {head['id']}.txt"))
                isolation = {"verify": self.command("true")} if variant else True
                return head | {"type": "sequence", "body": body, "worktree": isolation}
            case "hill_climb":
                # Each gains in a file of its own, so the second of two must be merged.
                file, metric = f"{head['id']}-", f"score_{head['id']}"
                body.append(self.command(f"echo better >> {file}{{{{ experiment }}}}"))
                score = self.command(f"cat {file}* 2>/dev/null | wc -l || :", set={metric: r"\d+"})
                limits = {"max_iterations": 1, "candidates": 1 + variant}
                if variant:
                    limits["verify"] = self.command("true")
                return head | {"propose": body, "evaluate": score, "metric": metric} | limits
            case "counting_loop":
                leave = {"exit_when": "n > 1"} if variant else {}
                return head | {"body": body, "max_iterations": 2} | leave
            case "retry_loop":
                check = self.command("test {{ iteration }} = " + ("2" if variant else "3"))
                return head | {"action": body, "check": check, "max_iterations": 2}
            case "polling_loop":
                last = "complete" if variant else "failed"
                status = self.command(
                    f"echo ACTION: {{{{ '{last}' if iteration > 1 else 'running' }}}}"
                )
                timing = {"interval_seconds": 0, "max_wait_seconds": "1h"}
                return head | {"poll": body, "status": status} | timing
            case "parallel" if variant:
                body[-1]["needs"] = [step["id"] for step in body[:-1]]
            case "for_each":
                # With items at once and failures counted, which ones start would be a race.
                limits = {"max_concurrency": 2, "max_failures": 2} if variant else {}
                return head | {"over": ["a", "b"], "body": body} | limits
        return head | {"body": body}


class Model:
    """Says the same to the same conversation, and leaves a mark for each call."""

    def __init__(self, marks, calls):
        self._marks, self._calls = marks, calls

    async def complete(self, conversation):
        task, turn = conversation.messages[0].text.splitlines()[0], len(conversation.messages)
        with open(self._calls, "a") as file:
            file.write(f"{conversation.step} {turn}\n")
        usage = Usage(10, 1, cost_usd=0.25)
        if task == "idle":
            return Reply("done", usage=usage)
        if task == "team":
            return Reply("done", await self._team_calls(conversation), usage=usage)
        if turn > 1:  # the first answer lacks a capture, so a step that wants one asks again
            return Reply(f"n={turn}" if turn > 4 else "done", usage=usage)
        file = f"{task.split()[0]}.txt"
        calls = (
            ToolCall("a", "append_file", {"path": file, "content": f"{task}\n"}),
            ToolCall("b", "run_command", {"command": f"echo 'tool {task}' >> {self._marks}"}),
        )
        return Reply(calls=calls, usage=usage)

    async def _team_calls(self, conversation):
        """All that it is told leaves a mark, so a resume must rebuild every request exactly."""
        messages = conversation.messages
        told = repr([conversation.system, *(message.text for message in messages)])
        with open(self._calls, "a") as file:
            file.write(f"{conversation.step} told {zlib.crc32(told.encode())}\n")
        if "handed over to you" in messages[0].text:
            return ()
        if len(messages) == 1:
            job = {"command": f"echo job >> {self._marks}; echo ok", "background": True}
            return (
                ToolCall("a", "write_file", {"path": "sub/AGENTS.md", "content": "Be brief."}),
                ToolCall("b", "run_command", job),
                ToolCall("c", "check_command", {"id": 1, "wait": 30}),
            )
        if len(messages) == 5:
            await say_async("r", "Use tabs.")
            return (ToolCall("d", "hand_off", {"agent": "other", "note": "Yours."}),)
        return ()
