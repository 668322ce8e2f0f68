"""`etude train --dry-run`: the recipe as it would run, and the memory of each kind of device."""

from pathlib import Path
from typing import Any

import tomli_w

from etude.core.errors import UsageError
from etude.run.layers import Layer
from etude.run.planning import plan_training
from etude.run.progress import Progress
from etude.run.recipe import Recipe

GIB = 2**30


def run_dry(recipe_name: str | Path | None, resume: Path | None, overrides: Layer) -> dict[str, Any]:
    """It reads the model's configuration, and reaches no server, cluster or environment."""
    progress = Progress()
    recipe = plan_training(recipe_name, resume, overrides, progress.warn).recipe
    try:
        memory = _estimate(recipe)
    except UsageError as error:
        progress.warn(f"There is no estimate of memory. {error}")
        memory = None
    return {"recipe": recipe.to_layer(), "memory": memory}


def describe_dry_run(found: dict[str, Any]) -> str:
    """TOML, with the estimate as comments."""
    lines = []
    if memory := found["memory"]:
        lines.append(
            "Estimated GiB for {parameters:,} parameters on a {device}, with passes of {pack_tokens:,} "
            "tokens and turns of up to {longest_turn:,}".format(**memory)
        )
        for each in memory["devices"]:
            parts = ", ".join(f"{name} {size:.1f}" for name, size in each["parts_gib"].items())
            lines.append(f"  {each['count']} x {each['role']}: {each['total_gib']:.1f} each ({parts})")
    return "\n".join([tomli_w.dumps(found["recipe"]), *(f"# {line}" for line in lines)]).strip()


def _estimate(recipe: Recipe) -> dict[str, Any]:
    from etude.engine.footprint import Footprint

    hardware, footprint = recipe.hardware, Footprint(recipe.model, recipe.hardware)
    ranks = hardware.learners if hardware.shard else 1
    itself = ranks == 1 and not hardware.samples_apart
    learner, sampler = footprint.learner(recipe.roles(), ranks, itself), footprint.sampler(recipe.writers())
    replica = (
        {} if itself or hardware.rollout_workers or hardware.servers else {"sampler": sum(sampler.values())}
    )
    devices = [("learner", hardware.learners, learner | replica)]
    if ranks > 1:
        devices.append(
            (
                "learner, until it is sharded",
                ranks,
                {"weights": footprint.weights(recipe.roles(), 4)} | replica,
            )
        )
    if hardware.servers:
        devices.append(("server, beside its cache", len(hardware.servers), {"weights": sampler["weights"]}))
    elif hardware.rollout_workers:
        devices.append(("rollout worker", hardware.rollout_workers, sampler))
    return {
        "parameters": footprint.parameters,
        "device": "GPU" if footprint.on_gpu else "CPU",
        "pack_tokens": footprint.pack_tokens,
        "longest_turn": footprint.longest_turn,
        "devices": [
            {
                "role": role,
                "count": count,
                "total_gib": sum(parts.values()) / GIB,
                "parts_gib": {name: size / GIB for name, size in parts.items()},
            }
            for role, count, parts in devices
        ],
    }
