# Review a git diff from several angles at once, verify each finding, and write one report.
# On your own repository: saage run code_review --set base=main
workspace: work/shop # for a copy and for tests; the built-in flow works in the current folder

inputs:
  base: {default: HEAD, description: "Everything since this branch or commit, committed or not."}
  angles:
    type: array
    description: One reviewer for each.
    default:
      - "correctness: wrong results, edge cases, error handling, races"
      - "security: injection, leaked secrets, missing checks on input or access"
      - "compatibility: callers, data or tests that this change breaks"
  max_bytes: {default: 200000, description: A longer diff is refused.}

workflow:
  - id: example
    type: command
    description: An empty workspace gets an example repository, with a change to review.
    run: |
      [ -z "$(ls -A)" ] || exit 0
      unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
      git init -q
      cp -R {{ flow_dir }}/example/before/. .
      git add .
      git -c user.name=example -c user.email=example@example.com -c commit.gpgsign=false \
        commit -q --no-verify -m "Add orders"
      cp -R {{ flow_dir }}/example/after/. .

  - id: diff
    type: command
    run: |
      since=$(git merge-base -- {{ base }} HEAD)
      diff=$(
        git diff --relative --no-color --no-ext-diff "$since" -- . || exit
        # New files too. Here git exits with 1 to say that there is a difference.
        git ls-files -z --others --exclude-standard --exclude='/review-*.md' |
          xargs -0 -I FILE git diff --no-color --no-ext-diff --no-index -- /dev/null FILE || true
      )
      if [ "${#diff}" -gt {{ max_bytes }} ]; then
        echo "The diff is over max_bytes ({{ max_bytes }}). Choose a nearer base, or raise it." >&2
        exit 1
      fi
      printf '%s' "$diff"

  - id: reviews
    type: for_each
    over: angles if results.diff.stdout else []
    as: angle
    max_concurrency: 8
    body: {id: review, type: agent, skill: review, schema: review/findings.yaml, max_steps: 30}

  - id: checks
    type: for_each
    over: results.reviews | map(attribute='result.findings') | flatten
    as: finding
    max_concurrency: 8
    body:
      id: verify
      type: agent
      skill: verify
      schema:
        type: object
        required: [reason, real]
        properties:
          reason: {type: string}
          real: {type: boolean}

  - id: sort
    type: assign
    values:
      confirmed: >-
        results.checks | selectattr('result.real') | sort(attribute='item.file,item.line') | list
      dismissed: results.checks | rejectattr('result.real') | list

  - id: report
    type: command
    run: |
      cat > review-{{ run.id }}.md <<'END'
      # Review of the changes since {{ base }}

      {% if results.diff.stdout -%}
      {{ len(confirmed) }} confirmed, {{ len(dismissed) }} dismissed.
      {%- else -%}
      There are no changes to review.
      {%- endif %}
      {% for severity in ['high', 'medium', 'low'] %}
      {%- for entry in confirmed if entry.item.severity == severity %}
      ## {{ entry.item.file }}:{{ entry.item.line }} ({{ severity }})

      {{ entry.item.problem }}

      - Verified: {{ entry.result.reason }}
      - Fix: {{ entry.item.fix }}
      {% endfor %}
      {%- endfor %}
      {%- if dismissed %}
      ## Dismissed
      {% for entry in dismissed %}
      - {{ entry.item.file }}:{{ entry.item.line }}: {{ entry.item.problem }} {{ entry.result.reason }}
      {%- endfor %}
      {%- endif %}
      END

outputs:
  file: "'review-' ~ run.id ~ '.md'"
  findings: confirmed | map(attribute='item') | list
