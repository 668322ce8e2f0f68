import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat

from etude.collect.request import acted_out
from etude.core.env import weighted
from etude.core.episode import Episode, Group, Turn, actions_of
from etude.credit.baselines import Advantages, centre
from etude.credit.teamwork import against_earlier
from etude.methods.context import Context
from etude.methods.fields import CreditRule
from etude.methods.needs import FORKS, SPEAKERS, Need
from etude.methods.parts.policy_gradient import (
    ClipSettings,
    PolicyGradient,
    paid_groups,
    update_policy,
    users_credit,
)


class Score(NamedTuple):
    """What an answer earns at once, and whether that is all."""

    reward: float
    final: bool = True


class Marti(ClipSettings, PolicyGradient):
    """MARTI: scores every agent's answer, shapes it by the answers before it, and trains each on its own.

    Zhang et al., 2025: https://github.com/TsinghuaC3I/MARTI

    Each answer is tried on a fork, and its reward there is `r`. With `q` the mean of those that it had heard,
    `margin` pays `r + alpha * (r - q)`, and `quality` pays `r + alpha * (q * r - (1 - q) * (1 - r))`.
    Advantages are z-scores among turns of the same speaker, step and round.

    Departures: so that tasks may have several steps, an answer that would not end the task also earns the
    episode's later rewards, or its last one if it ended there. There is one trainer.
    """

    requirements: ClassVar[tuple[Need, ...]] = (SPEAKERS,)
    config_defaults: ClassVar[Mapping[str, object]] = {"agent.name": "debate"}

    shaping: Literal["margin", "quality"] = Field("margin", description="How earlier answers shape a score")
    alpha: NonNegativeFloat = Field(0.5, description="The weight of that shaping")
    beta: NonNegativeFloat = Field(
        0.0, description="The share of the step's last score that each turn also earns"
    )
    vote: bool = Field(False, description="The group's commonest answer stands in for the right one")
    credit: CreditRule = None

    def needs(self, has_data: bool) -> list[Need]:
        return [*super().needs(has_data), *([] if self.vote else [FORKS])]

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        groups = paid_groups(self, ctx, episodes)
        advantages = users_credit(self.credit, groups) or self.advantages(ctx, groups)
        update_policy(self, ctx, groups, advantages, self.clipped())

    def advantages(self, ctx: Context, groups: list[Group]) -> list[Advantages]:
        episodes = [episode for group in groups for episode in group]
        scores = _votes(episodes) if self.vote else _tried(ctx, episodes)
        rewards = (
            None if own is None else self.rewards(e, own) for e, own in zip(episodes, scores, strict=True)
        )
        return [_against_peers(group, [next(rewards) for _ in group]) for group in groups]

    def rewards(self, episode: Episode, scores: Sequence[Score]) -> list[float]:
        """Each turn's shaped score, and what may follow from it."""
        found = []
        for turn, (score, final) in zip(episode.turns, scores, strict=True):
            step = [(n, scores[n].reward) for n, t in enumerate(episode.turns) if t.at_step == turn.at_step]
            shaped = against_earlier(score, [s for n, s in step if n < turn.heard], self.alpha, self.shaping)
            found.append(shaped + self.beta * step[-1][1] + (0.0 if final else _later(episode, turn)))
        return found


def _later(episode: Episode, turn: Turn) -> float:
    """The rewards that follow an answer which does not end the task."""
    others_ended_it = turn.at_step == len(episode.steps) - 1 and episode.steps[-1][1].done
    if others_ended_it:
        # No later step was played, so the answer that would have gone on is taken to do as well as theirs.
        return sum(t.reward for t in episode.turns if t.at_step >= turn.at_step)
    return sum(t.reward for t in episode.turns if t.at_step > turn.at_step)


def _votes(episodes: Sequence[Episode]) -> list[list[Score]]:
    """Whether each answer is the commonest that its group gave in that state."""
    said = defaultdict(list)
    for episode in episodes:
        for turn in episode.turns:
            said[episode.group, turn.state].append(turn.reply.written)
    return [
        [Score(float(t.reply.written == statistics.mode(said[e.group, t.state]))) for t in e.turns]
        for e in episodes
    ]


def _tried(ctx: Context, episodes: Sequence[Episode]) -> list[list[Score] | None]:
    """What the environment pays for each answer, had it been the action. None where a try met a fault."""

    def key_of(episode: Episode, turn: Turn) -> tuple[int, tuple[str, ...]]:
        start = max((n for n in episode.restarts if n <= turn.at_step), default=0)
        return episode.group, (*actions_of(episode)[start : turn.at_step], turn.reply.written)

    wanted = {key_of(episode, turn): episode for episode in episodes for turn in episode.turns}
    tried = ctx.play_scripted([acted_out(episode, actions) for (_, actions), episode in wanted.items()])
    paid = {
        (group, actions): Score(
            sum(weighted(step, ctx.reward_weights) for _, step in episode.steps[len(actions) - 1 :]),
            episode.ending != "agent_stopped",
        )
        for (group, actions), episode in zip(wanted, tried, strict=True)
        if not episode.failed
    }
    keys = ([key_of(episode, turn) for turn in episode.turns] for episode in episodes)
    return [[paid[key] for key in own] if paid.keys() >= set(own) else None for own in keys]


def _against_peers(group: Group, rewards: Sequence[Sequence[float] | None]) -> Advantages:
    keys = [[(t.speaker, t.at_step, t.heard) for t in episode.turns] for episode in group]
    peers = defaultdict(list)
    for own, values in zip(keys, rewards, strict=True):
        for key, value in zip(own, values or (), strict=False):
            peers[key].append(value)
    scaled = {key: iter(centre(values, scale=True)) for key, values in peers.items()}
    return [
        [next(scaled[key]) if values else 0.0 for key in own]
        for own, values in zip(keys, rewards, strict=True)
    ]
