"""An episode as the page shows it."""

from dataclasses import asdict
from typing import Any

from etude.core.episode import Episode, Turn
from etude.core.images import in_parts
from etude.utils.sequences import common_prefix


def shown(episode: Episode) -> dict[str, Any]:
    return {
        "task_id": episode.task.id,
        **{key: getattr(episode, key) for key in ("group", "sample", "reward", "success", "ending", "error")},
        "fault": episode.failed,
        "reward_parts": dict(episode.reward_parts),
        "length": len(episode.turns),
        "turns": [_turn(turn, episode.turns[n - 1] if n else None) for n, turn in enumerate(episode.turns)],
        "last": episode.steps[-1][1].observation.text if episode.steps else "",
    }


def _turn(turn: Turn, before: Turn | None) -> dict[str, Any]:
    """It keeps the first `kept` messages of the turn before it. Its last message is always among its own."""
    kept, tokens = common_prefix(before.messages if before else (), turn.messages[:-1]), turn.reply.tokens
    return {
        "kept": kept,
        "continues": bool(before and kept == len(before.messages)),
        "messages": [in_parts(message) for message in turn.messages[kept:]],
        "speaker": turn.speaker,
        "reply": turn.reply.with_marks + turn.reply.written,
        "stop": turn.reply.stop,
        "reward": turn.reward,
        "origin": turn.origin,
        "logprobs": tokens and list(tokens.logprobs),
        "decisions": tokens and tokens.decisions,
        "notes": turn.notes and asdict(turn.notes),
    }
