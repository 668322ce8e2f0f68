"""Guess a digit from hints. Train with: etude train env=examples/guess.py:Guess env.max_turns=4"""

import random

import etude

DIGITS = list("123456789")


class Guess(etude.Env):
    def reset(self, task: etude.Task) -> etude.Observation:
        self.secret = random.Random(task.seed).randint(1, 9)
        return etude.Observation("Guess my digit.", choices=DIGITS)

    def step(self, action: str) -> etude.Step:
        if int(action) == self.secret:
            return etude.Step(etude.Observation("Right."), reward=1.0, done=True, success=True)
        hint = "Higher." if int(action) < self.secret else "Lower."
        return etude.Step(etude.Observation(hint, choices=DIGITS))
