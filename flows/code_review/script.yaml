replies:
  reviews[0]/review:
    - calls: [{read_file: {path: orders.py}}]
    - json:
        findings:
          - file: orders.py
            line: 9
            severity: medium
            problem: average_total divides by zero when there are no totals.
            fix: Return early for an empty list.
  reviews[1]/review:
    json:
      findings:
        - file: orders.py
          line: 2
          severity: high
          problem: A status of `' OR '1'='1` returns every customer's orders.
          fix: Pass status as a parameter of the query.
  reviews[2]/review:
    json:
      findings:
        - file: orders.py
          line: 1
          severity: medium
          problem: Callers that pass no status used to get all orders, and now get only open ones.
          fix: Make the default None, and filter only when a status is given.
        - file: orders.py
          line: 2
          severity: medium
          problem: A status with a quote in it breaks the SQL.
          fix: Use a parameter.
  merge:
    json: {groups: [[1], [2, 4], [3]]}
  checks[0]/verify:
    - calls: [{read_file: {path: orders.py}}]
    - json: {reason: "orders.py:7 returns before that line for an empty list.", real: false}
  checks[1]/verify:
    json: {reason: "orders.py:2 puts status into the SQL text unescaped.", real: true}
  checks[2]/verify:
    json: {reason: "orders.py:2 always filters on status.", real: true}

expect:
  outputs:
    findings: [{line: 1, severity: medium}, {line: 2, severity: high}]
  files:
    review-test.md: '(?s)2 confirmed, 1 dismissed.*orders.py:2 \(high\).*orders.py:1 .*Dismissed.*by zero'
