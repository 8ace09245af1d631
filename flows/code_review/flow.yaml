# Review a git diff from several angles at once, verify each finding, and write one report.
# On your own branch: saage run code_review --set fail_on=high
workspace: work/shop # for a copy and for tests; the built-in flow works in the current folder
venv: .git/no-venv # the branch could commit a .venv, with its own `git` in it

inputs:
  base:
    default: ""
    description: Everything since this branch or commit. By default, the target or default branch.
  intent: {default: "", description: "What the change is meant to do, such as a pull request's text."}
  angles:
    type: array
    description: One reviewer for each.
    default:
      - "correctness: wrong results, edge cases, error handling, races"
      - "security: injection, leaked secrets, missing checks on input or access"
      - "compatibility: callers, data or tests that this change breaks"
  fail_on:
    choices: [none, high, medium, low]
    default: none
    description: Fail if a confirmed finding is this severe, or more.
  leave_out: {type: array, default: [], description: 'More globs not to review; "!glob" reviews one.'}
  max_bytes: {default: 200000, description: A longer diff is refused.}
  max_steps: {default: 100, description: The most model calls for each agent.}

defaults:
  max_steps: "{{ max_steps }}"
  instructions: false # the branch could rewrite AGENTS.md, so `diff` gives the base's

workflow:
  - id: example
    type: command
    description: An empty workspace gets an example repository, with a change to review.
    run: |
      [ -z "$(ls -A)" ] || exit 0
      unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
      git init -q
      cp {{ flow_dir }}/example/before/*.py .
      git add .
      git -c user.name=example -c user.email=example@example.com -c commit.gpgsign=false \
        commit -q --no-verify -m "Add orders"
      cp {{ flow_dir }}/example/after/*.py .

  - id: diff
    type: command
    run: |
      [ {{ len(angles) }} -gt 0 ] || { echo "With no angles, nothing would be reviewed." >&2; exit 1; }
      "$SAAGE_PYTHON" {{ flow_dir }}/changes.py {{ base }} {{ max_bytes }} {{ leave_out }} <<'END'
      {{ intent }}
      END
    schema: {type: object, required: [about, text]}

  - id: reviews
    type: for_each
    over: angles if results.diff.json.about.files else []
    as: angle
    max_concurrency: 8
    keep_going: "{{ len(angles) }}"
    body: {id: review, type: agent, skill: review, schema: review/findings.yaml}

  - id: merge
    type: agent
    skill: merge
    when: results.reviews | map(attribute='result.findings') | flatten | length > 1
    on_failure: continue # a finding twice is better than no review
    schema:
      type: object
      required: [groups]
      properties:
        groups: {type: array, items: {type: array, items: {type: integer}}}

  - id: note
    type: assign
    values: {groups: "results.merge.groups if step_metrics.merge.status == 'ok' else []"}

  - id: findings
    type: command
    # A finding may quote a mask. The report needs only the secret's name, never its value.
    run: |
      "$SAAGE_PYTHON" {{ flow_dir }}/report.py <<'END'
      {{ {'reviews': results.reviews, 'groups': groups} | tojson | replace('[masked:', '[secret ') }}
      END
    schema: {type: array}

  - id: checks
    type: for_each
    over: results.findings.json
    as: finding
    max_concurrency: 8
    keep_going: "{{ len(results.findings.json) }}"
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
          severity: {enum: [high, medium, low]}

  - &report
    id: report
    type: command
    run: |
      "$SAAGE_PYTHON" {{ flow_dir }}/report.py review-{{ run.id }}.md <<'END'
      {{ {
        'about': results.diff.json.about,
        'angles': angles if results.diff.json.about.files else [],
        'reviews': results.reviews | default([]),
        'groups': groups | default([]),
        'checks': results.checks | default([]),
      } | tojson | replace('[masked:', '[secret ') }}
      END
    schema: {type: object, required: [file, summary, findings]}

  - id: sort
    type: assign
    values:
      blocking: >-
        results.report.json.findings | selectattr('severity', 'in',
        {'none': [], 'high': ['high'], 'medium': ['high', 'medium'], 'low': ['high', 'medium', 'low']}[fail_on])
        | list

  - id: verdict
    type: command
    when: blocking
    run: |
      {% for each in blocking[:8] -%}
      printf '%s\n' {{ (each.file ~ ':' ~ each.line ~ ' (' ~ each.severity ~ ') ' ~ each.problem)
        | split | join(' ') | truncate(280) }} >&2
      {% endfor -%}
      echo "Confirmed findings that are {{ fail_on }} or worse: {{ len(blocking) }}. See {{ results.report.json.file }}" >&2
      echo "A plain resume keeps this review. After a fix: saage resume {{ run.id }} --from diff --keep-files" >&2
      exit 1

finally:
  - <<: *report
    id: partial_report
    when: results.diff.json is defined and results.report is not defined

outputs:
  file: results.report.json.file
  summary: results.report.json.summary
  findings: results.report.json.findings
