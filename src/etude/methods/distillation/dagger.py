from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from etude.collect.request import fork
from etude.core.episode import Episode, learnable
from etude.core.policy import EXPERT
from etude.methods.context import Context
from etude.methods.fields import BufferTurns, Count, Demonstrator, TasksPerStep
from etude.methods.needs import FORKS, ONE_CALL, Need
from etude.methods.parts.demonstrations import demonstrate
from etude.methods.parts.supervised import Supervised, imitate


class Dagger(Supervised):
    """DAgger: the teacher labels the states that the model reaches, and all labels so far are imitated.

    Ross et al., 2011: https://arxiv.org/abs/1011.0686

    The teacher plays the first step, and the model every later one. The teacher must be able to take over in
    any state.

    Departures: a state is labelled by replaying the episode up to it, so at most `states` of each are. A step
    goes on from the last one's weights, with the new labels and `replayed` earlier ones, where the paper fits
    them all afresh.
    """

    imitates: ClassVar[bool] = True
    requirements: ClassVar[tuple[Need, ...]] = (ONE_CALL, FORKS)

    tasks_per_step: TasksPerStep = 16
    minibatches: Count = 16
    teacher: Demonstrator = EXPERT
    states: Count = Field(8, description="The most states of an episode that are labelled")
    replayed: Count = Field(64, description="Earlier labels that each step trains on")
    buffer_turns: BufferTurns = 4096

    def collect(self, ctx: Context) -> list[Episode]:
        return (
            ctx.rollout(self.tasks_per_step)
            if ctx.step
            else demonstrate(ctx, self.tasks_per_step, self.teacher)
        )

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        if ctx.step:
            rng = ctx.rng("states")
            forks = [
                replace(fork(episode, at, 0), max_turns=at + 1)
                for episode in learnable(episodes)
                for at in rng.sample(range(len(episode.turns)), min(self.states, len(episode.turns)))
            ]
            episodes = learnable(ctx.play(forks, self.teacher))
        labels = [
            Episode(task=episode.task, turns=(replace(turn, parent=None),))
            for episode in episodes
            for turn in episode.turns[episode.shared_turns :]
        ]
        earlier = ctx.rng("replayed").sample(ctx.buffer, min(self.replayed, len(ctx.buffer)))
        ctx.buffer = [*ctx.buffer, *labels][-self.buffer_turns :]
        ctx.metrics["buffer_turns"] = len(ctx.buffer)
        imitate(self, ctx, [label.turns for label in (*labels, *earlier)])
