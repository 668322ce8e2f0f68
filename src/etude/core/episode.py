"""Episodes and their turns, which every method reads."""

import math
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from etude.core.calls import ToolCall
from etude.core.constraint import Constraint
from etude.core.env import Observation, Step
from etude.core.policy import ACTOR, Message, Reply
from etude.core.task import Task
from etude.core.thoughts import without_thought

Origin = Literal["sampled", "demonstrated", "edited"]
Ending = Literal[
    "done",
    "truncated",
    "max_turns",
    "max_calls",
    "context",
    "agent_stopped",
    "timeout",
    "env_error",
    "agent_error",
    "policy_error",
    "judge_error",
]
FAULTS: frozenset[Ending] = frozenset({"timeout", "env_error", "agent_error", "policy_error", "judge_error"})


def new_turn_id() -> int:
    return uuid.uuid4().int


@dataclass(frozen=True)
class Notes:
    """What a run made of a turn. `pieces` is the text of each token of the reply.

    `trained` are the places among them that the actor's loss reached in that step, with their `advantages`.
    `value` is a critic's V of the prompt, before it was fitted to the turn.
    """

    pieces: tuple[str, ...] = ()
    trained: tuple[int, ...] = ()
    advantages: tuple[float, ...] = ()
    value: float | None = None


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One policy call, with the messages that the model really saw.

    `parent` is the index of the earlier turn whose messages this one shares most. `reward` and `stats` are
    what the environment paid and counted between this call and the next. `role` names the weights that spoke
    for `speaker`. Before the call the environment had taken `at_step` steps, and `heard` calls had an answer.
    `id` is unique, and a copy by `dataclasses.replace` keeps it. Files do not hold it.
    """

    messages: tuple[Message, ...]
    reply: Reply
    reward: float = 0.0
    state: str = ""
    choices: tuple[str, ...] | None = None
    constraint: Constraint | None = None
    stats: Mapping[str, float] = field(default_factory=dict, hash=False)
    role: str = ACTOR
    speaker: str = ""
    at_step: int = 0
    heard: int = field(default=0, compare=False)
    parent: int | None = None
    origin: Origin = "sampled"
    notes: Notes | None = field(default=None, compare=False)
    id: int = field(default_factory=new_turn_id, compare=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class Episode:
    """One attempt at a task. Episodes with the same `group` started from the same state.

    `start` and `steps` are the environment's side: its first observation, then each action
    with its result. `reward` is the weighted sum of `reward_parts`. A fork has a `branch` path, and its
    first `shared_turns` turns are those of the episode that it left. `restarts` are the places in `steps`
    where the agent began again. Rewards and `stats` are those of the last attempt.
    """

    task: Task
    turns: tuple[Turn, ...] = ()
    reward: float = 0.0
    reward_parts: Mapping[str, float] = field(default_factory=dict)
    success: bool = False
    ending: Ending = "done"
    error: str | None = None
    group: int = 0
    sample: int = 0
    seed: int = 0
    branch: tuple[int, ...] = ()
    shared_turns: int = 0
    start: Observation | None = None
    steps: tuple[tuple[str, Step], ...] = ()
    restarts: tuple[int, ...] = ()

    @property
    def last_attempt(self) -> tuple[tuple[str, Step], ...]:
        return self.steps[max(self.restarts, default=0) :]

    @property
    def answer(self) -> str | None:
        """The last action, or the text that it gave to the tool `answer`. None unless the episode is done."""
        if self.ending != "done" or not self.steps:
            return None
        action = self.steps[-1][0]
        call = ToolCall.parse(action)
        return (
            str(call.arguments.get("text", "")) if call and call.name == "answer" else without_thought(action)
        )

    @property
    def stats(self) -> dict[str, float]:
        return totals(step.stats for _, step in self.last_attempt)

    @property
    def first_try_success(self) -> bool:
        """Success before any restart, and without a submission that was sent back (the stat `retries`)."""
        first = [step for _, step in self.steps[: min(self.restarts, default=len(self.steps))]]
        if self.failed or any(step.stats.get("retries") for step in first):
            return False
        return bool(first) and first[-1].success if self.restarts else self.success

    @property
    def cut_off(self) -> bool:
        """A limit ended it, and the task did not."""
        return bool(self.turns) and self.ending in ("truncated", "max_turns", "context")

    @property
    def failed(self) -> bool:
        """A fault ended it, so its reward means nothing and enters no loss or baseline."""
        return self.ending in FAULTS


Group = list[Episode]


def as_demonstration(episode: Episode) -> Episode:
    """Without its tokens, which may be another model's."""
    turns = [
        replace(t, reply=replace(t.reply, tokens=None), origin="demonstrated", notes=None)
        for t in episode.turns
    ]
    return replace(episode, turns=tuple(turns))


def with_turns(episode: Episode, turns: Sequence[Turn]) -> Episode:
    """A copy with these turns, which earned the sum of their rewards."""
    return replace(episode, turns=tuple(turns), reward=sum(turn.reward for turn in turns))


def actions_of(episode: Episode) -> list[str]:
    return [action for action, _ in episode.steps]


def acting_turns(episode: Episode) -> dict[int, Turn]:
    """By the number of a step, the last turn before it."""
    return {turn.at_step: turn for turn in episode.turns}


def totals(mappings: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The sum under each name, in order of first appearance."""
    listed = list(mappings)
    names = dict.fromkeys(name for mapping in listed for name in mapping)
    return {name: math.fsum(mapping.get(name, 0.0) for mapping in listed) for name in names}


def learnable(episodes: Iterable[Episode]) -> list[Episode]:
    """Those that did not fail and have a turn."""
    return [episode for episode in episodes if episode.turns and not episode.failed]


def groups_of(episodes: Iterable[Episode]) -> list[Group]:
    """The episodes that did not fail, by group, in order of first appearance."""
    groups: dict[int, Group] = {}
    for episode in episodes:
        if not episode.failed:
            groups.setdefault(episode.group, []).append(episode)
    return list(groups.values())


def all_equal(values: Iterable[float]) -> bool:
    """Equal but for rounding, as when the same rewards were summed in another order."""
    ordered = sorted(values)
    return not ordered or math.isclose(ordered[0], ordered[-1], rel_tol=1e-12, abs_tol=1e-12)


def tied(group: Group) -> bool:
    return all_equal(episode.reward for episode in group)
