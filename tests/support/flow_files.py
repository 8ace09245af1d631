"""Writing flows to disk, and reading what the loader says of them."""

from textwrap import dedent

import pytest

from saage.errors import InvalidFile
from saage.spec.loader import load_flow


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def problems_of(source, **options):
    with pytest.raises(InvalidFile) as caught:
        load_flow(source, **options)
    return caught.value.problems


def command(step_id, run="true", **keys):
    return {"id": step_id, "type": "command", "run": run, **keys}


EVERY_STEP = """
# yaml-language-server: $schema=flow.schema.json
# Uses every step.
provider: openai
shared: {n: 2, version: 3.10}
inputs:
  topic: {type: string, default: cats, choices: [cats, dogs]}
defaults: {max_steps: 5, on_failure: continue}
budget: {usd: 5, seconds: 8h}
artifacts: "*.html"
workflow:
  - id: fix
    type: retry_loop
    max_iterations: "3"
    action: {id: edit, type: agent, skill: writer, tools: "Read, Write", schema: answer.json}
    check: {id: test, type: command, run: true, env: {N: 1}, timeout: 90s}
  - id: wait
    type: polling_loop
    poll: {id: look, type: command, run: "echo {{ iteration }}"}
  - id: passes
    type: counting_loop
    max_iterations: "{{ n | default(12) }}"
    exit_when: score >= 1 or iteration > n
    body:
      - {id: measure, type: command, run: echo, set: {score: 'x=(\\S+)'}}
  - id: both
    type: parallel
    body:
      - {id: late, type: assign, needs: early, values: {total: n + 1, flag: true}}
      - {id: early, type: gate, prompt: "Go on with {{ topic }}?", when: no}
      - - {id: first, type: agent, prompt: Hello, model: 4.10}
        - {id: second, type: flow, flow: inner, with: {size: "{{ n }}"}}
  - {id: save, type: commit, message: Done}
  - {id: talk, type: chat, prompt: "{{ topic }}", agent: {id: bot, type: agent}}
  - id: each
    type: for_each
    over: [1, 2]
    as: number
    worktree: {verify: {id: verify, type: command, run: "test {{ number }}"}}
    body: {id: inside, type: sequence, body: {id: say, type: command, run: "echo {{ index }}"}}
  - id: climb
    type: hill_climb
    metric: accuracy
    target: 0.97
    propose: {id: idea, type: command, run: touch a, worktree: true}
    evaluate:
      id: judge
      type: command
      run: echo {{ repeat }}
      set: {accuracy: {regex: (.+), default: null}}
finally:
  - {id: tidy, type: command, run: "echo {{ run.status }}"}
outputs: {best: results.climb.best}
"""


def write_every_step(folder):
    write(folder / "writer/skill.md", "---\ndescription: On {{ topic }}\n---\nWrite.\n")
    write(folder / "answer.json", '{"type": "object", "title": "\\ud83d\\ude00"}')
    write(
        folder / "inner/flow.yml",
        """
        inputs: {size: {type: integer, required: true}}
        workflow: {id: first, type: command, run: "echo {{ size }}"}
        """,
    )
    return write(folder / "flow.yaml", EVERY_STEP)
