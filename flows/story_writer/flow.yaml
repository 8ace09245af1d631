# Write a short story, one scene and one twist at a time, then review it.
workspace: work # for a copy and for tests; the built-in flow works in the current folder

inputs:
  prompt:
    description: The premise.
    default: A lighthouse keeper gets a letter addressed to the sea.
  iterations: {default: 3, description: How many scenes to write.}
shared: {story: ""}

workflow:
  - id: chapters
    type: counting_loop
    max_iterations: "{{ iterations }}"
    body:
      - {id: scene, type: agent, skill: scene}
      - {id: twist, type: agent, skill: twist}
      - id: add
        type: assign
        values: {story: 'story ~ results.scene ~ "\n\n" ~ results.twist ~ "\n\n"'}

  - id: review
    type: agent
    skill: review
    set: {score: '(?i)score\W*(\d+)'}

  - id: save
    type: command
    run: |
      cat > story-{{ run.id }}.md <<'END'
      {{ story }}## Review

      {{ results.review }}
      END

outputs: {file: "'story-' ~ run.id ~ '.md'", score: score}
