"""One step of any method: collect, then update. The trainer is the method's `Context`."""

import copy
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from etude.collect.play import Play
from etude.collect.runner import Runner
from etude.core.episode import Episode
from etude.core.policy import ACTOR, Tokens
from etude.core.seeds import derive
from etude.core.task import Task
from etude.data.tasks import Tasks
from etude.engine.engine import Engine
from etude.engine.learner import Learner
from etude.engine.path import Journal
from etude.engine.sampler import LocalSampler
from etude.engine.state import load_state, save_state
from etude.run import files
from etude.run.metrics import mean, outcomes, sampling_figures, update_figures
from etude.run.recipe import Recipe

LEARNING_RATES = {"lora": 5e-4, "full": 1e-5}
GAP_SAMPLE_TURNS = 4


@dataclass(frozen=True)
class Position:
    """With the weights and the optimiser, this is a run's whole state between two steps."""

    step: int = 0
    tasks_drawn: int = 0
    gap: float | None = None
    versions: dict[str, int] = field(default_factory=dict)
    method: dict[str, Any] = field(default_factory=dict)


class Trainer:
    def __init__(self, recipe: Recipe, tasks: Tasks, runner: Runner) -> None:
        roles = recipe.method.roles()
        self.engine = Engine(recipe.model, recipe.hardware, roles, derive(recipe.seed, "weights"))
        self.learner = Learner(self.engine, roles, LEARNING_RATES[recipe.model.train])
        self.position = Position()
        self._journal: Journal = []
        self.on_progress: Callable[[int, int], None] = lambda finished, total: None
        self.max_tokens = recipe.agent.max_tokens
        self._recipe, self._tasks, self._runner = recipe, tasks, runner

    def collect(self) -> list[Episode]:
        """Begin the next step. Until `learn` is called, the trainer can still be saved as it was."""
        self._started, self._computed = time.perf_counter(), self.engine.path.computed
        # Rounding depends on what is cached, so a step starts from what a checkpoint can bring back.
        with self.engine.roles.use(ACTOR) as model:
            self.engine.path.restore(model, self._journal)
        self._sampling = time.perf_counter() - self._started
        self.seed = derive(self._recipe.seed, "step", self.position.step + 1)
        self.state = copy.deepcopy(self.position.method)
        self.figures: dict[str, float] = {}
        self._tasks_drawn, self._gap = self.position.tasks_drawn, self.position.gap
        self._played: list[Episode] = []
        return self._recipe.method.collect(self)

    def learn(self, episodes: list[Episode]) -> dict[str, Any]:
        """Finish the step and return its metrics."""
        collected = time.perf_counter()
        figures = update_figures(
            [self.learner.update(u) for u in self._recipe.method.updates(episodes, self)]
        )
        if figures["gap"] is None:
            figures["gap"] = self._measure_gap()
        gap = self._gap if figures["gap"] is None else figures["gap"]
        self.position = Position(
            self.position.step + 1, self._tasks_drawn, gap, dict(self.engine.versions), self.state
        )
        self._journal = self.engine.path.journal()
        now = time.perf_counter()
        return {
            "step": self.position.step,
            "seconds": now - self._started,
            "seconds_collect": collected - self._started,
            "seconds_sample": self._sampling,
            "seconds_learn": now - collected,
            **outcomes(episodes),
            **sampling_figures(episodes),
            "tokens_computed": self.engine.path.computed - self._computed,
            "pack_tokens": self.engine.path.pack_tokens,
            **figures,
            **self.figures,
        }

    def save(self, folder: Path) -> None:
        save_state(folder, self.engine.roles, self.learner.optimizers)
        (folder / "state.json").write_text(json.dumps(asdict(self.position), indent=2))
        (folder / "cache.json").write_text(json.dumps(self._journal, separators=(",", ":")))

    def load(self, folder: Path) -> None:
        self.position = Position(**files.read_json(folder / "state.json"))
        load_state(folder, self.engine.roles, self.learner.optimizers)
        self.engine.versions.clear()
        self.engine.versions.update(self.position.versions)
        self._journal = _read_journal(folder / "cache.json")

    def draw(self, count: int) -> list[tuple[int, Task]]:
        places = range(self._tasks_drawn, self._tasks_drawn + count)
        self._tasks_drawn += count
        return [(place, self._tasks.training(place, self._recipe.seed)) for place in places]

    def play(self, plays: Sequence[Play]) -> list[Episode]:
        sampler = LocalSampler(self.engine)
        episodes = self._runner.play(plays, sampler, on_progress=lambda n: self.on_progress(n, len(plays)))
        self._played += episodes
        self._sampling += sampler.seconds
        return episodes

    def logprobs(self, role: str, turns: Sequence[Tokens]) -> list[list[float]]:
        return self.engine.logprobs(role, turns)

    @property
    def gap(self) -> float:
        if self._gap is None:
            self._gap = self._measure_gap()
        return self._gap or 0.0

    def _measure_gap(self) -> float | None:
        """From a few turns, for when no update has measured it in passing."""
        tokens = (t.reply.tokens for episode in self._played for t in episode.turns if t.role == ACTOR)
        turns = [t for t in tokens if t and t.decisions and t.version == self.engine.versions[ACTOR]]
        turns = turns[:GAP_SAMPLE_TURNS]
        pairs = zip(turns, self.logprobs(ACTOR, turns), strict=True)
        return mean(
            abs(a - b) for turn, now in pairs for a, b in zip(turn.decision_logprobs, now, strict=True)
        )


def _read_journal(file: Path) -> Journal:
    """A run that has lost it goes on with an empty cache, which changes only rounding."""
    try:
        return TypeAdapter(Journal).validate_json(file.read_bytes())
    except (OSError, ValidationError):
        return []
