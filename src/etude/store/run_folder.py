"""The run folder: everything that a run leaves behind, and all that a resume needs."""

import json
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from etude.config import raw
from etude.config.migrations import migrated
from etude.config.overrides import without_model
from etude.config.raw import RawSettings
from etude.config.recipe import Recipe
from etude.config.recorded import record_of
from etude.core.episode import Episode
from etude.data.episodes.files import write_episodes
from etude.data.tasks.split_names import VALIDATION
from etude.engine.settings import ModelSettings
from etude.store import checkpoints, digests, models, snapshot
from etude.utils import files
from etude.utils.credentials import masked_settings
from etude.utils.errors import RunError, UsageError

# A change to it needs a stored run: see tests/support/store_run.py.
FORMAT_VERSION = 3
_WITHOUT_CHECKSUMS = 1
RUNS = Path("runs")
PROMPTS = "prompts.json"
_LOCK = ".lock"
# A viewer holds the lock for a moment, to see whether anyone else does.
_LOCK_SECONDS = 0.5
_LIBRARIES = ("etude", "torch", "transformers", "peft", "gymnasium", "minigrid", "numpy")


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def by_step(folder: Path) -> dict[int, Path]:
    """The entries of `folder` that are named after a step, oldest first."""
    named = ((re.fullmatch(r"step-(\d+)(\.parquet)?", path.name), path) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in named if match))


def check_unused(path: Path) -> None:
    if (path / "run.json").exists():
        raise UsageError(
            f"{path} already holds a run. Continue it with --resume {path}, or choose another folder."
        )
    if files.is_taken(path):
        raise UsageError(f"{path} exists and is not an empty folder. Choose another.")
    files.check_writable(path)


def claim_default_path(recipe: Recipe) -> Path:
    """The folder is made, so that runs which start in the same second get one each."""
    env = re.sub(r"\W", "", recipe.env.name.rpartition(":")[2]).lower() if recipe.has_env else "data"
    stem = f"{env}-{recipe.method.label.lower()}-{datetime.now():%Y%m%d-%H%M%S}"
    paths = (RUNS / (f"{stem}-{n}" if n > 1 else stem) for n in count(1))
    while True:
        with files.writing(path := next(paths)):
            RUNS.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                path.mkdir()
                return path


def run_at(target: str | Path, checkpoint: str | int | None) -> "RunFolder | None":
    """For a command that takes a run or a model: None for a model."""
    if Path(target, "run.json").is_file():
        return RunFolder(Path(target))
    if checkpoint is not None:
        raise UsageError(f"Only a run has checkpoints, and {target} is not a run folder.")
    return None


def starting_settings(recipe: str | Path | None, overrides: RawSettings) -> RawSettings:
    """What `overrides` are laid over. A run's own recipe is read as the run reads it, whatever its format.

    Its code is used in its own place while it is unchanged, since it may open files that lie beside it.
    """
    if recipe and Path(recipe).name == "recipe.toml" and (folder := run_at(Path(recipe).parent, None)):
        return folder.runnable_settings(notice=lambda text: None)
    return raw.starting_point(recipe, overrides)


def run_folders(paths: Sequence[Path]) -> list["RunFolder"]:
    """A folder of runs stands for them all. Each run comes once."""
    found = [run for path in paths for run in runs_in(path) or [path]]
    return [RunFolder(run) for run in {run.resolve(): run for run in found}.values()]


def runs_in(folder: Path) -> list[Path]:
    """Those of a grid in its order, and others by name. A run has none inside it."""

    def cell(run: Path) -> int:
        with suppress(RunError):
            return files.read_json(run / "run.json").get("cell", 0)
        return 0

    if (folder / "run.json").exists():
        return []
    return sorted(sorted(file.parent for file in folder.glob("[!.]*/run.json")), key=cell)


