"""`etude collect`: episodes of training tasks, written to a file."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from etude.collect.request import RolloutRequest
from etude.config import raw
from etude.config.raw import RawSettings
from etude.config.recipe import Recipe
from etude.config.resolve import resolve
from etude.core.episode import Episode
from etude.data.episodes.files import append_episode
from etude.data.tasks.sources import Tasks, for_collecting
from etude.report.metrics import outcomes
from etude.report.progress import Progress
from etude.setup.agent_defaults import with_agent_defaults
from etude.setup.startup import sampler_of, started
from etude.store.kept_episodes import check_episode_file, write_episode_file
from etude.store.run_folder import starting_settings
from etude.training.oom import explaining_memory
from etude.utils import files
from etude.utils.errors import EtudeError, RunError, UsageError
from etude.utils.interrupts import finishing_first, stopping_on_signals
from etude.utils.loading import holding_code
from etude.utils.seeds import derive

DEFAULT_EPISODES = 100
DEFAULT_FILE = "episodes.parquet"
# What a kill can lose.
BATCH_EPISODES = 64


@dataclass(frozen=True, kw_only=True)
class Collection:
    """Faulty episodes are in the file too, and count as failures. The other means leave them out."""

    file: Path
    episodes: int
    scored: int
    failed: int
    success: float | None
    reward_mean: float | None
    reward_parts: dict[str, float]
    stats: dict[str, float]
    endings: dict[str, int]
    error: str | None


@explaining_memory()
@stopping_on_signals()
def run_collection(recipe_name: str | Path | None, overrides: RawSettings) -> Collection:
    overrides = raw.for_playing(overrides, also=("out",))
    recipe = resolve(starting_settings(recipe_name, overrides), overrides)
    # A recipe's own `eval` is about its evaluations, so these count only if they were just given.
    given = overrides.get("eval", {})
    if idle := [key for key in ("best_of", "candidates", "split", "by") if key in given]:
        raise UsageError(f"eval.{idle[0]} would have no effect, since collect evaluates nothing.")
    count = (recipe.eval.episodes or 0) // recipe.eval.samples if "episodes" in given else DEFAULT_EPISODES
    temperature, total = (
        recipe.eval.temperature if "temperature" in given else None,
        count * recipe.eval.samples,
    )
    output = _Output(Path(recipe.out or DEFAULT_FILE).expanduser())
    tasks = for_collecting(recipe.tasks())
    recipe = with_agent_defaults(recipe, tasks)
    with (
        Progress() as progress,
        started(recipe, tasks, progress) as runner,
        sampler_of(recipe.model, recipe.hardware, progress, recipe.agent_roles()) as sampler,
        holding_code(),
    ):
        progress.activity("collecting")
        try:
            for requests in _batches(recipe, tasks, count):
                batch = runner.play(
                    requests, sampler, temperature, partial(_show, progress, len(output.episodes), total)
                )
                if all(episode.failed for episode in batch):
                    raise RunError(
                        f"{len(batch)} episodes in a row failed. The first error: {batch[0].error}"
                    )
                output.add(batch)
        finally:
            output.close()
            if 0 < len(output.episodes) < total:
                progress.say(f"The {len(output.episodes)} episodes that were finished are in {output.file}.")
    return Collection(file=output.file, **outcomes(output.episodes))


def _batches(recipe: Recipe, tasks: Tasks, count: int) -> Iterator[list[RolloutRequest]]:
    """Of the first `count` training tasks. A task's samples stay together."""
    size = max(BATCH_EPISODES // recipe.eval.samples, 1)
    for start in range(0, count, size):
        yield [
            RolloutRequest(
                tasks.training(place, recipe.seed), derive(recipe.seed, "collect", place, n), place, n
            )
            for place in range(start, min(start + size, count))
            for n in range(recipe.eval.samples)
        ]


def _show(progress: Progress, before: int, total: int, done: int) -> None:
    progress.episodes(before + done, total)


class _Output:
    """Each batch is on the disk before the next begins.

    Parquet cannot be read until it is closed, so until then its rows are in a JSONL file beside it.
    """

    def __init__(self, file: Path) -> None:
        self.file, self.episodes = file, list[Episode]()
        self._lines = file if file.suffix.lower() == ".jsonl" else file.with_suffix(".unfinished.jsonl")
        self._failure: EtudeError | OSError | None = None
        for each in (file, self._lines):
            check_episode_file(each)

    def add(self, batch: Sequence[Episode]) -> None:
        with finishing_first():
            first = not self.episodes
            self.episodes += batch
            try:
                write_episode_file(self._lines, batch) if first else self._append(batch)
            except (EtudeError, OSError) as error:
                self._failure = error
                raise

    def close(self) -> None:
        with finishing_first():
            if self.episodes and not self._failure and self._lines != self.file:
                try:
                    write_episode_file(self.file, self.episodes)
                except (EtudeError, OSError) as error:
                    raise RunError(f"{error} The episodes are in {self._lines} instead.") from error
                self._lines.unlink()
            if self._failure:
                self._rescue(self._failure)

    def _append(self, batch: Sequence[Episode]) -> None:
        size = self._lines.stat().st_size
        with files.writing(self._lines), self._lines.open("r+b") as lines:
            try:
                for episode in batch:
                    append_episode(self._lines, episode)
                os.fsync(lines.fileno())
            except BaseException:
                lines.truncate(size)
                raise

    def _rescue(self, error: Exception) -> None:
        """They may have been paid for, so they go to a private temporary folder."""
        try:
            spare = Path(tempfile.mkdtemp(prefix="etude-"), self.file.name)
            write_episode_file(spare, self.episodes)
        except (EtudeError, OSError):
            raise error from None
        raise RunError(f"{error} The {len(self.episodes)} episodes are in {spare} instead.") from error
