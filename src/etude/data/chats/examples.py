"""The records of `data` as they are held. Turns take long to build, so that waits until one is drawn."""

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import overload

from etude.core.constraint import constraint_of
from etude.core.episode import Episode, Turn, as_demonstration
from etude.core.policy import Reply
from etude.core.task import Task
from etude.data.chats.records import NO_TASK, Reasoning, Record
from etude.data.chats.transcript import RecordedMessage, Transcript
from etude.data.formats.alpaca import in_turns
from etude.data.formats.messages import write_messages
from etude.data.formats.text_calls import answer_in
from etude.utils.text import clean_text


@dataclass(slots=True, eq=False)
class Conversation:
    """`sides` are its whole message lists, each up to its last trained turn: one, or two for a pair.

    No turn before `start` is trained. `size` counts the bytes of its texts, and twice those of its calls.
    """

    place: str
    transcript: Transcript
    sides: tuple[tuple[RecordedMessage, ...], ...]
    start: int
    size: int = 0
    longest_reply: int = 0

    def record(self) -> Record:
        first, *others = map(self._episode, self.sides)
        t = self.transcript
        return Record(self.place, first, others[0] if others else None, t.label, t.reward is not None)

    def _episode(self, side: Sequence[RecordedMessage]) -> Episode:
        cleaned = [
            replace(m, text=clean_text(m.text, "a text"), reasoning=clean_text(m.reasoning, "a text"))
            for m in side
        ]
        messages = write_messages((), [replace(each, trained=True) for each in cleaned], for_openai=True)
        constraint = constraint_of(None, None, None, self.transcript.tools, "unconstrained")
        turns = [
            Turn(
                messages=tuple(messages[:n]),
                reply=Reply(
                    each.text, tool_calls=tuple(call for _, call in each.calls), thought=each.reasoning
                ),
                constraint=constraint,
                origin="demonstrated",
            )
            for n, each in enumerate(cleaned)
            if n >= self.start and each.role == "assistant" and each.trained
        ]
        reward = self.transcript.reward or 0.0
        return Episode(task=NO_TASK, turns=tuple(turns), reward=reward, success=reward >= 1)


# Etude's own episodes have their turns already.
Example = Conversation | Record


class Records(Sequence[Record]):
    """Each is built when it is first asked for, and passes through `change`. `digest` is of its source."""

    def __init__(self, examples: Iterable[Example] = (), digest: str = "") -> None:
        self.examples, self.digest = list(examples), digest
        self._change: Callable[[Record], Record] | None = None
        self._built: dict[int, Record] = {}

    def __len__(self) -> int:
        return len(self.examples)

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> list[Record]: ...
    def __getitem__(self, index: int | slice) -> Record | list[Record]:
        if isinstance(index, slice):
            return [self[n] for n in range(len(self))[index]]
        if id(example := self.examples[index]) not in self._built:
            self._built[id(example)] = self.build(example)
        return self._built[id(example)]

    def build(self, example: Example) -> Record:
        record = example.record() if isinstance(example, Conversation) else example
        return self._change(record) if self._change else record

    def rewrite(self, change: Callable[[Record], Record]) -> None:
        self._change, self._built = change, {}

    @property
    def tasks(self) -> list[Task]:
        return [NO_TASK if isinstance(each, Conversation) else each.episode.task for each in self.examples]

    def kept_by(self, usable: Callable[[Sequence[Record]], list[Record]]) -> "Records":
        """`usable` is shown a conversation's label and reward, and whether it is a pair, but no turns."""
        verdicts: dict[tuple[bool, bool | None, float | None], bool] = {}

        def is_kept(example: Example) -> bool:
            if not isinstance(example, Conversation):
                return bool(usable([example]))
            key = len(example.sides) > 1, example.transcript.label, example.transcript.reward
            if key not in verdicts:
                verdicts[key] = bool(usable([_outline(*key)]))
            return verdicts[key]

        return Records(filter(is_kept, self.examples), self.digest)

    def with_longest_replies(self, count: int) -> list[Record]:
        def length(example: Example) -> int:
            if isinstance(example, Conversation):
                return example.longest_reply
            return max(len(turn.reply.thought + turn.reply.written) for turn in example.turns)

        return [self.build(example) for example in heapq.nlargest(count, self.examples, key=length)]


def _outline(is_pair: bool, label: bool | None, reward: float | None) -> Record:
    episode = Episode(task=NO_TASK, reward=reward or 0.0, success=(reward or 0.0) >= 1)
    return Record("", episode, episode if is_pair else None, label, reward is not None)


def conversation_of(place: str, transcript: Transcript, reasoning: Reasoning) -> Conversation | None:
    """None if it has no turn to train."""
    t = transcript
    context = t.messages
    if context[-1].has_observations or (t.chosen and t.chosen[-1].has_observations):
        context, t = in_turns(context), replace(t, chosen=in_turns(t.chosen))
    if reasoning is not True:
        for message in (*context, *t.chosen, *t.rejected):
            message.reasoning = ""
            if not reasoning and message.role == "assistant":
                message.text = answer_in(message.text)
    start = len(context) if t.chosen else 1
    if not (first := _to_last_trained(context + t.chosen, start)):
        return None
    second = t.rejected and _to_last_trained(context + t.rejected, start)
    return Conversation(place, t, (first, second) if second else (first,), start)


def _to_last_trained(messages: tuple[RecordedMessage, ...], start: int) -> tuple[RecordedMessage, ...]:
    for end in range(len(messages), start, -1):
        if (last := messages[end - 1]).role == "assistant" and last.trained:
            return messages[:end]
    return ()


def record_of(place: str, episode: Episode, reasoning: Reasoning) -> Record:
    episode = as_demonstration(episode)
    if reasoning is False:
        messages = {id(m): _without_thought(m) for turn in episode.turns for m in turn.messages}
        turns = [
            replace(
                turn,
                messages=tuple(messages[id(message)] for message in turn.messages),
                reply=replace(turn.reply, text=answer_in(turn.reply.text), thought=""),
            )
            for turn in episode.turns
        ]
        episode = replace(episode, turns=tuple(turns))
    return Record(place, episode, rewarded=bool(episode.steps))


def _without_thought(message: Mapping[str, object]) -> Mapping[str, object]:
    if message["role"] != "assistant":
        return message
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    return rest | ({"content": answer_in(text)} if isinstance(text := rest.get("content"), str) else {})


def texts_of(example: Example) -> list[str]:
    """What its turns read and write."""
    if isinstance(example, Conversation):
        texts = [recorded.text for side in example.sides for recorded in side]
        return texts + [
            recorded.reasoning for side in example.sides for recorded in side if recorded.reasoning
        ]
    messages = {id(message): message for turn in example.turns for message in turn.messages}
    given = [message.get(key) for message in messages.values() for key in ("content", "reasoning_content")]
    given += [text for turn in example.turns for text in (turn.reply.text, turn.reply.thought)]
    return [text for text in given if isinstance(text, str) and text]
