replies:
  reply:
    - Hello. I am a script, so I know only two more lines. What shall I do?
    - calls: [{write_file: {path: notes.md, content: "# Notes\n"}}]
    - I wrote `notes.md`.
    - That was my last line. Goodbye.

set: {prompt: Hello!}

answers:
  - Start a file for notes.
  - Thank you.

expect:
  files: {notes.md: "^# Notes"}
