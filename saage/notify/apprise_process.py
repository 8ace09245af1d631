"""The process that calls Apprise. It reads a request, and prints each URL's outcome as it comes.

As a process, it can outlive the run or exit while a service hangs, and Apprise's logs stay in it.
"""

from __future__ import annotations

import json
import os
import re
import sys
import threading
import time
from contextlib import suppress

import apprise

_GIVE_UP_SECONDS = 60
_UNUSABLE = "Apprise cannot use it as a URL"


def main() -> None:
    request = json.load(sys.stdin)
    asset = apprise.AppriseAsset(app_id="saage", app_desc="saage", image_path_mask=False)
    threads = []
    for name, url in request["urls"].items():
        if service := apprise.Apprise.instantiate(url, asset):
            arguments = (name, service, request["message"])
            threads.append(threading.Thread(target=_send, args=arguments))
            threads[-1].start()
        else:
            _report(name, _UNUSABLE)
    give_up = time.monotonic() + _GIVE_UP_SECONDS
    for thread in threads:
        thread.join(max(give_up - time.monotonic(), 0))
    os._exit(0)  # an ordinary exit would wait for a thread that hangs


def _send(name: str, service: apprise.NotifyBase, message: dict[str, str]) -> None:
    # Told that it is text, Apprise escapes it for each service that takes HTML or Markdown.
    result = apprise.Apprise(service).notify(
        message["body"], message["title"], message["tone"], apprise.NotifyFormat.TEXT
    )
    # Its log can quote parts of the URL, so only a status is passed on.
    status = re.search(r"error=(\d{3})\b", " ".join(entry.message for entry in result.logs()))
    problem = f"it answered {status[1]}" if status else "it was not reached, or it refused"
    _report(name, "" if result else problem)


def _report(name: str, problem: str) -> None:
    with suppress(OSError):  # the run may be over
        os.write(1, json.dumps([name, problem]).encode() + b"\n")
