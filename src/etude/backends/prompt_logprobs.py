"""A server as a teacher: what it gives the tokens that another model sampled."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from etude.backends.endpoint import MAX_IN_FLIGHT, Endpoint
from etude.core.policy import Tokens


def served_logprobs(name: str, turns: Sequence[Tokens]) -> list[list[float]]:
    """For each turn's decisions. The server knows no constraint, so they are over its whole vocabulary."""
    with closing(Endpoint(name)) as endpoint, ThreadPoolExecutor(MAX_IN_FLIGHT) as pool:

        def of_turn(turn: Tokens) -> list[float]:
            if not turn.decisions:
                return []
            found = endpoint.logprobs([*turn.prompt_ids, *turn.reply_ids])[len(turn.prompt_ids) :]
            return [sum(found)] if turn.options else [found[place] for place in turn.decisions]

        return list(pool.map(of_turn, turns))
