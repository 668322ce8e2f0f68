"""A run's curves and findings. A recipe is read as text, so viewing a run never runs its code."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from etude.report.evaluation import Evaluation
from etude.report.findings import findings_of
from etude.report.metrics import label_of, upgraded_step
from etude.store.run_folder import PROMPTS, RunFolder
from etude.utils import files
from etude.utils.credentials import masked_settings
from etude.utils.errors import RunError

MAX_POINTS = 400
_HELD_OUT = ("step", "episodes", "failed", "error", "success", "success_interval")
_WHAT_WAS_PLAYED = ("split", "tasks", "overlap")


def within(root: Path, *parts: str) -> Path:
    """A link in a run folder may not lead out of it."""
    if not (path := root.joinpath(*parts)).resolve().is_relative_to(root.resolve()):
        raise RunError(f"{'/'.join(parts)} leads out of the run folder.")
    return path


def file_stamp(file: Path) -> str:
    status = file.stat()
    return f"{status.st_mtime_ns} {status.st_size}"


def stamp(root: Path) -> str:
    """Changes when the overview does."""
    logs = [within(root, name) for name in ("run.json", "metrics.jsonl", "evaluations.jsonl")]
    return repr([RunFolder(root).state(), *(file_stamp(log) for log in logs if log.exists())])


def overview(root: Path) -> dict[str, Any]:
    for name in ("run.json", "recipe.toml", "metrics.jsonl", "evaluations.jsonl", PROMPTS):
        within(root, name)
    folder = RunFolder(root)
    steps, recipe = [upgraded_step(step) for step in folder.metrics()], masked_settings(folder.recipe())
    rows, episodes, seconds = [], 0, 0.0
    for step in steps:
        episodes, seconds = episodes + step["episodes"], seconds + step["seconds"]
        rows.append({**_numbers(step), "total_episodes": episodes, "total_seconds": seconds})
    totals = {row["step"]: row for row in rows}
    results = {step: Evaluation.stored(record) for step, record in folder.evaluations().items()}
    held_out = [
        {key: getattr(result, key) for key in (*_HELD_OUT, *_WHAT_WAS_PLAYED)}
        | {"figures": result.figures()}
        | {key: totals.get(step, {}).get(key, 0) for key in ("total_episodes", "total_seconds")}
        for step, result in results.items()
    ]
    sampling, learning = (
        math.fsum(step[key] for step in steps) for key in ("seconds_sample", "seconds_learn")
    )
    env = recipe["agent"].get("function") or recipe["agent"].get("command") or recipe["env"]["name"]
    return {
        "state": folder.state(),
        "resume": f"etude train --resume {shlex.quote(str(root))}",
        "error": folder.info.get("error"),
        "method": " → ".join(
            label_of(stage["name"]) for stage in (*recipe.get("stages", ()), recipe["method"])
        ),
        "env": env.rpartition("/")[2],
        "model": recipe["model"]["name"].rpartition("/")[2],
        "steps": len(steps),
        "episodes": episodes,
        "time": {
            "sampling": sampling,
            "updates": learning,
            "environments": max(seconds - sampling - learning, 0),
        },
        "curves": _thinned(rows),
        "held_out": held_out,
        "random_success": folder.info.get("random_success"),
        "findings": [*_of_last_evaluation(results), *findings_of(steps, recipe)],
        "prompts": files.read_json(root / PROMPTS)["prompts"] if (root / PROMPTS).exists() else [],
    }


def _of_last_evaluation(results: dict[int, Evaluation]) -> list[dict[str, Any]]:
    if not results or not (last := results[max(results)]).failed:
        return []
    message = f"{last.failed} of {last.episodes} held-out episodes failed: {last.error}"
    return [
        {"kind": "held-out faults", "first": last.step, "last": last.step, "count": 1, "message": message}
    ]


def _numbers(step: dict[str, Any]) -> dict[str, float]:
    parts = {f"reward: {name}": value for name, value in step["reward_parts"].items()}
    given = {**step, **(parts if len(parts) > 1 or "reward: reward" not in parts else {})}
    if not step["episodes"]:  # A policy gradient's loss says nothing, but this one does.
        given["loss_on_examples"] = step["loss"]
    return {key: v for key, v in given.items() if isinstance(v, int | float) and math.isfinite(v)}


def _thinned(rows: Sequence[dict[str, float]]) -> dict[str, list[float | None]]:
    """Columns. A long run's points are means over several steps, placed at the last."""
    size = max(math.ceil(len(rows) / MAX_POINTS), 1)
    chunks = [rows[start : start + size] for start in range(0, len(rows), size)]

    def point(chunk: Sequence[dict[str, float]], key: str) -> float | None:
        values = [row[key] for row in chunk if key in row]
        if key in ("step", "total_episodes", "total_seconds"):
            return values[-1]
        return sum(values) / len(values) if values else None

    return {
        key: [point(chunk, key) for chunk in chunks] for key in dict.fromkeys(k for row in rows for k in row)
    }
