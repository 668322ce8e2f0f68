import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from pydantic import Field, NonNegativeFloat

from etude.agents.recovering import GENERATOR, HARMS, HELPS, JUDGE, passes_rule
from etude.collect.request import RolloutRequest
from etude.core.episode import Episode, Turn, actions_of
from etude.core.policy import ACTOR, EXPERT
from etude.methods.context import Context
from etude.methods.fields import Demonstrator, TasksPerStep
from etude.methods.needs import FORKS, Need
from etude.methods.parts.demonstrations import demonstrate
from etude.methods.parts.supervised import Supervised, Turns, imitate


class Backtrack(Supervised):
    """BacktrackAgent: a generator, a judge of results and a reflector, taught on the generator's mistakes.

    Wu et al., 2025: https://arxiv.org/abs/2505.20660

    Where the generator would leave a demonstration, its action is really taken. The judge learns to reject
    it, and the reflector learns the demonstrated one.

    Departures: the paper's two penalties have no gradient, so here they are negative rewards for that action.
    """

    requirements: ClassVar[tuple[Need, ...]] = (FORKS,)
    required_config: ClassVar[Mapping[str, object]] = {"agent.name": "backtrack"}
    teacher_skips_agent: ClassVar[bool] = True

    tasks_per_step: TasksPerStep = 16
    teacher: Demonstrator = EXPERT
    rule_penalty: NonNegativeFloat = Field(
        0.1, description="For an action that was invalid or changed nothing"
    )
    judge_penalty: NonNegativeFloat = Field(
        0.1, description="Times the judge's chance of rejecting an action"
    )

    def collect(self, ctx: Context) -> list[Episode]:
        shown = demonstrate(ctx, self.tasks_per_step, self.teacher, bare=True)
        return ctx.play_scripted([_guided(episode) for episode in shown if episode.success])

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        shown = [e for e in episodes if e.success and not e.restarts]
        places = [(e, turn) for e in shown for turn in e.turns if turn.speaker == GENERATOR]
        slips = [
            (episode, own)
            for (episode, turn), drawn in zip(places, ctx.sample([turn for _, turn in places]), strict=True)
            for own in drawn
            if own.reply.written != turn.reply.written
        ]
        tried = ctx.play_scripted([_guided(episode, own) for episode, own in slips])
        mended = [
            (own, e)
            for (_, own), e in zip(slips, tried, strict=True)
            if not e.failed and len(e.steps) > own.at_step
        ]
        ctx.metrics["mistakes"] = len(mended)
        remedies = [[turn for turn in e.turns if turn.at_step > own.at_step] for own, e in mended]
        good = [*(episode.turns for episode in shown), *remedies]
        weights = [1.0] * len(good) + [-penalty for penalty in self._penalties(ctx, mended, remedies)]
        imitate(self, ctx, [*good, *([own] for own, _ in mended)], weights, aggregation="turn-mean")

    def _penalties(
        self, ctx: Context, mended: Sequence[tuple[Turn, Episode]], after: Sequence[Turns]
    ) -> list[float]:
        verdicts = [turns[0] if turns and turns[0].speaker == JUDGE else None for turns in after]
        rejected = iter(ctx.logprobs(ACTOR, [ctx.tokens(turn) for turn in verdicts if turn]))
        found = []
        for (own, episode), verdict in zip(mended, verdicts, strict=True):
            before = [episode.start, *(step.observation for _, step in episode.steps)][own.at_step]
            passed = before and passes_rule(before, episode.steps[own.at_step][1])
            chance = math.exp(sum(next(rejected))) if verdict else 0.0
            found.append((0.0 if passed else self.rule_penalty) + self.judge_penalty * chance)
        return found


def _guided(episode: Episode, slip: Turn | None = None) -> RolloutRequest:
    """The demonstration with a judge who approves. With a `slip`, up to its rejection and the remedy."""
    actions = actions_of(episode)
    wrong, mended = slip.at_step if slip else len(actions), False

    def script(turn: Turn) -> str | None:
        nonlocal mended
        if mended:
            return None
        if turn.speaker == JUDGE:
            return HELPS if turn.at_step <= wrong else HARMS
        if turn.speaker == GENERATOR and turn.at_step < len(actions) and turn.at_step <= wrong:
            return slip.reply.written if slip and turn.at_step == wrong else actions[turn.at_step]
        mended = True
        return actions[wrong] if slip else None

    return RolloutRequest(episode.task, episode.seed, episode.group, script=script)
