"""A language model with its roles, and the runner that executes it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from transformers import PreTrainedModel

from etude.engine.device.budget import is_out_of_memory, within_memory
from etude.engine.device.cache_size import Job
from etude.engine.device.hardware import Hardware
from etude.engine.device.memory_plan import ALONE, Share, plan_memory
from etude.engine.forward.packing import Ids
from etude.engine.forward.padded_runner import PaddedRunner
from etude.engine.forward.runner import ModelRunner, Packs, Positions
from etude.engine.forward.self_check import choose_runner, choose_stock
from etude.engine.forward.stock_runner import StockRunner
from etude.engine.forward.tree_runner import TreeRunner
from etude.engine.model.roles import Roles
from etude.engine.parallel.fsdp import ShardedRunner, Shards
from etude.engine.parallel.ranks import Ranks
from etude.engine.settings import HardwareSettings
from etude.utils.errors import RunError

T = TypeVar("T")


class Backbone:
    """`fallback` is why the self-check refused the fastest runner.

    Each of `releases` gives back GPU memory that only sampling needs, and says whether it held any.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        roles: Roles,
        context_limit: int,
        hardware: Hardware,
        settings: HardwareSettings,
        *,
        job: Job,
        share: Share = ALONE,
        shard_over: Ranks | None = None,
    ) -> None:
        self.roles, self.context_limit = roles, context_limit
        self.state_size: int = model.get_output_embeddings().weight.shape[1]
        self.shards = Shards(roles, hardware, shard_over) if shard_over else None
        frozen = 0 if shard_over or settings.path in ("stock", "plain") else roles.frozen_layers()
        job = "learning" if shard_over else job
        self.memory = plan_memory(model, roles, hardware, settings, job, share, frozen)
        hardware, budget = replace(hardware, cache_bytes=self.memory.cache_bytes), self.memory.pack_tokens
        self.runner: ModelRunner = PaddedRunner(hardware, budget)
        self.fallback: str | None = None
        if settings.path != "plain":
            flex = settings.path == "auto" and hardware.device.type == "cuda" and job in ("both", "learning")
            # A fused module holds on to its weight, which FSDP replaces for each pass.
            choose = partial(choose_runner, model, hardware, budget, frozen, flex, not shard_over)
            if settings.path == "stock":
                choose = partial(choose_stock, model, hardware, budget)
            self.runner, self.fallback = self.shards.gathering(model, choose) if self.shards else choose()
        self.releases: list[Callable[[], bool]] = []
        # On a CPU an update's passes are small, and fresh pages would be slow.
        if isinstance(self.runner, TreeRunner) and hardware.device.type != "cpu":
            self.releases.append(partial(_release, self.runner))
        elif isinstance(self.runner, StockRunner) and hardware.device.type != "cpu":
            self.releases.append(self.runner.release)
        if job == "learning":
            self.make_room()
        if self.shards and shard_over:
            self.runner = ShardedRunner(self.runner, self.shards, shard_over)

    def make_room(self) -> bool:
        """Says whether any memory was given back."""
        held = [release() for release in self.releases]
        return any(held)

    def attempt(self, role: str, work: Callable[[], T]) -> T:
        """Do `work`, which runs the model as `role`. With shards, every rank must call this together.

        Work without gradients may come in the middle of sampling, so it leaves the cache alone if it can.
        """
        if torch.is_grad_enabled() or self.shards:
            self.make_room()
        if not isinstance(self.runner, ShardedRunner):
            return within_memory(self.runner, work, self.make_room)
        try:
            result = work()
            with self.roles.use(role) as model:
                self.runner.finish(model)
        except BaseException as error:
            self.runner.ranks.broken = True  # The others may be waiting in the middle of a pass.
            if is_out_of_memory(error):
                raise RunError(
                    f"Out of memory with passes of {self.runner.pack_tokens} tokens, and sharded learners "
                    "cannot try again. Resume with a lower hardware.pack_tokens or hardware.recompute=true."
                ) from error
            raise
        return result

    def hidden(self, role: str, sequences: Sequence[Ids], positions: Positions) -> Packs:
        """Each pack, with the last hidden states at its sequences' `positions`."""
        with self.roles.use(role) as model:
            yield from self.runner.hidden(model, sequences, positions)


def _release(runner: TreeRunner) -> bool:
    runner.forward.forget()  # The weights that it cast for sampling.
    return runner.cache.store.release()
