"""Whether a run ends before its steps do: at a budget, or when validation no longer improves."""

from etude.config.recipe import Recipe
from etude.store.run_folder import RunFolder

# The metrics of a step that count towards each budget.
_SPENT = {
    "minutes": ("seconds",),
    "episodes": ("episodes", "episodes_for_values"),
    "tokens": ("tokens_computed",),
}


class Stopping:
    """It begins from the run's records, so a budget holds across resumes."""

    def __init__(self, recipe: Recipe, folder: RunFolder) -> None:
        self._settings, self._folder = recipe.stop, folder
        self._last_stage = recipe.total_steps - recipe.steps
        self._every, self._step = recipe.eval.every, 0
        self._spent = dict.fromkeys(_SPENT, 0.0)
        for metrics in folder.metrics():
            self.add(metrics)

    def add(self, metrics: dict[str, float]) -> None:
        self._step = int(metrics["step"])
        for budget, names in _SPENT.items():
            self._spent[budget] += sum(metrics.get(name, 0) for name in names) / (
                60 if budget == "minutes" else 1
            )

    def reason(self) -> str | None:
        for budget, spent in self._spent.items():
            if (limit := getattr(self._settings, budget)) and spent >= limit:
                return f"it has spent its {limit:,} {budget} (stop.{budget})"
        if (patience := self._settings.patience) and self._step % self._every == 0:
            scores = [
                score for step, score in self._folder.validation_scores().items() if step >= self._last_stage
            ]
            if scores and len(scores) - 1 - scores.index(max(scores)) >= patience:
                return f"validation has not improved in {patience} evaluations (stop.patience)"
        return None
