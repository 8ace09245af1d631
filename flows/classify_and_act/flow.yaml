# Triage a support message: write up a bug, draft an answer, or leave it for a person.
# saage run classify_and_act --set prompt=@message.txt --workspace DOCS_FOLDER
workspace: work # for a copy and for tests; the built-in flow works in the current folder

inputs:
  prompt:
    description: The message.
    default: >-
      Since 2.4, exporting an invoice with a euro sign in its title gives an empty PDF.
      I am on Windows 11. It worked last week, and I have to send these on Friday.
  min_confidence: {default: 0.7, description: "Below this, a person decides."}

workflow:
  - id: classify
    type: agent
    skill: classify
    schema:
      type: object
      required: [reason, kind, confidence]
      properties:
        reason: {type: string}
        kind: {enum: [bug, question, other]}
        confidence: {type: number, minimum: 0, maximum: 1}

  - id: choose
    type: assign
    values:
      route: results.classify.kind if results.classify.confidence >= min_confidence else 'other'

  - id: act # its result is that of the step that ran
    type: sequence
    body:
      - {id: report_bug, type: agent, skill: report_bug, when: route == 'bug'}
      - {id: answer, type: agent, skill: answer, when: route == 'question'}
      - id: hand_over
        type: assign
        when: route == 'other'
        values: {note: "'For a person to decide. ' ~ results.classify.reason"}

  - id: save
    type: command
    run: |
      cat > {{ route }}-{{ run.id }}.md <<'END'
      {{ note if route == 'other' else results.act }}

      ## The message

      {{ prompt }}
      END

outputs: {route: route, file: "route ~ '-' ~ run.id ~ '.md'"}
