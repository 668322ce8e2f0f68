"""One problem for an agent."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Split = Literal["train", "test"]


@dataclass(frozen=True)
class Task:
    """An environment must build the same starting state whenever it is given the same task."""

    id: str
    seed: int = 0
    data: Mapping[str, Any] = field(default_factory=dict, hash=False)
    split: Split = "train"
