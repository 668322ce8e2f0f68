"""The loaded models of a run, and what can be asked of each role."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from etude.core.episode import Turn
from etude.core.policy import ACTOR, Tokens
from etude.core.update import Role, TopK
from etude.core.value import Query, Values
from etude.engine.backbone import Backbone
from etude.engine.critics.critics import HEAD_PREFIX, Critics
from etude.engine.critics.value_heads import CALIBRATION
from etude.engine.device.cache_size import Job
from etude.engine.device.hardware import choose_hardware
from etude.engine.device.memory_plan import ALONE, Share
from etude.engine.forward.packing import Ids
from etude.engine.forward.tree_runner import TreeRunner
from etude.engine.logprobs.scorer import Scorer, inputs_of
from etude.engine.model.checkpoint_io import ShardSpec
from etude.engine.model.loading import context_limit, load_model
from etude.engine.model.lora_targets import describe_adapted
from etude.engine.model.multi_lora import MultiLora
from etude.engine.model.roles import Adapters, build_roles
from etude.engine.parallel.ranks import Ranks
from etude.engine.settings import HardwareSettings, ModelSettings
from etude.engine.teacher import load_teacher
from etude.engine.text.tokenize_turn import tokens_of
from etude.utils.errors import RunError, UsageError

T = TypeVar("T")


class Engine:
    """`weights` has all that each trained role saves, and `versions` counts its updates.

    `roles`, `runner`, `shards`, `memory` and `fallback` are those of the actor's backbone. `adapters` is
    `roles` again, unless whole models are trained. `shard_spec` says which weights are only this rank's rows.
    """

    def __init__(
        self,
        model: ModelSettings,
        hardware: HardwareSettings,
        roles: Sequence[Role] = (Role(ACTOR),),
        seed: int = 0,
        ranks: Ranks | None = None,
        job: Job = "both",
        share: Share = ALONE,
    ) -> None:
        self.hardware, self.ranks = choose_hardware(hardware), ranks or Ranks()
        self.scoring = model.choices
        self.versions: Counter[str] = Counter()
        # Teachers come first, so that the actor's token budget counts the memory that they take.
        teachers = [role for role in roles if role.model and not role.is_served]
        self.backbones = {r.name: load_teacher(r, model, self.hardware, hardware) for r in teachers}
        bodies = [role for role in roles if role.has_body]
        own = self._load(model, hardware, bodies, seed, job, share)
        self.memory = own.memory
        if not hardware.cache_gb:
            self.hardware = replace(self.hardware, cache_bytes=own.memory.cache_bytes)
        for teacher in self.backbones.values():
            teacher.releases.append(own.make_room)
        self.bodies = [role.name for role in bodies]
        self.backbones |= dict.fromkeys(self.bodies, own)
        self.roles, self.runner, self.shards, self.fallback = own.roles, own.runner, own.shards, own.fallback
        self.adapters = self.roles if isinstance(self.roles, Adapters) else None
        self.multi_lora = self._batch_adapters() if any(role.speaker for role in roles) else None
        self.shard_spec = ShardSpec(
            self.ranks.rank, self.ranks.size, self.shards.weights if self.shards else {}
        )
        self.critics = Critics(roles, self.backbones, self.versions, self.chat, self.hardware, seed)
        self.weights = {
            role.name: self.roles.trained.get(role.name, {}) | self.critics.weights.get(role.name, {})
            for role in roles
            if role.trained
        }

    def _load(
        self,
        model: ModelSettings,
        hardware: HardwareSettings,
        roles: Sequence[Role],
        seed: int,
        job: Job,
        share: Share,
    ) -> Backbone:
        # Trained weights stay fp32 whatever the precision of the arithmetic.
        dtype = torch.float32 if model.train == "full" and job != "sampling" else self.hardware.dtype
        shard_over = self.ranks if hardware.shard and self.ranks.joined else None
        shards = shard_over.size if shard_over else None
        base, self.chat = load_model(model, dtype, self.hardware.device, shards)
        self.context_limit, self.width = context_limit(base, model), base.get_input_embeddings().embedding_dim
        built = build_roles(base, model, roles, seed, to_shard=bool(shard_over))
        return Backbone(
            base,
            built,
            self.context_limit,
            self.hardware,
            hardware,
            job=job,
            share=share,
            shard_over=shard_over,
        )

    def _batch_adapters(self) -> MultiLora | None:
        """Lets all of the `bodies` sample in one batch, where that can be done."""
        if not (self.adapters and MultiLora.suits(self.adapters) and isinstance(self.runner, TreeRunner)):
            return None
        self.runner.cache.multi_lora = MultiLora(self.adapters, self.bodies)
        return self.runner.cache.multi_lora

    def describe_trained(self) -> str:
        """Which of the model's modules the roles train."""
        weights = [weight for own in self.roles.trained.values() for weight in own.values()]
        if not weights:
            return "none of the model's own modules"
        if not self.adapters:
            return "all weights" + (" but the vision encoder's" if self.chat.images else "")
        return f"adapters on {describe_adapted(self.roles.models()[0], weights)}"

    def whole(self, role: str) -> Iterator[tuple[str, Tensor]]:
        """The role's trained weights, each with all its rows. With shards, every rank must take part."""
        sharded = self.shards.weights.get(role, {}) if self.shards else {}
        for name, weight in self.weights.get(role, {}).items():
            yield (
                name,
                cast(DTensor, sharded[name].detach()).full_tensor() if name in sharded else weight.detach(),
            )

    @torch.no_grad()
    def copy(self, source: str, target: str, share: float = 1.0) -> None:
        """Move the target's weights `share` of the way to the source's. A head's calibration goes whole."""
        for name, weight in self.weights[target].items():
            theirs = self.weights[source][name]
            if share == 1 or name.removeprefix(HEAD_PREFIX) in CALIBRATION:
                weight.copy_(theirs)
            else:
                weight.lerp_(theirs, share)
        self.versions[target] += 1

    def tokens(self, turn: Turn) -> Tokens:
        return tokens_of(turn, self.chat, self.scoring)

    def prompt(self, turn: Turn) -> Ids:
        return self.chat.prompt(turn.messages, turn.constraint.tools if turn.constraint else ())

    def values(self, role: str, queries: Sequence[Query]) -> list[Values]:
        return self.critics.values(role, queries)

    def logprobs(self, role: str, turns: Sequence[Tokens]) -> list[list[float]]:
        """What `role` now gives each turn's decisions, under the turn's own constraint and temperature."""
        return self._by_turn(
            role, turns, lambda scorer, own: [(pack, rows[0].tolist()) for pack, rows in scorer.scores(own)]
        )

    def top_k(self, role: str, turns: Sequence[Tokens], k: int) -> list[TopK]:
        """The `k` likeliest tokens of that same distribution."""
        if k < 1:
            raise UsageError(f"top_k needs a k of at least 1, not {k}.")
        found = self._by_turn(role, turns, lambda scorer, own: scorer.top_k(own, k))
        return [TopK([ids for ids, _ in rows], [logprobs for _, logprobs in rows]) for rows in found]

    def hidden_states(self, role: str, turns: Sequence[Tokens]) -> list[np.ndarray]:
        """For each turn, a row for each decision: the last hidden state from which it was made."""
        found = self._by_turn(role, turns, Scorer.hidden_states)
        return [np.array(rows, np.float32).reshape(-1, self.backbones[role].state_size) for rows in found]

    @torch.no_grad()
    def _by_turn(
        self,
        role: str,
        turns: Sequence[Tokens],
        read: Callable[[Scorer, Sequence[Tokens]], Iterable[tuple[list[int], Iterable[T]]]],
    ) -> list[list[T]]:
        """`read` gives packs, each with something for every decision of its turns."""
        backbone = self.backbones[role]
        decided = [index for index, turn in enumerate(turns) if turn.decisions]
        longest = max((len(inputs_of(turns[index])) for index in decided), default=0)
        if role not in self.bodies and longest > backbone.context_limit:
            raise RunError(
                f"A turn has {longest:,} tokens, and the model of the role {role!r} takes "
                f"{backbone.context_limit:,}. Set model.max_context to that."
            )

        def packs() -> list[tuple[list[int], Iterable[T]]]:
            with backbone.roles.use(role) as model:
                return list(read(Scorer(backbone.runner, model), [turns[index] for index in decided]))

        results: list[list[T]] = [[] for _ in turns]
        for members, found in backbone.attempt(role, packs):
            rows = iter(found)
            for index in (decided[n] for n in members):
                results[index] = list(islice(rows, len(turns[index].decisions)))
        return results
