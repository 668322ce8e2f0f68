"""A loaded model with its roles and the path that runs it."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from etude.core.policy import ACTOR, Tokens
from etude.core.update import Role
from etude.engine.distribution import score
from etude.engine.hardware import choose_hardware
from etude.engine.loading import context_limit, load_model
from etude.engine.path import Path
from etude.engine.plain_path import PlainPath
from etude.engine.probe import choose_path
from etude.engine.roles import build_roles
from etude.engine.settings import HardwareSettings, ModelSettings
from etude.engine.tree import Ids


class Engine:
    """`versions` counts each role's updates. `fallback` is why the probe chose the plain path."""

    def __init__(
        self,
        model: ModelSettings,
        hardware: HardwareSettings,
        roles: Sequence[Role] = (Role(ACTOR),),
        seed: int = 0,
    ) -> None:
        self.hardware = choose_hardware(hardware)
        # Trained weights stay fp32 whatever the precision of the arithmetic.
        base, self.chat = load_model(model, torch.float32 if model.train == "full" else self.hardware.dtype)
        self.context_limit = context_limit(base, model)
        self.roles = build_roles(base.to(self.hardware.device), model, roles, seed)
        self.versions: Counter[str] = Counter()
        self.path: Path = PlainPath(self.hardware, hardware.pack_tokens)
        self.fallback: str | None = None
        if hardware.path == "auto":
            with self.roles.use(ACTOR) as actor:
                frozen = self.roles.frozen_layers()
                self.path, self.fallback = choose_path(actor, self.hardware, hardware.pack_tokens, frozen)

    def packs(self, turns: Sequence[Tokens]) -> list[list[int]]:
        return self.path.packs([_inputs(turn) for turn in turns])

    def score(self, model: Any, turns: Sequence[Tokens], with_entropy: bool = False) -> tuple[Tensor, Tensor]:
        """For one pack, the log-probability and entropy at each decision of each turn, in order."""
        positions = [[len(turn.prompt_ids) - 1 + i for i in turn.decisions] for turn in turns]
        states = self.path.states(model, [_inputs(turn) for turn in turns], positions)
        decisions = [(turn, i) for turn in turns for i in turn.decisions]
        return score(
            partial(self.path.logits, model),
            states,
            [turn.allowed[i] if turn.allowed else None for turn, i in decisions],
            [turn.temperature for turn, _ in decisions],
            [turn.reply_ids[i] for turn, i in decisions],
            with_entropy,
        )

    @torch.no_grad()
    def logprobs(self, role: str, turns: Sequence[Tokens]) -> list[list[float]]:
        """What `role` now gives each turn's decisions, under the turn's own constraint and temperature."""
        results: list[list[float]] = [[] for _ in turns]
        decided = [index for index, turn in enumerate(turns) if turn.decisions]
        with self.roles.use(role) as model:
            for pack in self.packs([turns[index] for index in decided]):
                members = [decided[i] for i in pack]
                values = iter(self.score(model, [turns[index] for index in members])[0].tolist())
                for index in members:
                    results[index] = [next(values) for _ in turns[index].decisions]
        return results


def _inputs(turn: Tokens) -> Ids:
    """What the model must read: everything before the last decision."""
    return turn.prompt_ids + turn.reply_ids[: turn.decisions[-1]]
