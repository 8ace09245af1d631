# Write many headlines, drop those that break the rules, and keep the ones that score well.
# saage run generate_and_filter --set prompt=@article.md
workspace: work # for a copy and for tests; the built-in flow works in the current folder

inputs:
  prompt:
    description: The text that needs a headline.
    default: >-
      We cut our CI time from 40 minutes to 9 by caching dependencies and running
      only the tests that a change can affect.
  count: {default: 10, description: How many to write.}
  max_length: {default: 60, description: In characters.}
  min_score: {default: 7, description: Out of 10.}

workflow:
  - id: generate
    type: agent
    skill: generate
    schema:
      type: object
      required: [headlines]
      properties:
        headlines: {type: array, minItems: 1, items: {type: string}}

  - id: score_each
    type: for_each
    over: results.generate.headlines | map('trim') | unique | list
    as: headline
    max_concurrency: 4
    body:
      id: score
      type: agent
      skill: score
      when: 0 < len(headline) <= max_length # what code can judge costs no model call
      schema:
        type: object
        required: [reason, score]
        properties:
          reason: {type: string}
          score: {type: integer, minimum: 1, maximum: 10}

  - id: filter
    type: assign
    values:
      kept: >-
        results.score_each | selectattr('result') | selectattr('result.score', 'ge', min_score)
        | sort(attribute='result.score', reverse=true) | list

  - id: save
    type: command
    run: |
      cat > headlines-{{ run.id }}.md <<'END'
      # {{ len(kept) }} of {{ len(results.score_each) }} headlines kept
      {% for entry in kept %}
      - **{{ entry.item }}** ({{ entry.result.score }}) {{ entry.result.reason }}
      {%- endfor %}
      END

outputs:
  file: "'headlines-' ~ run.id ~ '.md'"
  headlines: kept | map(attribute='item') | list
