"""Things that a process's episodes share because they are slow to start: a JVM, an index, a client."""

import atexit
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")

_things: dict[Hashable, Any] = {}
_locks: dict[Hashable, threading.Lock] = {}
_holders: list[object] = []


def shared(make: Callable[..., T], *arguments: Hashable) -> T:
    """`make(*arguments)`, made once and closed after the run. It is made again if its `alive` is false."""
    key = (make, arguments)
    with _locks.setdefault(key, threading.Lock()):
        if key in _things and not getattr(_things[key], "alive", True):
            _close(_things.pop(key))
        if key not in _things:
            _things[key] = make(*arguments)
        return _things[key]


@contextmanager
def holding() -> Iterator[None]:
    """Shared things stay open until the last holder leaves."""
    _holders.append(None)
    try:
        yield
    finally:
        _holders.pop()
        if not _holders:
            close_shared()


@atexit.register
def close_shared() -> None:
    while _things:
        _close(_things.popitem()[1])
    _locks.clear()


def _close(thing: object) -> None:
    with suppress(Exception):
        getattr(thing, "close", lambda: None)()
