"""Opens what a command plays episodes with: the runner, its judge, the policy and the helper models."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from etude.backends.cache import ResponseCache
from etude.backends.endpoint import Endpoint, EndpointSampler, is_endpoint
from etude.collect.judge import PART, Judge
from etude.collect.runner import Runner
from etude.config.recipe import Recipe
from etude.core.policy import ACTOR, EXPERT, Sampler
from etude.core.update import Role
from etude.data.tasks.sources import Tasks
from etude.engine.settings import HardwareSettings, ModelSettings
from etude.report.progress import Progress
from etude.setup.preflight import check_env, check_models, check_training, preflight_of
from etude.setup.stage_data import StageData
from etude.utils.errors import UsageError
from etude.utils.extras import need

if TYPE_CHECKING:
    from etude.engine.engine import Engine


def is_local(model: ModelSettings) -> bool:
    return model.name != EXPERT and not is_endpoint(model.name)


@contextmanager
def started(
    recipe: Recipe, tasks: Tasks, progress: Progress, stage_data: StageData | None = None
) -> Iterator[Runner]:
    """The environment is tried before any model loads. So are the methods, given a run's `stage_data`."""
    check_models(recipe)
    with ExitStack() as stack:
        runner = stack.enter_context(Runner(recipe.env, recipe.agent))
        if recipe.has_env:
            check_env(tasks, runner, is_local(recipe.model))
        if stage_data:
            check_training(recipe, stage_data, preflight_of(recipe, tasks, runner), progress.warn)
        progress.activity("loading the model")
        if recipe.judge.name:
            runner.judge = _judge_of(recipe, progress, stack)
        yield runner


def _judge_of(recipe: Recipe, progress: Progress, stack: ExitStack) -> Judge:
    model = ModelSettings.parse({"name": recipe.judge.name}, "judge")
    if is_local(model):
        need("llguidance", "tools")
    sampler = stack.enter_context(sampler_of(model, recipe.hardware, progress, helper=True))
    if not sampler:
        raise UsageError("An expert only acts. A judge is a model or an endpoint.")
    return Judge(recipe.judge, sampler, recipe.env.reward_weights.get(PART, 1.0))


@contextmanager
def sampler_of(
    model: ModelSettings,
    hardware: HardwareSettings,
    progress: Progress,
    roles: Sequence[Role] = (Role(ACTOR),),
    helper: bool = False,
) -> Iterator[Sampler | None]:
    """None stands for the environment's expert. The temperature of a `helper` is Etude's choice."""
    if model.name == EXPERT:
        yield None
    elif is_endpoint(model.name):
        with closing(Endpoint(model.name, any_temperature=helper)) as endpoint:
            yield EndpointSampler(endpoint)
    else:
        from etude.engine.engine import Engine
        from etude.engine.sampling.scheduler import LocalSampler

        engine = Engine(model, hardware, roles, job="helper" if helper else "evaluation")
        report_fallback(engine, progress)
        yield LocalSampler(engine)


def from_checkpoint(recipe: Recipe, checkpoint: Path, progress: Progress) -> tuple[Sampler, "Engine"]:
    """The actor, and the scorer too if the evaluation asks for it."""
    from etude.engine.sampling.scheduler import LocalSampler

    roles, needed = {role.name: role for role in recipe.roles()}, [role.name for role in recipe.agent_roles()]
    if recipe.scorer and recipe.eval.chooses:
        head = roles[recipe.scorer.role].head
        needed += [recipe.scorer.role, *([head.on] if head and head.on else [])]
    loaded = [roles[name] for name in dict.fromkeys(needed)]
    engine = engine_to_evaluate(recipe.model, recipe.hardware, checkpoint, progress, loaded)
    return LocalSampler(engine), engine


def engine_to_evaluate(
    model: ModelSettings,
    hardware: HardwareSettings,
    checkpoint: Path | None,
    progress: Progress,
    roles: Sequence[Role] = (Role(ACTOR),),
) -> "Engine":
    from etude.engine.engine import Engine
    from etude.engine.model.checkpoint_io import load_state

    engine = Engine(model, hardware, roles, job="evaluation")
    report_fallback(engine, progress)
    if checkpoint:
        load_state(checkpoint, engine.weights)
    return engine


def helpers_of(recipe: Recipe, progress: Progress, stack: ExitStack) -> dict[str, Sampler | None]:
    """The models that the methods name. Each is opened once, and stays open as long as `stack`."""
    models = {name: ModelSettings.parse({"name": name}, "method") for name in recipe.helpers()}
    return {
        name: stack.enter_context(sampler_of(m, recipe.hardware, progress, helper=True))
        for name, m in models.items()
    }


def remember_replies(recipe: Recipe, runner: Runner, helpers: dict[str, Sampler | None], file: Path) -> None:
    """From now on, what the helpers and the judge answer is kept in `file`, if they are endpoints."""
    for name, sampler in helpers.items():
        if sampler and is_endpoint(name):
            helpers[name] = ResponseCache(sampler, name, file)
    if isinstance(runner.judge, Judge) and is_endpoint(name := recipe.judge.name or ""):
        runner.judge.sampler = ResponseCache(runner.judge.sampler, name, file)


def report_fallback(engine: "Engine", progress: Progress) -> None:
    if engine.fallback:
        how = (
            f"the {name} path"
            if (name := engine.runner.name) in ("stock", "plain")
            else "a simpler form of the tree path"
        )
        progress.warn(f"This model runs on {how}, which is slower, because {engine.fallback}.")
