set: {batch: 1}

replies:
  mend:
    - calls:
        - edit_file: {path: units.py, old: "9 / 5  # TODO: add the offset of 32", new: 9 / 5 + 32}
    - Added the offset.
    - calls:
        - edit_file:
            path: units.py
            old: "/ 1.6  # TODO: use the exact factor, 1.609344"
            new: / 1.609344
    - Used the exact factor.

expect:
  shared: {left: [], step_metrics: {passes: {exit_reason: exit_when}}}
  outputs: {passes: 2}
  files: {units.py: '(?s)9 / 5 \+ 32\n.*/ 1\.609344\n'}
