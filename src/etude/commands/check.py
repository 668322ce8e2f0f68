"""`etude check`: whether an environment is fit to train on, found by playing it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from etude.collect.preflight import Preflight
from etude.collect.request import Divergence, RolloutRequest, fork
from etude.collect.runner import Runner
from etude.collect.scripted import ScriptedSampler, uniform
from etude.config.held_out import describe_left_out
from etude.config.raw import RawSettings
from etude.config.recipe import Recipe
from etude.config.resolve import resolve
from etude.core.episode import Episode, groups_of, tied
from etude.core.policy import Sampler
from etude.core.task import Task
from etude.data.tasks.sources import ListedTasks, Tasks, for_collecting
from etude.data.tasks.split_names import TRAIN
from etude.envs.rewards.text import words
from etude.envs.tasks.fields import answers_of
from etude.envs.tasks.multiple_choice import choices_in
from etude.report.findings import SOLVED
from etude.report.metrics import outcomes
from etude.report.progress import Progress
from etude.setup.agent_defaults import with_agent_defaults
from etude.setup.form_differences import differences_of
from etude.setup.preflight import preflight_of
from etude.setup.stage_data import StageData
from etude.setup.startup import sampler_of, started
from etude.store.run_folder import starting_settings
from etude.utils.errors import RunError, UsageError
from etude.utils.seeds import derive

TASKS, SAMPLES = 8, 8
# Held-out and training tasks whose starts are compared.
COMPARED = 32
Status = Literal["pass", "warn", "fail"]
_RANDOM = ScriptedSampler(uniform)


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    detail: str


@dataclass(frozen=True)
class Report:
    """`fit` unless a finding failed."""

    fit: bool
    findings: list[Finding]


def run_check(overrides: RawSettings, recipe_name: str | None = None) -> Report:
    recipe = resolve(starting_settings(recipe_name, overrides) if recipe_name else {}, overrides)
    if not recipe.has_env:
        raise UsageError("There is no environment to check. Name one with env=NAME.")
    tasks = for_collecting(recipe.tasks())
    findings = []
    with Progress() as progress:
        stage_data = StageData(recipe, progress.warn, say=progress.say)
        recipe = with_agent_defaults(recipe, tasks, stage_data)
        try:
            with started(recipe, tasks, progress) as runner:
                progress.activity("checking")
                if recipe.data.name:
                    findings.append(_form(recipe, stage_data, preflight_of(recipe, tasks, runner)))
                for finding in _Checker(recipe, tasks, runner, progress).findings():
                    findings.append(finding)
        except RunError as error:
            findings.append(Finding("runs", "fail", str(error)))
    return Report(all(finding.status != "fail" for finding in findings), findings)


def _form(recipe: Recipe, stage_data: StageData, preflight: Preflight) -> Finding:
    if recipe.data.form != "auto":
        return Finding("form", "warn", f"with data.form={recipe.data.form}, the records are not compared")
    if differences := differences_of(recipe, stage_data, preflight):
        return Finding("form", "fail", "; ".join(differences))
    return Finding("form", "pass", "the records have the agent's system prompt, tools and way of answering")


class _Checker:
    def __init__(self, recipe: Recipe, tasks: Tasks, runner: Runner, progress: Progress) -> None:
        self._recipe, self._tasks, self._runner, self._progress = recipe, tasks, runner, progress
        # A judge need not repeat itself, and is asked only where rewards are compared.
        self._judge, runner.judge = runner.judge, list
        self._requests = [
            RolloutRequest(tasks.training(n, recipe.seed), derive(recipe.seed, "check", n, sample), n, sample)
            for n in range(TASKS)
            for sample in range(SAMPLES)
        ]

    def findings(self) -> Iterator[Finding]:
        played = self._runner.play(self._requests, _RANDOM)
        faults = [episode for episode in played if episode.failed]
        if faults:
            detail = f"{len(faults)} of {len(played)} episodes of a random policy failed: {faults[0].error}"
            yield Finding("runs", "fail", detail)
        else:
            yield Finding("runs", "pass", f"{len(played)} episodes of a random policy ran without a fault")
        if len(faults) == len(played):
            return
        yield self._repeatable(played)
        yield self._forks([episode for episode in played if not episode.failed and episode.turns][::SAMPLES])
        yield self._held_out(runs=not faults)
        variance, played = self._variance(played)
        yield self._ends(played)
        yield variance

    def _repeatable(self, played: list[Episode]) -> Finding:
        again = self._runner.play(self._requests[::-1], _RANDOM)[::-1]
        for one, other in zip(played, again, strict=True):
            if one.failed or other.failed:
                continue
            if one.start != other.start or one.steps != other.steps:
                what = "another start" if one.start != other.start else "other results for the same actions"
                detail = f"task {one.task.id} gave {what}. Draw from random.Random(task.seed)"
                return Finding("repeatable", "fail", detail)
        return Finding("repeatable", "pass", "played again in another order, every episode was the same")

    def _forks(self, episodes: list[Episode]) -> Finding:
        try:
            self._runner.play([fork(episode, len(episode.turns) - 1, 0) for episode in episodes], _RANDOM)
        except Divergence as error:
            return Finding("forks", "fail", str(error))
        return Finding("forks", "pass", f"{len(episodes)} episodes were replayed to their last turn")

    def _held_out(self, runs: bool) -> Finding:
        """Faults of held-out episodes are news only where the environment `runs` on training tasks."""
        if isinstance(self._tasks, ListedTasks) and self._tasks.test_file:
            return Finding(
                "held out", "fail", "env.tasks is a test file by its name, and is never trained on"
            )
        if isinstance(self._tasks, ListedTasks) and (count := self._tasks.left_out[TRAIN]):
            detail = f"{count} training tasks ask a held-out question. Training would leave them out"
            return Finding("held out", "fail", detail)
        held_out = list(dict.fromkeys(self._tasks.held_out(COMPARED)))
        training = [self._tasks.training(n, self._recipe.seed) for n in range(COMPARED)]
        tested, trained = self._stories(held_out), self._stories(training)
        if 2 * len(tested) <= len(held_out):
            detail = f"{len(held_out) - len(tested)} of {len(held_out)} held-out episodes were faults"
            return Finding("held out", "fail" if runs else "warn", detail)
        same = sum(_story(episode) in set(map(_story, trained)) for episode in tested)
        listed = isinstance(self._tasks, ListedTasks)
        if same and len({_story(e) for e in (*tested, *trained)}) == 1 and any(e.reward for e in tested):
            return Finding(
                "held out", "fail", "every task plays alike, so held-out ones are the training ones"
            )
        if len(tested) > 1 and all(map(_shows_answer, tested)):
            return Finding("held out", "warn", "each task's first observation holds its answer")
        if same:
            advice = (
                "name the fields that make a question in eval.question"
                if listed
                else "read task.split to keep them apart"
            )
            detail = (
                f"{same} of {len(tested)} held-out tasks played like a training task. If they are the same"
            )
            return Finding("held out", "warn", f"{detail} problems, {advice}")
        if left_out := describe_left_out(self._tasks):
            return Finding("held out", "warn", " ".join(left_out))
        detail = f"none of {len(tested)} held-out tasks played like one of {len(trained)} training tasks"
        return Finding("held out", "pass", detail)

    def _stories(self, tasks: Sequence[Task]) -> list[Episode]:
        """One sampling seed for all, so that the same problem gives the same episode."""
        episodes = self._runner.play([RolloutRequest(task, 0, n) for n, task in enumerate(tasks)], _RANDOM)
        return [episode for episode in episodes if not episode.failed]

    def _variance(self, played: list[Episode]) -> tuple[Finding, list[Episode]]:
        """The model is loaded only if chance is not enough. Also returns all that has been played."""
        who, episodes = "a random policy", self._judge(played)
        if not _untied(episodes) and self._recipe.all_stages[0].method.imitates:
            detail = "every group of a random policy tied, so imitation must bring the first successes"
            return Finding("reward variance", "warn", detail), played
        if not _untied(episodes):
            with sampler_of(self._recipe.model, self._recipe.hardware, self._progress) as sampler:
                who, episodes = self._recipe.model.name, self._judge(self._play(sampler))
            played = played + episodes
        if 2 * len(faults := [episode for episode in episodes if episode.failed]) >= len(episodes):
            detail = f"{len(faults)} of {len(episodes)} episodes under {who} were faults: {faults[0].error}"
            return Finding("reward variance", "fail", detail), played
        detail = f"rewards differ within {_untied(episodes)} of {TASKS} groups of {SAMPLES} under {who}"
        if _untied(episodes):
            return Finding("reward variance", "pass", detail), played
        advice = "Reward partial progress, add easier tasks, or try another model"
        if (success := outcomes(episodes)["success"]) >= SOLVED:
            advice = f"{success:.0%} of its episodes already succeed, so add harder tasks"
        return Finding("reward variance", "fail", f"{detail} or a random policy. {advice}"), played

    def _ends(self, played: list[Episode]) -> Finding:
        if not _ended(played) and hasattr(self._recipe.env.target, "expert"):
            played = played + self._play(None, SAMPLES)
        count, limit = _ended(played), self._recipe.env.max_turns
        detail = f"{count} of {len(played)} episodes ended by themselves within env.max_turns={limit}"
        return Finding("ends", "pass" if count else "fail", detail)

    def _play(self, sampler: Sampler | None, every: int = 1) -> list[Episode]:
        requests = self._requests[::every]
        return self._runner.play(
            requests, sampler, on_progress=lambda n: self._progress.episodes(n, len(requests))
        )


def _ended(episodes: Sequence[Episode]) -> int:
    return sum(episode.ending in ("done", "truncated") for episode in episodes)


def _untied(episodes: Sequence[Episode]) -> int:
    return sum(not tied(group) for group in groups_of(episodes))


def _story(episode: Episode) -> str:
    return repr((episode.start, episode.steps))


def _shows_answer(episode: Episode) -> bool:
    """Listed choices and a passage to read are meant to hold it."""
    if choices_in(episode.task.data) or episode.task.data.get("context"):
        return False
    try:
        answers = answers_of(episode.task)
    except UsageError:
        return False
    shown = " ".join(words(episode.start.text if episode.start else ""))
    return any(f" {' '.join(words(answer))} " in f" {shown} " for answer in answers)
