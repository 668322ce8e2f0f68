"""A gate with an unstated rule: things with a red tag may not pass. Replies are free text.

Any wording will do: the first "yes" or "no" in a reply is its answer. Each word costs a little reward, which
has no bearing on success. Held-out tasks use things that training never shows.

Train with: etude train env=examples/gate.py:Gate
"""

import random
import re

import etude

THINGS = {
    "train": [
        "bicycle",
        "book",
        "camera",
        "chair",
        "clock",
        "drum",
        "jacket",
        "lamp",
        "radio",
        "rope",
        "tent",
    ],
    "test": ["blanket", "guitar", "helmet", "ladder", "laptop", "shovel", "umbrella", "wallet"],
}


class Gate(etude.Env):
    def reset(self, task: etude.Task) -> etude.Observation:
        rng = random.Random(task.seed)
        self.queue = [(rng.choice(["red", "blue"]), rng.choice(THINGS[task.split])) for _ in range(2)]
        self.all_right = True
        return self.ask()

    def ask(self) -> etude.Observation:
        colour, thing = self.queue[0]
        return etude.Observation(f"Yes or no: may the {thing} pass? Its tag is {colour}.")

    def step(self, action: str) -> etude.Step:
        colour, _ = self.queue.pop(0)
        said = re.search(r"\b(yes|no)\b", action.lower())
        right = said is not None and said[0] == ("no" if colour == "red" else "yes")
        self.all_right &= right
        reward = {"answer": right / 2, "words": -len(action.split()) / 100}
        if self.queue:
            return etude.Step(self.ask(), reward)
        return etude.Step(etude.Observation("Thanks."), reward, done=True, success=self.all_right)
