"""A transcript in another tool's layout, with the names of what that layout cannot hold."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from etude.core.calls import dump
from etude.data.chats.transcript import RecordedMessage, Transcript, answered
from etude.data.formats.messages import write_messages

_SHAREGPT_ROLES = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}
Written = tuple[dict[str, Any], list[str]]


def to_openai(transcript: Transcript) -> Written:
    """Its fine-tuning layouts. A bad answer is kept with weight 0, so that it is not imitated."""
    t = transcript
    tools = {"tools": _wrapped(t)} if t.tools else {}
    lost = _named(t, {"rewards": t.reward is not None, "labels": t.label is not None})
    if t.rejected:
        context = {"messages": write_messages((), t.messages, True), **tools}
        chosen, rejected = (write_messages(t.messages, side, True) for side in (t.chosen, t.rejected))
        return {"input": context, "preferred_output": chosen, "non_preferred_output": rejected}, lost
    messages = [
        replace(message, trained=message.role != "assistant" or (trained and t.label is not False))
        for message, trained in t.everything()
    ]
    return {"messages": write_messages((), messages, True), **tools}, lost


def to_trl(transcript: Transcript) -> Written:
    """It has no flag for a turn, but trains no turn of a `prompt`."""
    t = transcript
    turns = [(n, message.trained) for n, message in enumerate(t.messages) if message.role == "assistant"]
    first = next((n for n, trained in turns if trained), 0)
    prompt, reply = t.messages, t.chosen
    if not t.chosen and first > turns[0][0]:
        prompt, reply = t.messages[:first], t.messages[first:]
    record: dict[str, object] = {"prompt" if reply else "messages": write_messages((), prompt, False)}
    sides = {"chosen": reply, "rejected": t.rejected} if t.rejected else {"completion": reply}
    record |= {key: write_messages(prompt, side, False) for key, side in sides.items() if side}
    record |= _given({"label": t.label, "reward": t.reward, "tools": _wrapped(t) or None})
    flagged = not all(message.trained for message in (*(reply or prompt), *t.rejected))
    return record, _named(t, {"flags of turns that are not to be trained": flagged})


def to_sharegpt(transcript: Transcript) -> Written:
    """LLaMA-Factory's form, with AgentGym's loss flags."""
    t, everything = transcript, [message for message, _ in transcript.everything()]
    record: dict[str, object] = {"conversations": _sharegpt_turns(t.messages if t.rejected else everything)}
    if t.rejected:
        for key, side in (("chosen", t.chosen), ("rejected", t.rejected)):
            turns = _sharegpt_turns(side)
            record[key] = turns if len(turns) > 1 else turns[0]
    record |= _given({"kto_tag": t.label, "reward": t.reward, "tools": dump(t.tools) if t.tools else None})
    lost = {
        "call ids": any(name for message in everything for name, _ in message.calls),
        "which call a result answers": any(_needs_ids(t.messages + side) for side in (t.chosen, t.rejected)),
        "which turns a label judges": t.label is not None and not t.rejected and len(t.chosen) > 1,
        "reasoning as a field (kept in the text, within <think>)": any(
            message.reasoning for message in everything
        ),
        "text beside a call (kept under 'text', which other tools ignore)": any(
            s.text and s.calls for s in everything
        ),
    }
    return record, _named(t, lost)


WRITERS: dict[str, Callable[[Transcript], Written]] = {
    "openai": to_openai,
    "sharegpt": to_sharegpt,
    "trl": to_trl,
}


def _sharegpt_turns(messages: Sequence[RecordedMessage]) -> list[dict[str, object]]:
    flagged = not all(message.trained for message in messages)
    written = []
    for message in messages:
        entry: dict[str, object] = {"from": _SHAREGPT_ROLES[message.role], "value": message.text}
        if calls := [{"name": call.name, "arguments": call.arguments} for _, call in message.calls]:
            entry = {"from": "function_call", "value": dump(calls if len(calls) > 1 else calls[0])}
            entry |= {"text": message.text} if message.text else {}
        if message.reasoning:
            entry["value"] = f"<think>\n{message.reasoning}\n</think>\n\n{entry['value']}"
        written.append(entry | ({"loss": message.trained} if flagged and message.role == "assistant" else {}))
    return written


def _needs_ids(messages: tuple[RecordedMessage, ...]) -> bool:
    bare = [replace(message, answers=None, tool=None) for message in messages]
    return [n for _, n in answered(messages)] != [n for _, n in answered(bare)]


def _wrapped(transcript: Transcript) -> list[dict[str, object]]:
    return [{"type": "function", "function": tool} for tool in transcript.tools]


def _given(fields: dict[str, Any]) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value is not None}


def _named(transcript: Transcript, lost: dict[str, bool]) -> list[str]:
    errors = {"error flags of results": any(message.is_error for message, _ in transcript.everything())}
    return [name for name, held in (lost | errors).items() if held]
