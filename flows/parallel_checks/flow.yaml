# Run the tests, a linter and a check of the docs at once, and fail unless all three pass.
# On your own project: saage run parallel_checks --set 'lint_command=ruff check'
workspace: work/slug # for a copy and for tests; the built-in flow works in the current folder

inputs:
  test_command: {default: '"$PYTHON" -m pytest -q -p no:cacheprovider'}
  lint_command:
    description: By default, a search for merge conflict markers.
    default: >-
      grep -rnIE --exclude-dir='.[!/]*' --exclude-dir=node_modules '^(<{7}|>{7}) ' .; test $? = 1
  docs: {default: README.md, description: The document to compare with the code.}

defaults:
  env: {PYTHON: "{{ python }}", PYTHONDONTWRITEBYTECODE: "1"}

workflow:
  - id: example
    type: command
    description: An empty workspace gets the example project.
    run: '[ -n "$(ls -A)" ] || cp {{ flow_dir }}/example/*.* .'

  - id: checks
    type: parallel
    body:
      - {id: tests, type: command, run: "{{ test_command | raw }}", on_failure: continue}
      - {id: lint, type: command, run: "{{ lint_command | raw }}", on_failure: continue}
      - id: read_docs
        type: agent
        skill: read_docs
        schema:
          type: object
          required: [problems]
          properties:
            problems: {type: array, items: {type: string}}
      - id: collect
        type: assign
        needs: [tests, lint, read_docs]
        values:
          passed: >-
            results.tests.exit == 0 and results.lint.exit == 0 and not results.read_docs.problems

  - id: report
    type: command
    run: |
      cat > checks-{{ run.id }}.md <<'END'
      # Checks: {{ 'passed' if passed else 'FAILED' }}
      {% for name in ['tests', 'lint'] %}
      ## {{ name }}: {{ step_metrics[name].status }}

          {{ (results[name].stdout ~ results[name].stderr)[-3000:] | trim | indent(4) or '(no output)' }}
      {% endfor %}
      ## docs: {{ 'failed' if results.read_docs.problems else 'ok' }}
      {% for problem in results.read_docs.problems %}
      - {{ problem }}
      {%- endfor %}
      END

  - id: verdict
    type: command
    when: not passed
    run: |
      cat >&2 <<'END'
      {% for name in ['tests', 'lint'] if results[name].exit != 0 -%}
      {{ name }}: {{ (results[name].stdout ~ results[name].stderr) | lines | last | default('failed') }}
      {% endfor -%}
      {% for problem in results.read_docs.problems[:1] %}docs: {{ problem }}
      {% endfor -%}
      The whole report is in checks-{{ run.id }}.md
      To check again: saage resume {{ run.id }} --from checks
      END
      exit 1

outputs: {file: "'checks-' ~ run.id ~ '.md'"}
