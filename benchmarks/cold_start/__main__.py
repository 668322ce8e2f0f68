"""Trains on each cold-start environment with no setting but the method, and prints a table.

    python -m benchmarks.cold_start FOLDER [--methods gigpo archer] [--envs Doors Lock]

Runs that FOLDER already holds are resumed.
"""

import argparse
import math
from pathlib import Path

import etude

ENVS = ("Doors", "Tickets", "Lock", "Approvals", "Potions", "Alerts")


def likeliest_choice(run: Path) -> float:
    """The highest probability that the untrained model gave a reply that it drew, in the first step."""
    turns = [turn for episode in etude.read_episodes(run, 1) for turn in episode.turns]
    return max(math.exp(sum(turn.reply.tokens.logprobs)) for turn in turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--methods", nargs="+", default=["gigpo", "archer"])
    parser.add_argument("--envs", nargs="+", default=ENVS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, help="Ends the runs sooner than the default does.")
    given = parser.parse_args()

    print("| Environment | Method | Likeliest choice | Untrained | Trained |\n|---|---|---|---|---|")
    for method in given.methods:
        for name in given.envs:
            run = given.folder / f"{name}-{method}-{given.seed}"
            env = f"{Path(__file__).with_name('envs.py')}:{name}"
            result = etude.train(env=env, method=method, seed=given.seed, steps=given.steps, out=run)
            shares = (likeliest_choice(run), result.before.success, result.after.success)
            print(f"| {name} | {method} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
