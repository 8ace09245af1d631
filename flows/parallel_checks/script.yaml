replies:
  read_docs:
    - calls: [{read_file: {path: README.md}}, {read_file: {path: slug.py}}]
    - json: {problems: []}

expect:
  shared: {passed: true}
  files: {checks-test.md: '(?s)## tests: ok.*1 passed.*## lint: ok.*## docs: ok'}
