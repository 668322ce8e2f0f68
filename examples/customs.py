"""A customs desk with an unstated rule: food may not pass. Replies are free text.

Any wording will do: the first "yes" or "no" in a reply is its answer. Held-out tasks use items that training
never shows. Train with: etude train env=examples/customs.py:Customs
"""

import random
import re

import etude

FOOD = {
    "train": "apple bread carrot cheese grape honey lemon mango onion pasta pork rice salad soup steak yogurt",
    "test": "bacon banana butter cake melon peach potato sausage",
}
GOODS = {
    "train": "bicycle book camera chair clock drum hammer jacket lamp mirror pencil radio rope shoe tent violin",
    "test": "blanket guitar helmet ladder laptop shovel umbrella wallet",
}


class Customs(etude.Env):
    def reset(self, task: etude.Task) -> etude.Observation:
        self.food = FOOD[task.split].split()
        self.queue = random.Random(task.seed).sample(self.food + GOODS[task.split].split(), 2)
        self.all_right = True
        return self.ask()

    def ask(self) -> etude.Observation:
        return etude.Observation(f"Yes or no: may the {self.queue[0]} pass?")

    def step(self, action: str) -> etude.Step:
        said = re.search(r"\b(yes|no)\b", action.lower())
        wanted = "no" if self.queue.pop(0) in self.food else "yes"
        right = said is not None and said[0] == wanted
        self.all_right &= right
        if self.queue:
            return etude.Step(self.ask(), reward=right / 2)
        return etude.Step(etude.Observation("Thanks."), reward=right / 2, done=True, success=self.all_right)
