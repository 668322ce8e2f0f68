"""Turns a step's metrics into warnings, and stops a run whose episodes keep failing."""

from collections.abc import Iterator
from typing import Any

from etude.config.recipe import Recipe
from etude.report.findings import Findings
from etude.utils.errors import RunError

REPEAT_AFTER_STEPS = 10


class Health:
    def __init__(self, recipe: Recipe, pack_tokens: int) -> None:
        self._recipe = recipe
        self._warned_at: dict[str, int] = {}
        self._failed_steps, self._findings = 0, Findings(recipe.to_raw())
        self._pack_tokens = pack_tokens

    def warnings(self, metrics: dict[str, Any]) -> list[str]:
        fresh = []
        for kind, message in (*self._findings.after(metrics), *self._of_settings(metrics)):
            if metrics["step"] - self._warned_at.get(kind, -REPEAT_AFTER_STEPS) >= REPEAT_AFTER_STEPS:
                self._warned_at[kind] = metrics["step"]
                fresh.append(message)
        return fresh

    def stop_if_failing(self, metrics: dict[str, Any]) -> None:
        self._failed_steps = self._failed_steps + 1 if metrics["failed"] > metrics["scored"] else 0
        if self._failed_steps >= self._recipe.env.max_failed_steps:
            raise RunError(
                f"Most episodes failed in {self._failed_steps} steps in a row (env.max_failed_steps). "
                f"The error: {metrics['error']}"
            )

    def _of_settings(self, metrics: dict[str, Any]) -> Iterator[tuple[str, str]]:
        if metrics["pack_tokens"] < self._pack_tokens:
            self._pack_tokens = metrics["pack_tokens"]
            yield (
                f"memory {self._pack_tokens}",
                f"Out of memory: micro-batches now take {self._pack_tokens} tokens.",
            )
        if metrics["scored"] and (
            unknown := self._recipe.env.reward_weights.keys() - metrics["reward_parts"].keys()
        ):
            yield (
                "parts",
                f"env.reward_weights names {', '.join(sorted(unknown))}, which no episode was paid.",
            )
