# Ask one question of many files at once, and combine the answers into one, with sources.
# saage run fan_out_synthesis "What do customers ask for most?" --workspace notes
workspace: work/incidents # for a copy and for tests; the built-in flow works in the current folder

inputs:
  prompt: {default: "Which problems keep coming back?", description: The question.}
  pattern: {default: "*.md", description: The names of the files to read.}
  max_files: {default: 200, description: "More than this is refused, since each costs model calls."}

workflow:
  - id: example
    type: command
    description: An empty workspace gets the example files.
    run: '[ -n "$(ls -A)" ] || cp -R {{ flow_dir }}/example/. .'

  - id: list
    type: command
    run: |
      files=$(find . \( -name '.?*' -o -name node_modules -o -name 'synthesis-*.md' \) -prune \
        -o -type f -name {{ pattern }} -print | LC_ALL=C sort | cut -c3-)
      count=$(printf '%s' "$files" | grep -c '' || true)
      if [ "$count" -eq 0 ] || [ "$count" -gt {{ max_files }} ]; then
        echo "$count files match {{ pattern }}; there must be 1 to max_files ({{ max_files }})." >&2
        exit 1
      fi
      printf '%s\n' "$files"

  - id: read_each
    type: for_each
    over: results.list.stdout | lines
    as: file
    max_concurrency: 8
    body:
      id: read
      type: agent
      skill: read
      schema:
        type: object
        required: [findings]
        properties:
          findings: {type: array, items: {type: string}}

  - {id: synthesise, type: agent, skill: synthesise}

  - id: save
    type: command
    run: printf '%s\n' {{ results.synthesise }} > synthesis-{{ run.id }}.md

outputs: {file: "'synthesis-' ~ run.id ~ '.md'", files_read: len(results.read_each)}
