import statistics
from collections.abc import Sequence
from dataclasses import replace

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from etude.core.episode import Episode, Turn
from etude.core.policy import ACTOR
from etude.core.update import Batch, Example, Role
from etude.core.value import Query, Target
from etude.credit.selection import barrier, opens_alike
from etude.losses.policy_gradient import Likelihood, PolicyLoss
from etude.losses.value import Squared
from etude.methods.context import Context
from etude.methods.fields import (
    Bootstrap,
    BufferTurns,
    Count,
    Entropy,
    Explore,
    Gamma,
    GroupSize,
    TasksPerStep,
)
from etude.methods.parts.actor_critic import ChoiceEntropy
from etude.methods.parts.critics import Critic, CriticSettings, critic_tokens, keep_latest
from etude.methods.parts.policy_gradient import experience
from etude.methods.parts.temporal_difference import (
    TWINS,
    TemporalDifference,
    Transition,
    action_query,
    back_up,
    q_minus_v,
    replay,
    report_accuracy,
    transitions,
    twin_roles,
)

BASELINE = "token_baseline"
# The actor learns only what the twins know, so their heads train longer and faster than another critic's.
HEAD_STEPS, HEAD_RATE_SCALE = 192, 2.5


class Archer(CriticSettings, TemporalDifference):
    """ArCHer: a turn-level critic learned from replay, whose advantage pays new replies to old prompts.

    Zhou et al., 2024: https://arxiv.org/abs/2402.19446

    Twin critics are fitted to the buffer: Q to `r + gamma * V'(s')`, and V to `Q'(s, a)` for an action of the
    present actor's. The primed are target networks. The actor then samples new replies to stored prompts, and
    their loss is `-(min Q - min V) * log p`. With `token_baseline`, a further V is subtracted at each token.

    Departures: the paper has a RoBERTa critic (`encoder`), 20 steps of warm-up, `gamma=0.95` and an actor
    that was cloned first, and it draws one reply to each prompt (`actor_samples`). Heads on the frozen model
    make 192 updates a step, at 2.5 times another critic's rate, unless you set those. They are normalised,
    since at that pace a rare reward left V with no active unit. V learns from the step's own turns, whose
    actions are the present actor's, and from `resampled` old ones, where the paper resamples every state that
    it draws. `explore`, `choice_entropy` and `first_token_penalty` are ours: a critic that has seen one
    success can make the actor certain of one action. The end of a reply is scored, where the released code
    strips it.
    """

    tasks_per_step: TasksPerStep = 64
    group_size: GroupSize = 1
    buffer_turns: BufferTurns = 10_000
    gamma: Gamma = 0.8
    bootstrap: Bootstrap = False
    critic_norm: bool = True
    actor_steps: Count = 12
    actor_batch: Count = 48
    actor_samples: Count = Field(4, description="New replies to each turn in an update of the actor")
    resampled: NonNegativeInt = Field(128, description="Old turns that get a new action in each step, for V")
    choice_entropy: ChoiceEntropy = 0.15
    critic_warmup: NonNegativeInt = Field(2, description="The first steps train only the critic")
    token_baseline: bool = Field(False, description="Subtract a learned baseline at each token")
    entropy: Entropy = 0.0
    first_token_penalty: NonNegativeFloat = Field(
        0.005, description="The weight of an unlikelihood penalty on each reply's first decision"
    )
    explore: Explore = 0.02

    def roles(self) -> list[Role]:
        baseline = self.critic_named(BASELINE).roles() if self.token_baseline else []
        return [self.actor(), *twin_roles(self._twins()), *baseline]

    def collect(self, ctx: Context) -> list[Episode]:
        return ctx.rollout(self.tasks_per_step, self.group_size)

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        keep_latest(ctx, episodes, self.buffer_turns)
        pool = transitions(self, ctx, ctx.buffer)
        ctx.metrics["buffer_turns"] = len(pool)
        played = {turn.id for episode in episodes for turn in episode.turns}
        fresh = [each for each in pool if each.turn.id in played]
        report_accuracy(ctx, fresh)

        old = [each for each in pool if each.turn.id not in played]
        again = _resampled(ctx, ctx.rng("old").sample(old, min(self.resampled, len(old))), 1, salt=-1)
        actions = [*(each.action for each in fresh), *(action_query(self, ctx, *each) for each in again)]
        back_up(self, ctx, self._twins(), pool, Squared(), actions)

        if ctx.step >= self.critic_warmup:
            for n, batch in enumerate(replay(ctx, pool, self.actor_steps, self.actor_batch, ACTOR)):
                self._update_actor(ctx, _resampled(ctx, batch, self.actor_samples, n), episodes)

    def _twins(self) -> Critic:
        critic = self.critic_named(TWINS, ("v", "q"), twins=2)
        if not critic.head.on:
            return critic
        scale = 1.0 if self.critic_rate else HEAD_RATE_SCALE
        return replace(critic, steps=self.critic_steps or HEAD_STEPS, lr_scale=scale)

    def _update_actor(
        self, ctx: Context, acted: list[tuple[Transition, Turn]], played: list[Episode]
    ) -> None:
        acted = [(state, turn) for state, turn in acted if ctx.tokens(turn).decisions]
        advantages = q_minus_v(ctx, [action_query(self, ctx, state, turn) for state, turn in acted])
        scored = [episode for episode in played if not episode.failed]
        seen = experience(ctx, scored)
        for_choices = self.explore * seen.stuck_share(scored)
        for_text = self.explore if seen.stuck(scored) and opens_alike(scored) else 0.0
        bonus = self.choice_entropy * statistics.pstdev(advantages or [0.0])

        def text_penalty(turn: Turn) -> float:
            return 0.0 if seen.opens_with_format(turn) else self.first_token_penalty + for_text

        examples = [
            Example(
                ctx.tokens(turn),
                advantage,
                weight=1 / len(acted),
                entropy_bonus=self.entropy + (bonus if turn.choices else 0.0),
                barrier=barrier(state.episode, for_choices) if turn.choices else 0.0,
                first_token_penalty=self.first_token_penalty if turn.choices else text_penalty(turn),
            )
            for (state, turn), advantage in zip(acted, advantages, strict=True)
        ]
        if self.token_baseline and acted:
            baselines = self._token_baselines(ctx, acted, advantages)
            examples = [
                replace(example, advantage=[advantage - value for value in own])
                for example, advantage, own in zip(examples, advantages, baselines, strict=True)
            ]
        ctx.update(ACTOR, Batch(examples, PolicyLoss(Likelihood())))

    def _token_baselines(
        self, ctx: Context, acted: list[tuple[Transition, Turn]], advantages: list[float]
    ) -> list[list[float]]:
        """A further V before each decision, read and then fitted to the turn's advantage."""
        seen = [critic_tokens(ctx, self.privileged, state.episode, turn) for state, turn in acted]
        queries = [Query.of_decisions("v", tokens) for tokens in seen]
        values = ctx.values(BASELINE, queries)
        ctx.fit(BASELINE, [[Target(q, a)] for q, a in zip(queries, advantages, strict=True)], Squared())
        return [[value for (value,) in rows] for rows in values]


def _resampled(
    ctx: Context, states: Sequence[Transition], count: int, salt: int
) -> list[tuple[Transition, Turn]]:
    """New replies of the actor's in each state."""
    drawn = ctx.sample([state.turn for state in states], count, salt)
    return [(state, turn) for state, turns in zip(states, drawn, strict=True) for turn in turns]
