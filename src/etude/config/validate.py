"""Whether the parts of a recipe go together. It is settled before any model loads."""

from etude.agents.settings import AGENTS
from etude.config.capture import check_capture
from etude.config.recipe import Recipe
from etude.core.policy import REFERENCE, WHOLE
from etude.envs.settings import ENVS
from etude.methods.needs import Given
from etude.utils.errors import UsageError, suggest


def check_recipe(recipe: Recipe) -> None:
    """What the settings alone rule out."""
    methods = [stage.method for stage in recipe.all_stages]
    given = Given(env=recipe.has_env, data=bool(recipe.data.name), judge=bool(recipe.judge.name))
    for method in methods:
        for need in method.needs(given.data):
            if lack := need.in_recipe(given):
                raise UsageError(f"{method.label} {lack}")
    if given.data and all(method.source == "env" for method in methods):
        raise UsageError(f"{recipe.method.name} does not read data. To imitate it first, set stages=sft.")
    _check_patience(recipe)
    _check_parts(recipe)
    _check_critics(recipe)
    _check_scorer(recipe)
    _check_hardware(recipe)
    _check_speakers(recipe)
    check_capture(recipe.agent, recipe.env, methods)


def _check_patience(recipe: Recipe) -> None:
    if recipe.stop.patience and not recipe.eval.every:
        raise UsageError("stop.patience counts evaluations, so it needs eval.every=N.")
    if recipe.stop.patience and not (recipe.has_env or recipe.data.validation):
        raise UsageError("stop.patience needs something to validate on: an env, or data.validation.")


def _check_parts(recipe: Recipe) -> None:
    if (recipe.curriculum.revisit or recipe.auxiliary.observation_loss) and not recipe.has_env:
        raise UsageError("curriculum and auxiliary work on episodes that are played. Name an env=NAME.")
    if recipe.curriculum.revisit and recipe.hardware.staleness:
        raise UsageError(
            f"{recipe.method.name} with curriculum.revisit draws tasks by the last step's outcomes, so it "
            "cannot collect ahead. Set hardware.staleness=0."
        )


def _check_critics(recipe: Recipe) -> None:
    heads = {(role.name, role.head): s.method.name for s in recipe.all_stages for role in s.method.roles()}
    for (name, head), method in heads.items():
        if other := next((m for (n, h), m in heads.items() if n == name and h != head), None):
            raise UsageError(f"The stages {method} and {other} share a critic, so its settings must agree.")


def _check_scorer(recipe: Recipe) -> None:
    if recipe.eval.chooses and not recipe.scorer:
        raise UsageError(
            "eval.best_of and eval.candidates need a run that trains a scorer, such as method=reward_model. "
            "A critic that sees privileged information cannot serve."
        )
    if recipe.eval.candidates > 1 and recipe.scorer and recipe.scorer.reads == "transcript":
        raise UsageError(
            "An outcome model scores whole episodes. Use eval.best_of in place of eval.candidates."
        )


def _check_speakers(recipe: Recipe) -> None:
    known, speaker_weights = recipe.agent.known_speakers(recipe.env), recipe.agent.speaker_weights(recipe.env)
    if recipe.agent.speakers == "own" and not known:
        raise UsageError("Name the speakers that get an adapter, as in agent.speakers.NAME=own.")
    if (
        recipe.agent.name in AGENTS
        and recipe.env.name in ENVS
        and (unknown := sorted(speaker_weights.keys() - known))
    ):
        hint = suggest(unknown[0], known) if known else "This agent and environment have none."
        raise UsageError(f"agent.speakers names {unknown[0]!r}, who never speaks. {hint}")
    if "own" not in speaker_weights.values():
        return
    if recipe.model.train == "full":
        raise UsageError(
            "A speaker's own weights are an adapter. Set model.train=lora or agent.speakers=shared."
        )
    for method in (stage.method for stage in recipe.all_stages):
        if any(role.samples or (role.name == REFERENCE and role.trained) for role in method.roles()):
            raise UsageError(f"{method.name} keeps a copy of one actor, so it needs agent.speakers=shared.")


def _check_hardware(recipe: Recipe) -> None:
    hardware, model = recipe.hardware, recipe.model
    if hardware.staleness and not any(stage.method.supports_async for stage in recipe.all_stages):
        raise UsageError(
            f"{recipe.method.name} cannot collect ahead of its updates, so it needs hardware.staleness=0. "
            "Policy-gradient methods can."
        )
    if hardware.shard and model.quantization:
        raise UsageError("A 4-bit model cannot be sharded. Set hardware.shard=false.")
    if hardware.servers and recipe.eval.truncation != WHOLE:
        raise UsageError(
            "Inference servers sample in full. Give top_p, top_k or min_p to etude eval afterwards."
        )
    if hardware.servers and model.choices != "trie":
        raise UsageError(
            f"Inference servers pick choices token by token, and model.choices is {model.choices}."
        )
    if hardware.servers and model.train == "full" and len(recipe.sampling_roles()) > 1:
        raise UsageError(
            "This method also plays with the starting model. Inference servers can hold both only with "
            "model.train=lora."
        )
