replies:
  classify:
    json: {reason: An export that used to work now gives an empty file., kind: bug, confidence: 0.95}
  report_bug: |-
    # Empty PDF when an invoice's title has a euro sign

    - Steps: put a euro sign in an invoice's title, and export it.
    - Expected: a PDF of the invoice.
    - Actual: an empty PDF.
    - Environment: 2.4 on Windows 11; it worked before 2.4.
    - Still to ask: do other symbols cause it too?

expect:
  shared: {step_metrics: {answer: {status: skipped}, hand_over: {status: skipped}}}
  outputs: {route: bug}
  files: {bug-test.md: '(?s)^# Empty PDF.*## The message.*Windows 11', question-test.md: null}
