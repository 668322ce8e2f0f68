"""`etude train --dry-run`: the recipe as it would run, the model's path, the prompts and the memory."""

from pathlib import Path
from typing import Any

import tomli_w

from etude.collect.runner import Runner
from etude.commands.prompts import CLOSE, OPEN, prompts_of
from etude.config.raw import RawSettings
from etude.report.progress import Progress
from etude.setup.form import bring_into_form
from etude.setup.plan import Plan, plan_training
from etude.setup.preflight import preflight_of
from etude.utils.errors import EtudeError, UsageError
from etude.utils.text import printable, printable_lines

GIB = 2**30


def run_dry(recipe_name: str | Path | None, resume: Path | None, overrides: RawSettings) -> dict[str, object]:
    """It reads the model's configuration and tokenizer, and starts episodes but takes no action in them."""
    progress = Progress()
    plan = plan_training(recipe_name, resume, overrides, progress.warn, say=progress.say)
    recipe = plan.recipe
    try:
        memory = _estimate(plan)
    except UsageError as error:
        progress.warn(f"There is no estimate of memory. {error}")
        memory = None
    return {
        "recipe": recipe.to_raw(),
        "model": _model(plan, progress),
        "prompts": _prompts(plan, progress),
        "memory": memory,
    }


def _model(plan: Plan, progress: Progress) -> dict[str, str | None] | None:
    from etude.commands.model_summary import summary_of

    try:
        return summary_of(plan.recipe.model, plan.recipe.hardware)
    except EtudeError as error:
        progress.warn(f"There is nothing to say of the model. {error}")
        return None


def _prompts(plan: Plan, progress: Progress) -> list[dict[str, str]]:
    """The machine that plans a run may lack its environment or its model."""
    from etude.engine.model.loading import load_chat

    recipe = plan.recipe
    with Runner(recipe.env, recipe.agent) as runner:
        preflight = preflight_of(recipe, plan.tasks, runner) if recipe.has_env else None
        try:
            if preflight:
                runner.check(preflight.tasks[:1])
        except EtudeError as error:
            progress.warn(f"There is no prompt of the environment's. {error}")
            preflight = None
        if preflight:
            bring_into_form(recipe, plan.stage_data, preflight, progress.warn)
        try:
            return prompts_of(recipe, plan.stage_data, preflight, load_chat(recipe.model))
        except EtudeError as error:
            progress.warn(f"There is no prompt to show. {error}")
            return []


def describe_dry_run(found: dict[str, Any]) -> str:
    """TOML, with all but the recipe as comments."""
    lines = []
    if model := found["model"]:
        because = f", because {model['reason']}" if model["reason"] else ""
        lines += [
            printable(
                f"{model['class']} should take the {model['path']} path{because}. Its self-check decides."
            ),
            f"  A thought: {model['thought']!r}"
            if model["thought"]
            else "  Its template has no marks for a thought.",
            f"  A call, by {model['calls_from']}: {model['call']!r}",
            "",
        ]
    for prompt in found["prompts"]:
        lines.append(printable(f"{prompt['method']}, on {prompt['source']}. {OPEN}This{CLOSE} is trained."))
        lines += [f"  {line}" for line in printable_lines(prompt["text"]).splitlines()]
        lines.append("")
    if memory := found["memory"]:
        lines.append(
            "Estimated GiB for {parameters:,} parameters on a {device}, with passes of {pack_tokens:,} "
            "tokens and turns of up to {longest_turn:,}".format(**memory)
        )
        for each in memory["devices"]:
            parts = ", ".join(f"{name} {size:.1f}" for name, size in each["parts_gib"].items())
            lines.append(f"  {each['count']} x {each['role']}: {each['total_gib']:.1f} each ({parts})")
            if cache := each["between_updates_gib"]:
                lines.append(f"    Between updates, its KV cache grows to {cache:.1f}")
    return "\n".join([tomli_w.dumps(found["recipe"]), *(f"# {line}".rstrip() for line in lines)]).strip()


def _estimate(plan: Plan) -> dict[str, object]:
    from etude.distributed.sharing import has_replica, with_host_cache
    from etude.engine.device.memory_estimate import MemoryEstimate

    recipe = plan.recipe
    hardware = with_host_cache(
        recipe.model, recipe.hardware, recipe.hardware.learners, plan.recorded_cache_gb
    )
    if not hardware.cache_gb and hardware.device == "auto":
        hardware = hardware.model_copy(update={"device": "cuda"})
    estimate = MemoryEstimate(recipe.model, hardware)
    ranks = hardware.learners if hardware.shard else 1
    itself = ranks == 1 and not hardware.samples_apart
    learner, sampler = (
        estimate.learner(recipe.roles(), ranks, itself),
        estimate.sampler(recipe.sampling_roles()),
    )
    # On a GPU, a cache that samples only between updates is given back for them.
    between = estimate.cache_beside(learner, "both") if itself and estimate.on_gpu else 0
    if has_replica(hardware, hardware.learners):
        learner["sampler"] = sampler
        cache = estimate.cache_beside(learner, "sampling")
        if estimate.on_gpu and not hardware.staleness:
            between = cache
        else:
            learner["cache"] += cache
    devices = [("learner", hardware.learners, learner, between)]
    if hardware.servers:
        devices.append(("server, beside its cache", len(hardware.servers), {"weights": sampler}, 0))
    elif hardware.rollout_workers:
        worker = {"weights": sampler, "cache": estimate.cache_beside({"weights": sampler}, "sampling")}
        devices.append(("rollout worker", hardware.rollout_workers, worker, 0))
    return {
        "parameters": estimate.parameters,
        "device": "GPU" if estimate.on_gpu else "CPU",
        "pack_tokens": estimate.pack_tokens,
        "longest_turn": estimate.longest_turn,
        "devices": [
            {
                "role": role,
                "count": count,
                "total_gib": sum(parts.values()) / GIB,
                "parts_gib": {name: size / GIB for name, size in parts.items()},
                "between_updates_gib": between / GIB,
            }
            for role, count, parts, between in devices
        ],
    }
