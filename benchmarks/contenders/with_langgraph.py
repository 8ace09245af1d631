"""The work on LangGraph, with its SQLite checkpointer and `durability="sync"`."""

import operator
import sys
from typing import Annotated, TypedDict

from langgraph.graph import END, START, MessagesState, StateGraph

BASH = "/bin/bash"  # the shell that saage uses
SETTINGS = {"configurable": {"thread_id": "1"}, "recursion_limit": 10**6}


def run(graph, state):
    from langgraph.checkpoint.sqlite import SqliteSaver

    with SqliteSaver.from_conn_string("state/checkpoints.db") as saver:
        return graph.compile(checkpointer=saver).invoke(state, SETTINGS, durability="sync")


def chat(url):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model="m", base_url=url, api_key="made-up")


def commands(count, url):
    import subprocess

    class State(TypedDict):
        done: int
        stdout: str

    def command(state):
        ran = subprocess.run(
            f"echo {state['done']}", shell=True, executable=BASH, capture_output=True, check=True
        )
        return {"done": state["done"] + 1, "stdout": ran.stdout.decode()}

    graph = StateGraph(State).add_node(command).add_edge(START, "command")
    graph.add_conditional_edges("command", lambda s: "command" if s["done"] < count else END)
    return run(graph, {"done": 0})["done"]


def turns(count, url):
    from langgraph.prebuilt import ToolNode, tools_condition

    def read_file(path: str) -> str:
        """Read a file."""
        with open(path) as file:
            return file.read()

    model = chat(url).bind_tools([read_file])
    graph = StateGraph(MessagesState)
    graph.add_node("agent", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([read_file]))
    graph.add_edge(START, "agent").add_edge("tools", "agent")
    graph.add_conditional_edges("agent", tools_condition)
    return len(run(graph, {"messages": [("user", f"turns={count} delay=0")]})["messages"]) // 2 - 1


def fan_out(count, url):
    import asyncio

    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.types import Send

    class State(TypedDict):
        answers: Annotated[list, operator.add]

    model = chat(url)

    async def agent(item):
        return {"answers": [(await model.ainvoke("turns=0 delay=0.2")).content]}

    graph = StateGraph(State).add_node(agent)
    graph.add_conditional_edges(START, lambda _: [Send("agent", item) for item in range(count)])

    async def main():
        async with AsyncSqliteSaver.from_conn_string("state/checkpoints.db") as saver:
            settings = {**SETTINGS, "max_concurrency": 500}
            compiled = graph.compile(checkpointer=saver)
            return await compiled.ainvoke({"answers": []}, settings, durability="sync")

    return len(asyncio.run(main())["answers"])


print(globals()[sys.argv[1]](int(sys.argv[2]), sys.argv[3]))
