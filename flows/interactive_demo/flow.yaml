# Interview you about a piece of work, and write the brief for it.
workspace: work # for a copy and for tests; the built-in flow works in the current folder

inputs:
  prompt: {default: "", description: "The work, in a line. Without it, you are asked."}

workflow:
  - {id: interview, type: agent, skill: interview, max_steps: 10}

  - id: save
    type: command
    run: printf '%s\n' {{ results.interview }} > brief-{{ run.id }}.md

outputs: {file: "'brief-' ~ run.id ~ '.md'"}
