"""What an environment is, and what an agent sees of it."""

import math
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Protocol, SupportsFloat

from etude.core.task import Task
from etude.core.text import clean_choices, clean_text


@dataclass(frozen=True)
class Observation:
    """What the agent sees. Without `choices` the reply is free text.

    `state` is a key for methods that compare turns taken in the same state. The model never sees it,
    and it defaults to the text.
    """

    text: str
    choices: Sequence[str] | None = None
    _: KW_ONLY
    state: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", clean_text(self.text, "an observation's text"))
        object.__setattr__(self, "choices", clean_choices(self.choices))
        if self.state is not None:
            object.__setattr__(self, "state", clean_text(str(self.state), "a state key"))


@dataclass(frozen=True)
class Step:
    """The result of an action. `reward` is a number or a mapping of named parts.

    `done` is a true ending. `truncated` says that the environment cut the episode at a limit of its own.
    """

    observation: Observation
    reward: float | Mapping[str, float] = 0.0
    done: bool = False
    success: bool = False
    _: KW_ONLY
    truncated: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.observation, Observation):
            raise TypeError(f"a Step holds an etude.Observation, not {type(self.observation).__name__}")
        if isinstance(self.reward, Mapping):
            object.__setattr__(self, "reward", {str(k): _finite(v) for k, v in self.reward.items()})
        else:
            object.__setattr__(self, "reward", _finite(self.reward))
        for flag in ("done", "success", "truncated"):
            object.__setattr__(self, flag, bool(getattr(self, flag)))


def reward_parts(step: Step) -> Mapping[str, float]:
    """A plain number is the part named `reward`."""
    return step.reward if isinstance(step.reward, Mapping) else {"reward": step.reward}


def _finite(reward: object) -> float:
    if not isinstance(reward, SupportsFloat) or not math.isfinite(reward):
        raise ValueError(f"a reward must be a finite number, not {reward!r}")
    return float(reward)


class Env:
    """Subclass this. Each episode gets a new instance, and each method may be plain or async."""

    def reset(self, task: Task) -> Observation | Awaitable[Observation]:
        raise NotImplementedError(f"{type(self).__name__} needs a reset(task) method")

    def step(self, action: str) -> Step | Awaitable[Step]:
        raise NotImplementedError(f"{type(self).__name__} needs a step(action) method")

    def close(self) -> Awaitable[None] | None:
        """Release what the episode held. Called once, however the episode ended."""
        return None


class EnvHandle(Protocol):
    """An agent's view of an environment that has been reset, wherever it runs."""

    @property
    def task(self) -> Task: ...

    @property
    def observation(self) -> Observation:
        """The latest observation."""

    @property
    def done(self) -> bool:
        """True once the episode has ended for any reason, the turn limit included."""

    async def step(self, action: str) -> Step: ...
