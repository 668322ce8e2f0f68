"""A task's opening and right answers, under the names that data sets give them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from etude.core.env import Observation
from etude.core.policy import Message
from etude.core.task import Task
from etude.data.files.cells import is_given, is_repr, value_in
from etude.data.tasks.questions import QUESTION_FIELDS, Questions
from etude.envs.tasks import opening
from etude.envs.tasks.multiple_choice import choices_in, names_of
from etude.utils.errors import UsageError
from etude.utils.text import fill

_ANSWERS = (
    *("answer", "answers", "golden_answers", "ground_truth", "target", "solution", "reward_model"),
    *("answerKey", "output"),
)
_NEVER_PLAIN = ("answers", "golden_answers", "reward_model")
# Where SQuAD, verl and TriviaQA put the answers within an object.
_WITHIN = ("text", "ground_truth", "target", "answer", "answers", "aliases", "value")
_OF_LISTS = re.compile(r"\b(?:list|array)s?\b|\[", re.IGNORECASE)


def field_of(task: Task, names: Sequence[str], advice: str = "") -> Any:
    return task.data[_first_of(task, names, advice)]


def opening_of(task: Task, advice: str = "", has_tools: bool = False, pictures: bool = True) -> list[Message]:
    """The messages that state the task, with its context. The last is the user's.

    With `has_tools`, a context that is more than a text is theirs to read, as are fields of unclear use.
    """
    *earlier, last = request_of(task, advice, pictures)
    answered = has_answer(task)
    with _naming(task, advice):
        context = opening.context(task.data, has_tools, answered)
        shown = "\n\n".join(message["content"] for message in (*earlier, last))
        if not has_tools:
            opening.refuse_unshown(task.data, f"{context}\n\n{shown}", answered)
    # A context that the prompt has already is not shown twice.
    if context.strip() and not (len(context.split()) > 3 and context.strip() in shown):
        last = {**last, "content": f"{context}\n\n{last['content']}"}
    return [*earlier, last]


def request_of(task: Task, advice: str = "", pictures: bool = True) -> list[Message]:
    """The opening without the context, for an environment that has its own use for that."""
    _first_of(task, QUESTION_FIELDS, advice)
    with _naming(task, advice):
        return list(opening.request(task.data, pictures))


def question_of(task: Task, advice: str = "") -> str:
    """The request as one text, for whoever quotes it."""
    return "\n\n".join(message["content"] for message in request_of(task, advice, pictures=False))


def filled_prompt(prompt: str, task: Task) -> str:
    for name in re.findall(r"\{(\w+)\}", prompt):
        if not is_given(value := task.data.get(name)) and value != []:
            raise UsageError(f"env.prompt has {{{name}}}, but task {task.id} has no value in such a field.")
    return fill(prompt, task.data)


def with_opening(seen: Observation, messages: Sequence[Message]) -> Observation:
    """An observation that holds the last message's text, with its pictures and the messages before it."""
    *earlier, last = messages
    return replace(seen, images=[*seen.images, *last.get("images", ())], messages=earlier)


def has_answer(task: Task) -> bool:
    return any(is_given(task.data.get(name)) for name in _ANSWERS)


def answers_of(task: Task) -> list[str]:
    """Any one of them is right. A choice is right by its label or its text."""
    choices = choices_in(task.data)
    return [name for answer in right_answers(task) for name in names_of(answer, choices)]


def right_answers(task: Task) -> list[object]:
    """Of a worked solution in GSM8K's form, only what follows `####` counts."""
    ends = [each.rpartition("####")[2].strip() if isinstance(each, str) else each for each in _given(task)]
    # An empty one would pay an agent that never answers.
    if not (answers := [each for each in ends if each != ""]):
        raise UsageError(f"Task {task.id} has no right answer.")
    return answers


def answer_texts(task: Task) -> list[str]:
    """As they were written, with any working."""
    return list(map(str, _given(task)))


def _given(task: Task) -> list[object]:
    """Texts and numbers, out of any lists and objects."""
    name = _first_of(task, _ANSWERS)
    given = task.data[name]
    if not isinstance(given, str) or (value := value_in(given)) is given:
        return _leaves(given, task)
    if name in _NEVER_PLAIN:
        return _leaves(value, task)
    return [*_leaves(value, task), given] if is_repr(given) and _holds_answers(value, task) else [given]


def _holds_answers(value: Any, task: Task) -> bool:
    """Whether a cell's list or object has right answers in it. A question may also ask for a list."""
    if isinstance(value, Mapping):
        return bool(value.keys() & {"answer_start", "aliases", "ground_truth", "target"})
    if not value or not all(isinstance(each, str) or each is ... for each in value):
        return False
    question = " ".join(Questions().parts(task))
    rearranged = len(value) > 1 and all(str(each) in question for each in value)
    return not rearranged and not _OF_LISTS.search(question)


def _leaves(given: object, task: Task) -> list[object]:
    if given is ...:
        raise UsageError(f"Task {task.id}: NumPy cut its answers short with `...`. Save them as JSON.")
    if isinstance(given, list | tuple):
        # A list within the list is one answer.
        kept = [str(each) if isinstance(each, list) else each for each in given if is_given(each)]
        return [leaf for each in kept for leaf in _leaves(each, task)]
    if isinstance(given, Mapping):
        if not (names := [name for name in _WITHIN if name in given]):
            raise UsageError(
                f"Task {task.id}: its answer is an object with none of the keys {', '.join(_WITHIN)}. "
                "Give it as text, or name a reward of your own."
            )
        return [leaf for name in names if is_given(given[name]) for leaf in _leaves(given[name], task)]
    return [given]


def _first_of(task: Task, names: Sequence[str], advice: str = "") -> str:
    for name in names:
        if is_given(task.data.get(name)):
            return name
    if not task.data:
        raise UsageError("This environment needs a file of tasks. Name one with env.tasks.")
    raise UsageError(
        f"Task {task.id} needs a value in one of the fields {', '.join(names)}. "
        f"Its fields are {', '.join(task.data)}. {advice}".rstrip()
    )


@contextmanager
def _naming(task: Task, advice: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UsageError(f"Task {task.id}: {error}. {advice}".rstrip()) from None
