"""Lets a short piece of work finish before Ctrl-C takes effect."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


def _is_interruptible() -> bool:
    return threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT))


@contextmanager
def ignoring_interrupts() -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, lambda *_: None) if _is_interruptible() else None
    try:
        yield
    finally:
        if previous:
            signal.signal(signal.SIGINT, previous)


@contextmanager
def finishing_first() -> Iterator[None]:
    """Hold back one Ctrl-C until the block ends. A second one interrupts at once."""
    if not _is_interruptible():
        yield
        return
    pressed = False

    def hold(number: int, frame: FrameType | None) -> None:
        nonlocal pressed
        if pressed:
            raise KeyboardInterrupt
        pressed = True

    previous = signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if pressed:
        signal.raise_signal(signal.SIGINT)
