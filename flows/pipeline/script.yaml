replies:
  extract:
    json:
      changes:
        - {commit: "4e1c9a2", kind: feature, summary: Exports can start from a date.}
        - {commit: "b77d010", kind: fix, summary: An empty config file no longer crashes.}
        - {commit: "09fe3b5", kind: internal, summary: Test helpers moved.}
        - {commit: "c2a8d44", kind: breaking, summary: --out is now --output.}
  write: |-
    ## Breaking
    - `--out` is now `--output`; update your scripts. (c2a8d44)

    ## New
    - `export --since` starts from a date. (4e1c9a2)

    ## Fixed
    - An empty config file no longer causes a crash. (b77d010)

expect:
  shared: {changes: [{kind: feature}, {kind: fix}, {kind: breaking}]}
  outputs: {changes: 3}
  files: {release-notes-test.md: '(?s)## Breaking.*## New.*## Fixed'}
