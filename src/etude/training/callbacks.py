"""The user's functions that are called after each step, and may add metrics or end the run."""

from collections.abc import Mapping, Sequence
from typing import Any

from etude.config.sections import CallbackSettings
from etude.core.episode import Episode
from etude.report.metrics import own_metrics
from etude.utils.errors import RunError, Stop


class Callbacks:
    """`stop` is the reason that one of them gave for ending the run."""

    def __init__(self, settings: CallbackSettings) -> None:
        self._functions = settings.functions()
        self.stop: str | None = None

    def metrics(self, metrics: Mapping[str, object], episodes: Sequence[Episode]) -> dict[str, Any]:
        """The step's, with theirs. Each function sees those of the ones before it."""
        found = dict(metrics)
        for name, function in self._functions.items():
            try:
                given = function(dict(found), list(episodes))
            except Stop as stop:
                self.stop = str(stop) or f"{name} asked for it"
                continue
            if not isinstance(given, Mapping | None):
                raise RunError(
                    f"The callback {name} must return a dict of metrics or None, not {given!r:.80}."
                )
            found |= own_metrics(given or {}, reserved=found, holder=f"The result of {name}")
        return found
