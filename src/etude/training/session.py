"""The one training loop: step, record, evaluate, checkpoint.

Records are written before the checkpoint that covers them. A resume drops what lies past its checkpoint
and does those steps again.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict
from itertools import accumulate

from etude.collect.runner import Runner
from etude.collect.scripted import ScriptedSampler, uniform
from etude.config.recipe import Recipe
from etude.data.tasks.sources import Tasks
from etude.engine.model.roles import Adapters
from etude.methods.context import Context
from etude.methods.own_loop import OWN_LOOP
from etude.report.evaluation import Evaluation, evaluate_policy
from etude.report.health import Health
from etude.report.progress import Progress
from etude.report.result import TrainResult
from etude.report.trackers import Trackers
from etude.store import checkpoints
from etude.store.digests import Outputs
from etude.store.run_folder import RunFolder, by_step, step_name
from etude.training.annotations import Annotations
from etude.training.callbacks import Callbacks
from etude.training.context import StepContext
from etude.training.oom import explaining_memory
from etude.training.stopping import Stopping
from etude.training.trainer import Trainer
from etude.utils import files
from etude.utils.errors import RunError, describe
from etude.utils.interrupts import finishing_first, stopping_on_signals
from etude.utils.loading import holding_code


class Session:
    """A run in progress, as `etude.train_with` hands it to a loop."""

    def __init__(
        self,
        recipe: Recipe,
        tasks: Tasks,
        runner: Runner,
        trainer: Trainer,
        folder: RunFolder,
        progress: Progress,
    ) -> None:
        self._recipe, self._tasks, self._runner = recipe, tasks, runner
        self._trainer, self._folder, self._progress = trainer, folder, progress
        self._health = Health(recipe, trainer.engine.runner.pack_tokens)
        self._stage_ends = list(accumulate(stage.steps for stage in recipe.all_stages))
        self._outputs = Outputs(recipe.to_raw(), folder.contents())
        self._callbacks = Callbacks(recipe.callbacks)
        self._in_step, self._between_steps = False, True
        self._holding_interrupts = ExitStack()
        trainer.on_progress, trainer.on_learning = progress.episodes, self._hold_interrupts
        progress.count_tokens(lambda: trainer.engine.runner.computed)

    @property
    def _step(self) -> int:
        return self._trainer.position.step

    def steps(self) -> Iterator[Context]:
        """A context for each step that is left. Asking for the next records, evaluates and saves the last.

        After an exception the step is done again from its start. Leaving the loop early ends the run.
        """
        for ctx in self._contexts():
            if self._trainer.method.name == OWN_LOOP:
                yield ctx
            else:
                self._trainer.run_method(ctx)

    def _contexts(self) -> Iterator[StepContext]:
        self._end_step()
        while self._step < self._recipe.total_steps:
            if reason := self._callbacks.stop or self._stopping.reason():
                self._folder.note(stopped_because=reason)
                return
            self._progress.activity(f"step {self._step + 1}")
            self._in_step = True
            yield self._trainer.begin()
            self._end_step()

    @stopping_on_signals()
    @holding_code()
    def run(self, loop: "Callable[[Session], object] | None" = None) -> TrainResult:
        """Without a `loop`, each step is the recipe's method.

        :meta private:
        """
        folder, engine = self._folder, self._trainer.engine
        if saved := by_step(folder.checkpoints):
            self._trainer.load(saved[max(saved)])
        folder.rewind(self._step)
        self._stopping = Stopping(self._recipe, folder)
        hardware = {**engine.hardware.describe(), "learners": engine.ranks.size}
        trains = engine.describe_trained()
        folder.note(
            state="running",
            error=None,
            stopped_because=None,
            hardware=hardware,
            path=engine.runner.name,
            trains=trains,
        )
        if weight_sync := self._trainer.samplers.weight_sync:
            weight_sync.folder = folder.path / f"{files.PARTIAL}served"
        self._sinks = Trackers(self._recipe.sinks, folder, self._step, self._progress.warn)
        try:
            self._progress.begin(self._recipe, folder, self._step)
            self._progress.say(f"It trains {trains}")
            with files.writing(folder.path), explaining_memory():
                self._evaluate_if_due()
                with self._holding_interrupts:
                    (loop or _follow_recipe)(self)
                    self._end_step()
                self._evaluate_if_due(last=True)
                self._checkpoint()
        except BaseException as error:
            interrupted = isinstance(error, KeyboardInterrupt)
            # The cause may be a full disk, and must not be hidden by a second error.
            with suppress(Exception):
                if self._between_steps:
                    self._checkpoint()
            with suppress(OSError, RunError):
                state = "interrupted" if interrupted else "failed"
                folder.note(state=state, error=None if interrupted else describe(error))
            self._progress.stopped(folder, max(by_step(folder.checkpoints), default=0))
            raise
        finally:
            self._trainer.close()
            self._sinks.close()
        folder.note(state="finished")
        return TrainResult.of(folder)

    def _hold_interrupts(self) -> None:
        self._holding_interrupts.enter_context(finishing_first())
        self._between_steps = False

    def _end_step(self) -> None:
        if not self._in_step:
            return
        metrics, episodes = self._trainer.finish(), self._trainer.noted()
        validation = self._trainer.validate() if self._evaluation_is_due() else {}
        metrics = self._callbacks.metrics(metrics | validation, episodes)
        self._folder.record_step(metrics, episodes)
        self._stopping.add(metrics)
        self._in_step, self._between_steps = False, True
        self._holding_interrupts.close()
        self._progress.step(metrics)
        self._sinks.step(metrics)
        for warning in self._health.warnings(metrics):
            self._progress.warn(warning)
        due = self._step % self._recipe.checkpoint.every == 0 or self._step in self._stage_ends
        if due or validation or self._trainer.context.wants_checkpoint:
            self._checkpoint()
        self._health.stop_if_failing(metrics)
        self._evaluate_if_due()

    def _evaluation_is_due(self) -> bool:
        every = self._recipe.eval.every
        return self._step in (0, *self._stage_ends) or bool(every and self._step % every == 0)

    def _evaluate_if_due(self, last: bool = False) -> None:
        due = last or self._evaluation_is_due()
        if not due or not self._recipe.has_env or self._step in self._folder.evaluations():
            return
        if self._step:
            self._checkpoint()  # This step may turn out to be the best.
        self._progress.activity("held-out tasks")
        engine = self._trainer.engine
        engine.runner.forget()
        setting = (self._recipe, self._tasks, self._runner, self._trainer.samplers.present())
        with engine.critics.apart():
            result, episodes = evaluate_policy(
                *setting, self._step, self._progress.episodes, engine, self._trainer.position.hints
            )
        if not self._step:
            result.require_scored()
            if all(turn.choices for episode in episodes for turn in episode.turns):
                self._folder.note(random_success=self._random_policy().success_of_all)
        self._folder.record_evaluation(asdict(result), Annotations().noted(episodes, engine.chat.piece))
        self._sinks.evaluation(asdict(result) | {"random_success": self._folder.info.get("random_success")})
        self._prune()
        self._progress.evaluation(result)

    def _random_policy(self) -> Evaluation:
        return evaluate_policy(self._recipe, self._tasks, self._runner, ScriptedSampler(uniform), None)[0]

    def _checkpoint(self) -> None:
        folder, roles = self._folder, self._trainer.engine.roles
        target = folder.checkpoints / step_name(self._step)
        with finishing_first():
            if not target.exists():
                with files.atomically(target) as partial:
                    partial.mkdir()
                    self._trainer.save(partial)
                    checkpoints.seal(partial)
            if isinstance(roles, Adapters):
                self._write_adapter(roles)
            if written := self._outputs.written():
                folder.note(
                    files={key: each for key, each in folder.contents().items() if key not in written}
                )
            folder.note(step=self._step)
            self._prune()

    def _prune(self) -> None:
        self._folder.prune(self._recipe.checkpoint.keep, self._stage_ends)

    def _write_adapter(self, roles: Adapters) -> None:
        """File by file, so that the folder is always there for a reader."""
        adapter, staging = self._folder.adapter, self._folder.path / f"{files.PARTIAL}adapter"
        try:
            with files.writing(adapter):
                roles.save_adapters(staging)
            for file in [file for file in staging.rglob("*") if file.is_file()]:
                with files.atomically(adapter / file.relative_to(staging)) as partial:
                    file.replace(partial)
        finally:
            files.delete(staging)


def _follow_recipe(session: Session) -> None:
    """Without a loop of the user's, `steps` runs each one itself and yields none."""
    next(session.steps(), None)