def _write_recipe(folder: Path, settings: RawSettings) -> None:
    """A resume needs a command whole, so a recipe that may hold a key is for its owner alone."""
    written = tomllib.loads(text := tomli_w.dumps(settings))
    files.write_text(folder / "recipe.toml", text, private=masked_settings(written) != written)


class RunFolder:
    def __init__(self, path: Path) -> None:
        if not (path / "run.json").is_file():
            raise UsageError(f"{path} is not a run folder: it has no run.json.")
        self.path = path
        self.info: dict[str, Any] = files.read_json(path / "run.json")
        if self.info.get("format_version", 0) > FORMAT_VERSION:
            raise UsageError(f"{path} was written by a newer Etude. Upgrade to open it.")
        self.checkpoints = path / "checkpoints"
        self.adapter = path / "adapter"

    @classmethod
    def create(cls, path: Path, recipe: Recipe, info: dict[str, Any]) -> "RunFolder":
        def fill(folder: Path) -> None:
            settings, used = recipe.to_raw(), models.identities(recipe)
            if commit := used.get(models.BASE, {}).get("revision"):
                settings["model"]["revision"] = commit
            digests.run_named_code(settings)
            named = digests.contents_of(settings)
            originals = snapshot.copy_sources(settings, folder)
            _write_recipe(folder, settings)
            record = {
                "format_version": FORMAT_VERSION,
                "libraries": library_versions(),
                "originals": originals,
                "files": named,
                "models": used,
            }
            if recipe.has_own_method_code:
                record["methods"] = [record_of(stage.method) for stage in recipe.all_stages]
            files.write_text(folder / "run.json", json.dumps({**record, **info}, indent=2))

        check_unused(path)
        if not path.exists():
            with files.atomically(path, new=True) as partial:
                partial.mkdir()
                fill(partial)
            return cls(path)
        # It may be a mount point, which cannot be renamed over.
        with files.writing(path):
            try:
                (path / "recipe.toml").touch(exist_ok=False)
            except FileExistsError:
                raise UsageError(f"Another run has just begun in {path}. Choose another folder.") from None
            try:
                fill(path)
            except BaseException:
                for name in ("run.json", snapshot.SOURCES, "recipe.toml"):
                    files.delete(path / name)
                raise
        return cls(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = filelock.FileLock(self.path / _LOCK, timeout=_LOCK_SECONDS)
        try:
            with files.writing(self.path):
                lock.acquire()
        except filelock.Timeout:
            raise UsageError(
                f"Another process is training in {self.path}. Wait for it to end, or stop it."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def state(self) -> str | None:
        """As it was noted, but `stopped` where the trainer died without a word."""
        if self.info.get("state") != "running":
            return self.info.get("state")
        lock = self.path / _LOCK
        try:
            with (
                filelock.FileLock(lock, blocking=False)
                if lock.exists() and not lock.is_symlink()
                else nullcontext()
            ):
                noted = files.read_json(self.path / "run.json").get("state")
        except OSError:  # The lock is held, or this reader may not take it.
            return "running"
        return "stopped" if noted == "running" else noted

    def recipe(self) -> RawSettings:
        """As it is written, with paths that start from the folder."""
        settings = raw.merge({}, raw.read_toml(file := self.path / "recipe.toml"))
        if lost := [key for key in ("model", "env", "agent", "method") if not raw.get(settings, key, "name")]:
            raise RunError(f"{file} is damaged: it names no {lost[0]}.")
        return migrated(settings, self.info.get("format_version", 0))

    def settings(self) -> RawSettings:
        """The recipe, with absolute paths to the run's copies. None of the run's code is loaded."""
        return snapshot.with_copies(self.recipe(), self.info["originals"], self.path)

    def runnable_settings(self, notice: Callable[[str], None]) -> RawSettings:
        """The run's settings, ready to run with the code and the tasks that it was trained with."""
        recorded = self.contents()

        def is_unchanged(key: str, original: str) -> bool:
            file = key in recorded and digests.changed(recorded[key], key, original)
            if file:
                notice(
                    f"{file} has changed since the run began, so the run's own copy is used. "
                    f"To use it as it is now, name {original} as {key}."
                )
            return not file and not raw.holds_tasks(key)

        return snapshot.with_originals(self.settings(), self.info["originals"], is_unchanged)

    def contents(self) -> digests.Contents:
        """Of the user's files as the run began. Before format 3 there are only the copies to tell."""
        if "files" in self.info:
            return self.info["files"]
        return digests.contents_of(self.settings(), self.info["originals"])

    def model(self, overrides: RawSettings) -> ModelSettings:
        """The run's base model, whose new place `overrides` may name. None of the run's code is loaded."""
        for key, _ in raw.flatten(overrides):
            if key not in ("model.name", "model.revision", "model.trust_remote_code"):
                raise UsageError(f"{key} would have no effect. Only the base model's place can be given.")
        base, overrides = self.settings(), raw.anchored(overrides, Path.cwd())
        model = ModelSettings.parse(raw.merge(without_model(base, overrides), overrides)["model"], "model")
        self.check_model(model)
        return model

    def check_model(self, model: ModelSettings) -> None:
        """A checkpoint means nothing on other weights than those that it was trained on."""
        own, recorded = self.settings()["model"], self.info.get("models", {})
        if models.is_gone(model.name):
            raise UsageError(
                f"The base model of {self.path} is not at {model.name}. If it has moved, add model=NEW_PLACE."
            )
        if models.BASE in recorded:
            same = models.is_same(recorded[models.BASE], model.name, model.revision)
        else:
            same = model.name == own["name"] or models.is_gone(own["name"])
        if not same:
            raise UsageError(
                f"{model.name} has changed, or is not the model that {self.path} was trained on "
                f"({own['name']}, {recorded.get(models.BASE, 'not recorded')}). Name it with model=PLACE."
            )
        if models.ADAPTER in recorded and model.adapter:
            same = models.is_same(recorded[models.ADAPTER], model.adapter)
        else:
            same = model.adapter == own.get("adapter")
        if not same:
            raise UsageError(
                f"{model.adapter} has changed, or is not the adapter that {self.path} began from."
            )

    def amend_recipe(self, changes: RawSettings) -> None:
        changes = raw.merge({}, changes)
        _write_recipe(self.path, raw.merge(without_model(self.recipe(), changes), changes))

    def note(self, **info: object) -> None:
        self.info.update(info)
        files.write_text(self.path / "run.json", json.dumps(self.info, indent=2))

    def metrics(self) -> list[dict[str, Any]]:
        return files.read_lines(self.path / "metrics.jsonl")

    def evaluations(self) -> dict[int, dict[str, Any]]:
        return {record["step"]: record for record in files.read_lines(self.path / "evaluations.jsonl")}

    def validation_scores(self) -> dict[int, tuple[float, ...]]:
        """By step, where higher is better: success and then reward, or without an environment the records'
        preference accuracy and then their loss.
        """
        if evaluations := self.evaluations():
            return {
                step: (each["success_of_all"], each["reward_mean"])
                for step, each in evaluations.items()
                if each["scored"] and each.get("split", VALIDATION) == VALIDATION
            }
        return {
            each["step"]: (each["validation_accuracy"] or 0.0, -(each["validation_loss"] or 0.0))
            for each in self.metrics()
            if "validation_loss" in each
        }

    def best_step(self) -> int | None:
        """By validation, after step 0. Of equals it is the latest."""
        ranked = [(score, step) for step, score in self.validation_scores().items() if step]
        return max(ranked)[1] if ranked else None

    def record_step(self, metrics: dict[str, Any], episodes: Sequence[Episode]) -> None:
        self._record("metrics.jsonl", "episodes", metrics, episodes)

    def record_evaluation(self, result: dict[str, Any], episodes: Sequence[Episode]) -> None:
        self._record("evaluations.jsonl", "evaluations", result, episodes)

    def rewind(self, step: int) -> None:
        """Drop what was recorded after `step`, which is about to be done again, and what a crash left."""
        for log, tables in (("metrics.jsonl", "episodes"), ("evaluations.jsonl", "evaluations")):
            kept = [record for record in files.read_lines(self.path / log) if record["step"] <= step]
            files.write_text(self.path / log, "".join(json.dumps(record) + "\n" for record in kept))
            for later, table in by_step(self.path / tables).items():
                if later > step:
                    table.unlink()
        for pattern in (f"{files.PARTIAL}*", f"*/{files.PARTIAL}*"):
            for leftover in list(self.path.glob(pattern)):
                files.remove(leftover)

    def _record(self, log: str, tables: str, record: dict[str, Any], episodes: Sequence[Episode]) -> None:
        with files.atomically(self.path / tables / f"{step_name(record['step'])}.parquet") as partial:
            write_episodes(partial, episodes, record["step"])
        files.append_line(self.path / log, record)

    def checkpoint(self, which: str | int = "latest") -> Path:
        """The checkpoint that is `latest`, `best` or of a given step."""
        saved = by_step(self.checkpoints)
        if not saved:
            raise UsageError(f"{self.path} has no checkpoint yet.")
        step = {"latest": max(saved), "best": self.best_step(), **{str(s): s for s in saved}}.get(str(which))
        if which == "best" and step is None:
            raise UsageError(
                f"{self.path} has no best checkpoint: only a validation set picks one. "
                "Give some tasks the split 'validation'."
            )
        if step not in saved:
            steps = ", ".join(map(str, saved))
            raise UsageError(f"{self.path} has no checkpoint {which!r}. It has those of steps {steps}.")
        return saved[step]

    @contextmanager
    def reading(self, which: str | int | None) -> Iterator[Path]:
        """A `checkpoint` whose weights are whole. Training does not remove it until the block ends."""
        with checkpoints.held(saved := self.checkpoint("latest" if which is None else which)):
            if problem := self._damage(saved, weights_only=True):
                others = ", ".join(str(step) for step in by_step(self.checkpoints) if step != step_of(saved))
                advice = f"name another with --checkpoint: {others}" if others else self._without_checkpoint()
                raise RunError(f"{problem}. Restore it from a copy, or {advice}.")
            yield saved

    def check_resumable(self) -> None:
        """A resume drops the records after its checkpoint, so it never falls back on an older one unasked."""
        self.metrics()
        self.evaluations()
        saved = list(by_step(self.checkpoints).values())
        if not saved and self.info.get("step"):
            raise RunError(f"{self.checkpoints} is lost. Restore it, or {self._without_checkpoint()}.")
        if saved and (problem := self._damage(saved[-1], weights_only=False)):
            advice = (
                f"move {saved[-1]} away to do the steps after {step_of(saved[-2])} again"
                if saved[:-1]
                else self._without_checkpoint()
            )
            raise RunError(f"{problem}. Nothing was changed. Restore it from a copy, or {advice}.")

    def _damage(self, saved: Path, weights_only: bool) -> str | None:
        old = self.info.get("format_version") == _WITHOUT_CHECKSUMS
        if old and not (saved / checkpoints.CHECKSUMS).exists():
            return None
        return checkpoints.damage(saved, weights_only)

    def _without_checkpoint(self) -> str:
        start = f" model.adapter={self.adapter}" if self.adapter.is_dir() else ""
        return f"begin a new run with: etude train {self.path / 'recipe.toml'}{start}"

    def prune(self, keep: int, stage_ends: Collection[int]) -> None:
        """Keep the best checkpoint, each stage's last, and the latest `keep`."""
        best = self.best_step()
        for step, checkpoint in list(by_step(self.checkpoints).items())[:-keep]:
            if step != best and step not in stage_ends:
                checkpoints.discard(checkpoint)
