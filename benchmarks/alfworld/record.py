"""Plays a held-out set with a run's checkpoint, as `etude eval` does, and writes each game's actions.

python -m benchmarks.alfworld.record RUN --checkpoint 30 --split valid_unseen --out games.jsonl
"""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path

from etude.config.raw import from_arguments
from etude.config.resolve import resolve
from etude.core.episode import Episode
from etude.report.evaluation import evaluate_policy
from etude.report.progress import Progress
from etude.setup.startup import from_checkpoint, started
from etude.store.run_folder import RunFolder, step_of


def write_games(episodes: Iterable[Episode], out: Path) -> None:
    """In the form that `replay` reads."""
    rows = [
        {"game": e.task.data["game"], "won": e.success, "actions": [action for action, _ in e.steps]}
        for e in episodes
    ]
    out.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--checkpoint", default="latest")
    parser.add_argument("--split", default="valid_unseen")
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()

    folder = RunFolder(given.run)
    with Progress() as progress, folder.reading(given.checkpoint) as saved:
        layer = folder.runnable_settings(progress.warn)
        layer["eval"].pop("episodes", None)
        recipe = resolve(layer, from_arguments([f"eval.split={given.split}", *given.settings]))
        tasks = recipe.tasks()
        with started(recipe, tasks, progress) as runner:
            sampler, _ = from_checkpoint(recipe, saved, progress)
            result, episodes = evaluate_policy(recipe, tasks, runner, sampler, step_of(saved))
        progress.evaluation(result)
    write_games(episodes, given.out)


if __name__ == "__main__":
    main()
