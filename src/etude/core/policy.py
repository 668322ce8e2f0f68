"""Policies as agents call them, and samplers as the collector drives them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from etude.core.calls import ToolCall
from etude.core.constraint import Constraint, Schema, Tool, ToolChoice
from etude.core.env import Step
from etude.core.token_ids import Ids, Logprobs, TokenIds
from etude.utils.errors import EtudeError

Message = Mapping[str, Any]
Stop = Literal["end", "stop", "length", "context"]
# Token ids in order, or where there are many, a bit for each id with the lowest first.
TokenSet = tuple[int, ...] | bytes
ACTOR = "actor"
REFERENCE = "reference"
# The model as the run began, whatever the stage.
FROZEN = "frozen"
# A copy of the actor, for an update that is only tried.
TRIAL_ACTOR = "trial"
# In place of a model's name: the environment's own expert.
EXPERT = "expert"


def learner_of(role: str) -> str:
    """The role that learns from what `role` said."""
    return ACTOR if role in (REFERENCE, TRIAL_ACTOR) else role


class Option(NamedTuple):
    """A choice that is scored whole: by its tokens' summed log-probability over `divisor`."""

    ids: tuple[int, ...]
    divisor: int


@dataclass(frozen=True)
class Tokens:
    """Exactly what a model read and wrote. Training uses these ids and never the text.

    `logprobs` and `allowed` have an entry for each reply id. `allowed` holds the ids that the constraint
    left open there, and is None for free text. `version` counts the updates behind the weights.
    With `options`, the whole reply is one decision among them, recorded at its first token.
    `learner` is the role that an update of the actor trains on it. A frozen speaker makes no decisions.

    Ids and log-probabilities are kept in compact sequences that act as tuples do. For JSON, take `list(ids)`.
    """

    prompt_ids: Ids
    reply_ids: Ids
    logprobs: tuple[float, ...] | Logprobs
    allowed: tuple[TokenSet, ...] | None = None
    temperature: float = 1.0
    version: int = 0
    options: tuple[Option, ...] | None = None
    learner: str = ACTOR
    turn_id: int | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "prompt_ids", TokenIds(self.prompt_ids))
        object.__setattr__(self, "reply_ids", TokenIds(self.reply_ids))
        object.__setattr__(self, "logprobs", Logprobs(self.logprobs))

    @cached_property
    def decisions(self) -> tuple[int, ...]:
        """Reply positions where the model had a choice. Forced tokens enter no loss or denominator."""
        if self.learner == FROZEN:
            return ()
        if self.options:
            return (0,) if len(self.options) > 1 else ()
        if self.allowed is None:
            return tuple(range(len(self.reply_ids)))
        return tuple(i for i, ids in enumerate(self.allowed) if len(ids) > 1)

    @property
    def decision_logprobs(self) -> tuple[float, ...]:
        return tuple(map(tuple(self.logprobs).__getitem__, self.decisions))


@dataclass(frozen=True)
class Reply:
    """`stop` is `end` (complete), `stop` (a stop string), `length` (the reply cap) or `context` (full).

    With `tool_calls`, `text` is what the model wrote before them. `thought` is a reasoning model's, without
    its marks, and no part of `text`. `marked_thought` is the same as the model wrote it, for a reward that
    looks at its form.
    """

    text: str
    stop: Stop = "end"
    tokens: Tokens | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    stop_string: str | None = field(default=None, compare=False)
    thought: str = ""
    marked_thought: str = field(default="", compare=False)

    @property
    def with_marks(self) -> str:
        """The thought with its marks, which a stored or demonstrated reply has not kept."""
        return self.marked_thought or (self.thought and f"<think>{self.thought}</think>")

    @property
    def reasoning(self) -> dict[str, str]:
        """The thought as a message holds it."""
        return {"reasoning_content": self.thought} if self.thought else {}

    @property
    def written(self) -> str:
        """The text and then the calls."""
        return self.text + "\n".join(call.action for call in self.tool_calls)


class Policy(Protocol):
    """Call it with chat messages, and at most one of `choices`, `regex`, `schema` and `tools`.

    With both `tools` and `tool_choice="auto"`, `schema` binds a reply that calls none of them.

    `tool_choice` is `required` (a call), `auto` (text, perhaps ending in a call), `none` (text) or
    `unconstrained` (whatever the model writes, read for calls). `speaker` says who is talking, where that
    is not the observation's speaker.
    """

    async def __call__(
        self,
        messages: Sequence[Message],
        *,
        choices: Sequence[str] | None = None,
        regex: str | None = None,
        schema: Schema | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = "required",
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        speaker: str | None = None,
    ) -> Reply: ...


@runtime_checkable
class OutsideHandle(Protocol):
    """An episode as a captured agent plays it: with its own environment, and replies that may be lost."""

    async def ask(
        self,
        messages: Sequence[Message],
        choices: tuple[str, ...] | None,
        constraint: Constraint | None,
        max_tokens: int | None,
        stop: Sequence[str],
    ) -> Reply:
        """Raises an `EtudeError` where a policy would unwind the agent."""

    async def count(self, messages: Sequence[Message], constraint: Constraint | None) -> int:
        """The tokens of that prompt."""

    def withdraw(self, reply: Reply) -> None:
        """It did not arrive, so it is no turn."""

    def withdraw_all(self) -> None: ...

    def finish(self, answer: str | None, step: Step) -> None: ...


class Truncation(NamedTuple):
    """Sampling keeps the `top_k` likeliest tokens, of those the fewest that hold `top_p` of their mass, and
    of those the ones at least `min_p` times as likely as the first. Nothing is trained on such a reply.
    """

    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


WHOLE = Truncation()


@dataclass(frozen=True, eq=False)
class Request:
    """One policy call with everything that decides its reply. Temperature 0 is greedy.

    Calls of one `group` go to one sampler where there are several, since they share their prefixes.
    """

    messages: tuple[Message, ...]
    seed: int
    choices: tuple[str, ...] | None = None
    max_tokens: int = 64
    stop: tuple[str, ...] = ()
    temperature: float = 1.0
    role: str = ACTOR
    constraint: Constraint | None = None
    group: int = 0
    truncation: Truncation = WHOLE


def counting(messages: Sequence[Message], constraint: Constraint | None) -> Request:
    """A request whose reply is empty, and tells only the prompt's tokens."""
    shown = Constraint("none", json.dumps(constraint.tools)) if constraint and constraint.tools else None
    return Request(tuple(messages), 0, max_tokens=0, constraint=shown)


class ContextFull(EtudeError):
    """The prompt leaves no room for a reply. It is never trimmed."""


Answer = tuple[Request, Reply | EtudeError]


class Sampler(Protocol):
    """Turns requests into replies in batches. A request that cannot be served is answered with an error.

    `lockstep` says that replies depend on which requests arrive together.
    """

    lockstep: bool

    @property
    def busy(self) -> bool: ...

    def advance(self, requests: Sequence[Request]) -> list[Answer]:
        """Take on `requests`, do one round of work, and return what finished."""


def answer_all(sampler: Sampler, requests: Sequence[Request]) -> list[Reply | EtudeError]:
    answers = dict(sampler.advance(requests))
    while sampler.busy:
        answers.update(sampler.advance([]))
    return [answers[request] for request in requests]
