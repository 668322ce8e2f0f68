from collections.abc import Mapping, Sequence
from typing import ClassVar

from etude.collect.scoring import Scorer
from etude.core.episode import Episode
from etude.core.policy import ACTOR
from etude.core.update import Role
from etude.data.chats.records import Record
from etude.methods.context import Context
from etude.methods.fields import ComparedGroupSize, TasksPerStep
from etude.methods.method import Method, Source
from etude.methods.parts.reward_models import REWARD, ComparisonSettings, learn_reward


class RewardModel(ComparisonSettings, Method):
    """A reward model fitted to comparisons. It picks the best of several episodes, as in WebGPT.

    Nakano et al., 2021: https://arxiv.org/abs/2112.09332

    The loss is `-log sigmoid(winner - loser)`, and a tie is half a win each way. The actor is left as it is.
    Without `data`, it compares the model's own episodes at a task.

    Departures: an episode's score is the mean over its turns, and not the answer's alone. There is no
    browser, and labels come from `data`, the `helper` or the rewards.
    """

    learns_from: ClassVar[Source] = "either"
    config_defaults: ClassVar[Mapping[str, object]] = {"eval.best_of": 4}

    tasks_per_step: TasksPerStep = 16
    group_size: ComparedGroupSize = 4

    @property
    def records_per_step(self) -> float:
        return self.tasks_per_step

    @property
    def scorer(self) -> Scorer:
        return REWARD

    def usable(self, records: Sequence[Record]) -> list[Record]:
        return [record for record in records if record.rejected]

    def roles(self) -> list[Role]:
        return [Role(ACTOR), *self.reward_critic().roles()]

    def collect(self, ctx: Context) -> list[Episode]:
        return [] if ctx.data else ctx.rollout(self.tasks_per_step, self.group_size)

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        learn_reward(self, ctx, episodes)
