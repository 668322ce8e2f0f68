"""What a run shows while it works, on standard error: a line a step, and a live bar on a terminal."""

import math
import shlex
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import rich.progress
from rich.console import Console

from etude.config.recipe import Recipe
from etude.report.evaluation import Evaluation
from etude.report.result import TrainResult
from etude.store.run_folder import RunFolder
from etude.utils.text import printable

# Off a terminal there is no bar, so a training run that has been quiet this long says how far it is.
QUIET_SECONDS = 60
TICK_SECONDS = 0.5


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h {minutes % 60:02d}m" if minutes >= 60 else f"{minutes}m {rest:02d}s"


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _describe_tasks(result: Evaluation) -> str:
    if result.tasks_listed is None:
        return f"{result.tasks} generated tasks"
    part = f" of {result.tasks_listed}" if result.tasks < result.tasks_listed else ""
    trained = f", {result.overlap} of them trained on" if result.overlap else ""
    return f"{result.tasks}{part} tasks ({printable(result.split)}){trained}"


def describe_evaluation(result: Evaluation) -> str:
    low, high = result.success_interval
    text = f"{result.success:.1%} of {result.episodes} episodes (95% interval {low:.1%} to {high:.1%})"
    text += f", mean reward {_number(result.reward_mean, '.3f')}"
    if result.failed:
        text += f" of the {result.scored} scored; {result.failed} were faults, and count as failures"
    text += f"; {_describe_tasks(result)}"
    if not math.isclose(first := result.pass_at_k.get("1", result.success), result.success, abs_tol=1e-9):
        text += f"; pass@1 {first:.1%}"
    if (k := len(result.pass_at_k)) > 1:
        text += f"; pass@{k} {result.pass_at_k[str(k)]:.1%}, pass^{k} {result.pass_all_k[str(k)]:.1%}"
    return text


def describe_records(loss: float | None, accuracy: float | None) -> str:
    return f"loss {_number(loss, '.3f')}" + (
        "" if accuracy is None else f", preference accuracy {accuracy:.1%}"
    )


def _describe_cost(result: TrainResult) -> list[str]:
    sampling, learning = result.seconds_sample / result.seconds, result.seconds_learn / result.seconds
    rest = max(1 - sampling - learning, 0)
    return [
        f"  time    {sampling:.0%} sampling, {learning:.0%} updates, {rest:.0%} environments and agents",
        f"  tokens  {result.tokens_seen:,} seen, {result.tokens_computed:,} computed",
    ]


