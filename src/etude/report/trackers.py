"""Copies of a run's metrics for TensorBoard and for Weights & Biases."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from etude.store.run_folder import RunFolder
from etude.utils.credentials import masked_settings
from etude.utils.errors import describe
from etude.utils.extras import need
from etude.utils.seeds import derive

# By itself W&B would also upload the command line, the terminal's text, the script and uncommitted changes.
_METRICS_ONLY = {"x_disable_meta": True, "console": "off", "save_code": False, "disable_git": True}


class _TensorBoard:
    def __init__(self, folder: RunFolder, step: int) -> None:
        writer = need("torch.utils.tensorboard", "tensorboard").SummaryWriter
        # What a resume does again replaces what was logged before.
        self._writer = writer(str(folder.path / "tensorboard"), purge_step=step + 1 if step else None)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, folder: RunFolder, step: int) -> None:
        path = folder.path.resolve()
        name = folder.info.get("wandb") or f"{derive(str(path), (path / 'recipe.toml').stat().st_mtime_ns):x}"
        folder.note(wandb=name)
        self._run = need("wandb", "wandb").init(
            id=name,
            name=path.name,
            dir=path,
            config=masked_settings(folder.recipe()),
            resume="allow",
            settings=_METRICS_ONLY,
        )
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({**metrics, "step": step})

    def close(self) -> None:
        self._run.finish()


class Trackers:
    """One that fails is dropped with a warning, since the run folder has everything."""

    def __init__(
        self, names: tuple[str, ...], folder: RunFolder, step: int, warn: Callable[[str], None]
    ) -> None:
        self._warn = warn
        self._open: dict[str, _TensorBoard | _Wandb] = {}
        for name in dict.fromkeys(names):
            try:
                self._open[name] = (_Wandb if name == "wandb" else _TensorBoard)(folder, step)
            except Exception as error:
                warn(f"Not logging to {name}: {describe(error)}")

    def step(self, metrics: Mapping[str, Any]) -> None:
        self._log(metrics["step"], {key: value for key, value in metrics.items() if key != "step"}, "train")

    def evaluation(self, result: Mapping[str, Any]) -> None:
        metrics = {key: value for key, value in result.items() if key not in ("step", "setup")}
        self._log(result["step"], metrics, "held_out")

    def close(self) -> None:
        for tracker in self._open.values():
            with suppress(Exception):
                tracker.close()

    def _log(self, step: int, record: Mapping[str, object], prefix: str) -> None:
        for name, tracker in list(self._open.items()):
            try:
                tracker.log(step, dict(_numbers(record, prefix)))
            except Exception as error:
                del self._open[name]
                self._warn(f"No longer logging to {name}: {describe(error)}")


def _numbers(record: Mapping[str, object], prefix: str) -> Iterator[tuple[str, float]]:
    for key, value in record.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}/{key}")
        elif key.endswith("_interval") and isinstance(value, Sequence):
            yield from _numbers(dict(zip(("low", "high"), value, strict=True)), f"{prefix}/{key}")
        elif isinstance(value, int | float):
            yield f"{prefix}/{key}", value
