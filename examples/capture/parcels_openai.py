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
    tool("answer", "Give your final answer.", text={"type": "string"}),
]


class Depot:
    def __init__(self, seed):
        rng = random.Random(seed)
        self.parcel, self.van = rng.randint(100, 999), rng.choice(VANS)
        self.towns = dict(zip(VANS, rng.sample(TOWNS, len(VANS)), strict=True))
        self.question, self.lookups = f"Which town is parcel {self.parcel} in?", set()

    def call(self, name, arguments):
        if (name, arguments) in (("find_van", {"parcel": self.parcel}), ("find_town", {"van": self.van})):
            self.lookups.add(name)
        if name == "find_town":
            return self.towns.get(str(arguments.get("van")), "Error: no such van")
        known = arguments.get("parcel") == self.parcel
        return f"It is in the {self.van} van." if known else "Error: no such parcel"

    def outcome(self, answer):
        right = answer.strip() == self.towns[self.van]
        reward = {"right": right, "lookups": len(self.lookups) / 2, "answered": bool(answer.strip()) / 4}
        return {"reward": reward, "success": right}


def run(task, base_url, api_key):
    client, depot = CLIENT.with_options(base_url=base_url, api_key=api_key), Depot(task["seed"])
    messages = [{"role": "user", "content": depot.question}]
    for _ in range(3):
        reply = client.chat.completions.create(
            model="any", messages=messages, tools=TOOLS, tool_choice="required"
        )
        messages.append(message := reply.choices[0].message)
        for call in message.tool_calls or ():
            name, arguments = call.function.name, json.loads(call.function.arguments)
            if name == "answer":
                return depot.outcome(arguments["text"])
            messages.append({"role": "tool", "tool_call_id": call.id, "content": depot.call(name, arguments)})
    return depot.outcome("")
