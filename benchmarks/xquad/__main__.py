"""Trains the recipe `xquad`, and plays the test articles once before training and once after each stage.

    python -m benchmarks.xquad FOLDER --data xquad.en.json --seeds 0 1

The same command resumes: runs go on from their checkpoints, and a row that is in the results is not played
again. With `--control`, a further run imitates the expert on the questions of both stages, with no RL.
XQuAD is by Artetxe, Ruder and Yogatama, from SQuAD by Rajpurkar and co-authors.
"""

import argparse
from pathlib import Path

import etude
from benchmarks.league.records import Row
from benchmarks.stages import Results
from etude.config import raw
from etude.report.evaluation import Evaluation

RECIPE = raw.from_file("xquad")
(IMITATION,) = RECIPE["stages"]
ALL_STEPS = IMITATION["steps"] + RECIPE["steps"]
CONTROL = {"stages.0.steps": ALL_STEPS, "stages.0.optim": {"schedule": "linear"}, "steps": 0}


def figures(result: Evaluation) -> Row:
    return {
        "questions": result.episodes,
        "right": round(result.success * result.episodes),
        "exact_match": round(result.success, 4),
        "f1": round(result.stats.get("squad_f1", 0.0), 4),
        "searches": round(result.stats.get("tool_calls", 0.0) * result.scored),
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
    results = Results(given.out, figures)
    shared: Row = {"env.data": given.data, "hardware.threads": given.threads}
    # Replies are greedy, so the untrained model's do not depend on a seed.
    if not results.has(untrained := {"seed": None, "checkpoint": "untrained"}):
        results.add(untrained, etude.evaluate("xquad", **shared))
    runs: dict[str, tuple[Row, dict[str, int]]]
    runs = {"seed": ({}, {"imitation": IMITATION["steps"], "rl": ALL_STEPS})}
    runs |= {"control": (CONTROL, {"imitation_of_all": ALL_STEPS})} if given.control else {}
    for kind, (own, checkpoints) in runs.items():
        for seed in given.seeds:
            # Nothing is chosen by the evaluations in training, so they are kept short.
            settings = {**shared, **own, "seed": seed, "eval.episodes": 8}
            results.train_and_test(
                "xquad", given.folder / f"{kind}-{seed}", {"seed": seed}, checkpoints, settings
            )


if __name__ == "__main__":
    main()
