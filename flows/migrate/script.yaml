set:
  prompt: Replace logging.warn with logging.warning.
  files: "*.py"
  verify: python3 -W error "$FILE"
  first: 1

replies:
  first_files/each[0]/attempt[1]/edit:
    - calls: [{edit_file: {path: orders.py, old: "warn(", new: "warning("}}]
    - {text: Replaced one call., usage: {input_tokens: 900, output_tokens: 100, cost_usd: 0.02}}
  # The first try misses a call, which verify finds.
  other_files/each[0]/attempt[1]/edit:
    - calls: [{edit_file: {path: billing.py, old: 'warn("The', new: 'warning("The'}}]
    - Replaced one call.
  other_files/each[0]/attempt[2]/edit:
    - calls: [{edit_file: {path: billing.py, old: "warn(", new: "warning("}}]
    - Replaced the second call too.
  other_files/each[1]/attempt[1]/edit:
    - calls: [{edit_file: {path: stock.py, old: "warn(", new: "warning("}}]
    - Replaced one call.

gates:
  go_on: {approved: true}

expect:
  outputs: {changed: [billing.py, orders.py, stock.py], unchanged: []}
  files: {billing.py: 'warning\("Giving up', orders.py: 'warning\(', stock.py: 'warning\('}
