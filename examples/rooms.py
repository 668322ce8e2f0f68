"""Two questions about a short story, answered in free text.

Any wording will do: the first room that a reply mentions is its answer. Words cost a little reward, which
has no bearing on success. Train with: etude train env=examples/rooms.py:Rooms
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
        reward = {"answer": right / 2, "words": -len(action.split()) / 200}
        if self.to_ask:
            return etude.Step(etude.Observation(f"Where is {self.to_ask[0]}?"), reward)
        return etude.Step(etude.Observation("Thanks."), reward, done=True, success=self.all_right)
