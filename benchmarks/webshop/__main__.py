"""Trains the recipe `webshop`, and plays the test goals once after each stage.

    python -m benchmarks.webshop FOLDER --data DIR --split-by goal product

The same command resumes. WebShop is by Yao and co-authors.
"""

import argparse
from pathlib import Path

from benchmarks.league.records import Row
from benchmarks.stages import Results
from etude.config import raw
from etude.envs.webshop.env import SPLITS
from etude.report.evaluation import Evaluation

(IMITATION,) = raw.from_file("webshop")["stages"]


def figures(result: Evaluation) -> Row:
    return {
        "goals": result.episodes,
        "won": round(result.success * result.episodes),
        "interval": [round(bound, 4) for bound in result.success_interval],
        "score": round(result.reward_mean or 0.0, 4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", required=True)
    parser.add_argument("--split-by", nargs="+", choices=SPLITS, default=list(SPLITS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results.jsonl"))
    given = parser.parse_args()

    given.folder.mkdir(parents=True, exist_ok=True)
    results, checkpoints = Results(given.out, figures), {"imitation": IMITATION["steps"], "rl": None}
    for seed in given.seeds:
        for kind in given.split_by:
            settings = {
                "seed": seed,
                "env.data": given.data,
                "env.split_by": kind,
                "hardware.threads": given.threads,
            }
            name = {"seed": seed, "split_by": kind}
            results.train_and_test("webshop", given.folder / f"{kind}-{seed}", name, checkpoints, settings)


if __name__ == "__main__":
    main()
