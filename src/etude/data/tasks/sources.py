"""Where training and held-out tasks come from: seeds, or a list."""

import copy
import hashlib
import json
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, Self, TypeVar

from etude.core.task import Task
from etude.data.tasks.questions import Questions, content_of
from etude.data.tasks.split_names import TEST, TRAIN, VALIDATION, is_held_out
from etude.data.tasks.splitting import Source, drawn, held_out_sets, is_test_file, require_fields
from etude.data.tasks.task_records import read_tasks
from etude.utils.errors import UsageError
from etude.utils.seeds import derive

T = TypeVar("T")
HELD_OUT_SEEDS = 1_000_000
DEFAULT_EVAL_EPISODES = 200
MAX_EPISODES = 1_000_000
USUAL_QUESTIONS = Questions()


class SeededTasks:
    """Held-out tasks take the seeds below a million, and training tasks those above."""

    fingerprint = "seeds"
    split = VALIDATION
    questions = USUAL_QUESTIONS

    @property
    def splits(self) -> list[str]:
        return [VALIDATION]

    def on(self, split: str) -> Self:
        _require_split(split, self)
        return self

    def matches(self, fingerprint: str) -> bool:
        return fingerprint == self.fingerprint

    def training(self, position: int, seed: int) -> Task:
        task_seed = HELD_OUT_SEEDS + derive(seed, "task", position) % (2**31 - HELD_OUT_SEEDS)
        return Task(f"train-{task_seed}", task_seed)

    def held_out(self, count: int | None) -> list[Task]:
        return [Task(f"test-{n}", n, split="test") for n in range(count or DEFAULT_EVAL_EPISODES)]


class EpochSampler(Generic[T]):
    """Goes through items again and again, each time in a new order."""

    def __init__(self, items: Sequence[T]) -> None:
        self.items = items
        self._order: tuple[tuple[int, int], list[int]] | None = None

    def at(self, position: int, seed: int) -> T:
        epoch, index = divmod(position, len(self.items))
        if self._order is None or self._order[0] != (seed, epoch):
            rng = random.Random(derive(seed, "epoch", epoch))
            self._order = (seed, epoch), rng.sample(range(len(self.items)), len(self.items))
        return self.items[self._order[1][index]]


class ListedTasks:
    """Each of `listed` comes with the name of its split. `sets` are the held-out ones, by that name.

    A test set is kept whole. Its questions are left out of validation, and all held-out ones, with those of
    `barred`, out of training. `left_out` counts those tasks by split. The validation set is `drawn` if Etude
    chose it. `test_file` has the tasks of an `env.tasks` that is a test file.
    """

    def __init__(
        self,
        listed: Sequence[tuple[Task, str]],
        questions: Questions,
        barred: Sequence[Task] = (),
        drawn: bool = False,
        test_file: Sequence[Task] = (),
    ) -> None:
        self.questions, self.barred, self.drawn, self.test_file = questions, barred, drawn, test_file
        self.sets: dict[str, list[Task]] = {}
        for task, name in listed:
            self.sets.setdefault(name, []).append(task)
        given = {name: self.sets.pop(name, []) for name in (VALIDATION, TRAIN)}
        taken = {questions.key(task) for tasks in self.sets.values() for task in tasks}
        validation = [task for task in given[VALIDATION] if questions.key(task) not in taken]
        taken |= {questions.key(task) for task in (*validation, *barred)}
        self.train = [task for task in given[TRAIN] if questions.key(task) not in taken]
        self.sets = {VALIDATION: validation, **self.sets} if validation else self.sets
        self.left_out = {
            TRAIN: len(given[TRAIN]) - len(self.train),
            VALIDATION: len(given[VALIDATION]) - len(validation),
        }
        self.split = next(iter(self.sets))
        ordered = sorted(listed, key=lambda pair: pair[1] != TRAIN)
        # Runs of formats 1 and 2 knew of one held-out set, and recorded this.
        self._unnamed = _digest([(t.id, t.split, content_of(t), t.seed) for t, _ in ordered])
        names = [name for _, name in ordered if name != TRAIN]
        self.fingerprint = _digest([self._unnamed, names]) if len(set(names)) > 1 else self._unnamed
        self._epochs = EpochSampler(self.train)

    @property
    def test(self) -> list[Task]:
        """The held-out set that is evaluated."""
        return self.sets[self.split]

    @property
    def all_held_out(self) -> list[Task]:
        return [task for tasks in (*self.sets.values(), self.barred) for task in tasks]

    @property
    def splits(self) -> list[str]:
        """The names of the held-out sets. All but `validation` are test sets."""
        return list(self.sets)

    def on(self, split: str) -> Self:
        """The same tasks, to be evaluated on the held-out set of this name."""
        _require_split(split, self)
        chosen = copy.copy(self)
        chosen.split = split
        return chosen

    def drawing(self, tasks: Sequence[Task]) -> Self:
        chosen = copy.copy(self)
        chosen.train, chosen._epochs = list(tasks), EpochSampler(tasks)
        return chosen

    def matches(self, fingerprint: str) -> bool:
        """Whether these are the tasks of the run that recorded it."""
        return fingerprint in (self.fingerprint, self._unnamed)

    def training(self, position: int, seed: int) -> Task:
        """The task at `position` in the endless training order of the run with this seed."""
        return self._epochs.at(position, seed)

    def held_out(self, count: int | None) -> list[Task]:
        """The same for every run and step, repeated if need be. By default a given set is played whole."""
        count = count or (min(len(self.test), DEFAULT_EVAL_EPISODES) if self.drawn else len(self.test))
        return [self.test[n % len(self.test)] for n in range(count)]


