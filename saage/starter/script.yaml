# What the model says under `saage test`. Tools, commands and files are real.
# `saage test FLOW --record RUN` writes this file from a real run.
replies:
  write: # a step's id, then its replies in order
    - calls: [{list_files: {}}]
    - >-
      A reproducible build gives the same bytes from the same source, so anyone can check
      that a release holds the code that was reviewed.

expect:
  outputs: {words: 24}
  files: {note-test.md: same bytes} # a test's run.id is `test`
