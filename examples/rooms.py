"""Two questions about a short story, answered in free text. Train with: etude train env=examples/rooms.py:Rooms

Any wording will do: the first room that a reply mentions is its answer.
"""

import random
import re

import etude

PEOPLE = ["Ada", "Ben", "Cleo", "Dan", "Eva", "Finn", "Gus", "Hana", "Ivan", "Jo"]
ROOMS = ["attic", "cellar", "garage", "garden", "hall", "kitchen", "library", "office"]


class Rooms(etude.Env):
    def reset(self, task: etude.Task) -> etude.Observation:
        rng = random.Random(task.seed)
        self.rooms = dict(zip(rng.sample(PEOPLE, 4), rng.sample(ROOMS, 4), strict=True))
        self.to_ask = rng.sample(list(self.rooms), 2)
        self.all_right = True
        story = " ".join(f"{person} is in the {room}." for person, room in self.rooms.items())
        return etude.Observation(f"{story} Where is {self.to_ask[0]}?")

    def step(self, action: str) -> etude.Step:
        named = re.search("|".join(ROOMS), action.lower())
        room = self.rooms[self.to_ask.pop(0)]
        right = named is not None and named[0] == room
        self.all_right &= right
        if self.to_ask:
            return etude.Step(etude.Observation(f"Where is {self.to_ask[0]}?"), reward=right / 2)
        return etude.Step(etude.Observation("Thanks."), reward=right / 2, done=True, success=self.all_right)
