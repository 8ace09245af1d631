# Talk with a model, a skill or an agent program, which can read and change this project.
workspace: work # for a copy and for tests; the built-in flow works in the current folder

inputs:
  prompt: {default: "", description: "Your first message. Without it, the chat waits for one."}
  skill: {default: "", description: "A skill's name or folder: its instructions and its tools."}
  uses: {default: "", description: "claude, codex, or the command of an ACP program."}
  about: {default: "", description: "The id of a run whose report it can read."}
  max_steps: {default: 100, description: "The most model calls for one message."}

workflow:
  - id: chat
    type: chat
    prompt: "{{ prompt }}"
    about: "{{ about }}"
    agent:
      id: reply
      type: agent
      skill: "{{ skill }}"
      uses: "{{ uses }}"
      max_steps: "{{ max_steps }}"
