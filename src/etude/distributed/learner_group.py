"""The learners as the loop sees them: one, however many processes they are.

The first rank sends each a function to call on its `LearnerRank`. Alone, it just calls it.
"""

import zlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import numpy as np
from torch import Tensor

from etude.core.policy import Tokens
from etude.core.update import Role, TopK, Update, active, unit_keys
from etude.core.value import Query, Values, ValueUpdate
from etude.distributed.rollout_worker import RolloutWorker
from etude.engine.engine import Engine
from etude.engine.logprobs.scorer import inputs_of
from etude.engine.model.checkpoint_io import load_features, load_state, save_features, save_state
from etude.engine.parallel.load_balance import balanced
from etude.engine.parallel.ranks import Ranks
from etude.engine.settings import OptimSettings
from etude.engine.training.learner import Learner, UpdateReport
from etude.utils.errors import RunError
from etude.utils.interrupts import finishing_first
from etude.utils.loading import pickle_files_by_value

S = TypeVar("S")
T = TypeVar("T")


class LearnerRank:
    """One rank's part. What it opens goes on its `stack`."""

    engine: Engine
    learner: Learner
    worker: RolloutWorker

    def __init__(self, ranks: Ranks, stack: ExitStack) -> None:
        self.ranks, self.stack = ranks, stack

    def load(self, folder: Path, versions: dict[str, int]) -> None:
        engine = self.engine
        load_state(self._shared(folder), engine.weights, self.learner.optimizers, engine.shard_spec)
        load_features(folder, engine.critics.cache, engine.hardware.device)
        engine.versions.clear()
        engine.versions.update(versions)

    def save(self, folder: Path) -> None:
        save_state(self._shared(folder), self.engine.weights, self.learner.optimizers, self.engine.shard_spec)

    def whole(self, role: str) -> dict[str, Tensor]:
        """A copy for the first rank. A whole model is in the precision that samplers hold it in."""
        engine = self.engine
        dtype = None if engine.adapters else engine.hardware.dtype
        return {name: w.to("cpu", dtype, copy=True) for name, w in engine.whole(role) if not self.ranks.rank}

    def _shared(self, folder: Path) -> Path:
        if not folder.is_dir():
            raise RunError(f"Learner {self.ranks.rank} cannot see {folder}. Put the run on a shared disk.")
        return folder


@dataclass(frozen=True)
class Shutdown:
    """The last order of a run: its result, or why it has none."""

    outcome: Any


def follow(ranks: Ranks) -> Any:
    """Carry out the first rank's orders, and return its outcome."""
    with ExitStack() as stack:
        rank = LearnerRank(ranks, stack)
        order: Any
        while not isinstance(order := ranks.scatter(None), Shutdown):
            try:
                ranks.reported(lambda: _carry_out(rank, *cloudpickle.loads(order)))
            except Exception:
                if ranks.broken:  # Otherwise the first rank has been told.
                    raise
        return order.outcome


def dismiss(ranks: Ranks, outcome: object) -> None:
    with suppress(RunError):
        ranks.scatter([Shutdown(outcome)] * ranks.size)


def _carry_out(rank: LearnerRank, work: Callable[[LearnerRank, Any], T], share: object) -> tuple[T, int]:
    return work(rank, share), rank.engine.runner.computed


