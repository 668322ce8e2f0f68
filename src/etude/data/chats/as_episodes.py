"""Any file of episodes or chats as episodes, for a person to read."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from etude.core.episode import Episode
from etude.core.task import Task
from etude.data.chats.examples import conversation_of
from etude.data.chats.loading import MAX_MESSAGES
from etude.data.chats.trajectories import Entry, read_trajectories
from etude.utils.errors import UsageError

MAX_BYTES = 2**30


def episodes_in(file: Path, on_bad: Callable[[str], None]) -> tuple[list[Episode], bool]:
    """The episodes, and whether any has an outcome. A chat has one if it has a reward, a label or a rival."""
    episodes, is_scored = list[Episode](), False
    for number, entry in enumerate(read_trajectories(str(file), on_bad, max_bytes=MAX_BYTES)):
        if entry.episode:
            episodes.append(entry.episode)
            is_scored = True
            continue
        chat = entry.transcripts[0]
        if len(chat.messages) + len(chat.chosen) + len(chat.rejected) > MAX_MESSAGES:
            on_bad(f"{entry.place}: it has over {MAX_MESSAGES:,} messages.")
            continue
        episodes += _sides(entry, number)
        is_scored |= bool(chat.rejected) or chat.label is not None or chat.reward is not None
    if not episodes:
        raise UsageError(f"{file} holds no episode, and no chat with a reply.")
    return episodes, is_scored


def _sides(entry: Entry, group: int) -> list[Episode]:
    if not (conversation := conversation_of(entry.place, entry.transcripts[0], reasoning=True)):
        return []
    record, task = conversation.record(), Task(entry.place.rpartition(", ")[2])
    sides = [(record.episode, bool(record.episode.success or record.label or record.rejected))]
    if record.rejected:
        sides.append((record.rejected, False))
    return [
        replace(_chained(side), task=task, group=group, sample=sample, success=success)
        for sample, (side, success) in enumerate(sides)
    ]


def _chained(episode: Episode) -> Episode:
    """A turn with a parent stores only its new messages."""
    turns = [replace(turn, parent=n - 1 if n else None) for n, turn in enumerate(episode.turns)]
    return replace(episode, turns=tuple(turns))
