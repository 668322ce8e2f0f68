"""`etude.load`: a trained agent with its tools, ready to be asked."""

import secrets
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from etude.collect.request import RolloutRequest
from etude.collect.runner import Runner
from etude.config import raw
from etude.config.raw import RawSettings
from etude.config.recipe import Recipe
from etude.config.resolve import resolve
from etude.config.run_as_model import run_of
from etude.config.sections import NO_ENV
from etude.core.episode import Episode
from etude.core.hints import Hints
from etude.core.policy import Message, Sampler, Truncation
from etude.core.task import Task
from etude.envs.settings import ENVS
from etude.report.progress import Progress
from etude.setup.startup import from_checkpoint, sampler_of
from etude.store.run_folder import RunFolder, run_at, step_of
from etude.store.snapshot import SOURCES
from etude.training.oom import explaining_memory
from etude.utils.errors import RunError, UsageError
from etude.utils.loading import split_reference

Question = str | Sequence[Message] | Mapping[str, object] | Task
_SAMPLING = ("temperature", *Truncation._fields)


class Agent:
    """What `etude.load` returns. It holds the model and the tools until `close`, or the end of a `with`."""

    def __init__(self, recipe: Recipe, sampler: Sampler | None, hints: Hints, stack: ExitStack) -> None:
        self._hints = hints
        self._recipe, self._sampler = recipe, sampler
        self.temperature = recipe.eval.temperature
        self._runner = stack.enter_context(Runner(recipe.env, recipe.agent))
        self._one_at_a_time = threading.Lock()
        self._close = weakref.finalize(self, stack.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    def run(self, question: Question, **sampling: float) -> Episode:
        """Play one episode, whose `answer` is the agent's. A fault raises `RunError`.

        `question` is a text, chat messages, a task's fields or a `Task`. `sampling` may have `temperature`,
        `top_p`, `top_k`, `min_p` and `seed`. The first four default to the run's `eval` settings.
        """
        (episode,) = self.run_all([question], **sampling)
        if episode.failed:
            raise RunError(f"The episode failed: {episode.error}")
        return episode

    def run_all(self, questions: Sequence[Question], **sampling: float) -> list[Episode]:
        """As one batch, which is much faster. An episode with a fault has its `error`."""
        return self.play([self.request(question, **sampling) for question in questions])

    def request(self, question: Question, seed: float | None = None, **sampling: float) -> RolloutRequest:
        """:meta private:"""
        if unknown := sampling.keys() - set(_SAMPLING):
            raise UsageError(f"{min(unknown)} is not a setting of sampling.")
        usual = self._recipe.eval
        settings = type(usual).parse({key: getattr(usual, key) for key in _SAMPLING} | sampling)
        seed = secrets.randbits(31) if seed is None else int(seed)
        return RolloutRequest(
            _task_of(question, seed),
            seed,
            temperature=settings.temperature,
            hint=self._hints,
            truncation=settings.truncation,
        )

    def play(self, requests: Sequence[RolloutRequest]) -> list[Episode]:
        """:meta private:"""
        if not self._close.alive:
            raise UsageError("This agent has been closed. Load it again.")
        with self._one_at_a_time:
            return self._runner.play(requests, self._sampler)


@explaining_memory()
def load_agent(target: str | Path, checkpoint: str | int | None, overrides: RawSettings) -> Agent:
    place, overrides = Path(target), raw.for_playing(overrides)
    if (run := run_of(place.absolute())) and run != place.absolute():
        place, checkpoint = run, step_of(place)
    with Progress() as progress, ExitStack() as stack:
        folder = run_at(place, checkpoint)
        recipe = _recipe_of(place, folder, overrides, progress)
        if folder:
            folder.check_model(recipe.model)
            with folder.reading(checkpoint) as saved:
                sampler: Sampler | None = from_checkpoint(recipe, saved, progress)[0]
                hints = Hints.saved_in(saved)
        else:
            hints = Hints.saved_in(place)
            sampler = stack.enter_context(
                sampler_of(recipe.model, recipe.hardware, progress, recipe.agent_roles())
            )
        return Agent(recipe, sampler, hints, stack.pop_all())


def _recipe_of(place: Path, folder: RunFolder | None, overrides: RawSettings, progress: Progress) -> Recipe:
    """Only what plays. A new question has no known answer, so nothing is scored unless a reward is given."""
    if folder:
        stored = folder.runnable_settings(progress.warn)
    elif exported := raw.exported_with(place):
        stored = _with_code(raw.merge(exported, {"model": str(place)}), place)
    else:
        raise UsageError(f"{place} is not a run, a checkpoint or an export.")
    base: RawSettings = {key: dict(stored[key]) for key in ("model", "env", "agent") if key in stored}
    base["eval"] = {key: raw.get(stored, "eval", key) for key in _SAMPLING}
    base["hardware"] = {key: raw.get(stored, "hardware", key) for key in ("precision", "path")}
    if base["env"]["name"] == NO_ENV:
        base["env"] = {"name": "tools", "reward": "none"}
    elif base["env"]["name"] in ENVS and "reward" in base["env"]:
        base["env"] |= {"reward": "none", "format": None, "reward_weights": None}
    base["env"] |= {"tasks": None, "extra_files": None}
    return resolve(raw.merge({}, base), overrides)


def _with_code(settings: RawSettings, export: Path) -> RawSettings:
    """An export names files without their folders. Those that it does not hold are in the working one."""

    def found(key: str, text: str) -> str:
        file, name = split_reference(text)
        held = [each for each in sorted((export / SOURCES).rglob("*.py")) if each.name == file]
        return f"{held[0].absolute()}{name}" if held else text

    return raw.anchored(raw.map_texts(settings, found), Path.cwd())


def _task_of(question: Question, seed: int) -> Task:
    if isinstance(question, Task):
        return question
    if isinstance(question, Mapping):
        return Task("question", seed, dict(question))
    if isinstance(question, str):
        return Task("question", seed, {"question": question})
    if isinstance(question, Sequence) and all(isinstance(message, Mapping) for message in question):
        return Task("question", seed, {"question": list(question)})
    raise UsageError(f"A question is a text, chat messages, a task's fields or a Task, not {question!r:.80}.")
