"""Turns a step's figures into warnings, and stops a run whose episodes keep failing."""

from collections.abc import Iterator
from typing import Any

from etude.core.errors import RunError
from etude.methods import METHODS
from etude.methods.policy_gradient import PolicyGradient
from etude.run.recipe import Recipe

REPEAT_AFTER_STEPS = 10
TIED_STEPS_TO_WARN = 3
BLIND_STEPS_TO_WARN = 8
MAX_GAP = 0.2


class Health:
    def __init__(self, recipe: Recipe, pack_tokens: int) -> None:
        self._recipe = recipe
        self._warned_at: dict[str, int] = {}
        self._failed_steps = self._tied_steps = self._blind_steps = 0
        self._had_signal = False
        self._pack_tokens = pack_tokens

    def warnings(self, metrics: dict[str, Any]) -> list[str]:
        fresh = []
        for kind, message in self._findings(metrics):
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

    def _findings(self, metrics: dict[str, Any]) -> Iterator[tuple[str, str]]:
        self._tied_steps = self._tied_steps + 1 if metrics["tied_share"] == 1 else 0
        self._had_signal |= metrics["tied_share"] not in (1, None)
        fits = not issubclass(METHODS[metrics["method"]], PolicyGradient)
        if (
            fits
            and not metrics["updates"]
            and not metrics.get("critic_updates")
            and (metrics["success"] or 0) < 1
        ):
            yield "nothing", "This step found nothing to learn from. If this lasts, begin with stages=sft."
        # Late in a run a single tied step is ordinary.
        if not fits and self._tied_steps >= (TIED_STEPS_TO_WARN if self._had_signal else 1):
            if metrics["success"] < 1:
                yield (
                    "tied",
                    "No learning signal: every group tied. If this lasts, raise method.explore, "
                    "method.group_size or env.max_turns, or reward partial progress.",
                )
            elif not self._had_signal:
                yield "solved", "No learning signal: every group tied, since every episode already succeeds."
        self._blind_steps = self._blind_steps + 1 if (metrics.get("explained_variance") or 0) < 0 else 0
        if self._blind_steps >= BLIND_STEPS_TO_WARN:
            yield (
                "critic",
                "The critic keeps predicting returns worse than a constant would. Try method.critic_steps, "
                "method.critic=adapter, or an agent that shows it more.",
            )
        if metrics["failed"]:
            yield (
                "failed",
                f"{metrics['failed']} of {metrics['episodes']} episodes failed: {metrics['error']}",
            )
        if (metrics["truncated_share"] or 0) > 0.5:
            yield "cut", f"{metrics['truncated_share']:.0%} of replies were cut off. See agent.max_tokens."
        if full := metrics["endings"].get("context"):
            yield "context", f"{full} episodes filled the context and ended early. Try agent=window."
        if metrics["pack_tokens"] < self._pack_tokens:
            self._pack_tokens = metrics["pack_tokens"]
            yield f"memory {self._pack_tokens}", f"Out of memory: passes now take {self._pack_tokens} tokens."
        if metrics["updates_nonfinite"]:
            yield "nonfinite", "An update was skipped because its gradient was not finite."
        if (metrics["gap"] or 0) > MAX_GAP:
            yield (
                "gap",
                f"Sampler and learner differ by {metrics['gap']:.2f} nats. Try hardware.precision=fp32.",
            )
        if metrics["scored"] and (
            unknown := self._recipe.env.reward_weights.keys() - metrics["reward_parts"].keys()
        ):
            yield (
                "parts",
                f"env.reward_weights names {', '.join(sorted(unknown))}, which no episode was paid.",
            )
