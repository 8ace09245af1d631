# Part of migrate: one batch of files, each in its own worktree.
inputs:
  instruction: {type: string, required: true}
  files: {type: array, required: true}
  verify: {type: string, required: true}
  also: {type: array, required: true}
  link: {type: array, required: true}
  attempts: {type: integer, required: true}
  max_concurrency: {type: integer, required: true}
  max_failures: {type: integer, required: true}
  verify_timeout: {type: string, required: true}

workflow:
  - id: each
    type: for_each
    over: files
    as: file
    max_concurrency: "{{ max_concurrency }}"
    max_failures: "{{ max_failures }}"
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
        action: {id: edit, type: agent, skill: edit, max_steps: 30}
        check:
          id: check
          type: command
          timeout: "{{ verify_timeout }}"
          env: *variables
          run: |
            set -- :/ ":(exclude,literal)$FILE" {% for other in also %}":(exclude){{ other }}" {% endfor %}
            undo_others() {
              git add -A
              others=$(git diff --cached --name-only --no-renames HEAD -- "$@")
              [ -z "$others" ] || git restore --source=HEAD --staged --worktree -- "$@"
            }
            undo_others "$@"
            if [ -n "$others" ]; then
              printf 'You may not change these files, so they were put back:\n%s\n' "$others" >&2
              exit 1
            fi
            code=0
            sh -ec {{ verify }} >&2 || code=$?
            undo_others "$@"  # what verify left lying round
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
