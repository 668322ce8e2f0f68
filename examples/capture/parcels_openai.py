"""An agent on the `openai` client that looks up where a parcel is. It imports nothing from Etude.

etude train examples/capture/parcels.toml
"""

import json
import random

from openai import OpenAI

VANS = ["red", "blue", "green", "white", "black", "silver"]
TOWNS = ["Leeds", "York", "Bath", "Derby", "Dover", "Oxford", "Bristol", "London"]
# Making a client takes some 30 ms, and a copy with other options almost none.
CLIENT = OpenAI(api_key="given for each episode")


def tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


TOOLS = [
    tool("find_van", "Which van carries a parcel.", parcel={"type": "integer"}),
    tool("find_town", "Which town a van is in.", van={"type": "string", "enum": VANS}),
]


class Depot:
    def __init__(self, seed):
        rng = random.Random(seed)
        self.parcel, self.van = rng.randint(100, 999), rng.choice(VANS)
        self.towns = dict(zip(VANS, rng.sample(TOWNS, len(VANS)), strict=True))
        self.question, self.lookups = f"Which town is parcel {self.parcel} in?", set()

    def call(self, name, arguments):
        if arguments in ({"parcel": self.parcel}, {"van": self.van}):
            self.lookups.add(name)
        if name == "find_town":
            return self.towns[arguments["van"]]
        return (
            f"It is in the {self.van} van." if arguments["parcel"] == self.parcel else "Error: no such parcel"
        )

    def outcome(self, answer):
        right = answer.strip() == self.towns[self.van]
        reward = {"right": right, "lookups": len(self.lookups) / 2, "answered": bool(answer.strip()) / 4}
        return {"reward": reward, "success": right}


def run(task, base_url, api_key):
    client, depot = CLIENT.with_options(base_url=base_url, api_key=api_key), Depot(task["seed"])
    messages = [{"role": "user", "content": depot.question}]
    for _ in range(3):
        reply = client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return depot.outcome(message.content)
        for call in message.tool_calls:
            result = depot.call(call.function.name, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return depot.outcome("")
