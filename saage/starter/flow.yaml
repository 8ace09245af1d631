# Write a short note on a topic, and try again until it is within a word limit.
workspace: work # where tools and commands run; `--workspace DIR` overrides it

inputs: # knobs: saage run FLOW --set topic="merge queues"
  topic: {type: string, default: why builds should be reproducible}
  max_words: {type: integer, default: 60}

workflow:
  - id: draft
    type: retry_loop
    max_iterations: 3
    action:
      id: write
      type: agent
      skill: write # the folder beside this file; its answer is `results.write`
    check: # what a failed check prints is shown to the next attempt
      id: measure
      type: command
      run: |
        words=$(printf %s {{ results.write }} | wc -w)
        echo "The note has $((words)) words; the limit is {{ max_words }}."
        test "$words" -le {{ max_words }}
      set: {words: 'has (\d+) words'}

  - id: save
    type: command
    run: printf '%s\n' {{ results.write }} > note-{{ run.id }}.md

outputs: {note: results.write, words: words}
