"""What the routes ask of whatever answers an episode's calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from etude.core.policy import Reply
from etude.serve.calls import Call, Refusal
from etude.serve.response_items import ResponseStore
from etude.serve.retries import RetryTracker


class ConcurrencyLimit:
    """On the replies that are waited for at once."""

    def __init__(self, size: int) -> None:
        self._size, self._taken = size, 0

    @contextmanager
    def taking(self, replies: int) -> Iterator[None]:
        if self._taken + replies > self._size:
            raise Refusal(f"No more than {self._size} replies may be waited for at once.", 429)
        self._taken += replies
        try:
            yield
        finally:
            self._taken -= replies


class Session(Protocol):
    model: str
    limit: ConcurrencyLimit
    responses: ResponseStore

    @property
    def retries(self) -> RetryTracker: ...

    async def reply(self, call: Call, index: int, on_text: Callable[[Reply], None]) -> Reply:
        """`on_text` may be given all that is certain of the reply so far. If cancelled, it leaves no turn."""

    async def count(self, call: Call) -> int:
        """The tokens of its prompt."""

    def withdraw(self, reply: Reply) -> None: ...

    def reply_id(self) -> str:
        """Some frameworks take messages with equal ids for one."""

    def call_id(self) -> str: ...

    def score(self, outcome: object) -> None: ...
