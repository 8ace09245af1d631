"""Times the calls of `saage mcp` through the official client, in a scratch HOME."""

import asyncio
import os
import statistics
import tempfile
import time
from pathlib import Path

from mcp import Client, StdioServerParameters

from saage.setup.agents import server_entry

REPEATS = 5
FLOW = """
shared: {items: 1, lines: 1}
workflow:
  - id: each
    type: for_each
    over: range(items) | list
    body: {id: note, type: assign, values: {seen: item}}
  - {id: print, type: command, run: "seq {{ lines }}"}
"""
SIZES = {"small": {}, "large": {"items": 10_000, "lines": 5_000_000}}


async def timed(client, label, tool, **arguments):
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        result = await client.call_tool(tool, arguments)
        times.append(time.perf_counter() - began)
        assert not result.is_error, result.content
        if tool == "launch_flow":
            await client.call_tool("wait_for_job", result.structured_content)
    size = len(result.content[0].text)
    print(f"{tool + label:24}{statistics.median(times) * 1000:8.0f} ms{size:8,} characters")
    return result.structured_content


async def main(folder):
    Path(folder, "flow.yaml").write_text(FLOW)
    variables = {"HOME": folder, "SAAGE_HOME": os.path.join(folder, ".saage")}
    server = StdioServerParameters(**server_entry() | {"env": variables}, cwd=folder)
    began = time.perf_counter()
    async with Client(server) as client:
        tools = await client.list_tools()
        size = len(tools.model_dump_json(exclude_none=True))
        print(f"{'start':24}{(time.perf_counter() - began) * 1000:8.0f} ms{size:8,} characters")
        await timed(client, "", "list_flows")
        for name, knobs in SIZES.items():
            job = await timed(client, f", {name}", "launch_flow", flow=folder, overrides=knobs)
            for tool in ("job_status", "job_logs"):
                await timed(client, f", {name}", tool, **job)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(scratch))
