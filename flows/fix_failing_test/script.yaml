replies:
  implement:
    # The first fix is wrong: 2 * 2 is 4, but 2 * 3 is not 5.
    - calls: [{read_file: {path: calc.py}}]
    - calls: [{edit_file: {path: calc.py, old: "a - b", new: "a * b"}}]
    - add(2, 2) should be 4, so I made it multiply.
    - calls: [{edit_file: {path: calc.py, old: "a * b", new: "a + b"}}]
    - add() used the wrong operator. It now adds.

expect:
  shared: {results: {before: {json: {passed: false}}, run_tests: {exit: 0}}}
  outputs: {attempts: 2}
  files: {calc.py: 'return a \+ b'}
