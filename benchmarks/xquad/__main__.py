"""Trains the recipe `xquad`, and plays the test articles once before training and once after each stage.

    python -m benchmarks.xquad FOLDER --data xquad.en.json --seeds 0 1

The same command resumes: runs go on from their checkpoints, and a row that is in the results is not played
again. With `--control`, a further run imitates the expert on the questions of both stages, with no RL.
XQuAD is by Artetxe, Ruder and Yogatama, from SQuAD by Rajpurkar and co-authors.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import etude
from benchmarks.league.versions import commit
from etude.config import raw
from etude.report.evaluation import Evaluation
from etude.store.run_folder import RunFolder

RECIPE = raw.from_file("xquad")
(IMITATION,) = RECIPE["stages"]
ALL_STEPS = IMITATION["steps"] + RECIPE["steps"]
CONTROL = {"stages.0.steps": ALL_STEPS, "stages.0.optim": {"schedule": "linear"}, "steps": 0}


def row_of(result: Evaluation, steps: list[dict[str, Any]]) -> dict[str, Any]:
    """The costs are those of the training steps that led to the result."""
    result.require_scored()
    return {
        "split": result.split,
        "questions": result.episodes,
        "faults": result.failed,
        "right": round(result.success * result.episodes),
        "exact_match": round(result.success, 4),
        "f1": round(result.stats.get("squad_f1", 0.0), 4),
        "searches": round(result.stats.get("tool_calls", 0.0) * result.scored),
        "demonstrations_played": sum(step["episodes_demonstrated"] for step in steps),
        "episodes": sum(step["episodes"] for step in steps),
        "tokens_computed": sum(step["tokens_computed"] for step in steps),
        "seconds": round(sum(step["seconds"] for step in steps)),
        "commit": commit(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--control", action="store_true")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results.jsonl"))
    given = parser.parse_args()

    given.folder.mkdir(parents=True, exist_ok=True)
    given.out.touch()
    done = {(row["seed"], row["checkpoint"]) for row in map(json.loads, given.out.read_text().splitlines())}
    shared: dict[str, Any] = {"env.data": given.data, "hardware.threads": given.threads}

    def record(seed: int | None, name: str, result: Evaluation, steps: list[dict[str, Any]]) -> None:
        with given.out.open("a") as file:
            print(json.dumps({"seed": seed, "checkpoint": name, **row_of(result, steps)}), file=file)

    # Replies are greedy, so the untrained model's do not depend on a seed.
    if (None, "untrained") not in done:
        record(None, "untrained", etude.evaluate("xquad", **shared), [])
    runs: dict[str, tuple[dict[str, Any], dict[str, int]]]
    runs = {"seed": ({}, {"imitation": IMITATION["steps"], "rl": ALL_STEPS})}
    runs |= {"control": (CONTROL, {"imitation_of_all": ALL_STEPS})} if given.control else {}
    for kind, (settings, checkpoints) in runs.items():
        for seed in given.seeds:
            if not (
                missing := {name: step for name, step in checkpoints.items() if (seed, name) not in done}
            ):
                continue
            run = given.folder / f"{kind}-{seed}"
            # Nothing is chosen by the evaluations in training, so they are kept short.
            etude.train("xquad", out=str(run), seed=seed, **{**shared, **settings, "eval.episodes": 8})
            for name, step in missing.items():
                record(seed, name, etude.evaluate(run, checkpoint=step), RunFolder(run).metrics()[:step])


if __name__ == "__main__":
    main()
