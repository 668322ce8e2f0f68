from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field

from etude.agents.recovering import GO_BACK, GO_ON
from etude.collect.judge import transcript
from etude.collect.questions import question
from etude.collect.request import acted_out
from etude.core.episode import Episode, actions_of
from etude.core.fields import Helper
from etude.core.policy import EXPERT
from etude.methods.context import Context
from etude.methods.fields import Count, Demonstrator, TasksPerStep
from etude.methods.needs import FORKS, Need
from etude.methods.parts.asking import write
from etude.methods.parts.demonstrations import demonstrate
from etude.methods.parts.supervised import Supervised, Turns, imitate

_THOUGHT = "As the agent, write one line of thought that leads to the next action, as a step of a plan."
_COMPARE = "As the agent, in one line imagine where each option would lead, and settle on the next action."
_NOTICE = "As the agent, say in one line why the last result shows a mistake, and that you will go back."
# For each step of an episode, some texts.
ByStep = list[list[str]]


class WebCot(Supervised):
    """WebCoT: imitates successes rewritten with thoughts that plan, compare actions and undo mistakes.

    Hu et al., 2025: https://arxiv.org/abs/2505.20013

    Loops are cut from the teacher's successes. One of the model's other actions is really taken, and followed
    by a thought that notices it, a step back and the right way. All but the wrong step is imitated.

    Departures: the comparison leads to the teacher's action, where the paper scores imagined outcomes.
    """

    requirements: ClassVar[tuple[Need, ...]] = (FORKS,)
    required_config: ClassVar[Mapping[str, object]] = {"agent.name": "webcot"}
    teacher_skips_agent: ClassVar[bool] = True

    tasks_per_step: TasksPerStep = 16
    teacher: Demonstrator = EXPERT
    helper: Helper = Field(description="Who writes the thoughts")
    candidates: Count = Field(3, description="Actions that the model offers at each step")

    def collect(self, ctx: Context) -> list[Episode]:
        shown = [e for e in demonstrate(ctx, self.tasks_per_step, self.teacher, bare=True) if e.success]
        # Equal pages may hide different states, so a shorter path must prove itself.
        shorter = ctx.play_scripted([acted_out(episode, without_loops(episode)) for episode in shown])
        return [new if new.success else old for old, new in zip(shown, shorter, strict=True)]

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        paths = [episode for episode in episodes if len(episode.turns) == len(episode.steps)]
        drawn = iter(ctx.sample([turn for e in paths for turn in e.turns], self.candidates))
        rivals = [
            [sorted({t.reply.written for t in next(drawn)} - {action}) for action in actions_of(e)]
            for e in paths
        ]
        scripts = self._with_thoughts(ctx, paths, rivals)
        whole = ctx.play_scripted(
            [acted_out(e, _joined(own), bare=False) for e, own in zip(paths, scripts, strict=True)]
        )
        rollbacks = self._rollbacks(ctx, paths, rivals, scripts)
        ctx.metrics["mistakes"] = len(rollbacks)
        imitate(self, ctx, [*(e.turns for e in whole if e.success), *rollbacks], aggregation="turn-mean")

    def _with_thoughts(self, ctx: Context, paths: list[Episode], rivals: list[ByStep]) -> list[ByStep]:
        """The agent's replies at each step. The helper is shown no later page."""
        asked = []
        for episode, own in zip(paths, rivals, strict=True):
            for n, (action, others) in enumerate(zip(actions_of(episode), own, strict=True)):
                so_far, options = transcript(episode)[: 2 * n + 1], sorted([action, *others])
                shown = {"so_far": so_far, "options": options, "next_action": action}
                asked.append(question(_COMPARE if others else _THOUGHT, shown))
        thoughts = map(_one_line, write(ctx, self.helper, asked, 64))
        return [
            [
                [next(thoughts), GO_ON, action] if n else [next(thoughts), action]
                for n, action in enumerate(actions_of(e))
            ]
            for e in paths
        ]

    def _rollbacks(
        self, ctx: Context, paths: list[Episode], rivals: list[ByStep], scripts: list[ByStep]
    ) -> list[Turns]:
        """The turns that follow a wrong action."""
        rng, slips = ctx.rng("slips"), []
        for episode, own, script in zip(paths, rivals, scripts, strict=True):
            if places := [n for n, others in enumerate(own) if others]:
                at = rng.choice(places)
                slips.append((episode, script, at, rng.choice(own[at])))
        strayed = ctx.play_scripted([acted_out(e, [*actions_of(e)[:at], wrong]) for e, _, at, wrong in slips])
        going = [(slip, e) for slip, e in zip(slips, strayed, strict=True) if e.ending == "agent_stopped"]
        notices = write(ctx, self.helper, [question(_NOTICE, transcript(e)) for _, e in going], 64)
        requests, starts = [], []
        for ((episode, script, at, wrong), _), notice in zip(going, notices, strict=True):
            before = [*_joined(script[:at]), *script[at][:-1], wrong]
            requests.append(
                acted_out(episode, [*before, _one_line(notice), GO_BACK, *_joined(script[at:])], bare=False)
            )
            starts.append(len(before))
        return [
            e.turns[start:] for e, start in zip(ctx.play_scripted(requests), starts, strict=True) if e.success
        ]


def without_loops(episode: Episode) -> list[str]:
    """Where a page comes again, the action of its last visit."""
    pages = [episode.start, *(step.observation for _, step in episode.steps)][:-1]
    actions, at = [], 0
    while at < len(pages):
        at = max(n for n, page in enumerate(pages) if page == pages[at])
        actions.append(episode.steps[at][0])
        at += 1
    return actions


def _joined(script: ByStep) -> list[str]:
    return [reply for step in script for reply in step]


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split())
