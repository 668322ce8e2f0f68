"""Which replies reached the agent. The protocols have no idempotency key, only a count of retries."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from etude.core.policy import Reply


@dataclass(eq=False)
class Attempt:
    """`content` identifies the request's body, and `connection` the socket that it came on."""

    content: Hashable
    retries: int
    connection: Hashable
    replies: list[Reply] = field(default_factory=list)
    void: bool = False
    proven: bool = False


class Ledger:
    def __init__(self) -> None:
        self._attempts: list[Attempt] = []

    def open(self, attempt: Attempt) -> Attempt | None:
        """Returns the attempt that this one repeats, whose replies are void."""
        earlier = list(self._attempts)
        self._attempts.append(attempt)
        if not attempt.retries:
            # A client reads a reply to its end before it sends another request on that connection.
            for each in earlier:
                each.proven |= each.connection == attempt.connection and not each.void
            return None
        alike = [
            e
            for e in earlier
            if e.content == attempt.content and e.retries < attempt.retries and not e.proven
        ]
        if not alike:
            return None
        repeated = max(reversed(alike), key=lambda each: (each.retries, each.void))
        self._attempts.remove(repeated)
        return repeated
