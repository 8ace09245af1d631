# Apply one instruction to many files, each verified in its own worktree, after a trial that shows the cost.
# saage run migrate "Use pathlib" --set 'files=*.py' --set 'verify=pytest -q'
workspace: work/app # for a copy and for tests; the built-in flow works in the current folder

inputs:
  prompt: {type: string, required: true, description: The instruction.}
  files: {type: string, required: true, description: "Git pathspecs, such as: src/*.py :!src/old"}
  verify: {type: string, required: true, description: "A command that must pass. $FILE is the file."}
  matching: {default: "", description: Only the files in which this extended regex is found.}
  also: {type: array, default: [], description: Pathspecs of other files that an agent may change.}
  link: {type: array, default: [], description: Ignored folders that verify needs.}
  first: {default: 3, description: How many files to try before the gate.}
  attempts: {default: 3, description: The most tries at each file.}
  max_steps: {default: 100, description: The most model calls in one try.}
  max_concurrency: {default: 8, description: The most files at once.}
  max_failures: {default: 5, description: Stop when more files than this fail after the gate.}
  verify_timeout: {default: 15m, description: The limit on one run of verify.}

workflow:
  - id: example
    type: command
    description: An empty workspace gets an example repository.
    run: |
      [ -z "$(ls -A)" ] || exit 0
      unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
      git init -q
      cp {{ flow_dir }}/example/*.py .

  - id: find
    type: command
    run: "{{ python }} {{ flow_dir }}/find_files.py {{ first }} {{ files }} {{ matching }}"
    schema: {type: object, required: [first, rest]}

  - id: note
    type: assign
    values: {few: results.find.json.first, rest: results.find.json.rest}

  - id: trial
    type: sequence
    description: In a worktree, so that a rejection leaves the workspace as it was.
    worktree: {link: ["{{ link }}"]}
    body:
      - id: first_files
        type: flow
        flow: batch
        with:
          <<: &settings
            instruction: "{{ prompt }}"
            verify: "{{ verify }}"
            also: "{{ also }}"
            link: "{{ link }}"
            attempts: "{{ attempts }}"
            max_steps: "{{ max_steps }}"
            max_concurrency: "{{ max_concurrency }}"
            verify_timeout: "{{ verify_timeout }}"
          files: "{{ few }}"
          max_failures: "{{ len(few) - 1 }}"
      - id: diff
        type: command
        when: rest
        run: git add -A && git diff --cached --stat --patch --no-color --no-ext-diff HEAD
      - id: go_on
        type: gate
        when: rest
        prompt: |
          {% set spent = step_metrics.first_files -%}
          {% set tokens = spent.input_tokens + spent.output_tokens -%}
          {{ results.diff.stdout | truncate(50000) or 'No file was changed.' }}
          {% for each in results.first_files.failed %}
          Failed, and will be tried again: {{ each.item }}: {{ each.error.message }}
          {% endfor %}
          Of the first {{ len(few) }}, {{ len(few) - len(results.first_files.failed) }} passed, for {{ tokens }} tokens
          {{- ' and $%.2f' % spent.cost_usd if spent.cost_usd is not none }}.
          Projected for the other {{ len(rest) }}: {{ tokens * len(rest) // len(few) }} tokens and {{
            'an unknown cost' if spent.cost_usd is none
            else '$%.2f' % (spent.cost_usd * len(rest) / len(few)) }}.
          Continue?

  - id: other_files
    type: flow
    flow: batch
    with:
      <<: *settings
      files: "{{ rest + results.first_files.failed | map(attribute='item') | list }}"
      keep_going: "{{ max_failures }}" # any file that is left fails the step, so a resume redoes it

outputs:
  changed: (results.first_files.changed + results.other_files.changed) | sort
  unchanged: (results.first_files.unchanged + results.other_files.unchanged) | sort
