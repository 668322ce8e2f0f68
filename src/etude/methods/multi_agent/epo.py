from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from etude.agents.planning import STRATEGIST
from etude.collect.judge import transcript
from etude.collect.questions import question
from etude.core.episode import Episode, learnable, with_turns
from etude.core.fields import Helper
from etude.core.policy import ACTOR
from etude.core.update import Example
from etude.credit.baselines import returns
from etude.losses.offline import Imitation
from etude.methods.context import Context
from etude.methods.fields import Gamma, GroupSize, TasksPerStep
from etude.methods.parts.asking import pick_steps
from etude.methods.parts.supervised import Supervised, minibatches

_DECISIVE = 'Which strategies were decisive for success, if any? Reply with JSON alone: {"steps": [numbers]}'


class Epo(Supervised):
    """EPO: a strategist for a frozen executor, paid for the strategies that a helper finds decisive.

    Liu et al., 2025: https://arxiv.org/abs/2502.12486

    A decisive strategy earns 1. Each is imitated with the weight of its discounted return, over the episode's
    largest.
    """

    required_config: ClassVar[Mapping[str, object]] = {"agent.name": "strategist"}

    tasks_per_step: TasksPerStep = 16
    group_size: GroupSize = 4
    helper: Helper = Field(description="Who marks the decisive strategies")
    gamma: Gamma = 0.99

    def collect(self, ctx: Context) -> list[Episode]:
        return ctx.rollout(self.tasks_per_step, self.group_size)

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        played = learnable(episodes)
        advice = [[turn for turn in e.turns if turn.speaker == STRATEGIST] for e in played]
        asked = []
        for episode, own in zip(played, advice, strict=True):
            strategies = {n: turn.reply.text for n, turn in enumerate(own)}
            shown = {"episode": transcript(episode), "success": episode.success, "strategies": strategies}
            asked.append(question(_DECISIVE, shown))
        units = []
        for episode, own, marked in zip(played, advice, pick_steps(ctx, self.helper, asked), strict=True):
            if marked is not None and own:
                paid = [replace(turn, reward=float(n in marked)) for n, turn in enumerate(own)]
                gains = returns(with_turns(episode, paid), self.gamma)
                scaled = zip(map(ctx.tokens, own), (gain / (max(gains) or 1) for gain in gains), strict=True)
                kept = [(tokens, gain) for tokens, gain in scaled if tokens.decisions]
                units.append(
                    [Example(t, gain, weight=1 / (len(kept) * len(t.decisions))) for t, gain in kept]
                )
        for batch in minibatches(self, ctx, units, Imitation(), "episode-sum"):
            ctx.update(ACTOR, batch)