class LearnerGroup:
    """`first` is this process's rank. `computed` counts the tokens of all."""

    def __init__(self, ranks: Ranks, stack: ExitStack) -> None:
        self.first, self.size = LearnerRank(ranks, stack), ranks.size
        self._ranks, self._computed_by_others = ranks, 0

    @property
    def engine(self) -> Engine:
        return self.first.engine

    @property
    def computed(self) -> int:
        return self.engine.runner.computed + self._computed_by_others

    def each(
        self,
        work: Callable[[LearnerRank, S], T],
        shares: Sequence[S],
        own: Callable[[LearnerRank, S], T] | None = None,
    ) -> list[T]:
        """Each rank does `work` with its share. The first does `own` instead, which need not pickle."""
        if self.size == 1:
            return [(own or work)(self.first, shares[0])]
        pickle_files_by_value()
        orders = [b"", *(cloudpickle.dumps((work, share)) for share in shares[1:])]
        with finishing_first():
            try:
                self._ranks.scatter(orders)
                heard = self._ranks.reported(lambda: _carry_out(self.first, own or work, shares[0]))
            except KeyboardInterrupt:
                self._ranks.broken = True
                raise
        self._computed_by_others = sum(computed for _, computed in heard[1:])
        return [result for result, _ in heard]

    def all(self, work: Callable[[LearnerRank], T]) -> list[T]:
        return self.each(lambda rank, _: work(rank), [None] * self.size)

    def enter(self, roles: Sequence[Role], learning_rate: float, optim: OptimSettings) -> None:
        """Begin with new optimisers."""

        def renew(rank: LearnerRank) -> None:
            rank.learner = Learner(rank.engine, roles, learning_rate, optim)

        self.all(renew)

    def advance(self, progress: float) -> None:
        """Tell the schedule how much of the stage is done."""
        self.all(lambda rank: setattr(rank.learner, "progress", progress))

    def update(self, update: Update | ValueUpdate) -> UpdateReport:
        if isinstance(update, ValueUpdate):
            return self.each(lambda rank, share: rank.learner.fit(share), self.divided_targets(update))[0]
        return self.each(lambda rank, share: rank.learner.update(share), self.divided(update))[0]

    def divided(self, update: Update) -> list[Update]:
        if self.size == 1:
            return [update]
        examples = active(update.examples, update.loss)
        sequences = [inputs_of(example.tokens) for example in examples]
        shares = balanced(sequences, unit_keys(examples, update.loss.unit), self.size)
        return [replace(update, examples=[examples[n] for n in share]) for share in shares]

    def divided_targets(self, update: ValueUpdate) -> list[ValueUpdate]:
        if self.size == 1:
            return [update]
        targets = update.targets
        units = [target.unit if update.loss.by_unit else n for n, target in enumerate(targets)]
        shares = self._shares_of(update.role, [target.query for target in targets], units)
        return [replace(update, targets=[targets[n] for n in share]) for share in shares]

    def logprobs(self, role: str, turns: Sequence[Tokens]) -> list[list[float]]:
        return self._over_turns(lambda rank, own: rank.engine.logprobs(role, own), turns)

    def top_k(self, role: str, turns: Sequence[Tokens], k: int) -> list[TopK]:
        return self._over_turns(lambda rank, own: rank.engine.top_k(role, own, k), turns)

    def hidden_states(self, role: str, turns: Sequence[Tokens]) -> list[np.ndarray]:
        return self._over_turns(lambda rank, own: rank.engine.hidden_states(role, own), turns)

    def values(self, role: str, queries: Sequence[Query]) -> list[Values]:
        shares = self._shares_of(role, queries, range(len(queries)))
        return self._mapped(lambda rank, own: rank.engine.values(role, own), queries, shares)

    def copy(self, source: str, target: str, share: float = 1.0) -> None:
        self.all(lambda rank: rank.engine.copy(source, target, share))

    def restart(self, role: str, source: str) -> None:
        self.copy(source, role)
        self.all(lambda rank: rank.learner.optimizers[role].state.clear())

    def whole(self, role: str) -> dict[str, Tensor]:
        return self.all(lambda rank: rank.whole(role))[0] if self._is_sharded else self.first.whole(role)

    def save(self, folder: Path) -> None:
        """Without shards the first rank has everything, and can save when the others are gone."""
        place = folder.absolute()
        self.all(lambda rank: rank.save(place)) if self._is_sharded else self.first.save(place)
        save_features(folder, self.engine.critics.cache)

    def load(self, folder: Path, versions: dict[str, int]) -> None:
        place = folder.absolute()
        self.all(lambda rank: rank.load(place, versions))

    @property
    def _is_sharded(self) -> bool:
        return any(self.engine.shard_spec.names.values())

    def _shares_of(self, role: str, queries: Sequence[Query], units: Sequence[Hashable]) -> list[list[int]]:
        if self.size == 1 or not self.engine.critics.caches(role):
            return balanced([query.prompt_ids + query.reply_ids for query in queries], units, self.size)
        # A query goes to the same rank each time, which has kept its states.
        ranks: dict[Hashable, int] = {}
        shares: list[list[int]] = [[] for _ in range(self.size)]
        for n, (query, unit) in enumerate(zip(queries, units, strict=True)):
            shares[ranks.setdefault(unit, zlib.crc32(np.asarray(query.prompt_ids).data) % self.size)].append(
                n
            )
        return shares

    def _over_turns(
        self, work: Callable[[LearnerRank, list[Tokens]], list[T]], turns: Sequence[Tokens]
    ) -> list[T]:
        shares = balanced([t.prompt_ids + t.reply_ids for t in turns], range(len(turns)), self.size)
        return self._mapped(work, turns, shares)

    def _mapped(
        self, work: Callable[[LearnerRank, list[S]], list[T]], items: Sequence[S], shares: list[list[int]]
    ) -> list[T]:
        return in_order(shares, self.each(work, [[items[n] for n in share] for share in shares]))


def in_order(shares: Sequence[Sequence[int]], results: Sequence[Sequence[T]]) -> list[T]:
    found = {
        n: r for share, own in zip(shares, results, strict=True) for n, r in zip(share, own, strict=True)
    }
    return [found[n] for n in range(len(found))]
