"""One run: an entry on one seed, from the contest's start to the end of its budget."""

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchmarks.league import files, tutor
from benchmarks.league.meter import MeteredRunner
from benchmarks.league.records import Row
from benchmarks.league.rules import RULES
from benchmarks.league.suite import FOLDER, TUNING_SEED, Entry, digest
from benchmarks.league.warm_start import TRAINED, starting_model, trained_teacher
from etude.collect.judge import Judge
from etude.collect.runner import Runner
from etude.collect.scripted import ScriptedSampler
from etude.config.raw import RawSettings, anchored, get, merge
from etude.config.recipe import Recipe
from etude.config.resolve import resolve
from etude.core.task import Task
from etude.data.tasks.sources import SeededTasks
from etude.report.evaluation import evaluate_policy
from etude.setup.stage_data import StageData
from etude.training.trainer import Trainer

HARDWARE = {"device": "cpu", "threads": 1, "cache_gb": 1}
_GREEDY = {"eval.temperature": 0}
_starts: dict[str, Row] = {}


class _TrainingOnly(SeededTasks):
    """Settings are tuned without a look at the held-out tasks."""

    def held_out(self, count: int | None) -> list[Task]:
        return [replace(self.training(n, -1), id=task.id) for n, task in enumerate(super().held_out(count))]


def recipe_of(entry: Entry, seed: int, *changes: RawSettings) -> Recipe:
    settings = merge(entry.settings, {"seed": seed, "hardware": HARDWARE})
    for change in changes:
        settings = merge(settings, change)
    return resolve({}, anchored(settings, FOLDER))


def play_match(entry: Entry, seed: int, work: Path, on_step: Callable[[Row], None] = lambda _: None) -> Row:
    """Evaluations count towards neither the budget nor the time."""
    contest, model = entry.contest, starting_model(entry.contest, work)
    if get(entry.settings, "method", "teacher") == TRAINED:
        model = merge(model, {"method.teacher": trained_teacher(contest, work)})
    tasks = _TrainingOnly() if seed == TUNING_SEED else SeededTasks()
    helper = tutor.Tutor(RULES[contest.rules])
    recipe = recipe_of(entry, seed, model)
    with MeteredRunner(recipe.env, recipe.agent) as runner, tempfile.TemporaryDirectory() as folder:
        recipe = recipe_of(entry, seed, model, _with_files(entry, seed, runner, Path(folder)))
        if recipe.judge.name:
            runner.judge = Judge(recipe.judge, ScriptedSampler(helper), 1.0)
        helpers = {"expert": None, tutor.NAME: ScriptedSampler(helper)}
        trainer = Trainer(recipe, tasks, runner, StageData(recipe, print), helpers)

        def test(*changes: RawSettings) -> Row:
            return evaluation(recipe_of(entry, seed, model, entry.tested, *changes), tasks, trainer)

        row = {**_at_start(recipe_of(entry, seed, model, entry.tested), test, entry.probe), "curve": []}
        marks, steps, spent, seconds, tokens = entry.marks, 0, [0], 0.0, 0
        while _goes_on(spent, entry.episodes, contest.steps):
            started = time.process_time()
            metrics = trainer.step()
            seconds += time.process_time() - started
            steps, tokens = steps + 1, tokens + metrics["tokens_computed"]
            spent.append(runner.spent)
            on_step(metrics)
            if marks and runner.spent >= marks[0]:
                marks = [mark for mark in marks if mark > runner.spent]
                row["curve"].append({"episodes": runner.spent, "seconds": round(seconds, 1), **test()})
        row |= {"end": test(), "greedy_end": test(_GREEDY)["success"]}
        row |= {"probe": test(entry.probe)} if entry.probe else {}
    costs = {"questions": helper.questions, "steps": steps, "tokens": tokens, "seconds": round(seconds, 1)}
    hardware = trainer.engine.hardware.describe()
    machine = {"cpu": hardware["name"], "precision": hardware["precision"]}
    return {**row, **runner.played, "faults": runner.faults, **costs, **machine}


def _goes_on(spent: list[int], budget: int, offline_steps: int) -> bool:
    """`spent` has the total after each step. A run stops as near to the budget as whole steps allow."""
    steps = len(spent) - 1
    if not steps:
        return True
    if spent[-1] == spent[1] >= budget:
        return steps < offline_steps
    return spent[-1] + spent[-1] / steps / 2 <= budget


def _with_files(entry: Entry, seed: int, runner: MeteredRunner, folder: Path) -> RawSettings:
    if get(entry.settings, "data", "name") == files.PAIRS:
        files.write_pairs(folder / files.PAIRS, runner, SeededTasks(), entry.contest.episodes, seed)
        pairs = len((folder / files.PAIRS).read_text().splitlines())
        return {"data.name": str(folder / files.PAIRS), "method.tasks_per_step": pairs // entry.contest.steps}
    if get(entry.settings, "method", "general") == files.CHAT:
        files.write_chat(folder / files.CHAT)
        return {"method.general": str(folder / files.CHAT)}
    return {}


def _at_start(recipe: Recipe, test: Callable[..., Row], probe: RawSettings | None) -> Row:
    """Entries with one model and agent share it, unless an untrained scorer has a say."""
    settings = recipe.to_raw()
    key = digest([[settings[part] for part in ("seed", "model", "env", "agent", "eval")], probe])
    if key not in _starts or recipe.eval.chooses:
        _starts[key] = {"start": test(), "greedy": test(_GREEDY)["success"]}
        _starts[key] |= {"probe_start": test(probe)} if probe else {}
    return _starts[key]


def evaluation(recipe: Recipe, tasks: SeededTasks, trainer: Trainer) -> Row:
    """`wins` has a bit for each task, in hexadecimal. A fault counts as a loss."""
    engine = trainer.engine
    engine.runner.forget()
    with Runner(recipe.env, recipe.agent) as runner, engine.critics.apart():
        result, episodes = evaluate_policy(
            recipe,
            tasks,
            runner,
            trainer.samplers.present(),
            None,
            reader=engine,
            hints=trainer.position.hints,
        )
    result.require_scored()
    bits = sum(episode.success << n for n, episode in enumerate(episodes))
    row = {"success": result.success_of_all, "tasks": len(episodes), "wins": f"{bits:x}"}
    calls = [int(episode.stats.get("tool_calls", 0)) for episode in episodes]
    if any(calls):
        row["calls"] = round(statistics.fmean(calls), 3)
    return row
