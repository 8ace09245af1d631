replies:
  read_each[0]/read:
    - calls: [{read_file: {path: checkout-outage.md}}]
    - json: {findings: [An expired TLS certificate took checkout down for 50 minutes.]}
  read_each[1]/read:
    - calls: [{read_file: {path: search-slow.md}}]
    - json: {findings: [A dropped index slowed search., "A customer noticed it, not an alert."]}
  read_each[2]/read:
    - calls: [{read_file: {path: webhooks-failed.md}}]
    - json: {findings: [An expired certificate broke webhooks., A partner noticed it first.]}
  synthesise: |-
    Two problems keep coming back.

    - **Certificates expire** (checkout-outage.md, webhooks-failed.md).
    - **Outsiders notice first** (search-slow.md, webhooks-failed.md).

expect:
  shared:
    results:
      read_each: [{item: checkout-outage.md}, {item: search-slow.md}, {item: webhooks-failed.md}]
  outputs: {files_read: 3}
  files: {synthesis-test.md: Certificates expire}
