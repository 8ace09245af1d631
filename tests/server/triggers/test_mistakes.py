import re
import textwrap

import pytest

from saage.errors import InvalidFile


def problems(site, dispatcher, text):
    (site.home / "server.yaml").write_text(textwrap.dedent(text).lstrip("\n"))
    with pytest.raises(InvalidFile) as raised:
        dispatcher("any")
    return [f"{problem.line}: {problem.message}" for problem in raised.value.problems]


def assert_match(found, wanted):
    assert len(found) == len(wanted) and all(map(re.match, wanted, found)), found


def test_what_the_file_alone_shows(site, dispatcher):
    found = problems(site, dispatcher, """
        triggers:
          a:
            type: cron
            flow: note
            schedule: 0 25 * * *
            timezone: Paris
            overlap: wait
            with: {text: "{{ evnt.time }}"}
            when: event.time ==
            budget: {euros: 5}
          b: {type: webhook, flow: note}
          c: {type: github_issues, flow: note, repo: app, poll: soon, api_url: "http://127.0.0.1:1"}
    """)  # fmt: skip
    wanted = [
        "5: .*bad hour",
        "6: .*time zone",
        "7: .*skip",
        "8: .*did you mean 'event'",
        "9: .*compile",
        "10: .*euros",
    ]
    assert_match(found, [*wanted, "11: missing key 'secret'", "12: .*duration", "12: .*owner/name"])


def test_what_the_flows_and_the_secrets_show(site, dispatcher):
    found = problems(site, dispatcher, """
        triggers:
          a/b:
            type: webhook
            flow: notes
            secret: $NOT_THERE
          c:
            type: webhook
            flow: note
            secret: tiny
            with:
              txt: x
          d: {type: github_issues, flow: note, repo: a/b, with: {text: [1]}, api_url: "http://127.0.0.1:1"}
    """)  # fmt: skip
    wanted = [
        "2: .*its name",
        "4: .*did you mean 'note'",
        "5: .*NOT_THERE is not set",
        "9: .*16 characters",
    ]
    assert_match(
        found,
        [
            *wanted,
            "10: .*requires 'text'",
            "11: .*did you mean 'text'",
            "12: .*needs `secret`",
            "12: .*must be text",
        ],
    )
    assert "tiny" not in str(found)


def test_the_built_in_chat_never_stands_in_for_a_flow(site, dispatcher):
    found = problems(
        site, dispatcher, "triggers: {a: {type: cron, flow: chat, schedule: 0 2 * * *}}"
    )
    assert_match(found, ["1: .*no trigger can start it"])
