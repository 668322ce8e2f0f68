"""The `eval` section of a recipe, and the tasks that it and the environment name."""

from collections import Counter
from typing import Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from etude.core.fields import TaskSource
from etude.core.policy import Truncation
from etude.core.settings import Settings
from etude.data.tasks.questions import Questions
from etude.data.tasks.sources import MAX_EPISODES, ListedTasks, Tasks, load_tasks, own_tasks
from etude.data.tasks.split_names import TRAIN, VALIDATION
from etude.data.tasks.splitting import require_field
from etude.envs.settings import ENVS, EnvSettings
from etude.envs.tasks.checks import check_tasks

MAX_SAMPLES = 1024


class EvalSettings(Settings):
    every: NonNegativeInt = Field(
        0, description="Also evaluate every N steps, beside before and after each stage"
    )
    episodes: int | None = Field(
        None,
        gt=0,
        le=MAX_EPISODES,
        description="Episodes in all. By default `samples` for each held-out task",
    )
    samples: int = Field(1, gt=0, le=MAX_SAMPLES, description="Episodes of each task, for pass@k and pass^k")
    best_of: int = Field(
        1, gt=0, le=MAX_SAMPLES, description="A trained scorer chooses among this many episodes"
    )
    candidates: int = Field(
        1, gt=0, le=MAX_SAMPLES, description="A trained scorer chooses among this many actions at each turn"
    )
    temperature: NonNegativeFloat = Field(1.0, description="The sampling temperature. 0 is greedy")
    top_p: float = Field(1.0, gt=0, le=1, description="Sample from the likeliest tokens that hold this mass")
    top_k: NonNegativeInt = Field(0, description="Sample from this many of the likeliest tokens. 0 is all")
    min_p: float = Field(
        0.0, ge=0, le=1, description="Leave out tokens below this share of the likeliest's probability"
    )
    tasks: TaskSource = Field(None, description="A file of held-out tasks, which is played whole")
    split: str | None = Field(
        None, description="The held-out set. By default `validation`, and in `etude eval` the first test set"
    )
    by: str | None = Field(
        None, description="A field of the tasks. Success is also given for each of its values"
    )
    question: str | list[str] | None = Field(
        None, description="The fields that make two tasks the same question"
    )

    @property
    def truncation(self) -> Truncation:
        return Truncation(self.top_k, self.top_p, self.min_p)

    @property
    def chooses(self) -> bool:
        return self.best_of > 1 or self.candidates > 1

    @model_validator(mode="after")
    def _whole_tasks(self) -> Self:
        if self.episodes and self.episodes % self.samples:
            raise ValueError(f"episodes ({self.episodes}) must be a multiple of samples ({self.samples})")
        return self


def tasks_of(env: EnvSettings, evaluation: EvalSettings, trained_on: bool = False) -> Tasks:
    """`env.tasks` takes the place of the tasks that an environment lists itself.

    A run that has been `trained_on` a file keeps its split, whatever the file's name.
    """
    fields = [evaluation.question] if isinstance(evaluation.question, str) else evaluation.question
    built_in = env.name in ENVS
    if env.tasks is None and hasattr(env.target, "list_tasks"):
        listed = env.target(**env.arguments()).list_tasks()
        tasks = own_tasks(listed, evaluation.tasks, Questions(fields or ()))
    else:
        questions = Questions(fields, (built_in and getattr(env, "prompt", None)) or "")
        own_code = not built_in or bool(getattr(env, "tools", None))
        tasks = load_tasks(env.tasks, evaluation.tasks, questions, own_code, trained_on)
        # A run that has begun goes on as it did, with a fault for each bad task.
        if isinstance(tasks, ListedTasks) and not trained_on:
            check_tasks(env, [*tasks.train, *(task for held_out in tasks.sets.values() for task in held_out)])
    if evaluation.by:
        require_field("eval.by", evaluation.by, tasks.all_held_out if isinstance(tasks, ListedTasks) else [])
    return tasks.on(evaluation.split) if evaluation.split else tasks


def describe_left_out(tasks: Tasks) -> list[str]:
    if not isinstance(tasks, ListedTasks):
        return []
    lines = []
    if count := tasks.left_out[TRAIN]:
        lines.append(f"Left out of training: {count:,} tasks that ask a held-out question.")
    if count := tasks.left_out[VALIDATION]:
        lines.append(f"Left out of validation: {count:,} tasks that ask a question of a test set.")
    ids = Counter(task.id for task in dict.fromkeys(tasks.test))
    if shared := [name for name, count in ids.items() if count > 1]:
        lines.append(f"{len(shared):,} ids, such as {shared[0]!r:.40}, each name several held-out tasks.")
    return lines
