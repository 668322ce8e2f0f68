"""What a method hands to the learner."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from etude.core.policy import ACTOR, FROZEN, Tokens
from etude.core.value import Head
from etude.utils.errors import RunError, UsageError

if TYPE_CHECKING:
    from torch import Tensor

Unit = Literal["token", "turn", "episode", "pair"]
# Pads a row of log-probabilities. Its probability is exactly 0, and unlike -inf it makes no NaN.
NO_LOGPROB = -1e4


@dataclass(frozen=True)
class Role:
    """Something with weights. Each role starts as the starting model, and an untrained one stays so.

    A role with a `head` gives numbers in place of text, and its `learning_rate` is the head's. One with a
    `speaker` holds that speaker's own adapter. One that `samples` plays episodes, as the actor does.

    One with a `model` is that other model, such as a teacher. It is not trained, only scores turns, and must
    have the actor's tokenizer. It may be a run or an adapter, which Etude moves to `adapter`: on the actor's
    base model, that then shares its weights. It may also be an endpoint, which gives only `logprobs`.
    """

    name: str
    trained: bool = True
    learning_rate: float | None = None
    max_grad_norm: float = 1.0
    head: Head | None = None
    speaker: str | None = None
    samples: bool = False
    model: str | None = None
    adapter: str | None = None

    def __post_init__(self) -> None:
        if (self.model or self.adapter) and (
            self.trained or self.head or self.speaker or self.samples or self.name == ACTOR
        ):
            raise UsageError(
                f"The role {self.name!r} names a model of its own, which can only score turns. It needs "
                "trained=False, and cannot be the actor, sample, or have a head or a speaker."
            )

    @property
    def is_served(self) -> bool:
        """Whether its model is an endpoint."""
        return "://" in (self.model or "")

    @property
    def has_body(self) -> bool:
        """Whether it runs the actor's language model, with weights of its own."""
        return not self.model and not (self.head and (self.head.on or self.head.encoder))


class TopK(NamedTuple):
    """The likeliest tokens at each decision of a turn, in falling order, with their log-probabilities.

    A row is short where fewer tokens are allowed. Where choices are scored whole, ids number the options.
    """

    ids: Sequence[Sequence[int]]
    logprobs: Sequence[Sequence[float]]


@dataclass(frozen=True)
class Example:
    """A turn, ready for a loss.

    `advantage` is a number, or one for each decision: the loss's coefficient on that log-probability.
    `weight` multiplies the loss of each token. `Context.batches` divides it by the whole update's
    denominator, so that the loss is a plain sum however the examples are packed, and numbers each example's
    `unit`.

    `entropy_weights` scales the bonus at each decision. `barrier` weighs a log-barrier, which keeps every
    allowed token likely. `top_k` is a teacher's, from `Context.top_k`.
    """

    tokens: Tokens
    advantage: float | Sequence[float] = 0.0
    _: KW_ONLY
    weight: float = 1.0
    entropy_bonus: float = 0.0
    entropy_weights: Sequence[float] | None = None
    first_token_penalty: float = 0.0
    barrier: float = 0.0
    unit: int = 0
    old_logprobs: Sequence[float] | None = None
    reference_logprobs: Sequence[float] | None = None
    top_k: TopK | None = None

    @property
    def advantages(self) -> Sequence[float]:
        """One for each decision."""
        count = len(self.tokens.decisions)
        if not isinstance(self.advantage, Iterable):
            return [float(self.advantage)] * count
        if len(self.advantage) != count:
            raise RunError(f"An example has {len(self.advantage)} advantages for {count} decisions.")
        return [float(value) for value in self.advantage]


@dataclass(frozen=True, kw_only=True)
class TokenBatch:
    """Whole units of a loss as flat fp32 tensors with one entry for each decision. There is no padding.

    `unit` numbers the units from 0. `entropy` is zero unless some example has a bonus, and
    `reference_logprob` is None unless every example has one. `sampled_logprob` is the sampler's, and is None
    where those serve as `old_logprob`. `uniform_logprob` is the mean log-probability of the tokens that a
    list of choices allows, and zero in free text. `complement_logprob` is log(1 - p), exact however near p is
    to 1, if some example has a `first_token_penalty`. `token_id` is the token that was chosen.

    If every example has a `top_k`, three tensors have a column for each of its tokens: `top_k_ids`, the
    teacher's `teacher_logprob`, and the trained role's `top_k_logprob`, which has a gradient. Short rows
    are padded with the id -1, to which both give a probability of 0.
    """

    logprob: Tensor
    entropy: Tensor
    old_logprob: Tensor
    reference_logprob: Tensor | None
    advantage: Tensor
    entropy_bonus: Tensor
    first_token_penalty: Tensor
    weight: Tensor
    unit: Tensor
    sampled_logprob: Tensor | None = None
    uniform_logprob: Tensor | float = 0.0
    barrier: Tensor | float = 0.0
    complement_logprob: Tensor | float = 0.0
    token_id: Tensor | None = None
    top_k_ids: Tensor | None = None
    teacher_logprob: Tensor | None = None
    top_k_logprob: Tensor | None = None


class Loss:
    """A pure function of a batch, which must be a sum over its units. It is pickled for other learners."""

    #: The least that the loss must see at once. `episode` and `pair` both mean a unit of `Context.batches`.
    unit: Unit = "token"
    #: It fits given targets, and so is held to neither `optim.max_kl` nor `optim.min_minibatch`.
    imitates: bool = False
    #: It reads `reference_logprob`.
    uses_reference: bool = False
    #: The narrower side of its clip, which says how exact `old_logprob` must be.
    clip_range: float | None = None

    def acts_on(self, example: Example) -> bool:
        """False when every term on this example is zero, so that it need not be computed."""
        return True

    def __call__(self, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted sum over the batch, and named tensors whose means become metrics."""
        raise NotImplementedError


@dataclass(frozen=True)
class Batch:
    """The examples of one update, with their weights, and its loss."""

    examples: Sequence[Example]
    loss: Loss


@dataclass(frozen=True)
class Update:
    """One optimiser step for one role, at `lr_scale` times its learning rate.

    With `layers`, only that many of the top layers that it trains are changed.
    """

    role: str
    examples: Sequence[Example]
    loss: Loss
    lr_scale: float = 1.0
    layers: int | None = None

    def by_learner(self) -> list[Update]:
        """To a method, the actor is whoever spoke."""
        roles = sorted({example.tokens.learner for example in self.examples} - {FROZEN})
        if self.role != ACTOR or not roles:
            return [self]
        return [
            replace(self, role=r, examples=[e for e in self.examples if e.tokens.learner == r]) for r in roles
        ]


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """Schulman's k3, `r - 1 - log r`, where `r` is another policy's probability over the sampling one's."""
    return log_ratio.expm1() - log_ratio


def unit_keys(examples: Sequence[Example], unit: Unit) -> list[int]:
    """Examples with equal keys must reach the loss together."""
    if unit in ("episode", "pair"):
        return [example.unit for example in examples]
    return list(range(len(examples)))


def active(examples: Sequence[Example], loss: Loss) -> list[Example]:
    """The examples that need computing: those in a unit on which the loss acts."""
    examples = [example for example in examples if example.tokens.decisions]
    keys = unit_keys(examples, loss.unit)
    live = {key for key, example in zip(keys, examples, strict=True) if loss.acts_on(example)}
    return [example for key, example in zip(keys, examples, strict=True) if key in live]