Tasks = SeededTasks | ListedTasks


def load_tasks(
    listed: Source | None,
    held_out: Source | None = None,
    questions: Questions = USUAL_QUESTIONS,
    own_code: bool = False,
    trained_on: bool = False,
) -> Tasks:
    """With neither source, tasks are seeds.

    `own_code` may make many problems of one prompt. A file that a run has been `trained_on` is no test
    file, whatever its name.
    """
    if listed is None and held_out is None:
        return SeededTasks()
    to_train_on = not trained_on and not is_test_file(listed)
    marked = read_tasks(listed, "env.tasks", distinct_ids=to_train_on) if listed is not None else []
    given = held_out_sets(held_out) if held_out is not None else []
    everything = [task for task, _ in (*marked, *given)]
    require_fields(questions, everything)
    if own_code and questions.fields is None and len({questions.key(task) for task in everything}) == 1:
        questions = Questions(())
    unmarked = not any(split for _, split in marked)
    if unmarked and not trained_on and is_test_file(listed):
        tests = [replace(task, split="test") for task, _ in marked]
        return ListedTasks(given or [(task, TEST) for task in tests], questions, test_file=tests)
    if given:
        training = [(task, TRAIN) for task, split in marked if not is_held_out(split)]
        return ListedTasks([*training, *given], questions, [t for t, split in marked if is_held_out(split)])
    if unmarked:
        return ListedTasks(drawn(everything, questions), questions, drawn=True)
    if not any(is_held_out(split) for _, split in marked):
        raise UsageError("env.tasks has no held-out task. Give some the split 'test', or name eval.tasks.")
    return ListedTasks([(task, split or TRAIN) for task, split in marked], questions)


def own_tasks(splits: Mapping[str, Iterable[Any]], held_out: Source | None, questions: Questions) -> Tasks:
    """What an environment's `list_tasks` returned: the records of each split, by its name."""
    if not isinstance(splits, Mapping):
        raise UsageError("list_tasks() must return a dict from each split's name to its tasks.")
    listed = [
        (replace(task, split="train" if name == TRAIN else "test"), name)
        for name, given in splits.items()
        if (records := as_records(given))
        for task, _ in read_tasks(records, f"list_tasks()[{name!r}]")
    ]
    require_fields(questions, [task for task, _ in listed])
    training, own = [pair for pair in listed if pair[1] == TRAIN], [t for t, name in listed if name != TRAIN]
    if held_out is not None:
        return ListedTasks([*training, *held_out_sets(held_out)], questions, own)
    if not own:
        raise UsageError(
            "list_tasks() gave no held-out task. Add a split beside 'train', or name eval.tasks."
        )
    return ListedTasks(listed, questions)


def as_records(tasks: Iterable[object]) -> list[object]:
    """A list given in Python, as the records that a file would hold."""
    tasks = list(tasks)
    marked = any(isinstance(task, Task) and task.split != "train" for task in tasks)
    records = [
        {"id": t.id, "seed": t.seed, "data": dict(t.data), **({"split": t.split} if marked else {})}
        if isinstance(t, Task)
        else t
        for t in tasks
    ]
    try:
        return json.loads(json.dumps(records))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"Tasks are saved with the run, so they must hold only JSON values: {error}"
        ) from None


def for_testing(tasks: Tasks) -> Tasks:
    """On the first test set, if there is one."""
    return tasks.on(next((name for name in tasks.splits if name != VALIDATION), VALIDATION))


def for_collecting(tasks: Tasks) -> Tasks:
    """Where nothing is trained, a test file can be played. Its episodes stay marked as held out."""
    if isinstance(tasks, ListedTasks) and tasks.test_file:
        return tasks.drawing(tasks.test_file)
    return require_training(tasks)


def require_training(tasks: Tasks) -> Tasks:
    if not isinstance(tasks, ListedTasks) or tasks.train:
        return tasks
    if tasks.test_file:
        raise UsageError(
            "env.tasks is a test file by its name, and is never trained on. Name it as eval.tasks, beside a "
            "file of training tasks. If it is no test set, rename it."
        )
    if tasks.left_out[TRAIN] or (tasks.drawn and len(tasks.test) > 1):
        raise UsageError(
            "No task is left to train on: each asks a question that is held out. If other fields tell the "
            'questions apart, name them all, as in eval.question=\'["question", "user"]\'.'
        )
    raise UsageError("No task is left to train on. env.tasks needs some beside the held-out ones.")


def _require_split(split: str, tasks: Tasks) -> None:
    if split not in tasks.splits:
        raise UsageError(f"eval.split is {split!r}, but the held-out sets are: {', '.join(tasks.splits)}.")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
