"""What adapters have in common."""

import random
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

_globals_in_use = threading.RLock()


def succeeded(info: Mapping[str, object], ended: bool, reward: float, success_at: float) -> bool:
    """The environment's own word if it gives one, or else a true ending with a high enough last reward."""
    for key in ("is_success", "success", "won"):
        if key in info:
            return bool(info[key])
    return ended and reward >= success_at


class OwnRandomness:
    """Gives one episode the global generators of Python and NumPy to itself while it is `in_use`."""

    def __init__(self, seed: int) -> None:
        self._states: Any = random.Random(seed).getstate(), np.random.RandomState(seed % 2**32).get_state()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with _globals_in_use:
            others = _swap(self._states)
            try:
                yield
            finally:
                self._states = _swap(others)


def _swap(states: Any) -> object:
    before = random.getstate(), np.random.get_state()
    random.setstate(states[0])
    np.random.set_state(states[1])
    return before
