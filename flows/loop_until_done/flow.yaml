# Work through the problems that a command lists, a few at a time, until it lists none.
# saage run loop_until_done "Fix these." --set 'find=ruff check -q --output-format=concise'
workspace: work/units # for a copy and for tests; the built-in flow works in the current folder

inputs:
  prompt: {default: "Do what each TODO comment asks, then remove the comment."}
  find:
    description: A command that prints one line for each problem left; with none, it exits with 0.
    default: "grep -rnI --exclude-dir='.[!/]*' --exclude-dir=node_modules TODO: . || test $? = 1"
  batch: {default: 5, description: Problems in each pass.}
  max_passes: {default: 10}

workflow:
  - id: example
    type: command
    description: An empty workspace gets the example project.
    run: '[ -n "$(ls -A)" ] || cp {{ flow_dir }}/example/*.py .'

  - id: passes
    type: counting_loop
    max_iterations: "{{ max_passes + 1 }}" # the last one only looks
    exit_when: not left
    body:
      - id: look # the command decides when the work is done, never the model
        type: command
        run: |
          # A command that fails and lists nothing is broken, which is not the same as done.
          problems=$({{ find | raw }}) || test -n "$problems"
          printf '%s\n' "$problems"
      - id: count
        type: assign
        values: {left: results.look.stdout | lines}
      - id: mend # a fresh conversation in each pass, so a long job never fills the context
        type: agent
        skill: mend
        when: left and iteration <= max_passes

  - id: not_done
    type: command
    when: left
    run: |
      echo "{{ len(left) }} left after {{ max_passes }} passes." >&2
      echo "For more passes: saage resume {{ run.id }} --from passes" >&2
      exit 1

outputs: {passes: step_metrics.passes.iterations - 1}
