"""Plays a test set with a run's checkpoint, as `etude eval` does, and writes each game's actions.

python -m benchmarks.alfworld.record RUN --checkpoint 30 --split valid_unseen --out games.jsonl
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import etude
from etude.config.raw import from_arguments
from etude.report.evaluation import Evaluation

TESTS = ("valid_seen", "valid_unseen")


def write_games(result: Evaluation, out: Path) -> None:
    """In the form that `replay` reads."""
    assert result.file, "The episodes were not kept."
    rows = [
        {"game": e.task.data["game"], "won": e.success, "actions": [action for action, _ in e.steps]}
        for e in etude.read_episodes(result.file)
    ]
    out.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--checkpoint", default="latest")
    parser.add_argument("--split", choices=TESTS, default="valid_unseen")
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args(words)

    settings = from_arguments([f"eval.split={given.split}", *given.settings])
    write_games(etude.evaluate(given.run, checkpoint=given.checkpoint, **settings), given.out)


if __name__ == "__main__":
    main()
