from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field, NonNegativeFloat

from etude.agents.remembering import DROP, KEEP
from etude.core.episode import Episode, Turn, acting_turns
from etude.core.update import Role
from etude.credit.shaping import penalise
from etude.methods.context import Context
from etude.methods.fields import Share
from etude.methods.needs import Need, made_for, reported
from etude.methods.parts.actor_critic import GaeSettings, Ratio, gae_advantages
from etude.methods.parts.policy_gradient import (
    ClipSettings,
    PolicyGradient,
    comparable_groups,
    reshaped,
    update_policy,
)
from etude.utils.similarity import cosine_distance

_ADVICE = made_for(
    "advice", lambda preflight: reported("asked", preflight), "Use env=advice, or report the stat asked."
)


class Agile(GaeSettings, ClipSettings, PolicyGradient):
    """AGILE: PPO on each question alone, with a proxy reward for storing advice that will be needed again.

    Feng et al., 2024: https://arxiv.org/abs/2405.14751

    It is `turn_ppo` within each question. Keeping advice earns `beta` if a similar question comes later, over
    one plus the similar ones already kept.

    Departures: the executor's functions are calls of the agent and not special tokens. Memory lasts for an
    episode, and is searched by words. There is no stage of imitation unless you add one.
    """

    requirements: ClassVar[tuple[Need, ...]] = (_ADVICE,)
    required_config: ClassVar[Mapping[str, object]] = {"agent.name": "agile"}

    lam: Share = 0.95
    ratio: Ratio = "token"
    beta: NonNegativeFloat = Field(0.1, description="The proxy reward")
    similar: Share = Field(
        0.05, description="Questions are similar within this cosine distance of their words"
    )

    def roles(self) -> list[Role]:
        return [*super().roles(), *self.value_roles()]

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        groups = reshaped(comparable_groups(ctx, episodes, least=1), self._with_proxies)
        advantages = gae_advantages(
            self, ctx, groups, self.gae(), self.reward_kl, per_token=False, segments=by_question
        )
        update_policy(self, ctx, groups, advantages, self.clipped(self.ratio))

    def _with_proxies(self, episode: Episode) -> Episode:
        segments, stored, proxies = by_question(episode), list[str](), []
        questions = [segment[0].state for segment in segments]
        for number, segment in enumerate(segments):
            alike = {
                other for other in questions if cosine_distance(questions[number], other) <= self.similar
            }
            for turn in segment:
                keeps = turn.choices == (KEEP, DROP) and turn.reply.text == KEEP
                needed = keeps and alike.intersection(questions[number + 1 :])
                proxies.append(self.beta / (1 + sum(old in alike for old in stored)) if needed else 0.0)
                if keeps:
                    stored.append(questions[number])
        return penalise(episode, [-proxy for proxy in proxies])


def by_question(episode: Episode) -> list[list[Turn]]:
    """A question's action is the last turn before its step. What follows it stores the advice."""
    acting = {turn.id for turn in acting_turns(episode).values()}
    segments: list[list[Turn]] = []
    for turn in episode.turns:
        if turn.id in acting or not segments:
            segments.append([])
        segments[-1].append(turn)
    return segments
