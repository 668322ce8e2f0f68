"""A LangGraph agent that works the lights of a house.

etude train agent.function=examples/capture/lights_langgraph.py:run agent.max_tokens=24
"""

import random
from typing import Literal, get_args

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langsmith import tracing_context

Room = Literal["kitchen", "hall", "garage", "attic", "cellar"]
REQUESTS = {
    "on": ["It is too dark in the {}.", "I cannot see anything in the {}.", "I am going to the {}."],
    "off": ["It is too bright in the {}.", "Nobody is in the {} now.", "I have left the {}."],
}


def run(task, base_url, api_key):
    rng, switched = random.Random(task["seed"]), {}
    room, state = rng.choice(get_args(Room)), rng.choice(list(REQUESTS))

    @tool
    def switch(room: Room, state: Literal["on", "off"]) -> str:
        """Switch the light of a room."""
        switched[room] = state
        return "Done."

    model = ChatOpenAI(model="any", base_url=base_url, api_key=api_key).bind_tools(
        [switch], tool_choice="any"
    )
    graph = StateGraph(MessagesState).add_sequence(
        [
            ("decide", lambda so_far: {"messages": model.invoke(so_far["messages"])}),
            ("act", ToolNode([switch])),
        ]
    )
    with tracing_context(enabled=False):
        graph.add_edge(START, "decide").compile().invoke(
            {"messages": rng.choice(REQUESTS[state]).format(room)}
        )
    return float(switched == {room: state})
