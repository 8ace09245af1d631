replies:
  guesser:
    - "It is from 1 to 100.\nGUESS: 50"
    - "It is from 1 to 49.\nGUESS: 25"
    - "It is from 26 to 49.\nGUESS: 37"
    - "It is from 38 to 49.\nGUESS: 43"
    - "It is from 38 to 42.\nGUESS: 40"
    - "It is 41 or 42.\nGUESS: 42"

expect:
  shared:
    history: ["50: lower", "25: higher", "37: higher", "43: lower", "40: higher", "42: correct"]
    step_metrics: {game: {exit_reason: exit_when}}
  outputs: {number: 42, guesses: 6}
