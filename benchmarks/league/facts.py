"""The league's tool task: the search environment, over facts that are generated for each task."""

import random
from dataclasses import replace

from etude.core.env import Observation
from etude.core.task import Fields, Task
from etude.envs.games.splits import draw_for
from etude.envs.games.words import COLOURS, NAMES, TOYS
from etude.envs.search.env import Search

PEOPLE, SEARCHES = NAMES[:6], 3


def ask(rng: random.Random) -> str:
    return f"What colour is {rng.choice(PEOPLE)}'s {rng.choice(TOYS)}?"


class Facts(Search):
    """Look up the colour of a person's toy. A question that a method proposes has no known answer."""

    def __init__(self, constrain: bool = True, max_searches: int = SEARCHES) -> None:
        super().__init__(passages=1, max_searches=max_searches, think=False, constrain=constrain)

    def reset(self, task: Task) -> Observation:
        rng = random.Random(task.seed)
        question = task.data.get("question") or draw_for(task, lambda seed: ask(random.Random(seed)))
        asked, toy = question.removeprefix("What colour is ").removesuffix("?").split("'s ")
        owned = {name: (toy if name == asked else rng.choice(TOYS), rng.choice(COLOURS)) for name in PEOPLE}
        data = {
            "question": question,
            "answer": "unknown" if task.data else owned[asked][1],
            "context": [[name, [f"The {thing} is {colour}."]] for name, (thing, colour) in owned.items()],
            "supporting_facts": [[asked, 0]],
        }
        return super().reset(replace(task, data=Fields(data)))

    def _observe(self, text: str) -> Observation:
        """The state key, which no agent sees, has the answer for a critic with privileged information."""
        return replace(super()._observe(text), state=f"{self._answers[0]}. {text}")
