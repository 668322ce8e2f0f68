"""What a critic is asked, and what it is taught. A reward model is a critic too."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, Self

from etude.core.policy import Tokens
from etude.core.token_ids import Ids

if TYPE_CHECKING:
    from torch import Tensor

Kind = Literal["v", "q"]
# For each place that a query is read at, the value of each twin.
Values = list[list[float]]


@dataclass(frozen=True)
class Head:
    """Small networks that turn a model's hidden states into numbers: `twins` of each kind.

    They read the role's own adapter, unless they are `on` another role, which gets no gradient from them,
    or on an `encoder`, which is a separate model and is trained with them. With `layer_norm`, each hidden
    layer is normalised before its ReLU, so that some of its units always stay active.
    """

    kinds: tuple[Kind, ...] = ("v",)
    twins: int = 1
    on: str | None = None
    encoder: str | None = None
    layer_norm: bool = False


@dataclass(frozen=True)
class Query:
    """A critic reads the prompt, and then for each entry of `at` that many tokens of the reply."""

    kind: Kind
    prompt_ids: Ids
    reply_ids: Ids = ()
    at: tuple[int, ...] = (0,)

    @classmethod
    def of_turn(cls, kind: Kind, tokens: Tokens) -> Self:
        """V is read before the reply, since it would otherwise know the action, and Q after it."""
        reply = tokens.reply_ids if kind == "q" else ()
        return cls(kind, tokens.prompt_ids, reply, (len(reply),))

    @classmethod
    def of_decisions(cls, kind: Kind, tokens: Tokens) -> Self:
        """V before each decision, or Q after each. There must be one."""
        at = tuple(place + (kind == "q") for place in tokens.decisions)
        return cls(kind, tokens.prompt_ids, tokens.reply_ids[: at[-1]], at)


@dataclass(frozen=True)
class Target:
    """What a critic should give a query: one number, or a row for each place with one or one for each twin.

    `old` has rows too. `Context.fit` divides `weight` by the whole update's denominator, and sets `unit`.
    """

    query: Query
    values: float | Sequence[Sequence[float]]
    weight: float = 1.0
    unit: int = 0
    old: Sequence[Sequence[float]] | None = None

    @property
    def rows(self) -> Sequence[Sequence[float]]:
        return (
            self.values if isinstance(self.values, Iterable) else [[float(self.values)]] * len(self.query.at)
        )


@dataclass(frozen=True, kw_only=True)
class ValueBatch:
    """A row for each place. `value`, `target` and `old` have a column for each twin, and `weight` has one."""

    value: Tensor
    target: Tensor
    old: Tensor
    weight: Tensor
    is_q: Tensor
    unit: Tensor


class ValueLoss(Protocol):
    @property
    def by_unit(self) -> bool:
        """Whether it must see all the targets of a unit at once."""

    def __call__(self, batch: ValueBatch) -> tuple[Tensor, dict[str, Tensor]]: ...


@dataclass(frozen=True)
class ValueUpdate:
    """One optimiser step for a critic."""

    role: str
    targets: Sequence[Target]
    loss: ValueLoss
    lr_scale: float = 1.0
