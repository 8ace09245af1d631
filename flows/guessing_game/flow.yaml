# A model guesses a number from 1 to 100, and a judge says higher or lower until it is right.
workspace: work # for a copy and for tests; the built-in flow works in the current folder

inputs:
  target: {default: 42, description: "The secret number, from 1 to 100."}
  max_guesses: {default: 10}
shared: {history: []}

workflow:
  - id: game
    type: counting_loop
    max_iterations: "{{ max_guesses }}"
    exit_when: hint == 'correct'
    body:
      - id: guesser
        type: agent
        skill: guesser
        set: {guess: '(?i)guess\W*0*(\d+)'}
      - id: judge # code, not a model, so that no hint is ever wrong
        type: command
        run: |
          if [ {{ guess }} -lt {{ target }} ]; then echo higher
          elif [ {{ guess }} -gt {{ target }} ]; then echo lower
          else echo correct
          fi
        set: {hint: '\w+'}
      - id: remember
        type: assign
        values: {history: "history + [guess ~ ': ' ~ hint]"}

  # A counting loop that reaches its cap has succeeded, but this game has been lost.
  - id: lost
    type: command
    when: hint | default('') != 'correct'
    run: echo "The number was not found in {{ max_guesses }} guesses." >&2; exit 1

outputs: {number: guess, guesses: len(history)}
