"""The agent work on Pydantic AI, which keeps no checkpoints."""

import asyncio
import sys

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


def read_file(path: str) -> str:
    """Read a file."""
    with open(path) as file:
        return file.read()


def model(url):
    return OpenAIChatModel("m", provider=OpenAIProvider(base_url=url, api_key="made-up"))


async def turns(count, url):
    agent = Agent(model(url), tools=[read_file])
    result = await agent.run(f"turns={count} delay=0", usage_limits=UsageLimits(request_limit=None))
    return len(result.all_messages()) // 2 - 1


async def fan_out(count, url):
    agent, slots = Agent(model(url)), asyncio.Semaphore(500)

    async def ask():
        async with slots:
            return await agent.run("turns=0 delay=0.2")

    return len(await asyncio.gather(*(ask() for _ in range(count))))


print(asyncio.run(globals()[sys.argv[1]](int(sys.argv[2]), sys.argv[3])))
