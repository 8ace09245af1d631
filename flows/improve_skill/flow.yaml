# Improve a skill's prompt against test cases, and check the winner on held-out cases.
# The skill must be in the workspace, so run a copy: saage new my_skill --from improve_skill
inputs:
  rounds: {default: 6, description: The most edits to try.}
  repeats: {default: 3, description: "Runs of the cases on which a gain must hold, since a model's answers vary."}

workflow:
  - id: climb
    type: hill_climb
    metric: accuracy
    target: 1
    max_iterations: "{{ rounds }}"
    repeats: "{{ repeats }}"
    rewrite: [route]
    protect: [/cases.jsonl, /grade.py]
    hide: [held_out.jsonl]
    propose: {id: edit, type: agent, skill: editor}
    evaluate:
      - id: cases
        type: command
        run: "{{ python }} grade.py inputs cases.jsonl"
        schema: {type: array}
      - id: answers
        type: for_each
        over: results.cases.json
        max_concurrency: 4
        body: &answer {id: answer, type: agent, skill: route, template: false, prompt: "{{ item }}"}
      - id: grade
        type: command
        description: Prints the cases that fail, for the next editor to read.
        run: |
          {{ python }} grade.py score cases.jsonl <<'END'
          {{ results.answers | map(attribute='result') | list | tojson }}
          END
        set: {accuracy: '^accuracy=(\S+)'}
    holdout:
      - id: new_cases
        type: command
        run: "{{ python }} grade.py inputs held_out.jsonl"
        schema: {type: array}
      - id: new_answers
        type: for_each
        over: results.new_cases.json
        max_concurrency: 4
        body: {<<: *answer, id: new_answer}
      - id: new_grade
        type: command
        run: |
          {{ python }} grade.py score held_out.jsonl <<'END'
          {{ results.new_answers | map(attribute='result') | list | tojson }}
          END
        set: {held_out_accuracy: '^accuracy=(\S+)'}

outputs:
  baseline: results.climb.baseline
  best: results.climb.best
  held_out: held_out_accuracy
