"""The processes that train one model together, and what they say to each other."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from etude.engine.device.capacity import current_gpu
from etude.utils.errors import EtudeError, RunError, UsageError, describe

T = TypeVar("T")

# Ranks reach a sum of tensors together. They may wait much longer for each other's share of some work,
# and for an order as long as the first takes to collect a step.
TENSOR_PATIENCE = timedelta(minutes=10)
WORK_PATIENCE = timedelta(hours=6)
ORDER_PATIENCE = timedelta(days=7)


class Ranks:
    """Every rank makes the same calls in the same order. Once `broken`, they are out of step for good."""

    def __init__(self, joined: bool = False) -> None:
        """With `joined`, they are those of PyTorch's default process group."""
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self.joined, self.broken = joined, False
        self._gpus: list[str | None] = []
        if joined:
            self._work = dist.new_group(backend="gloo", timeout=WORK_PATIENCE)
            self._orders = dist.new_group(backend="gloo", timeout=ORDER_PATIENCE)
            self._gpus = self.everyone(current_gpu())

    def require_own_gpus(self) -> None:
        """NCCL refuses two ranks on one GPU, but only once the model has loaded, and obscurely."""
        if (count := len(set(self._gpus) - {None})) not in (0, self.size):
            raise UsageError(
                f"{self.size} learners were started, but they have {count} GPUs between them. Start one for "
                "each GPU, or set hardware.device=cpu."
            )

    def abort_if_broken(self) -> None:
        """Leaving NCCL's group in good order would wait for a rank that is gone."""
        if self.broken and any(self._gpus) and (world := dist.group.WORLD):
            world.abort()

    def scatter(self, orders: Sequence[T] | None) -> T:
        """The first rank gives an order for each."""
        own: list[Any] = [None]
        with self._talking():
            dist.scatter_object_list(own, None if orders is None else list(orders), 0, self._orders)
        return own[0]

    def everyone(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with self._talking():
            dist.all_gather_object(values, value, self._work)
        return values

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        if self.joined:
            with self._talking():
                for pending in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                    # Without a timeout NCCL lets the host go on, and a lost rank would raise nothing here.
                    pending.wait(TENSOR_PATIENCE)

    def pooled(self, work: Callable[[], T]) -> list[T]:
        """What `work` gives on each rank. If it fails on any, it fails on all."""
        return self._unless_failed(work, self.everyone)

    def reported(self, work: Callable[[], T]) -> list[T]:
        """As `pooled`, but only the first rank hears from the others."""

        def to_first(value: object) -> list[object]:
            values: list[object] = [] if self.rank else [None] * self.size
            with self._talking():
                dist.gather_object(value, values or None, 0, self._work)
            return values

        return self._unless_failed(work, to_first)

    def _unless_failed(self, work: Callable[[], T], exchange: Callable[[Any], list[Any]]) -> list[T]:
        if self.size == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            if not self.broken:
                exchange((self._portable(error), None))
            raise
        heard = exchange((None, result))
        if failure := next((error for error, _ in heard if error), None):
            raise failure
        return [value for _, value in heard]

    def _portable(self, error: Exception) -> EtudeError:
        message = str(error) if isinstance(error, EtudeError) else f"Learner {self.rank}: {describe(error)}"
        return UsageError(message) if isinstance(error, UsageError) else RunError(message)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        if self.broken:
            raise RunError("The learners have lost each other.")
        self.broken = True
        try:
            yield
        except RuntimeError as error:
            raise RunError(f"A learner's process was lost: {str(error).splitlines()[0]:.300}") from error
        self.broken = False
