"""Merges the reviewers' findings, and writes the report. The steps' results come on stdin."""

import json
import re
import sys
from pathlib import Path
from typing import Any

SEVERITIES = ["high", "medium", "low"]

CODE_BLOCK = re.compile(r"^ *```\w*\n(.*?)\n *``` *$", re.DOTALL | re.MULTILINE)

Json = dict[str, Any]


def merged(reviews: list[Json], groups: list[list[int]]) -> list[Json]:
    """Each finding is in exactly one of these, whatever the model's groups leave out or repeat."""
    found = [each for r in reviews if r["status"] == "ok" for each in r["result"]["findings"]]
    left = dict(enumerate(found, 1))
    findings = []
    for group in [*groups, *([number] for number in left)]:
        same = [left.pop(number) for number in group if number in left]
        same += [left.pop(number) for number in list(left) if left[number] in same]
        if same:
            first, *others = sorted(same, key=lambda each: SEVERITIES.index(each["severity"]))
            findings.append({**first, "also": [each for each in others if each != first]})
    return findings


def plain(text: str) -> str:
    """One line, with no HTML or image outside code: a report may be posted as it is."""
    pieces = re.split(r"((?<![`\\])`[^`]+`(?!`))", " ".join(text.split()))
    pieces[::2] = [re.sub(r"([\\`<\[]|~(?=~~))", r"\\\1", piece) for piece in pieces[::2]]
    return "".join(pieces)


def with_code(text: str) -> str:
    """Like `plain`, but a block of code keeps its lines, in a fence that it cannot close."""
    pieces = CODE_BLOCK.split("\n".join(text.splitlines()))
    fence = "``" + max(re.findall("`+", "\n".join(pieces[1::2])), key=len, default="`")
    pieces[::2] = map(plain, pieces[::2])
    pieces[1::2] = [f"{fence}\n{code}\n{fence}" for code in pieces[1::2]]
    return "\n\n".join(filter(None, pieces))


def place(finding: Json) -> str:
    text = f"{finding['file']}:{finding['line']}"
    return plain(f"`{text}`" if "__" in text else text)  # or __init__ would turn bold


def why_failed(entry: Json) -> str:
    return plain((entry.get("error") or {}).get("message", "The run stopped first."))[:300]


def section(title: str, rows: list[str]) -> list[str]:
    items = ("- " + row.replace("\n", "\n  ") for row in rows)
    return [f"## {title}", "\n".join(items)] if rows else []


def write(file: str, about: Json, reviews: list[Json], checks: list[Json]) -> Json:
    unreviewed = [entry for entry in reviews if entry["status"] != "ok"]
    unverified = [entry for entry in checks if entry["status"] != "ok"]
    judged = [entry for entry in checks if entry["status"] == "ok"]
    judged.sort(key=lambda entry: (entry["item"]["file"], entry["item"]["line"]))
    confirmed = [entry for entry in judged if entry["result"]["real"]]
    for entry in confirmed:
        entry["item"]["severity"] = entry["result"].get("severity") or entry["item"]["severity"]
    dismissed = [entry for entry in judged if not entry["result"]["real"]]
    summary = f"{len(confirmed)} confirmed, {len(dismissed)} dismissed."
    if unreviewed or unverified:
        summary = (
            f"This review is incomplete: {len(unreviewed)} of {len(reviews)} reviews are "
            f"missing. Findings: {len(unverified)} not verified, {summary}"
        )
    elif not about["files"]:
        summary = "There are no changes to review."
    if about["left_out"]:
        summary += f" Files left out: {len(about['left_out'])}."
    parts = [f"# Review of the changes since {plain(about['base'])} ({about['since']})", summary]
    for entry in sorted(confirmed, key=lambda entry: SEVERITIES.index(entry["item"]["severity"])):
        finding = entry["item"]
        rows = [f"Verified: {plain(entry['result']['reason'])}"]
        rows.append(with_code(f"Suggested fix:\n{finding['fix']}"))
        if others := sorted(set(map(place, finding["also"])) - {place(finding)}):
            rows.append(f"Also at: {', '.join(others)}")
        title, body = section(f"{place(finding)} ({finding['severity']})", rows)
        parts += [title, with_code(finding["problem"]), body]
    parts += section("Not reviewed", [f"{plain(e['item'])}. {why_failed(e)}" for e in unreviewed])
    parts += section("Not verified", [f"{row(e['item'])} {why_failed(e)}" for e in unverified])
    parts += section(
        "Dismissed", [f"{row(e['item'])} Why: {plain(e['result']['reason'])}" for e in dismissed]
    )
    parts += section("Left out", list(map(plain, about["left_out"])))
    Path(file).unlink(missing_ok=True)  # the branch may have put a link there
    Path(file).write_text("\n\n".join(parts) + "\n", encoding="utf-8", errors="replace")
    return {"file": file, "summary": summary, "findings": [entry["item"] for entry in confirmed]}


def row(finding: Json) -> str:
    return f"{place(finding)} ({finding['severity']}): {plain(finding['problem'])}"


def main(file: str = "") -> None:
    given = json.load(sys.stdin.buffer)
    findings = merged(given["reviews"], given["groups"])
    if not file:
        print(json.dumps(findings))
        return
    # If the run stopped, an unfinished fan-out has no result.
    reviews = given["reviews"] or [{"item": each, "status": "skipped"} for each in given["angles"]]
    checks = given["checks"] or [{"item": each, "status": "skipped"} for each in findings]
    print(json.dumps(write(file, given["about"], reviews, checks)))


if __name__ == "__main__":
    main(*sys.argv[1:])
