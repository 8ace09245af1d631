# List the claims that a document makes, and have a sceptic try to refute each from the code.
# On your own project: saage run adversarial_verification --set document=README.md
workspace: work/fetcher # for a copy and for tests; the built-in flow works in the current folder

inputs:
  document: {default: README.md}
  max_claims: {default: 15}

workflow:
  - id: example
    type: command
    description: An empty workspace gets the example project.
    run: '[ -n "$(ls -A)" ] || cp {{ flow_dir }}/example/*.* .'

  - {id: text, type: command, run: "cat < {{ document }}"}

  - id: list_claims
    type: agent
    skill: list_claims
    schema:
      type: object
      required: [claims]
      properties:
        claims: {type: array, items: {type: string}}

  - id: attack_each # each sceptic sees one claim, and nobody's reasons for believing it
    type: for_each
    over: results.list_claims.claims[:max_claims]
    as: claim
    max_concurrency: 8
    body:
      id: sceptic
      type: agent
      skill: sceptic
      schema:
        type: object
        required: [evidence, verdict]
        properties:
          evidence: {type: string}
          verdict: {enum: [refuted, unproven, holds]}

  - id: report
    type: command
    run: |
      cat > claims-{{ run.id }}.md <<'END'
      # {{ document }}: {{ len(results.attack_each) }} of {{ len(results.list_claims.claims) }} claims checked
      {% for verdict in ['refuted', 'unproven', 'holds'] %}
      {%- for entry in results.attack_each if entry.result.verdict == verdict %}
      - **{{ verdict }}**: {{ entry.item }} {{ entry.result.evidence }}
      {%- endfor %}
      {%- endfor %}
      END

outputs:
  file: "'claims-' ~ run.id ~ '.md'"
  refuted: >-
    results.attack_each | selectattr('result.verdict', 'eq', 'refuted') | map(attribute='item') | list
