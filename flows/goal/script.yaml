set: {prompt: Add discounts and a README., done: "The tests pass, and there is a README."}

replies:
  define:
    json:
      commands: [test -s README.md, python3 -m unittest -q]
      protect: [/test_prices.py]
  plan:
    json:
      message: Add discounts and a README
      stages:
        - - {task: "Give total() in prices.py a discount, as a fraction.", fixes: []}
          - {task: Write README.md., fixes: [1]}
  sub_goals[0]/attempt[1]/implement:
    - calls: [{write_file: {path: prices.py, content: "def total(prices, discount):\n    return sum(prices) * (1 - discount)\n"}}]
    - Added the discount.
  sub_goals[0]/attempt[2]/implement:
    - calls: [{edit_file: {path: prices.py, old: "discount):", new: "discount=0):"}}]
    - The discount is now optional, so that callers still work.
  sub_goals[1]/attempt[1]/implement:
    - calls: [{write_file: {path: README.md, content: "# Prices\n\n`total(prices, discount)`\n"}}]
    - Wrote the README.
  review: ["ACTION: pass", "ACTION: pass"]

gates:
  confirm_checks: {approved: true}
  confirm_plan: {approved: true}
  deliver: {approved: true}

expect:
  outputs: {pushed: false, checks: [test -s README.md, python3 -m unittest -q]}
  files: {prices.py: 'discount=0', README.md: '^# Prices', .git/saage-checks.json: unittest}
