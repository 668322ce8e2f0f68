"""`etude compare`: runs side by side on their last evaluations. Runs that differ only by seed are one row."""

import json
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.config import raw
from etude.report.evaluation import Evaluation
from etude.report.measures import Measure, is_share, measure
from etude.report.metrics import label_of
from etude.report.stats import paired_difference
from etude.store.digests import by_contents, digest
from etude.store.run_folder import RunFolder, run_folders
from etude.utils.credentials import masked_settings
from etude.utils.errors import UsageError
from etude.utils.files import distinct_names

# These change neither what a run learns nor how it is measured.
_BESIDE_THE_POINT = (
    "seed",
    "sinks",
    "checkpoint.",
    "hardware.",
    "eval.every",
    "eval.by",
    "data.max_gib",
    "model.revision",
    "model.trust",
)
_HOSTING = ("timeout", "workers", "isolate", "replayable", "concurrency", "max_failed_steps", "tasks")


@dataclass(frozen=True, kw_only=True)
class Row:
    """`values` has each run's `metric`, and `deviation` is their standard deviation.

    `difference` is in that metric against the baseline, on `paired_tasks` tasks. Counts and times are means.
    """

    label: str
    runs: list[Path]
    successes: list[float]
    success: float
    success_interval: Sequence[float]
    metric: str
    values: list[float]
    mean: float
    deviation: float | None
    episodes: float
    seconds: float
    paired_tasks: int = 0
    difference: float | None = None
    difference_interval: Sequence[float] | None = None
    verdict: str


@dataclass(frozen=True)
class _Run:
    """In `settings` a file or a model stands for its contents. `written` has them as the recipe does."""

    folder: RunFolder
    settings: dict[str, Any]
    written: dict[str, Any]
    result: Evaluation
    measure: Measure
    # What must be equal for two tasks of one name to be the same task.
    ground: str


def run_comparison(paths: Sequence[Path], metric: str = "success", baseline: str | None = None) -> list[Row]:
    """The baseline comes first. It is the first run, unless `baseline` names a run's folder or a row."""
    groups: dict[tuple[str, int], list[_Run]] = {}
    seen: Counter[tuple[str, int]] = Counter()
    for run in (_read(folder, metric) for folder in run_folders(paths)):
        experiment = json.dumps([run.settings, run.ground], sort_keys=True, default=str)
        # A repeat of a seed is no further seed.
        seen[experiment, run.written["seed"]] += 1
        groups.setdefault((experiment, seen[experiment, run.written["seed"]]), []).append(run)
    rows = dict(zip(_labels(list(groups.values())), groups.values(), strict=True))
    first = _baseline(rows, baseline)
    return [_row(rows[label], rows[first], label) for label in dict.fromkeys([first, *rows])]


def _baseline(rows: dict[str, list[_Run]], named: str | None) -> str:
    for label, runs in rows.items():
        if named in (None, label) or any(run.folder.path.resolve() == Path(named).resolve() for run in runs):
            return label
    raise UsageError(f"--baseline is {named!r}, which is none of the runs. The rows are: {'; '.join(rows)}.")


def _read(folder: RunFolder, metric: str) -> _Run:
    if not (evaluations := folder.evaluations()):
        raise UsageError(f"{folder.path} has no held-out evaluation to compare.")
    step = max(evaluations)
    written, settings = dict(raw.flatten(folder.recipe())) | {"steps": step}, _settings(folder)
    env = {k: v for k, v in settings.items() if k.startswith("env.") and k[4:] not in _HOSTING}
    judge = {key: value for key, value in settings.items() if key.startswith("judge.")}
    # Seeds mean whatever a captured agent makes of them.
    seeded = folder.info["tasks"] == "seeds"
    agent = [settings.get("agent.function"), settings.get("agent.command")] if seeded else []
    result = Evaluation.stored(evaluations[step])
    ground = [env, folder.info["tasks"], result.split, result.setup["env_version"], judge, agent]
    basis = json.dumps(ground, sort_keys=True, default=str)
    return _Run(folder, settings | {"steps": step}, written, result, measure(folder, result, metric), basis)


