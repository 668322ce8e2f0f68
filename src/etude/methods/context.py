"""The primitives. Built-in methods, a user's methods and a user's loops all call these."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from etude.collect.request import RolloutRequest
from etude.collect.rerender import TranscriptStep
from etude.collect.scoring import lowest_twin
from etude.core.episode import Episode, Turn, new_turn_id
from etude.core.hints import Hints
from etude.core.policy import ACTOR, REFERENCE, Reply, Request, Tokens, learner_of
from etude.core.task import Task
from etude.core.token_ids import Ids
from etude.core.update import Batch, Example, Loss, TopK, Update, active
from etude.core.value import Query, Target, ValueLoss, Values, ValueUpdate
from etude.data.chats.records import Record
from etude.losses.aggregation import Aggregation, TurnAggregation, weigh
from etude.utils.errors import EtudeError
from etude.utils.seeds import derive

# Old log-probabilities come from the learner once the sampler's are off by this share of the clip range.
GAP_SHARE_OF_CLIP = 0.25
# Training tasks, each with its place in the run's order of tasks.
Drawn = Sequence[tuple[int, Task]]


class Context(Protocol):
    """One step of a run. Only the roles, their optimisers, `state`, `buffer` and `hints` outlive it."""

    #: The steps of this stage that are done.
    step: int
    #: The step's own seed. Draw from it or from `rng`, and a resumed run repeats the unbroken one.
    seed: int
    #: Anything that JSON can hold. It is checkpointed.
    state: dict[str, Any]
    #: Episodes to replay. It is checkpointed.
    buffer: list[Episode]
    #: What is retrieved into the prompts of later episodes, also in evaluation and use. It is checkpointed.
    hints: Hints
    #: Numbers to record with the step.
    metrics: dict[str, float | None]
    #: The records of `data` that the method can use.
    data: Sequence[Record]
    #: The steps of learning that this step's episodes have missed, under `hardware.staleness`.
    staleness: int
    max_tokens: int
    context_limit: int
    min_minibatch: int
    reward_weights: Mapping[str, float]
    agent_settings: Mapping[str, Any]

    def rng(self, *salt: int | str) -> random.Random:
        """Random numbers that depend only on the run's seed, the step and `salt`."""
        return random.Random(derive(self.seed, *salt))

    # Rolling out

    def rollout(
        self, tasks: int | Drawn, group_size: int = 1, *, temperature: float | None = None
    ) -> list[Episode]:
        """Play so many new tasks, or these from `draw`, `group_size` times each."""
        drawn = self.draw(tasks) if isinstance(tasks, int) else tasks
        return self.play(
            [
                RolloutRequest(task, derive(self.seed, place, task.id, n), place, n, temperature=temperature)
                for place, task in drawn
                for n in range(group_size)
            ]
        )

    def draw(self, count: int) -> list[tuple[int, Task]]:
        """The next training tasks, each with a number that serves as its group."""

    def requests(self, tasks: Drawn, group_size: int = 1) -> list[RolloutRequest]:
        """Requests to change, or to mix with forks, before they go to `play`."""
        return [
            RolloutRequest(task, derive(self.seed, place, n), place, n)
            for place, task in tasks
            for n in range(group_size)
        ]

    def play(self, requests: Sequence[RolloutRequest], teacher: str | None = None) -> list[Episode]:
        """An episode for each request.

        `teacher`, the value of a `Teacher` field, plays in the model's place.
        """

    def play_scripted(self, requests: Sequence[RolloutRequest]) -> list[Episode]:
        """Play requests that have a script. They are neither judged nor counted."""

    def records(self, count: int, extra: bool = False) -> list[Record]:
        """The next records of the data, or with `extra` of the method's `DataFile` field."""

    def rerender(self, episode: Episode, steps: Sequence[TranscriptStep]) -> list[Turn]:
        """The agent's turns, had these steps taken place at the episode's task."""

    def first_prompt(self, task: Task) -> Turn | None:
        """The agent's first call at a task. None if the task does not start."""

    def next_prompts(self, episodes: Sequence[Episode]) -> list[Turn | None]:
        """The call that the agent would have made after each, where that can be told."""

    # Sampling

    def sample(self, turns: Sequence[Turn], count: int = 1, *salt: int | str) -> list[list[Turn]]:
        """For each turn, `count` new turns with the actor's replies to its prompt. No environment is called.

        A prompt that does not fit gets none. Calls within one step give the same replies unless `salt`
        differs.
        """
        requests = [
            Request(
                turn.messages,
                derive(self.seed, "resample", *salt, n, k),
                turn.choices,
                self.max_tokens,
                temperature=(turn.reply.tokens and turn.reply.tokens.temperature) or 1.0,
                role=learner_of(turn.role),
                constraint=turn.constraint,
                group=n,
            )
            for n, turn in enumerate(turns)
            for k in range(count)
        ]
        replies = self.ask(None, requests)
        return [
            [
                replace(turn, id=new_turn_id(), reply=reply, role=learner_of(turn.role), origin="sampled")
                for reply in replies[n * count : (n + 1) * count]
                if isinstance(reply, Reply)
            ]
            for n, turn in enumerate(turns)
        ]

    def ask(self, model: str | None, requests: Sequence[Request]) -> list[Reply | EtudeError]:
        """Replies of a `Helper` field's model, or with None of the run's own."""

    # Scoring

    def tokens(self, turn: Turn) -> Tokens:
        """A turn's ids as they were sampled, or as they would have been."""

    def prompt(self, turn: Turn) -> Ids:
        """The ids of its messages alone."""

    def logprobs(self, role: str, turns: Sequence[Tokens]) -> list[list[float]]:
        """What `role` now gives each decision of each turn. The actor is whoever spoke."""

    def top_k(self, role: str, turns: Sequence[Tokens], k: int) -> list[TopK]:
        """The `k` tokens that `role` finds likeliest at each decision, under the turn's own constraint and
        temperature. Give one to an `Example`, and the loss sees the trained role on the same tokens.
        """

    def hidden_states(self, role: str, turns: Sequence[Tokens]) -> list[np.ndarray]:
        """For each turn, a row for each decision: the last hidden state from which `role` makes it."""

    def values(self, role: str, queries: Sequence[Query]) -> list[Values]:
        """What the critic `role` now gives each query: a row for each place, with a number for each twin."""

    def scores(self, role: str, queries: Sequence[Query]) -> list[float]:
        """The lowest twin's value, for queries of one place each."""
        return lowest_twin(self, role, queries)

    def note_values(self, turns: Sequence[Turn], values: Sequence[float]) -> None:
        """Store a value with each of the step's turns, for the viewer."""

    def sampler_gap(self) -> float:
        """The latest mean difference between the sampler's log-probabilities and the learner's."""

    # Updating

    def batches(
        self,
        groups: Sequence[Sequence[Sequence[Example]]],
        loss: Loss,
        count: int = 1,
        *,
        epochs: int = 1,
        aggregation: Aggregation | TurnAggregation = "token-mean",
    ) -> list[Batch]:
        """`count` minibatches for each epoch, or fewer if they would have under `optim.min_minibatch` units.

        A group is a list of units, and a unit is the examples of an episode or of a pair. Groups are shuffled
        whole, so that episodes which share tokens share a minibatch. The reference's and the old policy's
        log-probabilities are read here, before any update, if the loss needs them.
        """
        least = 1 if loss.imitates else self.min_minibatch
        batches = []
        for epoch in range(epochs):
            units = [
                unit for group in self.rng("minibatches", epoch).sample(groups, len(groups)) for unit in group
            ]
            parts = min(count, len(units), max(1, len(units) // least))
            for part in range(parts):
                chosen = units[part * len(units) // parts : (part + 1) * len(units) // parts]
                batches.append(active(weigh(chosen, aggregation), loss))
        if loss.uses_reference:
            batches = [self.with_reference(batch) for batch in batches]
        if self.staleness or (loss.clip_range and self.sampler_gap() > GAP_SHARE_OF_CLIP * loss.clip_range):
            batches = [self._with_old_logprobs(batch) for batch in batches]
        return [Batch(examples, loss) for examples in batches]

    def with_reference(self, examples: Sequence[Example], role: str = REFERENCE) -> list[Example]:
        """With the log-probabilities of `role` as their reference's, unless they all have some."""
        if all(example.reference_logprobs for example in examples):
            return list(examples)
        found = self.logprobs(role, [example.tokens for example in examples])
        return [replace(e, reference_logprobs=own) for e, own in zip(examples, found, strict=True)]

    def update(
        self, role: str, batch: Batch, *, lr_scale: float = 1.0, layers: int | None = None
    ) -> dict[str, float]:
        """One optimiser step, within `optim.max_kl`. Returns the means of its metrics.

        With `layers`, only that many of the role's top layers change.
        """
        return self._apply(Update(role, batch.examples, batch.loss, lr_scale, layers))

    def fit(
        self, role: str, units: Sequence[Sequence[Target]], loss: ValueLoss, *, lr_scale: float = 1.0
    ) -> dict[str, float]:
        """One optimiser step of a critic, on the mean over all places, or over units if the loss joins
        them.
        """
        count = len(units) if loss.by_unit else sum(len(t.query.at) for unit in units for t in unit)
        targets = [replace(t, weight=t.weight / count, unit=n) for n, unit in enumerate(units) for t in unit]
        return self._apply(ValueUpdate(role, targets, loss, lr_scale))

    def copy(self, source: str, target: str, share: float = 1.0) -> None:
        """Move the target's weights that share of the way to the source's: a Polyak update."""

    def reset(self, role: str, source: str) -> None:
        """Give a role another's weights, and a new optimiser."""

    def save(self) -> None:
        """Write a checkpoint when this step ends, whatever `checkpoint.every` says."""

    def _with_old_logprobs(self, examples: Sequence[Example]) -> list[Example]:
        found = self.logprobs(ACTOR, [example.tokens for example in examples])
        return [replace(e, old_logprobs=own) for e, own in zip(examples, found, strict=True)]

    def _apply(self, update: Update | ValueUpdate) -> dict[str, float]: ...
