"""A stand-in model server that costs next to nothing, so that only clients are measured.

A task is `turns=N delay=S`: it asks for `page.txt` N times, waiting S seconds each time, and then
says "done". It speaks Chat Completions, Responses and Messages. It prints its port and serves.
"""

import asyncio
import json
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.standin import PROTOCOLS, Say, framed
from support.standin_streams import STREAMS

TASK = re.compile(rb"turns=(\d+) delay=([\d.]+)")
PAGE_MARK = b"START-OF-PAGE"


def streamed(protocol, say, tokens):
    events = STREAMS[protocol](say, (tokens, 10, 0, 0), None)
    return "".join(framed(event, protocol) for event in events).encode()


def whole(say, tokens):
    calls = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for name, given, id_ in say.calls
    ]
    message = {"role": "assistant", "content": say.text or None, "tool_calls": calls or None}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    usage = {"prompt_tokens": tokens, "completion_tokens": 10, "total_tokens": tokens + 10}
    head = {"id": "c", "object": "chat.completion", "created": 1, "model": "m"}
    return json.dumps({**head, "choices": [choice], "usage": usage}).encode()


async def serve(reader, writer):
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"(?i)content-length: *(\d+)", head)[1]))
            turns, delay = TASK.search(body).groups()
            done = body.count(PAGE_MARK)
            read = [("read_file", {"path": "page.txt"}, f"call_{done}")]
            say = Say(calls=read) if done < int(turns) else Say("done")
            await asyncio.sleep(float(delay))
            if b'"stream":true' in body or b'"stream": true' in body:
                protocol = PROTOCOLS[head.split()[1].decode()]
                kind, reply = b"text/event-stream", streamed(protocol, say, len(body) // 4)
            else:
                kind, reply = b"application/json", whole(say, len(body) // 4)
            writer.write(
                b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n%b"
                % (kind, len(reply), reply)
            )
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main():
    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=1024, limit=2**24)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
