"""Lists the inputs of a file of cases, or grades the answers on stdin against it."""

import json
import sys
from pathlib import Path

action, file = sys.argv[1:]
cases = [json.loads(line) for line in Path(file).read_text("utf-8").splitlines() if line.strip()]

if action == "inputs":
    print(json.dumps([case["input"] for case in cases]))
else:
    passed = 0
    for case, answer in zip(cases, json.load(sys.stdin), strict=True):
        if answer.strip().lower() == case["expected"].lower():
            passed += 1
        else:
            print("failed:", json.dumps({**case, "answer": answer[:200]}))
    print(f"accuracy={passed / len(cases):.4f}")
