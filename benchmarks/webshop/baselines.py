"""Scripted policies on the held-out goals of both splits, and what the score loses without spaCy.

    python -m benchmarks.webshop.baselines FOLDER [--goals test]

The random policy searches for the instruction, and then clicks any button. The named product is bought
directly, with the options that its goal names, which the score does not always accept.
"""

import argparse
import random
from collections.abc import Callable
from statistics import fmean

from etude.core.env import Observation
from etude.core.task import Task
from etude.envs.webshop.catalogue import find_folder
from etude.envs.webshop.env import SPLITS, WebShop
from etude.envs.webshop.nouns import load_nouns
from etude.envs.webshop.reward import score
from etude.envs.webshop.site import PER_PAGE, Shop

TURNS = 15
Policy = Callable[[WebShop, Observation, str], str]


def play(env: WebShop, record: dict, policy: Policy) -> float:
    seen = env.reset(Task(record["id"], data=record))
    for _ in range(TURNS):
        step = env.step(policy(env, seen, record["instruction"]))
        if step.done:
            return step.reward
        seen = step.observation
    return 0.0


def by_expert(env: WebShop, seen: Observation, instruction: str) -> str:
    return env.expert()


def at_random(env: WebShop, seen: Observation, instruction: str) -> str:
    return random.choice(seen.choices or [f"search[{instruction}]"])


def report(name: str, scores: list[float]) -> None:
    success = fmean(each == 1 for each in scores)
    print(f"{name}: success {success:.1%}, score {100 * fmean(scores):.1f}, on {len(scores)} goals")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="the folder of the catalogue")
    parser.add_argument("--goals", choices=("validation", "test"), default="validation")
    given = parser.parse_args()

    random.seed(0)
    shop, tagged, words = Shop(find_folder(given.data)), load_nouns("en_core_web_sm"), load_nouns("none")
    for split in SPLITS:
        env = WebShop(given.data, split)
        listed = env.list_tasks()
        records = listed[given.goals]
        for name, policy in {"expert": by_expert, "random": at_random}.items():
            report(f"By {split}, {name}", [play(env, record, policy) for record in records])
        goals = [shop.goals[record["goal"]] for record in records]
        trained = {shop.goals[record["goal"]].product.listing.asin for record in listed["train"]}
        shared = sum(goal.product.listing.asin in trained for goal in goals)
        print(f"By {split}, {shared} of {len(goals)} goals share a product with training")
        report(f"By {split}, named product", [score(g, g.product, g.options.values(), tagged) for g in goals])
        pairs = [
            [score(goal, product, goal.options.values(), nouns) for nouns in (tagged, words)]
            for goal in goals
            for product in shop.index.find(goal.instruction)[:PER_PAGE]
        ]
        scores, successes = fmean(a != b for a, b in pairs), fmean((a == 1) != (b == 1) for a, b in pairs)
        print(
            f"By {split}, without spaCy: {scores:.1%} of scores and {successes:.1%} of successes change, in "
            f"{len(pairs)} purchases from the first page of results"
        )


if __name__ == "__main__":
    main()
