"""Reads a record, whose layout is told from its fields."""

import re
from dataclasses import replace

from etude.core.episode import Episode
from etude.data.chats.transcript import (
    RecordedMessage,
    Transcript,
    Unreadable,
    filled,
    in_call_order,
    text_in,
)
from etude.data.episodes.image_store import ImageStore
from etude.data.episodes.rows import episode_in
from etude.data.formats.alpaca import read_chat, read_output, read_prompt
from etude.data.formats.blocks import add_thought
from etude.data.formats.calls import calls_in
from etude.data.formats.common import RawRecord, Reading, decoded, flag, key_in, reward_in
from etude.data.formats.episodes import transcripts_of
from etude.data.formats.leftovers import leftovers
from etude.data.formats.logs import plain_record
from etude.data.formats.messages import THOUGHT_KEYS, read_conversation
from etude.data.formats.schemas import tools_in
from etude.data.formats.text_calls import with_text_calls
from etude.data.formats.text_tools import lists_tools, tools_listed
from etude.utils.sequences import common_prefix

_FIREACT_END = re.compile(r"Observation: Episode finished, reward = (True|False)\s*")
_SYSTEM = (
    "system",
    "system_prompt",
    "system_message",
    "instructions",
    "systemInstruction",
    "system_instruction",
)
_REJECTED = ("rejected", "rejected_response", "rejected_messages")
_REPLIES = ("completion", "output", "response")

Messages = tuple[RecordedMessage, ...]


def read_record(
    given: object, images: ImageStore | None = None, padded: bool = False
) -> tuple[list[Transcript], Episode | None]:
    """The record's conversations. An episode that ended in a fault has none. Parquet's are `padded`."""
    if not isinstance(given, dict | list):
        raise Unreadable(f"a record must be an object, not {type(given).__name__}")
    record = {"messages": given} if isinstance(given, list) else filled(given)
    if "turns" in record and "task_id" in record:
        try:
            episode = episode_in(given, images or ImageStore())
        except ValueError as error:
            raise Unreadable(str(error)) from None
        return [] if episode.failed else transcripts_of(episode), episode
    return [_Reader(plain_record(record), padded).transcript()], None


