# Fix the code until pytest passes, without touching the tests.
# On your own project: saage run fix_failing_test
workspace: work/calc # for a copy and for tests; the built-in flow works in the current folder

inputs:
  tests: {type: array, default: [], description: "Arguments for pytest, such as [\"tests/unit\"]."}
  attempts: {default: 3, description: The most fixes to try.}

defaults:
  # Python trusts a .pyc if the source's size and second match, so it can miss a quick edit.
  env: {PYTHONDONTWRITEBYTECODE: "1"}

workflow:
  - id: example
    type: command
    description: An empty workspace gets the example project.
    run: '[ -n "$(ls -A)" ] || cp -R {{ flow_dir }}/example/. .'

  - id: before
    type: command
    run: |
      python={{ python }}
      # The example needs no environment of its own, so saage's will do for it.
      if [ -e .saage-example ] && "$SAAGE_PYTHON" -c 'import pytest' 2>/dev/null; then
        python=$SAAGE_PYTHON
      elif ! "$python" -c 'import pytest' 2>/dev/null; then
        echo "This flow needs pytest, and $(command -v {{ python }} || echo {{ python }}) has none." >&2
        echo "Install it with: {{ python }} -m pip install pytest; or run with --venv DIR." >&2
        exit 1
      fi
      code=0
      "$python" -m pytest -q --tb=short -p no:cacheprovider {{ tests }} || code=$?
      echo "pytest under $python exited with $code"
      # Above 2, pytest was misused or found no tests, which no fix to the code can mend.
      test "$code" -le 2
    set:
      interpreter: '^pytest under (.+) exited with'
      first_exit: '^pytest under .+ exited with (\d+)'

  - id: fix
    type: retry_loop
    when: first_exit != 0
    max_iterations: "{{ attempts }}"
    action:
      id: implement
      type: agent
      skill: implement
      protect:
        [tests/, test_*.py, "*_test.py", conftest.py, pytest.ini, pyproject.toml, setup.cfg, tox.ini]
    check:
      id: run_tests
      type: command
      run: "{{ interpreter }} -m pytest -q --tb=short -p no:cacheprovider {{ tests }}"

outputs:
  attempts: step_metrics.fix.iterations | default(0)
  fix: results.implement | default('The tests passed already.')