def _settings(folder: RunFolder) -> dict[str, Any]:
    identities = {key: digest(parts) for key, parts in folder.contents().items()}
    for key, model in folder.info.get("models", {}).items():
        identities[key] = model.get("fingerprint") or model["revision"]
    settings = by_contents(folder.recipe(), identities)
    for key, kind in (("data.name", "data"), ("env.tasks", "tasks"), ("eval.tasks", "tasks")):
        if key in settings:
            settings[key] = folder.info.get(kind)
    return {
        key: value
        for key, value in settings.items()
        if key == "hardware.staleness" or not key.startswith(_BESIDE_THE_POINT)
    }


def _labels(rows: list[list[_Run]]) -> list[str]:
    """The method, and the settings that tell rows apart, but for fields that only follow from the method."""
    settings, labels = [runs[0].settings for runs in rows], []
    names = distinct_names([runs[0].folder.path for runs in rows])
    for own, runs in zip(settings, rows, strict=True):
        differing = []
        for key, value in own.items():
            shown = f"{masked_settings(runs[0].written[key], key)!s:.40}"
            if any(
                r[0].written.get(key) == runs[0].written[key] and r[0].settings.get(key) != value
                for r in rows
            ):
                shown += f"#{digest(str(value)):.6}"  # One name, and other contents.
            name = f"{key.partition('.')[0]}.name"
            kin = [other for other in settings if key == name or other.get(name) == own.get(name)]
            if key != "method.name" and any(other.get(key) != value for other in kin):
                differing.append(f"{key.removesuffix('.name')}={shown}")
        label = " ".join([label_of(runs[0].written["method.name"]), *differing])
        labels.append(f"{label} ({names[runs[0].folder.path]})" if label in labels else label)
    return labels


def _row(runs: list[_Run], first: list[_Run], label: str) -> Row:
    successes, metrics = [run.result.success for run in runs], [run.folder.metrics() for run in runs]
    bounds = zip(*(run.result.success_interval for run in runs), strict=True)
    overlap, values = max(run.result.overlap for run in runs), [run.measure.value for run in runs]
    return Row(
        label=f"{label} (trained on {overlap} held-out tasks)" if overlap else label,
        runs=[run.folder.path for run in runs],
        successes=successes,
        success=statistics.fmean(successes),
        success_interval=[statistics.fmean(bound) for bound in bounds],
        metric=runs[0].measure.name,
        values=values,
        mean=statistics.fmean(values),
        deviation=statistics.stdev(values) if len(values) > 1 else None,
        episodes=sum(step["episodes"] for steps in metrics for step in steps) / len(runs),
        seconds=sum(step["seconds"] for steps in metrics for step in steps) / len(runs),
        **_against(runs, first),
    )


def _against(runs: list[_Run], first: list[_Run]) -> dict[str, Any]:
    if runs is first:
        return {"verdict": "baseline"}
    ours, theirs = ([run.measure for run in side] for side in (runs, first))
    if not ours[0].is_held_out:
        means = [statistics.fmean(each.value for each in side) for side in (ours, theirs)]
        return {"difference": means[0] - means[1], "verdict": "not tested"}
    shared = sorted(set.intersection(*(set(each.by_task) for each in (*ours, *theirs))))
    if not shared or runs[0].ground != first[0].ground:
        return {"verdict": "other tasks"}
    our_table, their_table = (
        [[each.by_task[task] for task in shared] for each in side] for side in (ours, theirs)
    )
    seen = [value for table in (our_table, their_table) for row in table for value in row]
    scale = 1.0 if is_share(ours[0].name) else max(seen) - min(seen) or 1.0
    mean, low, high = paired_difference(our_table, their_table, scale)
    # More of a stat, such as invalid calls, need not be better.
    more, less = ("higher", "lower") if ours[0].name.startswith("stats.") else ("better", "worse")
    return {
        "paired_tasks": len(shared),
        "difference": mean,
        "difference_interval": [low, high],
        "verdict": more if low > 0 else less if high < 0 else "within noise",
    }