class _Reader:
    """It takes each field out of the record as it reads it, so that none is left over unnoticed."""

    __slots__ = ("_from_columns", "_reading", "_record")

    def __init__(self, record: RawRecord, padded: bool) -> None:
        self._record, self._reading = dict(record), Reading(padded)
        self._from_columns = False

    def transcript(self) -> Transcript:
        record, reading = self._record, self._reading
        if "tools" in record or "functions" in record:
            reading.tools = tools_in(record.pop("tools", None) or record.pop("functions", None), reading)
        messages = self._context()
        chosen: Messages = ()
        rejected: Messages = ()
        label = reward = None
        if record:
            if key := key_in(record, ("label", "kto_tag")):
                label = flag(record.pop(key), key)
            messages, chosen, rejected = self._sides(messages, label is not None)
            messages, reward = self._with_system(messages), reward_in(record)
            self._read_flags_and_thought((*messages, *chosen))
        if not messages:
            raise Unreadable("it has no prompt")
        end = _FIREACT_END.fullmatch(messages[-1].text) if messages[-1].role == "user" else None
        if end and reward is None:
            reward = float(end[1] == "True")
        as_written = (*messages, *chosen, *rejected)
        has_results = "tool" in [message.role for message in as_written]
        if has_results or reading.tools or lists_tools(messages[0].text):
            messages, chosen, rejected = self._with_calls(messages, chosen, rejected, has_results)
        transcript = Transcript(messages, reading.tools, chosen, rejected, label, reward)
        if record or reading.blocks or reading.keys:
            record.pop("reward", None)
            transcript.unread, transcript.missing = leftovers(
                [*record.items()], reading, as_written, self._from_columns
            )
        return transcript

    def _context(self) -> Messages:
        record = self._record
        # Where both are given, `messages` is the chosen side over again.
        if "chosen" in record and "prompt" in record and "conversations" not in record:
            return self._messages(record.pop("prompt"), "user")
        for key in ("conversations", "messages"):
            if key in record:
                self._reading.padded &= not isinstance(record[key], str)  # Parquet pads no text.
                return self._messages(decoded(record.pop(key), key), "user")
        if "prompt" in record and "completion" in record:
            return self._messages(record.pop("prompt"), "user")
        if "instruction" in record:
            return self._prompt("instruction", "input", "context")
        if "chosen" in record or "chosen_messages" in record:
            asked = key_in(record, ("question", "query", "input"))
            return self._prompt(asked) if asked and isinstance(record.get("chosen"), str) else ()
        if isinstance(record.get("conversation"), list):
            return self._messages(record.pop("conversation"), "user")
        if isinstance(record.get("chat"), str):
            record["system"] = text_in(record, "system").removeprefix("SYSTEM:").strip()
            return read_chat(record.pop("chat"))
        if "query" in record and "answers" in record:
            calls = calls_in(record.pop("answers"), self._reading)
            return (*self._prompt("query"), RecordedMessage("assistant", calls=calls))
        asked = next((key for key in ("prompt", "query", "question", "input") if record.get(key)), None)
        if asked and key_in(record, _REPLIES):
            is_text = isinstance(record[asked], str)
            return self._prompt(asked) if is_text else self._messages(record.pop(asked), "user")
        fields = ", ".join(map(str, record)) or "none"
        raise Unreadable(f"it holds no conversation. Its fields are {fields:.200}")

    def _prompt(self, *keys: str) -> Messages:
        """A `context` that is no text is left over."""
        keys = tuple(key for key in keys if key != "context" or isinstance(self._record.get(key), str))
        messages, self._from_columns = read_prompt(self._record, keys), True
        for key in (*keys, "history"):
            self._record.pop(key, None)
        return messages

    def _sides(self, messages: Messages, is_labelled: bool) -> tuple[Messages, Messages, Messages]:
        """The context, and the answers that are compared or judged."""
        record = self._record
        if key := key_in(record, ("chosen", "chosen_messages")):
            if not (other := key_in(record, _REJECTED)):
                raise Unreadable("it has a chosen answer and no rejected one")
            return self._pair(
                messages, *(self._messages(record.pop(each), "assistant") for each in (key, other))
            )
        if "completion" in record and is_labelled:
            return messages, self._messages(record.pop("completion"), "assistant"), ()
        if "completion" in record:
            context = [replace(message, trained=message.role != "assistant") for message in messages]
            messages = (*context, *self._messages(record.pop("completion"), "assistant"))
        elif messages and messages[-1].role != "assistant" and (key := key_in(record, _REPLIES)):
            messages += self._reply(key, messages)
        if (key := key_in(record, _REJECTED[1:])) and record[key]:
            # ms-swift's other answer stands for all that follows the user's last message.
            start = max((n + 1 for n, message in enumerate(messages) if message.role == "user"), default=0)
            rejected = self._messages(record.pop(key), "assistant")
            if rejected[0].role != "assistant":
                return self._pair((), messages, rejected)
            return self._pair(messages[:start], messages[start:], rejected)
        return (messages[:-1], messages[-1:], ()) if is_labelled else (messages, (), ())

    def _reply(self, key: str, messages: Messages) -> Messages:
        """Beside a conversation that has replies, the column may be a copy of one, or no reply at all."""
        given, replies = (
            self._record[key],
            [message.text for message in messages if message.role == "assistant"],
        )
        if not self._from_columns and replies and (given in replies or not isinstance(given, str)):
            return ()
        del self._record[key]
        return (read_output(given),) if isinstance(given, str) else self._messages(given, "assistant")

    def _pair(
        self, messages: Messages, chosen: Messages, rejected: Messages
    ) -> tuple[Messages, Messages, Messages]:
        if not chosen or not rejected:
            raise Unreadable("one of its two answers is empty")
        if chosen[0].role == "assistant":
            return messages, chosen, rejected
        # Each side repeats the prompt.
        self._reading.keys.append(("prompt", [message.text for message in messages]))
        shared = min(common_prefix(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
        return chosen[:shared], chosen[shared:], rejected[shared:]

    def _with_system(self, messages: Messages) -> Messages:
        key = next((key for key in _SYSTEM if self._record.get(key)), None)
        # The Responses API puts `instructions` before any other system message.
        if not key or not messages or (messages[0].role == "system" and key != "instructions"):
            return messages
        given = self._record.pop(key)
        if isinstance(given, list) and isinstance(given[0], dict) and "role" in given[0]:
            return (*self._messages(given, "system"), *messages)
        content = given.get("parts", given) if isinstance(given, dict) else given
        (system, *_) = read_conversation([{"role": "system", "content": content}], self._reading)
        if messages[0].role == "system":
            return (RecordedMessage("system", f"{system.text}\n\n{messages[0].text}"), *messages[1:])
        return (system, *messages)

    def _read_flags_and_thought(self, messages: Messages) -> None:
        """NeMo names the speaker who is not trained. Reasoning in a column belongs to the only reply."""
        record, replies = self._record, [message for message in messages if message.role == "assistant"]
        if isinstance(masked := record.get("mask"), str):
            for message in replies:
                message.trained &= "assistant" not in masked.lower()
            del record["mask"]
        for key in THOUGHT_KEYS:
            if key in record and isinstance(record[key], str) and len(replies) == 1:
                if record[key].strip() not in replies[0].text:
                    add_thought(replies[0], record.pop(key))
            elif key in record and isinstance(record[key], dict) and key in ("reasoning", "thinking"):
                del record[key]  # A request's options.

    def _with_calls(
        self, messages: Messages, chosen: Messages, rejected: Messages, has_results: bool
    ) -> list[Messages]:
        """With calls and tools taken from the text, and results in order.

        Text that looks like a call and is none stays text, unless a result needs it to be one.
        """
        sides, reading = [messages, chosen, rejected], self._reading
        if not any(message.calls for side in sides for message in side):
            declared = reading.tools
            try:
                sides = [
                    with_text_calls(side, reading) for side in (self._with_tools(messages), chosen, rejected)
                ]
            except Unreadable:
                if has_results:
                    raise
                reading.tools = declared
        context = in_call_order(sides[0])
        return [context, *(side and in_call_order((*context, *side))[len(context) :] for side in sides[1:])]

    def _with_tools(self, messages: Messages) -> Messages:
        first, reading = messages[0], self._reading
        if first.role != "system" or not lists_tools(first.text):
            return messages
        text, listed = tools_listed(first.text)
        names = {tool["name"] for tool in reading.tools}
        reading.tools += tuple(tool for tool in tools_in(listed, Reading()) if tool["name"] not in names)
        return (RecordedMessage("system", text), *messages[1:]) if text else messages[1:]

    def _messages(self, given: object, role: str) -> Messages:
        if isinstance(given, str):
            return (RecordedMessage(role, given),)
        return read_conversation([given] if isinstance(given, dict) else given, self._reading)
