from collections.abc import Mapping, Sequence
from typing import ClassVar

from etude.collect.scoring import Scorer
from etude.core.episode import Episode
from etude.core.policy import ACTOR
from etude.core.update import Role
from etude.credit.accuracy import accuracy
from etude.data.chats.records import Record
from etude.losses.value import CrossEntropy
from etude.methods.context import Context
from etude.methods.fields import BufferTurns, GroupSize, TasksPerStep
from etude.methods.method import Method, Source
from etude.methods.parts.critics import CriticSettings, chances, keep_latest
from etude.methods.parts.offline import episodes_of, with_rewards
from etude.methods.parts.reward_models import OUTCOME, outcome_labels


class OutcomeModel(CriticSettings, Method):
    """A classifier of success that reads an episode's transcript. It picks the best of several episodes.

    As in WebRL, Qi et al., 2024: https://arxiv.org/abs/2411.02337

    It is fitted by cross-entropy, to the buffer or to a file of Etude's episodes. The actor is left as it is.
    It cannot rank single actions.
    """

    learns_from: ClassVar[Source] = "either"
    config_defaults: ClassVar[Mapping[str, object]] = {"eval.best_of": 4}

    tasks_per_step: TasksPerStep = 16
    group_size: GroupSize = 4
    buffer_turns: BufferTurns = 10_000

    @property
    def records_per_step(self) -> float:
        return self.tasks_per_step

    @property
    def scorer(self) -> Scorer:
        return OUTCOME

    def usable(self, records: Sequence[Record]) -> list[Record]:
        return [record for record in with_rewards(records) if record.episode.start]

    def roles(self) -> list[Role]:
        return [Role(ACTOR), *self.critic_named(OUTCOME.role).roles()]

    def collect(self, ctx: Context) -> list[Episode]:
        return [] if ctx.data else ctx.rollout(self.tasks_per_step, self.group_size)

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        fresh = episodes_of(ctx.records(self.tasks_per_step)) if ctx.data else episodes
        fresh = [episode for episode in fresh if not episode.failed]
        predicted = chances(ctx, OUTCOME.role, [query for e in fresh for query in OUTCOME.queries(e, ctx)])
        ctx.metrics.update(accuracy("v", predicted, [episode.success for episode in fresh]))
        keep_latest(ctx, fresh, self.buffer_turns)
        self.critic_named(OUTCOME.role).train(ctx, outcome_labels(ctx, ctx.buffer), CrossEntropy())
