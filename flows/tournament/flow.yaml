# Write one draft for each angle, then judge them in pairs until one is left.
# saage run tournament "Ask the board for two more engineers, in 100 words."
workspace: work # for a copy and for tests; the built-in flow works in the current folder

inputs:
  prompt:
    description: What to write.
    default: Tell customers, in under 40 words, that the v1 API closes on 1 March.
  angles:
    type: array
    description: One draft is written for each.
    default: [as short as possible, warm and personal, lead with what to do, lead with the reason]
  criteria: {default: "It is correct, it is clear at one reading, and the reader knows what to do."}

workflow:
  - id: drafts
    type: for_each
    over: angles
    as: angle
    max_concurrency: 8
    body: {id: draft, type: agent, skill: draft}

  - id: enter
    type: assign
    values: {field: "results.drafts | map(attribute='result') | list"}

  - id: rounds
    type: counting_loop
    when: len(field) > 1
    max_iterations: "{{ len(field) }}"
    exit_when: len(field) == 1
    body:
      - id: matches
        type: for_each
        over: field | batch(2) | list
        as: pair
        max_concurrency: 8
        body:
          id: judge
          type: agent
          skill: judge
          when: len(pair) == 2 # an odd one out goes through
          schema:
            type: object
            required: [reason, winner]
            properties:
              reason: {type: string}
              winner: {enum: [A, B]}
      - id: advance
        type: assign
        values:
          a_won: results.matches | selectattr('result') | selectattr('result.winner', 'eq', 'A') | list
          b_won: results.matches | selectattr('result') | selectattr('result.winner', 'eq', 'B') | list
          byes: results.matches | rejectattr('result') | list
          # A draft that had a bye goes first, so that it cannot get another.
          field: >-
            (byes + a_won) | map(attribute='item.0') | list + b_won | map(attribute='item.1') | list

  - id: save
    type: command
    run: printf '%s\n' {{ field[0] }} > winner-{{ run.id }}.md

outputs: {file: "'winner-' ~ run.id ~ '.md'", winner: "field[0]"}
