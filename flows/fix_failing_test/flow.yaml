# Fix the code until pytest passes, without touching the tests.
# On your own project: saage run fix_failing_test
workspace: work/calc # for a copy and for tests; the built-in flow works in the current folder

inputs:
  prompt: {default: "", description: What you know about the failure.}
  tests: {type: array, default: [], description: "Arguments for pytest, such as [\"tests/unit\"]."}
  protect:
    type: array
    default: []
    description: 'More globs to protect; "!/path" unprotects a file.'
  attempts: {default: 3, description: The most fixes to try.}
  max_steps: {default: 100, description: The most model calls in one attempt.}
  test_timeout: {default: 5m, description: The limit on one run of the tests.}

defaults:
  env: {PYTHONDONTWRITEBYTECODE: "1"}

workflow:
  - id: example
    type: command
    description: An empty workspace gets the example project.
    run: '[ -n "$(ls -A)" ] || cp {{ flow_dir }}/example/*.* {{ flow_dir }}/example/.saage-example .'

  - id: before
    type: command
    description: Runs the tests, and finds the files to protect.
    run: |
      python={{ python }}
      # The example needs no environment of its own, so it uses saage's.
      if [ -e .saage-example ] && "$SAAGE_PYTHON" -c 'import pytest' 2>/dev/null; then
        python=$SAAGE_PYTHON
      elif ! "$python" -c 'import pytest' 2>/dev/null; then
        echo "This flow needs pytest, and $(command -v {{ python }} || echo {{ python }}) has none." >&2
        echo "Install it there and resume, or start a new run with --venv DIR." >&2
        exit 1
      fi
      "$SAAGE_PYTHON" {{ flow_dir }}/run_tests.py before "$python" {{ test_timeout }} {{ tests }}
    schema: {type: object, required: [python, passed, command, protect, baseline]}

  - id: fix
    type: retry_loop
    when: not results.before.json.passed
    max_iterations: "{{ attempts }}"
    action:
      id: implement
      type: agent
      skill: implement
      max_steps: "{{ max_steps }}"
      protect: ["{{ results.before.json.protect }}", "{{ protect }}"]
    check:
      id: run_tests
      type: command
      run: |
        "$SAAGE_PYTHON" {{ flow_dir }}/run_tests.py after {{ results.before.json.python }} \
          {{ test_timeout }} {{ tests }} <<'END'
        {{ results.before.json.baseline }}
        END

outputs:
  attempts: step_metrics.fix.iterations | default(0)
  fix: results.implement | default('The tests passed already.')
