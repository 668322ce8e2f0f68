"""A program on the `anthropic` client that streams, and sorts a message into a folder.

It reads its task from standard input, finds the model through ANTHROPIC_BASE_URL, and prints its reward.

    etude train agent.command="python examples/capture/sorter_anthropic.py" agent.max_tokens=16
"""

import json
import random
import sys

from anthropic import Anthropic

FOLDERS = {
    "billing": ["I was charged twice for {}.", "Please send the invoice for {}.", "I want a refund for {}."],
    "shipping": ["Where is {}? It is late.", "The courier lost {}.", "Can {} arrive by Friday?"],
    "repairs": ["I cannot get {} to work.", "There is a crack in {}.", "Can you mend {}?"],
}
THINGS = ["my lamp", "the kettle", "our printer", "my bicycle", "the radio", "a chair", "the heater"]
SCHEMA = {
    "type": "object",
    "properties": {"folder": {"enum": list(FOLDERS)}},
    "required": ["folder"],
    "additionalProperties": False,
}

rng = random.Random(json.load(sys.stdin)["seed"])
folder = rng.choice(list(FOLDERS))
with Anthropic().messages.stream(
    model="any",
    max_tokens=32,
    system=f"File each message under one of: {', '.join(FOLDERS)}.",
    messages=[{"role": "user", "content": rng.choice(FOLDERS[folder]).format(rng.choice(THINGS))}],
    output_config={"format": {"type": "json_schema", "schema": SCHEMA}},
) as stream:
    reply = "".join(stream.text_stream)
print(int(json.loads(reply)["folder"] == folder))
