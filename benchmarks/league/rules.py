"""How to play each task well and badly, from the text that an agent has seen and nothing else."""

import random
import re
from collections.abc import Sequence

from benchmarks.league.facts import SEARCHES
from etude.agents.remembering import KEEP
from etude.core.calls import dump
from etude.envs.games.advice import ASK
from etude.envs.games.routes import first_move
from etude.envs.games.sokoban import MOVES
from etude.envs.games.words import COLOURS

_COLOUR = f"({'|'.join(COLOURS)})"


class Rules:
    """`seen` is all that the environment has said, joined. `choices` is empty for free text."""

    def good(self, seen: str, choices: Sequence[str]) -> list[str]:
        """The right replies, with the usual one first. There are none in a lost position."""
        raise NotImplementedError

    def slip(self, seen: str, choices: Sequence[str], rng: random.Random) -> str:
        """Half are the first choice. With that habit, merely sharpening a novice does not solve a task."""
        return choices[0] if rng.random() < 0.5 else rng.choice(choices)

    def solved(self, seen: str, last_action: str) -> bool:
        return last_action in self.good(seen, ())


class BabyAI(Rules):
    def good(self, seen: str, choices: Sequence[str]) -> list[str]:
        view = seen.rpartition("You see ")[2].partition(".")[0]
        side = re.search(r"\d (left|right)", view)
        if re.search(r"\d forward", view):
            return ["forward"]
        return [side[1]] if side else ["right", "left"]

    def solved(self, seen: str, last_action: str) -> bool:
        return bool(re.match(r"a \w+ \w+ 1 forward[.,]", seen.rpartition("You see ")[2]))


class Coin(Rules):
    def good(self, seen: str, choices: Sequence[str]) -> list[str]:
        return ["take coin"] if "take coin" in choices else [c for c in choices if c.startswith("move")]


class Sokoban(Rules):
    """For one box."""

    def good(self, seen: str, choices: Sequence[str]) -> list[str]:
        rows = [line.split() for line in seen.splitlines()[1:]]
        signs = {(r, c): sign for r, row in enumerate(rows) for c, sign in enumerate(row) if sign != "#"}
        player, box, goal = (next(at for at in signs if signs[at] in kind) for kind in ("P+", "B*", "G+*"))

        def moves(position):
            (row, column), box = position
            for name, (down, across) in MOVES.items():
                ahead, beyond = (row + down, column + across), (row + 2 * down, column + 2 * across)
                if ahead in signs and (ahead != box or beyond in signs):
                    yield name, (ahead, beyond if ahead == box else box)

        move = first_move((player, box), moves, lambda position: position[1] == goal)
        return [move] if move else []


class Facts(Rules):
    """A novice guesses before it has looked, and goes on searching once it knows."""

    def good(self, seen: str, choices: Sequence[str]) -> list[str]:
        name, colour = self._known(seen)
        return [f"<answer>{colour}</answer>" if colour else f"<search>{name}</search>"]

    def slip(self, seen: str, choices: Sequence[str], rng: random.Random) -> str:
        name, colour = self._known(seen)
        if colour and seen.count("<information>") < SEARCHES:
            return f"<search>{name}</search>"
        return f"<answer>{colour or rng.choice(COLOURS)}</answer>"

    def _known(self, seen: str) -> tuple[str, str | None]:
        """Only the present attempt counts."""
        attempt = seen.rpartition("What colour is ")[2]
        name = attempt.partition("'s")[0]
        fact = re.search(rf"{name}: The \w+ is {_COLOUR}", attempt)
        return name, fact and fact[1]


class Tags(Facts):
    """Its novice also forgets the tags, which makes a reply invalid."""

    def slip(self, seen: str, choices: Sequence[str], rng: random.Random) -> str:
        return self._known(seen)[0] if rng.random() < 0.5 else super().slip(seen, choices, rng)


class Split(Rules):
    """The first speaker has a short way and a long way to say what matters."""

    def good(self, seen: str, choices: Sequence[str]) -> list[str]:
        name = re.search(r"kind is (\w+)'s", seen)[1]
        own = re.search(rf"{name}'s toy is (?:a )?(\w+)\.", seen)[1]
        if not choices:
            return [f"It is {own}.", f"I have read all of my facts, and they say that it is {own}."]
        told = re.search(_COLOUR, seen.partition("says:")[2])
        return [choice for choice in choices if choice.endswith(own) and (not told or told[1] in choice)]

    def slip(self, seen: str, choices: Sequence[str], rng: random.Random) -> str:
        if choices:
            return rng.choice(self.good(seen, choices) if rng.random() < 0.7 else choices)
        return rng.choice(["I have some facts about these toys.", "What do you know?"])


class Haystack(Rules):
    def good(self, seen: str, choices: Sequence[str]) -> list[str]:
        known = re.search(_COLOUR, seen)
        return [known[1]] if known else [] if choices else ["nothing"]

    def slip(self, seen: str, choices: Sequence[str], rng: random.Random) -> str:
        return rng.choice(self.good(seen, choices) or choices) if choices else "nothing"


class Advice(Rules):
    def good(self, seen: str, choices: Sequence[str]) -> list[str]:
        if KEEP in choices:
            return [KEEP]
        name = re.search(r"that (\w+) likes\?", seen)[1]
        return [told[1] if (told := re.search(rf"{name} likes {_COLOUR}", seen)) else ASK]


class Room(Rules):
    def good(self, seen: str, choices: Sequence[str]) -> list[str]:
        return [self._layout(seen, [[0, 0], [3, 0], [0, 2]])]

    def slip(self, seen: str, choices: Sequence[str], rng: random.Random) -> str:
        return self._layout(seen, [[rng.randrange(9), rng.randrange(9)] for _ in range(3)])

    def _layout(self, seen: str, places: list[list[int]]) -> str:
        names = re.findall(r'"(\w+)": \[X', seen)
        return f"<think></think><answer>{dump(dict(zip(names, places, strict=True)))}</answer>"


RULES = {
    rules.__name__: rules() for rules in (BabyAI, Coin, Sokoban, Facts, Tags, Split, Haystack, Advice, Room)
}
