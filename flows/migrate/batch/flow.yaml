# Part of migrate: one batch of files, each in its own worktree.
inputs:
  instruction: {type: string, required: true}
  files: {type: array, required: true}
  verify: {type: string, required: true}
  also: {type: array, required: true}
  link: {type: array, required: true}
  attempts: {type: integer, required: true}
  max_steps: {type: integer, required: true}
  max_concurrency: {type: integer, required: true}
  max_failures: {default: 0}
  keep_going: {default: 0}
  verify_timeout: {type: string, required: true}

workflow:
  - id: each
    type: for_each
    over: files
    as: file
    max_concurrency: "{{ max_concurrency }}"
    max_failures: "{{ max_failures }}"
    keep_going: "{{ keep_going }}"
    worktree:
      link: ["{{ link }}"]
      rework: 2
      verify:
        id: check_merged
        type: command
        timeout: "{{ verify_timeout }}"
        env: &variables {FILE: "{{ file }}", PYTHONDONTWRITEBYTECODE: "1"}
        run: "sh -ec {{ verify }} >&2"
    body:
      - id: attempt
        type: retry_loop
        max_iterations: "{{ attempts }}"
        action:
          - {id: start, type: command, run: git rev-parse HEAD}
          - {id: edit, type: agent, skill: edit, max_steps: "{{ max_steps }}"}
        check:
          id: check
          type: command
          timeout: "{{ verify_timeout }}"
          env: *variables
          run: |
            set -- :/ ":(exclude,literal)$FILE" {% for other in also %}":(exclude){{ other }}" {% endfor %}
            undo_others() {
              git add -A
              others=$(git diff --cached --name-only --no-renames HEAD -- "$@" ':!*.pyc')
              git diff --cached --quiet HEAD -- "$@" || git restore --source=HEAD --staged --worktree -- "$@"
            }
            git reset -q --soft {{ results.start.stdout | trim }}  # a commit would hide changes
            undo_others "$@"
            changed=$others
            code=0
            sh -ec {{ verify }} >&2 || code=$?
            undo_others "$@"
            # What verify leaves lying round, it also left when the agent ran it.
            if changed=$(printf '%s\n' "$changed" | grep -vxF -e '' -e "$others"); then
              printf 'You may not change these files, so they were put back:\n%s\n' "$changed" >&2
              exit 1
            fi
            exit "$code"
      - id: outcome
        type: command
        run: git diff --cached --name-only HEAD

outputs:
  failed: results.each | rejectattr('status', 'eq', 'ok') | list
  changed: >-
    results.each | selectattr('status', 'eq', 'ok') | selectattr('result.stdout')
    | map(attribute='item') | list
  unchanged: >-
    results.each | selectattr('status', 'eq', 'ok') | rejectattr('result.stdout')
    | map(attribute='item') | list
