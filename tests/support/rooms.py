"""A run with a planted weak kind of task and a planted loop."""

from helpers import TOYS, small_run

import etude

KINDS = ["open"] * 4 + ["locked", "maze"]


def tasks(text=""):
    """`text` goes into an id, a field's name and values, and what the environment says."""
    return [
        {
            "id": f"test-{n}" + (text if n == 4 else ""),
            "name": f"Room {n} {text}",
            "kind": KINDS[n % 6],
            f"colour{text}": ("red", "blue")[n // 6 % 2] + text,
            "split": "validation" if n < 36 else "train",
        }
        for n in range(60)
    ]


def train(out, text="", **settings):
    planted = {
        "env.name": f"{TOYS}:Rooms",
        "env.tasks": tasks(text),
        "env.max_turns": 20,
        "env.isolate": False,
    }
    sizes = {
        "method": "sft",
        "steps": 6,
        "method.minibatches": 1,
        "eval.every": 3,
        "eval.episodes": None,
        "eval.samples": 4,
        "agent.name": "window",
        "agent.turns": 0,
    }
    return etude.train(**small_run(out, **{**planted, **sizes, **settings})).folder
