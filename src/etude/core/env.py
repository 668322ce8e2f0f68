"""What an environment is, and what an agent sees of it."""

import math
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Protocol, SupportsFloat

from etude.core.calls import storable
from etude.core.constraint import Schema, Tool, clean_tools, constraint_of
from etude.core.images import clean_images, key_of, plain_message
from etude.core.task import Task
from etude.utils.text import clean_choices, clean_text

MAX_CHARACTERS = 1_000_000
ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Observation:
    """What the agent sees. At most one of `choices`, `regex`, `schema` and `tools` constrains the reply.

    `state` is a key for methods that compare turns taken in the same state. The model never sees it,
    and it defaults to the text and images. Where several agents take turns, `speaker` names the one who sees
    this and acts next. `images` become data URLs. In an episode's first observation, `messages` are those
    that come before `text`, such as a system prompt or worked examples.
    """

    text: str
    choices: Sequence[str] | None = None
    _: KW_ONLY
    state: str | None = None
    regex: str | None = None
    schema: Schema | None = field(default=None, hash=False)
    tools: Sequence[Tool] | None = field(default=None, hash=False)
    images: Sequence[Any] = field(default=(), repr=False)
    speaker: str = ""
    messages: Sequence[Mapping[str, Any]] = field(default=(), hash=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", clean_text(self.text, "an observation's text"))
        object.__setattr__(self, "choices", clean_choices(self.choices))
        object.__setattr__(self, "tools", clean_tools(self.tools))
        object.__setattr__(self, "images", clean_images(self.images))
        object.__setattr__(self, "speaker", clean_text(self.speaker, "a speaker's name"))
        object.__setattr__(self, "messages", tuple(map(_clean_message, self.messages or ())))
        if self.state is not None:
            object.__setattr__(self, "state", clean_text(str(self.state), "a state key"))
        constraint = constraint_of(self.choices, self.regex, self.schema, self.tools)
        texts = [self.text, self.state or "", constraint.source if constraint else "", *(self.choices or ())]
        _check_size("an observation", [*texts, *(message["content"] for message in self.messages)])


@dataclass(frozen=True)
class Step:
    """The result of an action. `reward` is a number or a mapping of named parts.

    `done` is a true ending. `truncated` says that the environment cut the episode at a limit of its own.
    `stats` are named numbers that are summed over the episode and logged, but not paid. `achieved` has, by
    their kind, the tasks that this step completed, whichever one was set. It serves relabelling in hindsight,
    and is not stored.
    """

    observation: Observation
    reward: float | Mapping[str, float] = 0.0
    done: bool = False
    success: bool = False
    _: KW_ONLY
    truncated: bool = False
    stats: Mapping[str, float] = field(default_factory=dict, hash=False)
    achieved: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.observation, Observation):
            raise TypeError(f"a Step holds an etude.Observation, not {type(self.observation).__name__}")
        if isinstance(self.reward, Mapping):
            object.__setattr__(self, "reward", _named(self.reward, "a reward"))
        else:
            object.__setattr__(self, "reward", _finite(self.reward, "a reward"))
        object.__setattr__(self, "stats", _named(self.stats, "a stat"))
        achieved = {kind: clean_text(task, "an achieved task") for kind, task in self.achieved.items()}
        object.__setattr__(self, "achieved", achieved)
        for flag in ("done", "success", "truncated"):
            object.__setattr__(self, flag, bool(getattr(self, flag)))


def state_key(seen: Observation) -> str:
    if seen.state is not None:
        return seen.state
    return " ".join([seen.text, *(f"#{key_of(url):x}" for url in seen.images)])


def reward_parts(step: Step) -> Mapping[str, float]:
    """A plain number is the part named `reward`."""
    return step.reward if isinstance(step.reward, Mapping) else {"reward": step.reward}


def weighted(step: Step, weights: Mapping[str, float]) -> float:
    return math.fsum(weights.get(name, 1.0) * value for name, value in reward_parts(step).items())


def invalid(observation: Observation) -> Step:
    """The answer to an action that the environment could not read."""
    return Step(observation, {}, stats={"invalid": 1})


def cut(text: str, characters: int) -> str:
    """No more than that many of its characters, with a marker if there were more."""
    left = len(text) - characters
    return f"{text[:characters]}\n[cut: {left:,} more characters]" if left > 0 else text


def _clean_message(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or message.get("role") not in ROLES:
        raise TypeError(f"an observation's messages are dicts, each with a role among {', '.join(ROLES)}")
    plain = plain_message(dict(message))
    return storable({**plain, "content": clean_text(plain.get("content") or "", "a message's content")})


def _named(numbers: Mapping[str, float], what: str) -> dict[str, float]:
    _check_size(what, [str(name) for name in numbers])
    return {clean_text(str(name), "a name"): _finite(number, what) for name, number in numbers.items()}


def _finite(number: object, what: str) -> float:
    if not isinstance(number, SupportsFloat) or not math.isfinite(number):
        raise ValueError(f"{what} must be a finite number, not {number!r:.100}")
    return float(number)


def _check_size(what: str, texts: Sequence[str]) -> None:
    if (size := sum(map(len, texts))) > MAX_CHARACTERS:
        raise ValueError(f"{what} has {size:,} characters, over the limit of {MAX_CHARACTERS:,}")


class Env:
    """Subclass this. Each episode gets a new instance, and each method may be plain or async.

    A method `expert()` may return a good next action, or None where it knows of none. A method
    `final_step()` may return the `Step` whose reward and success apply when the episode ends before the
    environment has ended it: at a limit, or because the agent stopped.
    """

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

    async def restart(self) -> None:
        """Begin another attempt at the same task, on a new environment. Only the last attempt is paid."""
