"""Trains an ALFWorld recipe, and plays the seen and the unseen test games once after each stage.

    python -m benchmarks.alfworld FOLDER --recipe alfworld_full --seeds 0 1

The same command resumes. Beside the results it writes each test's games, which `replay` scores on the
official engine. ALFWorld is by Shridhar and co-authors.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.alfworld.record import TESTS, write_games
from benchmarks.league.records import Row
from benchmarks.stages import Results
from etude.config import raw
from etude.report.evaluation import Evaluation


def figures(prefix: Path, result: Evaluation) -> Row:
    games = Path(f"{prefix}-{result.split}-step-{result.step}.jsonl")
    write_games(result, games)
    return {
        "games": result.episodes,
        "won": round(result.success * result.episodes),
        "interval": [round(bound, 4) for bound in result.success_interval],
        "actions": games.name,
    }


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--recipe", default="alfworld_full")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results") / "stages.jsonl")
    given = parser.parse_args(words)

    given.folder.mkdir(parents=True, exist_ok=True)
    recipe, stages = Path(given.recipe).stem, raw.from_file(given.recipe)["stages"]
    checkpoints = {"imitation": sum(stage["steps"] for stage in stages), "rl": None}
    for seed in given.seeds:
        run = given.folder / f"{recipe}-{seed}"
        results = Results(given.out, partial(figures, given.out.with_name(run.name)))
        # Each stage is tested below, so the evaluations in training are cut short.
        settings = {"seed": seed, "hardware.threads": given.threads, "eval.episodes": 2}
        for split in TESTS:
            name = {"recipe": recipe, "seed": seed, "split": split}
            results.train_and_test(given.recipe, run, name, checkpoints, settings, split)


if __name__ == "__main__":
    main()
