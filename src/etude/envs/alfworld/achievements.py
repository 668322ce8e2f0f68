"""The tasks that a player happens to carry out, whatever its own is, read from the game's text."""

import re

from etude.utils.seeds import derive

_TAKEN = re.compile(r"You pick up the (\w+) \d+ from the (\w+) \d+")
_TREATED = re.compile(r"You (clean|heat|cool) the ")
_PLACED = re.compile(r"You (?:move|put) the \w+ \d+ (?:to|in/on) the (\w+) \d+")
_LIT = re.compile(r"You turn on the (\w*lamp) \d+")
# By kind, ALFWorld's two ways to state it. Tasks with two objects are not named.
_WORDINGS = {
    "put": ("put a {} in {}.", "put some {} on {}."),
    "clean": ("put a clean {} in {}.", "clean some {} and put it in {}."),
    "heat": ("put a hot {} in {}.", "heat some {} and put it in {}."),
    "cool": ("put a cool {} in {}.", "cool some {} and put it in {}."),
    "look": ("look at {} under the {}.", "examine the {} with the {}."),
}


class Achievements:
    def __init__(self, game: str) -> None:
        self._game = game
        self._held, self._source, self._kind = "", "", "put"

    def after(self, text: str) -> dict[str, str]:
        """By kind, the task that the action with this answer completed."""
        if taken := _TAKEN.match(text):
            self._held, self._source, self._kind = taken[1], taken[2], "put"
        elif treated := _TREATED.match(text):
            self._kind = treated[1]
        elif (lit := _LIT.match(text)) and self._held:
            return self._stated("look", self._held, lit[1])
        elif placed := _PLACED.match(text):
            thing, self._held = self._held, ""
            if self._kind != "put" or placed[1] != self._source:
                return self._stated(self._kind, thing, placed[1])
        return {}

    def _stated(self, kind: str, thing: str, target: str) -> dict[str, str]:
        return {kind: _WORDINGS[kind][derive(self._game, thing, target) % 2].format(thing, target)}