def describe_result(result: TrainResult) -> str:
    folder = shlex.quote(str(result.folder))
    episodes = f", {result.episodes} episodes" if result.episodes else ""
    lines = [
        f"Trained for {result.steps} steps{episodes}, in {duration(result.seconds)}.",
        *(_describe_cost(result) if result.seconds else ()),
    ]
    if result.stopped_because:
        lines.append(f"It stopped early: {printable(result.stopped_because)}.")
    if result.validation:
        lines.append(f"Held-out records: {describe_records(**result.validation)}")
    if not result.after:
        if result.best_step not in (None, result.steps):
            lines.append(f"  step {result.best_step} did better: use it with --checkpoint best")
        return "\n".join([*lines, f"Next: etude eval {folder} env=NAME, or etude export {folder} DIR"])
    held_out = {"before": result.before, "after": result.after}
    lines.append("Held-out success")
    lines += [f"  {when:<8}{describe_evaluation(found)}" for when, found in held_out.items() if found]
    if result.after.failed:
        lines.append(f"  the first fault after training: {printable(result.after.error or '')}")
    for stage in result.stages if len(result.stages) > 1 else ():
        start, end = stage.before.success, stage.after.success
        lines.append(
            f"  {stage.method} took it from {start:.1%} to {end:.1%}: {100 * (end - start):+.1f} points"
        )
    if result.random_success is not None:
        lines.append(f"  a random policy reaches {result.random_success:.1%}")
    if result.best_step not in (None, result.steps):
        lines.append(f"  step {result.best_step} did better: use it with --checkpoint best")
    return "\n".join(
        [*lines, f"Next: etude view {folder}, etude eval {folder}, or etude export {folder} DIR"]
    )


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit, but a run goes on when nobody reads its progress."""
        self.quiet = True


class Progress:
    def __init__(self) -> None:
        self._console = _Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.fields[detail]}", markup=False),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=None, detail="")
        self._recent: deque[float] = deque(maxlen=5)
        self._steps = 0
        self._activity, self._episodes, self._left = "starting", "", ""
        self._computed: Callable[[], int] = lambda: 0
        self._computed_before, self._last_line = 0, time.monotonic()
        self._ended = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> Self:
        self._bar.start()
        self._ticker.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        self._ticker.join()
        if not self._bar.disable:
            self._bar.stop()

    def say(self, text: str, style: str | None = None) -> None:
        self._last_line = time.monotonic()
        with suppress(OSError):  # The terminal has hung up.
            self._console.print(printable(text), style=style)

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}", "yellow")

    def activity(self, name: str) -> None:
        self._activity, self._episodes, self._computed_before = name, "", self._computed()
        self._bar.update(self._task, description=name, detail=self._detail())

    def count_tokens(self, computed: Callable[[], int]) -> None:
        """`computed` gives the model's count so far, which moves in an update too."""
        self._computed = computed

    def episodes(self, finished: int, total: int) -> None:
        self._episodes = f"{finished}/{total} episodes"
        self._bar.update(self._task, detail=self._detail())

    def _detail(self) -> str:
        tokens = self._computed() - self._computed_before
        return "  ".join(filter(None, [self._episodes, f"{tokens:,} tokens" if tokens else "", self._left]))

    def _tick(self) -> None:
        while not self._ended.wait(TICK_SECONDS):
            self._bar.update(self._task, detail=self._detail())
            if self._bar.disable and self._steps and time.monotonic() - self._last_line > QUIET_SECONDS:
                self.say(f"  still at {self._activity}  {self._detail()}")

    def begin(self, recipe: Recipe, folder: RunFolder, step: int) -> None:
        self._steps = recipe.total_steps
        self._bar.update(self._task, total=recipe.total_steps + 1, completed=step)
        where = "{device}, {precision}".format(**folder.info["hardware"])
        where += f", {learners} learners" if (learners := folder.info["hardware"]["learners"]) > 1 else ""
        env = recipe.env.name.rpartition(":")[2] if recipe.has_env else recipe.data.name
        methods = ", then ".join(stage.method.label for stage in recipe.all_stages)
        self.say(f"Training {recipe.model.name} on {env} with {methods} ({where})", "bold")
        self.say(f"Run folder: {folder.path}" + (f", resuming after step {step}" if step else ""))

    def step(self, metrics: dict[str, Any]) -> None:
        self._step_line(metrics)
        if "validation_loss" in metrics:
            scores = describe_records(metrics["validation_loss"], metrics["validation_accuracy"])
            self.say(f"held-out records at step {metrics['step']}: {scores}")

    def _step_line(self, metrics: dict[str, Any]) -> None:
        self._recent.append(metrics["seconds"])
        self._left = f"{duration(statistics.fmean(self._recent) * (self._steps - metrics['step']))} left"
        self._bar.update(self._task, completed=metrics["step"])
        played = (
            f"  success {_number(metrics['success'], '.0%'):>4}"
            f"  reward {_number(metrics['reward_mean'], '.2f')}"
            f"  tied {_number(metrics['tied_share'], '.0%'):>4}"
            f"  entropy {_number(metrics['entropy'], '.2f')}"
        )
        played += f"  faults {metrics['failed']}/{metrics['episodes']}" if metrics["failed"] else ""
        summary = played if metrics["episodes"] else f"  loss {_number(metrics['loss'], '.3f')}"
        step = f"step {metrics['step']:>{len(str(self._steps))}}/{self._steps}"
        self.say(f"{step}{summary}  {metrics['seconds']:.1f}s  {self._left}")

    def evaluation(self, result: Evaluation) -> None:
        self.say(f"held-out at step {result.step}: {describe_evaluation(result)}", "cyan")
        if result.failed:
            self.warn(f"The first held-out fault: {result.error}")

    def stopped(self, folder: RunFolder, step: int) -> None:
        self.say(
            f"Saved up to step {step}. Continue with: etude train --resume {shlex.quote(str(folder.path))}"
        )
