"""One step of any method, in whichever stage it falls: collect, then update."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from etude.collect.runner import Runner
from etude.config.recipe import Recipe
from etude.core.episode import Episode
from etude.core.hints import Hints
from etude.core.policy import ACTOR, REFERENCE, Sampler
from etude.data.episodes.files import read_episode_file, write_episodes
from etude.data.tasks.sources import EpochSampler, Tasks
from etude.distributed.build import assemble
from etude.distributed.rollout_client import RolloutClient
from etude.engine.forward.replay_log import ReplayLog
from etude.engine.parallel.ranks import Ranks
from etude.engine.training.learner import Learner
from etude.report.metrics import mean, outcomes, own_metrics, sampling_metrics, update_metrics
from etude.report.record_scores import score_records
from etude.setup.stage_data import StageData
from etude.training.async_rollouts import AsyncRollouts
from etude.training.context import StepContext
from etude.training.learning_rates import RATES, with_default_rate
from etude.training.observation_loss import predict_observations
from etude.training.speakers import follow_actor
from etude.training.state import StageResources, TrainerState
from etude.utils import files
from etude.utils.errors import RunError


class Trainer:
    """`stage_data` has the records of each stage, and `helpers` the models that methods may name.

    Without `samplers`, it works in this process alone.
    """

    def __init__(
        self,
        recipe: Recipe,
        tasks: Tasks,
        runner: Runner,
        stage_data: StageData | None = None,
        helpers: Mapping[str, Sampler | None] | None = None,
        samplers: RolloutClient | None = None,
    ) -> None:
        self._recipe, self._tasks, self._runner = recipe, tasks, runner
        self._stage_data, self._helpers = stage_data, {} if helpers is None else helpers
        self.samplers = samplers or assemble(recipe, runner, Ranks(), ExitStack(), warn=lambda message: None)
        self._learners, self.engine = self.samplers.learners, self.samplers.learners.engine
        self._ahead: AsyncRollouts | None = None
        self.position = TrainerState()
        self._kept: list[Episode] = []
        self._replay_log: ReplayLog = []
        self.on_progress: Callable[[int, int], None] = lambda finished, total: None
        self.on_learning: Callable[[], None] = lambda: None
        self._enter(self._stage_of(1)[0])

    @property
    def learner(self) -> Learner:
        return self._learners.first.learner

    def close(self) -> None:
        """Stop collecting ahead."""
        if self._ahead:
            self._ahead.close()

    def step(self) -> dict[str, Any]:
        """One whole step of the stage's method. Returns its metrics."""
        self.run_method(self.begin())
        return self.finish()

    def begin(self) -> StepContext:
        """Until the context begins learning, the trainer can still be saved as it was."""
        self._started, self._computed = time.perf_counter(), self._computed_so_far()
        stage, first = self._stage_of(self.position.step + 1)
        if first and self.position.step:
            self._enter(stage)
            self.position, self._kept = replace(self.position, records_drawn=(0, 0), method={}), []
        if first and REFERENCE in self.engine.weights:
            self._learners.copy(ACTOR, REFERENCE)
        # Rounding depends on what is cached, so a step starts from what a checkpoint can bring back.
        with self.engine.roles.use(ACTOR) as model:
            self.engine.runner.restore(model, self._replay_log)
        ctx = StepContext(
            self._resources, self.position, self._kept, self.on_progress, None, self.on_learning
        )
        ctx.sampling = time.perf_counter() - self._started
        self._learners.advance(ctx.step / max(self._stage.steps, ctx.step + 1))
        self.context = ctx
        return ctx

    def run_method(self, ctx: StepContext) -> None:
        if self._ahead:
            ctx.collected = self._ahead.collect(ctx, self.position)
            ctx.sampling = time.perf_counter() - self._started  # The rest was hidden behind updates.
        else:
            ctx.collected = self.method.collect(ctx)
        if not isinstance(ctx.collected, list) or not all(isinstance(e, Episode) for e in ctx.collected):
            raise RunError(f"{self.method.label}.collect must return a list of episodes.")
        ctx.begin_learning()
        self.method.learn(ctx, list(ctx.collected))

    def finish(self) -> dict[str, Any]:
        """End the step and return its metrics."""
        ctx = self.context
        ctx.begin_learning()
        updates_of_method = len(ctx.reports)
        if weight := self._recipe.auxiliary.observation_loss:
            predict_observations(ctx, ctx.recorded, weight)
            losses = (
                report.metrics.get("observation_loss", ()) for report in ctx.reports[updates_of_method:]
            )
            ctx.metrics["observation_loss"] = mean(value for own in losses for value in own)
        updates = update_metrics(ctx.reports[:updates_of_method])
        if updates["gap"] is None:
            updates["gap"] = ctx.measure_gap()
        if not ctx.played:
            follow_actor(self._recipe, self._learners, ctx.updated, {*self.position.trained, *ctx.updated})
        self.position = ctx.position_after(updates["gap"])
        self._replay_log, self._kept = self.engine.runner.replay_log(), ctx.buffer
        played = set(map(id, ctx.played))
        own = [episode for episode in ctx.recorded if id(episode) in played]
        metrics = {
            "step": self.position.step,
            "method": self.method.label,
            **self._timings(ctx),
            **outcomes(own),
            **sampling_metrics(own, ctx.encoded),
            "episodes_demonstrated": len(ctx.recorded) - len(own),
            "episodes_for_values": len(ctx.played) - len(own),
            "tokens_computed": self._computed_so_far() - self._computed,
            "pack_tokens": self.engine.runner.pack_tokens,
        }
        if self._recipe.hardware.staleness:
            metrics["staleness"] = ctx.staleness
        if self._recipe.hardware.rollout_workers and self.samplers.pool:
            metrics["workers_replaced"] = self.samplers.pool.replaced
        return metrics | updates | own_metrics(ctx.metrics, reserved=metrics)

    def validate(self) -> dict[str, float | None]:
        """The metrics of the records that are held out from the present stage, if there are any."""
        data = self._stage_data
        if not (records := data.validation[self._stage_of(self.position.step)[0]] if data else None):
            return {}
        has_reference = any(role.name == REFERENCE for role in self.method.roles())
        scores = score_records(records, self.engine.tokens, self._learners.logprobs, has_reference)
        return {"validation_loss": scores.loss, "validation_accuracy": scores.accuracy}

    def noted(self) -> list[Episode]:
        """The episodes of the step that was just finished, with what it made of their turns."""
        return self.context.annotations.noted(self.context.recorded, self.engine.chat.piece)

    def _timings(self, ctx: StepContext) -> dict[str, float]:
        """Sampling between updates counts as collecting."""
        assert ctx.learning_since
        now, (since, sampled_by_then) = time.perf_counter(), ctx.learning_since
        learning = now - since - (ctx.sampling - sampled_by_then)
        return {
            "seconds": now - self._started,
            "seconds_collect": now - self._started - learning,
            "seconds_sample": ctx.sampling,
            "seconds_learn": learning,
        }

    def save(self, folder: Path) -> None:
        self._learners.save(folder)
        state = {key: value for key, value in vars(self.position).items() if key != "hints"}
        (folder / "state.json").write_text(json.dumps(state, indent=2))
        self.position.hints.save(folder)
        if self._kept:
            write_episodes(folder / "buffer.parquet", self._kept, self.position.step)
        (folder / "cache.json").write_text(json.dumps(self._replay_log, separators=(",", ":")))

    def load(self, folder: Path) -> None:
        self.position = TrainerState(**files.read_json(folder / "state.json"), hints=Hints.saved_in(folder))
        self._enter(self._stage_of(self.position.step + 1)[0])
        self._learners.load(folder, self.position.versions)
        self._replay_log = _read_replay_log(folder / "cache.json")
        self._kept = read_episode_file(buffer) if (buffer := folder / "buffer.parquet").exists() else []

    def _computed_so_far(self) -> int:
        return self._learners.computed + self.samplers.computed

    def _stage_of(self, step: int) -> tuple[int, bool]:
        """The stage's number, and whether `step` is its first."""
        for number, stage in enumerate(self._recipe.stages):
            if step <= stage.steps:
                return number, step == 1
            step -= stage.steps
        return len(self._recipe.stages), step == 1

    def _enter(self, stage: int) -> None:
        """Each stage has a new optimiser."""
        self._stage, train = self._recipe.all_stages[stage], self._recipe.model.train
        self.method, optim = self._stage.method, self._recipe.optim_of(self._stage)
        roles = {
            role.name: with_default_rate(role, self.method.imitates, train, self.engine.width)
            for role in (*self._recipe.roles(), *self._recipe.roles_of(self.method))
        }
        self._learners.enter(list(roles.values()), RATES[train], optim)
        data = self._stage_data
        records = EpochSampler(data.by_stage[stage]) if data and data.by_stage[stage] else None
        extra = EpochSampler(data.general[stage]) if data and data.general[stage] else None
        begun = sum(each.steps for each in self._recipe.stages[:stage])
        self._resources = StageResources(
            self._recipe,
            self._tasks,
            self._runner,
            self._helpers,
            self.samplers,
            records,
            extra,
            begun,
            optim,
            roles,
        )
        self.close()
        lags = self._recipe.hardware.staleness and self.method.supports_async
        self._ahead = AsyncRollouts(self.method, self._resources, begun + self._stage.steps) if lags else None


def _read_replay_log(file: Path) -> ReplayLog:
    """A run that has lost it goes on with an empty cache, which changes only rounding."""
    try:
        return TypeAdapter(ReplayLog).validate_json(file.read_bytes())
    except (OSError, ValidationError):
        return []
