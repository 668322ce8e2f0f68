"""A reward function of the user's: what it is given, and what it may return."""

import inspect
import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

from etude.envs.rewards.foreign import Attempt, Convention, convention_of
from etude.envs.tools.functions import completed
from etude.utils.errors import RunError, UsageError, describe
from etude.utils.loading import load

_ANSWER = ("answer", "reply", "response", "completion", "output", "prediction")
# What a function raises when it is given text for messages, or messages for text.
_WRONG_FORM = (TypeError, AttributeError, IndexError)


class UserReward:
    """`reference` is its name in `env.reward`."""

    def __init__(self, reference: str) -> None:
        self.function = load(reference, "env.reward")
        if not callable(self.function):
            raise UsageError(f"env.reward must name a function, and {reference} is none.")
        self._reference, self._part = reference, reference.rpartition(":")[2]
        parameters = inspect.signature(self.function).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._names = [p.name for p in named]
        self._needed = [p.name for p in named if p.default is p.empty]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        foreign = convention_of([p.name for p in parameters])
        self._convention = foreign or Convention("Etude", self._own_arguments)
        replies = set(self._names) & set(_ANSWER)
        if not foreign and (len(replies) > 1 or set(self._needed) - replies - {"task", "thought", "calls"}):
            raise UsageError(
                f"The reward {reference} takes ({', '.join(self._needed)}). It may take task, answer (the "
                "agent's), thought and calls, by those names. The right answer is in task.data. Or it may "
                "take what TRL (completions), verl (solution_str) or verifiers (completion and answer) gives."
            )

    def check(self, attempt: Attempt) -> None:
        offered = self._convention.arguments(attempt)[0]
        if missing := [name for name in self._needed if name not in offered]:
            raise UsageError(
                f"The reward {self._reference} is written for {self._convention.name} and takes "
                f"{missing[0]}. For task {attempt.task.id} there is only {', '.join(offered)}."
            )

    def __call__(self, attempt: Attempt) -> dict[str, float]:
        """Its named parts."""
        value = self._value(attempt)
        if self._convention.batched:
            listed = value.tolist() if hasattr(value, "tolist") else value
            if not isinstance(listed, list | tuple) or len(listed) != 1:
                raise self._bad(value, "a list with a number for each reply")
            if (value := listed[0]) is None and not self._convention.scored:
                return {}  # In TRL, the reward does not apply to this task.
        if self._convention.scored and isinstance(value, Mapping):
            if "score" not in value:
                raise self._bad(value, "a number, or a dict with a score")
            others = {name: _number(each) for name, each in value.items() if name != "score"}
            attempt.stats.update({name: each for name, each in others.items() if each is not None})
            value = value["score"]
        parts = {}
        for name, each in (value if isinstance(value, Mapping) else {self._part: value}).items():
            if (number := _number(each)) is None:
                raise self._bad(value, "a finite number, or a dict of them")
            parts[name] = number * getattr(self.function, "_vf_weight", 1.0)  # @verifiers.reward sets it.
        return parts

    def _value(self, attempt: Attempt) -> Any:
        errors = []
        for offered in self._convention.arguments(attempt):
            given = {name: offered[name] for name in self._names if name in offered}
            if self._takes_all and self._convention.name != "Etude":
                given = {**offered, **given}
            try:
                return completed(self.function(**given))
            except _WRONG_FORM as error:
                errors.append(describe(error))
        raise RunError(f"the reward {self._reference} raised {', and then '.join(dict.fromkeys(errors))}")

    def _own_arguments(self, attempt: Attempt) -> list[Mapping[str, object]]:
        text = {"task": attempt.task, "thought": attempt.thought, **dict.fromkeys(_ANSWER, attempt.reply)}
        text["calls"] = [call for call, _ in attempt.calls]
        # A function of `completion` alone may be written for verifiers.
        return [text, {**text, "completion": attempt.completion()}] if "completion" in self._names else [text]

    def _bad(self, value: object, wanted: str) -> RunError:
        return RunError(f"the reward {self._reference} returned {value!r:.100}, but must return {wanted}")


def _number(value: object) -> float | None:
    try:
        number = float(value) if isinstance(value, SupportsFloat) and not isinstance(value, str) else math.nan
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None
