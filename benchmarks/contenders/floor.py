"""The work in bare Python: no checkpoints, no SDK."""

import sys

BASH = "/bin/bash"  # the shell that saage uses


def commands(count, url):
    import subprocess

    for number in range(count):
        done = subprocess.run(
            f"echo {number}", shell=True, executable=BASH, capture_output=True, check=True
        )
    return int(done.stdout) + 1


def converse(connection, task):
    import json

    messages = [{"role": "user", "content": task}]
    while True:
        connection.request(
            "POST", "/v1/chat/completions", json.dumps({"messages": messages}).encode()
        )
        message = json.load(connection.getresponse())["choices"][0]["message"]
        if not message["tool_calls"]:
            return len(messages) // 2
        call = message["tool_calls"][0]
        with open(json.loads(call["function"]["arguments"])["path"]) as file:
            messages += [
                message,
                {"role": "tool", "tool_call_id": call["id"], "content": file.read()},
            ]


def connect(url):
    from http.client import HTTPConnection

    return HTTPConnection(url.split("/")[2])


def turns(count, url):
    return converse(connect(url), f"turns={count} delay=0")


def fan_out(count, url):
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(500) as pool:
        return len(
            list(pool.map(lambda _: converse(connect(url), "turns=0 delay=0.2"), range(count)))
        )


print(globals()[sys.argv[1]](int(sys.argv[2]), sys.argv[3]))
