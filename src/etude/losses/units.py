"""Sums and means over the rows of each unit of a batch."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def sums(values: Tensor, unit: Tensor) -> Tensor:
    return values.new_zeros(len(unit.bincount()), *values.shape[1:]).index_add(0, unit, values)


def means(values: Tensor, unit: Tensor) -> Tensor:
    return sums(values, unit) / unit.bincount().view(-1, *[1] * (values.dim() - 1))
