"""Held-out evaluation, through the same runner and agent as training."""

import hashlib
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.collect.play import Play
from etude.collect.runner import Runner
from etude.core.episode import Episode
from etude.core.errors import RunError
from etude.core.policy import Sampler
from etude.core.seeds import derive
from etude.data.tasks import Tasks
from etude.run.folder import library_versions
from etude.run.metrics import outcomes
from etude.run.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """`success`, its 95% interval and the rewards are over scored episodes. `setup` says what was run.

    `overlap` counts the held-out tasks that are also training tasks, and `error` is the first fault.
    """

    step: int | None
    episodes: int
    scored: int
    failed: int
    success: float | None
    success_of_all: float
    success_interval: Sequence[float]
    reward_mean: float | None
    reward_parts: dict[str, float]
    endings: dict[str, int]
    error: str | None
    tasks: int
    overlap: int
    setup: dict[str, Any]

    def require_scored(self) -> None:
        if not self.scored:
            raise RunError(f"All {self.episodes} held-out episodes failed. The first error: {self.error}")


def wilson_interval(wins: int, total: int, z: float = 1.959964) -> list[float]:
    if not total:
        return [0.0, 1.0]
    middle = (wins + z * z / 2) / (total + z * z)
    half = z * math.sqrt(wins * (total - wins) / total + z * z / 4) / (total + z * z)
    return [middle - half if wins else 0.0, middle + half if wins < total else 1.0]


def evaluate_policy(
    recipe: Recipe,
    tasks: Tasks,
    runner: Runner,
    sampler: Sampler,
    step: int | None,
    on_progress: Callable[[int, int], None] = lambda finished, total: None,
) -> tuple[Evaluation, list[Episode]]:
    """Seeds do not depend on the step, so two evaluations differ only by the weights."""
    held_out = tasks.held_out(recipe.eval.episodes)
    plays = [Play(task, derive(recipe.seed, "eval", task.id, n), n) for n, task in enumerate(held_out)]
    episodes = runner.play(
        plays, sampler, recipe.eval.temperature, lambda done: on_progress(done, len(plays))
    )
    counts = outcomes(episodes)
    wins = sum(episode.success for episode in episodes)
    layer = recipe.to_layer()
    setup = {
        "model": layer["model"],
        "env": {
            key: value for key, value in layer["env"].items() if not isinstance(value, list) or key != "tasks"
        },
        "env_version": _source_digest(recipe.env.target),
        "agent": layer["agent"],
        "temperature": recipe.eval.temperature,
        "seed": recipe.seed,
        "tasks": tasks.fingerprint,
        "libraries": library_versions(),
    }
    result = Evaluation(
        step=step,
        **counts,
        success_of_all=wins / len(episodes),
        success_interval=wilson_interval(wins, counts["scored"]),
        tasks=len({task.id for task in held_out}),
        overlap=tasks.overlap,
        setup=setup,
    )
    return result, episodes


def _source_digest(target: Any) -> str | None:
    try:
        return hashlib.sha256(Path(inspect.getfile(target)).read_bytes()).hexdigest()[:16]
    except (OSError, TypeError):
        return None
