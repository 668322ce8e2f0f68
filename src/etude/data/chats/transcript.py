"""A recorded conversation, whatever file it came from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from etude.core.calls import ToolCall
from etude.core.constraint import Tool


class Unreadable(ValueError):
    """A record does not fit its format. The message says how."""


# Neither is frozen, since that makes them several times slower to build, and a file may hold millions.
@dataclass(slots=True)
class RecordedMessage:
    """One message. `role` is system, user, assistant or tool.

    `calls` pairs each call with its id, if it had one, and a tool's result `answers` such an id, or at least
    names its `tool`. `trained` is false for a model's turn that is only context. `has_observations` marks an
    episode written as one reply.
    """

    role: str
    text: str = ""
    calls: tuple[tuple[str | None, ToolCall], ...] = ()
    answers: str | None = None
    trained: bool = True
    reasoning: str = ""
    is_error: bool = False
    has_observations: bool = False
    tool: str | None = field(default=None, compare=False)


@dataclass(slots=True)
class Transcript:
    """With `chosen` and `rejected`, `messages` is the context that they share. `label` judges `chosen` alone.

    `unread` describes what the record held that has no place here. `missing` are the keys and kinds of block
    among that which are part of the conversation.
    """

    messages: tuple[RecordedMessage, ...]
    tools: tuple[Tool, ...] = ()
    chosen: tuple[RecordedMessage, ...] = ()
    rejected: tuple[RecordedMessage, ...] = ()
    label: bool | None = None
    reward: float | None = None
    unread: tuple[str, ...] = field(default=(), compare=False)
    missing: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        for side in (self.chosen, self.rejected) if self.rejected else (self.chosen or self.messages,):
            if "assistant" not in [message.role for message in side]:
                raise Unreadable("it has no turn of the model's")

    def everything(self) -> Iterator[tuple[RecordedMessage, bool]]:
        """Each message once, and whether it would be trained on."""
        for message in self.messages:
            yield message, message.role == "assistant" and message.trained and not self.chosen
        for message in (*self.chosen, *self.rejected):
            yield message, message.role == "assistant" and message.trained


def answered(messages: Sequence[RecordedMessage]) -> Iterator[tuple[RecordedMessage, int | None]]:
    """Each message, and for a tool's result the number of the call that it answers, counted from 0.

    Files repeat ids or have none, so only calls that are still open are looked at: the latest turn's first.
    Turns of the model's that follow each other count as one.
    """
    waiting: list[tuple[int, str | None, str]] = []
    count = latest = 0
    for message in messages:
        number = waiting.pop(_answered_by(message, waiting))[0] if message.role == "tool" else None
        if message.role != "assistant":
            latest = 0
        for name, call in message.calls:
            waiting.insert(latest, (count, name, call.name))
            count, latest = count + 1, latest + 1
        yield message, number


def _answered_by(result: RecordedMessage, waiting: Sequence[tuple[int, str | None, str]]) -> int:
    """By id, or else by the tool's name, or else in order."""
    ids = [name for _, name, _ in waiting]
    if result.answers is not None and result.answers in ids:
        return ids.index(result.answers)
    if not (fitting := [n for n, name in enumerate(ids) if None in (name, result.answers)]):
        raise Unreadable("a tool's result answers no call")
    return next((n for n in fitting if waiting[n][2] == result.tool), fitting[0])


def in_call_order(messages: Sequence[RecordedMessage]) -> tuple[RecordedMessage, ...]:
    """With results in the order of their calls, since templates show no ids."""
    if _is_in_order(messages):
        return tuple(messages)
    ordered: list[RecordedMessage] = []
    results: list[tuple[int, RecordedMessage]] = []
    # Each call that is still open, and whether it waits for the one before it in its turn.
    open_calls: dict[int, bool] = {}
    count = 0
    for message, number in (*answered(messages), (None, None)):
        if message and number is not None:
            results.append((number, message))
            continue
        for number, result in sorted(results, key=itemgetter(0)):
            if open_calls.pop(number) and number - 1 in open_calls:
                raise Unreadable("a call has no result, so the next call's would be shown as its own")
            ordered.append(result)
        results.clear()
        if message:
            ordered.append(message)
            for n in range(len(message.calls)):
                open_calls[count + n] = n > 0
            count += len(message.calls)
    return tuple(ordered)


def _is_in_order(messages: Sequence[RecordedMessage]) -> bool:
    """A quick test for the usual case, in which each turn's results follow it as its calls do."""
    waiting: Sequence[tuple[str | None, ToolCall]] = ()
    for message in messages:
        if message.role == "tool":
            if (
                not waiting
                or message.answers != waiting[0][0]
                or message.tool not in (None, waiting[0][1].name)
            ):
                return False
            waiting = waiting[1:]
        elif waiting:
            return False
        else:
            waiting = message.calls
    return True


def text_in(record: Mapping[str, object], key: str) -> str:
    if not isinstance(value := record.get(key) or "", str):
        raise Unreadable(f"its {key} is not text")
    return value


def objects_in(value: object, what: str) -> list[Mapping[str, Any]]:
    """Parquet gives every object all the keys that any has, so those without a value are taken out."""
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise Unreadable(f"its {what} must be a list of objects")
    return [filled(each) for each in value]


def filled(given: Mapping[str, object]) -> Mapping[str, Any]:
    return {key: item for key, item in given.items() if item is not None} if None in given.values() else given
