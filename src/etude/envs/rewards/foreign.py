"""Reward functions that were written for TRL, verl or verifiers, called as those libraries call them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from etude.core.calls import ToolCall
from etude.core.task import Fields, Task
from etude.envs.tasks.fields import answers_of

Message = dict[str, Any]
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")


@dataclass(frozen=True)
class Attempt:
    """What a reward may read. `reply` is the final answer, and `thought` what came before it, with its marks.

    `reply_ids` are the tokens of both. `calls` have their results beside them. A reward may add to `stats`.
    """

    task: Task
    opening: str
    reply: str = ""
    calls: Sequence[tuple[ToolCall, str]] = ()
    reply_ids: Sequence[int] = ()
    stats: dict[str, float] = field(default_factory=dict)
    thought: str = ""

    @property
    def whole(self) -> str:
        """As other libraries give a completion."""
        return self.thought + self.reply

    def prompt(self) -> list[Message]:
        given = self.task.data.get("prompt")
        return given if isinstance(given, list) else [{"role": "user", "content": self.opening}]

    def completion(self) -> list[Message]:
        messages: list[Message] = []
        for call, result in self.calls:
            entry = {"type": "function", "function": {"name": call.name, "arguments": dict(call.arguments)}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [entry]})
            messages.append({"role": "tool", "name": call.name, "content": result})
        return [*messages, {"role": "assistant", "content": self.whole}]


@dataclass(frozen=True)
class Convention:
    """`arguments` gives all that a function may take, in each form in which its library may give it.

    With `batched`, the function scores a list of replies, and with `scored` a dict's `score` is the reward.
    """

    name: str
    arguments: Callable[[Attempt], list[Mapping[str, Any]]]
    batched: bool = False
    scored: bool = False


def convention_of(parameters: Collection[str]) -> Convention | None:
    """None for a function that is written for Etude."""
    names = set(parameters)
    if names & {"completions", "completion_ids", "prompts"}:
        return Convention("TRL", _trl, batched=True)
    if "solution_str" in names:
        return Convention("verl", _verl, scored=True)
    if "solution_strs" in names:
        return Convention("verl", _verl_batch, batched=True, scored=True)
    if "trace" in names:
        return Convention("verifiers", _verifiers_trace)
    if "completion" in names and names & {"answer", "prompt", "state", "info", "parser", "kwargs"}:
        return Convention("verifiers", _verifiers)
    return None


def _trl(attempt: Attempt) -> list[Mapping[str, object]]:
    """TRL gives messages where the prompts are messages, and a script often makes them so as it loads."""
    task = attempt.task

    def log_metric(name: str, value: float) -> None:
        attempt.stats[name] = value

    common = {
        **{name: [value] for name, value in {"id": task.id, **task.data}.items() if name != "prompt"},
        "completion_ids": [list(attempt.reply_ids)],
        "log_metric": log_metric,
        "log_extra": lambda name, values: None,
    }
    messages = Fields(common, prompts=[attempt.prompt()], completions=[attempt.completion()])
    text = Fields(common, prompts=[attempt.opening], completions=[attempt.whole])
    return [messages] if isinstance(task.data.get("prompt"), list) else [text, messages]


def _verl(attempt: Attempt) -> list[Mapping[str, object]]:
    data = attempt.task.data
    holder = data["reward_model"] if isinstance(data.get("reward_model"), Mapping) else data
    truth = holder["ground_truth"] if "ground_truth" in holder else answers_of(attempt.task)[0]
    turns = len(attempt.prompt()) + len(attempt.completion())
    extra = {"num_turns": turns, **(data.get("extra_info") or {})}
    return [dict(zip(_VERL, [data.get("data_source"), attempt.whole, truth, extra], strict=True))]


def _verl_batch(attempt: Attempt) -> list[Mapping[str, object]]:
    return [{f"{name}s": [value] for name, value in _verl(attempt)[0].items()}]


def _verifiers(attempt: Attempt) -> list[Mapping[str, object]]:
    """As a `Rubric` calls it: with messages, or in an environment for a base model with text."""
    data = attempt.task.data
    common = {"answer": data.get("answer", ""), "info": data.get("info") or {}}
    common["task"] = data.get("task", "default")
    forms = [
        {**common, "prompt": attempt.prompt(), "completion": attempt.completion()},
        {**common, "prompt": attempt.opening, "completion": attempt.whole},
    ]
    return [
        {**form, "state": {**form, "turn": len(attempt.calls) + 1}, "parser": _Parser()} for form in forms
    ]


def _verifiers_trace(attempt: Attempt) -> list[Mapping[str, object]]:
    """As a task of `verifiers.v1` calls a plugged function."""
    task = SimpleNamespace(**{"prompt": attempt.opening, **attempt.task.data})
    prompt, completion = (
        [SimpleNamespace(**{"tool_calls": None, **message}) for message in messages]
        for messages in (attempt.prompt(), attempt.completion())
    )
    trace = SimpleNamespace(
        task=SimpleNamespace(data=task),
        messages=[*prompt, *completion],
        assistant_messages=completion[::2],
        tool_messages=completion[1::2],
        last_message=completion[-1],
        last_reply=attempt.whole.strip(),
        num_turns=len(attempt.calls) + 1,
        info={},
        record_metric=attempt.stats.__setitem__,
        record_metrics=attempt.stats.update,
    )
    return [{"task": task, "trace": trace}]


class _Parser:
    """What a `Rubric` passes by default, which extracts nothing."""

    def parse(self, text: str) -> str:
        return text

    def parse_answer(self, completion: str | list[Message]) -> str:
        return completion if isinstance(completion, str) else completion[-1]["content"]

    def get_assistant_messages(self, completion: list[Message]) -> list[Message]:
        return [message for message in completion if message["role"] == "assistant"]

    def get_tool_messages(self, completion: list[Message]) -> list[Message]:
        return [message for message in completion if message["role"] == "tool"]
