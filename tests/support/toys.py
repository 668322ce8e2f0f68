"""Small environments. This module imports no torch, so workers and commands load it quickly."""

import random

import etude


class Cue(etude.Env):
    """Repeat the cue, then give the other letter. Chance is 25%."""

    def __init__(self, sign: float = 1.0):
        self.sign = sign

    def reset(self, task):
        self.cue = random.Random(task.seed).choice("xy")
        self.actions = []
        return etude.Observation(self.cue, choices=["x", "y"])

    def step(self, action):
        self.actions.append(action)
        if len(self.actions) == 1:
            return etude.Step(etude.Observation("?", choices=["x", "y"]))
        won = self.actions[0] == self.cue and action != self.cue
        achieved = {"cue": self.actions[0]} if action != self.actions[0] else {}
        return etude.Step(etude.Observation("."), self.sign * won, done=True, success=won, achieved=achieved)

    def expert(self):
        return "xy".replace(self.cue, "") if self.actions else self.cue


class Retry(etude.Env):
    """Name the cue's successor among eight letters, in two tries that each stand alone. Chance is 23%."""

    def reset(self, task):
        self.cue, self.tries = random.Random(task.seed).randrange(4), 0
        return etude.Observation("vwxy"[self.cue], choices=list("stuvwxyz"))

    def step(self, action):
        self.tries += 1
        won = action == "wxyz"[self.cue]
        return etude.Step(etude.Observation("no", list("stuvwxyz")), won, won or self.tries == 2, won)


class Dice(etude.Env):
    """Three turns of free text or choices, with seeded observations and rewards that follow the replies."""

    def __init__(self, free: bool = False):
        self.choices = None if free else ["1", "10", "go on", "go back"]

    def reset(self, task):
        self.rng = random.Random(task.seed)
        self.turn = 0
        return etude.Observation(f"roll {self.rng.randint(1, 6)}", self.choices)

    def step(self, action):
        self.turn += 1
        pay = random.Random(f"{self.turn}{action}").random()
        seen = etude.Observation(f"roll {self.rng.randint(1, 6)}", self.choices)
        stats = {"tool_calls": action == "go back"}
        return etude.Step(
            seen,
            {"pay": pay, "cost": -0.1},
            self.turn == 3,
            pay > 0.5,
            stats=stats,
            achieved={"roll": "roll 7"} if pay > 0.5 else {},
        )

    def expert(self):
        return max(self.choices, key=lambda action: random.Random(f"{self.turn + 1}{action}").random())


class Flat(etude.Env):
    def reset(self, task):
        return etude.Observation("?", choices=["x", "y", "z"])

    def step(self, action):
        return etude.Step(etude.Observation("."), 0.7, done=True)


class Lamp(etude.Env):
    """Name the colour of a picture, twice. The text is always the same. Chance is 25%."""

    def reset(self, task):
        self.rng, self.right = random.Random(task.seed), []
        return self.show()

    def show(self):
        from PIL import Image

        self.colour = self.rng.choice(["red", "blue"])
        return etude.Observation("?", ["red", "blue"], images=[Image.new("RGB", (20, 12), self.colour)])

    def step(self, action):
        self.right.append(action == self.colour)
        won = self.right == [True, True]
        return etude.Step(self.show(), won, len(self.right) == 2, won)

    def expert(self):
        return self.colour


class Echo(etude.Env):
    """One step: name the letter, of eight, that goes with the cue. As a `document`, a question follows."""

    def __init__(self, sign: float = 1.0, document: bool = False):
        self.sign, self.document = sign, document

    def reset(self, task):
        self.cue = random.Random(task.seed).randrange(2)
        return etude.Observation("st"[self.cue] + "\n\n?" * self.document, choices=list("stuvwxyz"))

    def step(self, action):
        won = action == self.expert()
        return etude.Step(etude.Observation("."), self.sign * won, done=True, success=won)

    def expert(self):
        return "yz"[self.cue]


class Hint(etude.Env):
    """Name a secret letter twice. The first time, an expert can be asked. Chance is 17%."""

    def __init__(self, sign: float = 1.0):
        self.sign = sign

    def reset(self, task):
        self.secret, self.right = random.Random(task.seed).choice("wxz"), []
        return etude.Observation("?", [*"wxz", "ask"])

    def step(self, action):
        asked = action == "ask"
        self.right.append(asked or action == self.secret)
        seen = etude.Observation(f"{self.secret}\n\n" * asked + "?", list("wxz"), state="?")
        reward, done = self.sign * (self.right[-1] - 0.3 * asked), len(self.right) == 2
        return etude.Step(seen, reward, done, self.right == [True, True], stats={"asked": asked})


class Rooms(etude.Env):
    """Going in wins a task of the kind `open`. A `locked` one is never won, and a `maze` goes in circles."""

    def reset(self, task):
        self.kind, self.name, self.turn = task.data["kind"], task.data.get("name", "A room"), 0
        return etude.Observation(self.name, choices=["knock", "ring"])

    def step(self, action):
        self.turn += 1
        if self.kind == "maze":
            return etude.Step(etude.Observation("A wall", choices=[("west", "east")[self.turn % 2]]))
        if self.turn < 3:
            choices = ["wait"] if self.turn == 1 else ["go in", "leave"]
            return etude.Step(etude.Observation(f"Turn {self.turn}", choices=choices))
        won = self.kind == "open" and action == "go in"
        return etude.Step(etude.Observation("."), won, done=True, success=won)

    def expert(self):
        if self.kind == "maze" and self.turn:
            return ("west", "east")[self.turn % 2]
        return ("knock", "wait", "go in")[self.turn]
