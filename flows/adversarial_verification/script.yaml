replies:
  list_claims:
    json:
      claims:
        - fetch() has a timeout of 10 seconds.
        - fetch() makes up to five attempts.
        - Three teams use fetcher in production.
  attack_each[0]/sceptic:
    - calls: [{read_file: {path: fetcher.py}}]
    - json: {evidence: "fetcher.py:4 sets timeout=10, and line 7 passes it on.", verdict: holds}
  attack_each[1]/sceptic:
    - calls: [{read_file: {path: fetcher.py}}]
    - json: {evidence: "fetcher.py:4 sets attempts=3.", verdict: refuted}
  attack_each[2]/sceptic:
    - calls: [{list_files: {}}]
    - json: {evidence: Nothing here records who uses it., verdict: unproven}

expect:
  outputs: {refuted: [fetch() makes up to five attempts.]}
  files: {claims-test.md: '(?s)3 of 3 claims.*refuted.*five attempts.*unproven.*holds'}
