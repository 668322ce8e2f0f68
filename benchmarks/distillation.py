"""Sets `distill` beside GiGPO from the start of the league's smollm2 contest, and prints a table.

    python -m benchmarks.distillation FOLDER [--seeds 0 1 2] [--teacher adapter]

GiGPO plays 4,096 episodes. The student then gets half of that processor time, its teacher's passes included.
Training the teacher is not counted: `adapter` is GiGPO's on another seed after 8,192 episodes, and `360M` has
imitated the expert. Results that FOLDER already holds are not made again.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.league.match import evaluation
from benchmarks.league.suite import TUNING_SEED, read_suite
from benchmarks.league.warm_start import starting_model
from etude.collect.runner import Runner
from etude.config.resolve import resolve
from etude.training.trainer import Trainer
from etude.utils.files import atomically

GIGPO_STEPS = 64
TEACHERS = {
    "adapter": ({"method": "gigpo"}, 2 * GIGPO_STEPS),
    "360M": (
        {"method": "sft", "model": {"name": "HuggingFaceTB/SmolLM2-360M-Instruct", "lora_layers": 8}},
        16,
    ),
}


@contextmanager
def training(
    folder: Path, seed: int, settings: dict[str, Any]
) -> Iterator[tuple[Trainer, Callable[[], float]]]:
    """A trainer, and a function that gives its held-out success."""
    contest = read_suite()["smollm2"]
    task = {section: contest.recipe[section] for section in ("model", "env", "agent")}
    own = {**starting_model(contest, folder), "seed": seed, "hardware": {"device": "cpu", "threads": 1}}
    recipe = resolve(task, own | settings)
    with Runner(recipe.env, recipe.agent) as runner:
        trainer = Trainer(recipe, recipe.tasks(), runner, helpers={"expert": None})
        yield trainer, lambda: evaluation(recipe, recipe.tasks(), trainer)["success"]


def timed_step(trainer: Trainer) -> float:
    started = time.process_time()
    trainer.step()
    return time.process_time() - started


def teacher(folder: Path, name: str) -> dict[str, Any]:
    settings, steps = TEACHERS[name]
    with training(folder, TUNING_SEED, settings) as (trainer, success):
        seconds = sum(timed_step(trainer) for _ in range(steps))
        with atomically(folder / name) as draft:
            trainer.engine.roles.save_adapters(draft)
        return {"success": success(), "seconds": seconds}


def gigpo(folder: Path, seed: int) -> dict[str, Any]:
    with training(folder, seed, {"method": "gigpo"}) as (trainer, success):
        start = success()
        seconds = sum(timed_step(trainer) for _ in range(GIGPO_STEPS))
        return {"start": start, "success": success(), "seconds": seconds}


def student(folder: Path, seed: int, name: str, budget: float) -> dict[str, Any]:
    """It stops before a step that might pass the budget."""
    with training(folder, seed, {"method": {"name": "distill", "teacher": str(folder / name)}}) as (
        trainer,
        success,
    ):
        steps = [timed_step(trainer)]
        while sum(steps) + max(steps) <= budget:
            steps.append(timed_step(trainer))
        return {
            "success": success(),
            "seconds": sum(steps),
            "episodes": len(steps) * trainer.method.tasks_per_step,
        }


def kept(file: Path, work: Callable[..., dict[str, Any]], *arguments: object) -> dict[str, Any]:
    if not file.exists():
        file.write_text(json.dumps(work(file.parent, *arguments)))
    return json.loads(file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--teacher", choices=TEACHERS, default="adapter")
    given = parser.parse_args()

    folder, name = given.folder.absolute(), given.teacher
    folder.mkdir(parents=True, exist_ok=True)
    print(f"The teacher: {kept(folder / f'{name}.json', teacher, name)}", flush=True)
    print("| Seed | Start | GiGPO | Seconds | Student | Seconds | Episodes |\n|---|---|---|---|---|---|---|")
    for seed in given.seeds:
        theirs = kept(folder / f"gigpo-{seed}.json", gigpo, seed)
        ours = kept(folder / f"{name}-{seed}.json", student, seed, name, theirs["seconds"] / 2)
        sides = " | ".join(f"{side['success']:.1%} | {side['seconds']:.0f}" for side in (theirs, ours))
        print(f"| {seed} | {theirs['start']:.1%} | {sides} | {ours['episodes']} |", flush=True)


if __name__ == "__main__":
    main()
