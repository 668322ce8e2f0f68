"""Where a critic sits, what it sees, and how it is fitted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from etude.collect.request import hinted
from etude.core.episode import Episode, Turn, learnable
from etude.core.fields import ModelName
from etude.core.policy import FROZEN, Tokens
from etude.core.settings import Settings
from etude.core.task import Fields
from etude.core.update import Role
from etude.core.value import Head, Kind, Query, Target, ValueLoss
from etude.methods.context import Context
from etude.methods.fields import Count
from etude.utils.errors import RunError
from etude.utils.text import fill, unfilled

# A head's step reads cached features, and any other runs a model both ways.
HEAD_STEPS, BODY_STEPS = 32, 2

CriticKind = Annotated[
    Literal["head", "adapter"],
    Field(description="Value heads on the frozen model, or on an adapter of their own"),
]
CriticRate = Annotated[
    PositiveFloat | None,
    Field(description="The heads' learning rate. By default it follows the model's size"),
]
CriticSteps = Annotated[
    Count | None, Field(description="Updates of each critic in a step: 32 for a head, else 2")
]
CriticBatch = Annotated[Count, Field(description="Turns, episodes or pairs in each update of a critic")]


@dataclass(frozen=True)
class Critic:
    """A role with value heads, and the number and size of its updates in a step."""

    name: str
    head: Head
    learning_rate: float | None
    steps: int
    batch: int
    lr_scale: float = 1.0

    def roles(self) -> list[Role]:
        role = Role(self.name, learning_rate=self.learning_rate, head=self.head)
        return [role, Role(FROZEN, trained=False)] if self.head.on == FROZEN else [role]

    def train(self, ctx: Context, units: Sequence[Sequence[Target]], loss: ValueLoss) -> None:
        if not units:
            return
        rng = ctx.rng("critic", self.name)
        batches = [rng.sample(units, min(self.batch, len(units))) for _ in range(self.steps)]
        self.prefetch(ctx, [target.query for batch in batches for unit in batch for target in unit])
        for batch in batches:
            ctx.fit(self.name, batch, loss, lr_scale=self.lr_scale)

    def prefetch(self, ctx: Context, queries: Sequence[Query]) -> None:
        """One pass over a whole tree fills the feature cache more cheaply than one for each update."""
        if self.head.on:
            ctx.values(self.name, queries)


class CriticSettings(Settings):
    critic: CriticKind = "head"
    encoder: ModelName | None = Field(None, description="A separate text encoder as the critic's body")
    critic_rate: CriticRate = None
    critic_steps: CriticSteps = None
    critic_batch: CriticBatch = 128
    critic_norm: bool = Field(
        False, description="Layer normalisation in the heads, whose units then cannot all die"
    )

    def critic_named(self, name: str, kinds: tuple[Kind, ...] = ("v",), twins: int = 1) -> Critic:
        frozen = self.critic == "head" and not self.encoder
        head = Head(kinds, twins, FROZEN if frozen else None, self.encoder, self.critic_norm)
        steps = self.critic_steps or (HEAD_STEPS if frozen else BODY_STEPS)
        return Critic(name, head, self.critic_rate, steps, self.critic_batch)


def critic_tokens(ctx: Context, privileged: str, episode: Episode, turn: Turn) -> Tokens:
    """The turn as a critic reads it, with the privileged information ahead of the prompt."""
    if not privileged:
        return ctx.tokens(turn)
    return replace(ctx.tokens(turn), prompt_ids=ctx.prompt(_told(privileged, episode, turn)))


def state_query(ctx: Context, privileged: str, episode: Episode, turn: Turn) -> Query:
    """For a turn that may have no reply."""
    return Query("v", ctx.prompt(_told(privileged, episode, turn)))


def final_states(
    ctx: Context, privileged: str, episodes: Sequence[Episode], bootstrap: bool
) -> list[Query | None]:
    """The state that each episode was cut off in, or its last one if that is not known.

    None at a true end.
    """
    if not bootstrap:
        return [None] * len(episodes)
    following = iter(ctx.next_prompts([episode for episode in episodes if episode.cut_off]))
    return [
        state_query(ctx, privileged, e, next(following) or e.turns[-1]) if e.cut_off else None
        for e in episodes
    ]


def chances(ctx: Context, role: str, queries: Sequence[Query]) -> list[float]:
    """For a critic that was fitted by cross-entropy."""
    return [(1 + math.tanh(logit / 2)) / 2 for logit in ctx.scores(role, queries)]


def keep_latest(ctx: Context, episodes: Sequence[Episode], turns: int) -> None:
    """Add to the buffer, and drop the oldest episodes past that many turns."""
    ctx.buffer += learnable(episodes)
    excess = sum(len(episode.turns) for episode in ctx.buffer) - turns
    while excess > 0 and len(ctx.buffer) > 1:
        excess -= len(ctx.buffer.pop(0).turns)


def _told(template: str, episode: Episode, turn: Turn) -> Turn:
    fields = Fields({"state": turn.state, **episode.task.data})
    if missing := unfilled(template, fields):
        raise RunError(f"method.privileged names {{{missing[0]}}}, but there are only {', '.join(fields)}.")
    return replace(turn, messages=hinted(turn.messages, fill(template, fields)))
