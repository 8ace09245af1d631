# Turn a commit log into release notes: extract, filter, write, save.
# git log --format='%h %s' v1.0.. > log.txt; saage run pipeline --set log=@log.txt
workspace: work # for a copy and for tests; the built-in flow works in the current folder

inputs:
  log:
    description: The commits, one to a line.
    default: |
      4e1c9a2 Add --since to the export command
      b77d010 Fix a crash when the config file is empty
      09fe3b5 Move the test helpers into one module
      c2a8d44 Rename --out to --output
  audience: {default: people who use the product}

workflow:
  - id: extract
    type: agent
    skill: extract
    schema:
      type: object
      required: [changes]
      properties:
        changes:
          type: array
          items:
            type: object
            required: [commit, kind, summary]
            properties:
              commit: {type: string}
              kind: {enum: [breaking, feature, fix, internal]}
              summary: {type: string}

  - id: filter
    type: assign
    values:
      changes: results.extract.changes | rejectattr('kind', 'eq', 'internal') | list

  - {id: write, type: agent, skill: write, when: changes}

  - id: save
    type: command
    run: |
      cat > release-notes-{{ run.id }}.md <<'END'
      {{ results.write if changes else 'Nothing has changed for users.' }}
      END

outputs: {file: "'release-notes-' ~ run.id ~ '.md'", changes: len(changes)}
