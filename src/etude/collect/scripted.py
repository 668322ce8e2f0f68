"""Samplers that need no model."""

import random
from collections.abc import Callable, Sequence

from etude.core.policy import Answer, Reply, Request


class ScriptedSampler:
    busy = False

    def __init__(self, script: Callable[[Request], str]) -> None:
        self._script = script

    def advance(self, requests: Sequence[Request]) -> list[Answer]:
        return [(request, Reply(self._script(request))) for request in requests]


def uniform(request: Request) -> str:
    """Each choice is equally likely. Free text is left empty."""
    return random.Random(request.seed).choice(request.choices or [""])
