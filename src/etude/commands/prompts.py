"""A prompt of each stage as the chat template renders it, with the trained tokens marked."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from etude.collect.preflight import Preflight
from etude.config.recipe import Recipe
from etude.core.episode import Turn
from etude.core.token_ids import TokenIds
from etude.setup.stage_data import StageData
from etude.store.run_folder import PROMPTS
from etude.utils import files
from etude.utils.sequences import common_prefix

if TYPE_CHECKING:
    from etude.engine.text.chat import Chat

OPEN, CLOSE = "⟦", "⟧"
NOTED_RECORDS, NOTED_CHARACTERS = 3, 50_000
_REPLIES = {
    "required": "a call",
    "auto": "words, or a call",
    "none": "words",
    "unconstrained": "words, or calls",
    "schema": "JSON that fits the schema",
}


def prompts_of(
    recipe: Recipe, stage_data: StageData, preflight: Preflight | None, chat: "Chat"
) -> list[dict[str, str]]:
    """A stage that reads data shows its first record, and one that plays shows the agent's first turn."""
    found = []
    for stage, records in zip(recipe.all_stages, stage_data.by_stage, strict=True):
        method = stage.method
        if records:
            text = _recorded(records[0].episode.turns, chat)
            found.append({"method": method.name, "source": records[0].place, "text": text})
        if (not records or method.source == "both") and preflight and preflight.first_turns:
            text = _to_be_played(preflight.first_turns[0], chat)
            found.append({"method": method.name, "source": f"a task of {recipe.env.name}", "text": text})
    return found


def note_prompts(folder: Path, recipe: Recipe, stage_data: StageData, chat: "Chat") -> None:
    """For the viewer, since a step on records leaves no episodes."""
    found = []
    for stage, records in zip(recipe.all_stages, stage_data.by_stage, strict=True):
        for record in records[:NOTED_RECORDS]:
            text, source = _recorded(record.episode.turns, chat), Path(record.place).name
            found.append({"method": stage.method.label, "source": source, "text": text[-NOTED_CHARACTERS:]})
    if found:
        files.write_text(folder / PROMPTS, json.dumps({"prompts": found}, indent=2))


def _recorded(turns: Sequence[Turn], chat: "Chat") -> str:
    """A turn whose prompt does not go on from the last one is shown whole, below a rule."""
    from etude.engine.text.tokenize_turn import tokens_of

    text, shown = "", TokenIds()
    for tokens in (tokens_of(turn, chat) for turn in turns):
        if common_prefix(shown, tokens.prompt_ids) < len(shown):
            text, shown = f"{text}\n----\n", TokenIds()
        text += f"{chat.decode(tokens.prompt_ids[len(shown) :])}{OPEN}{chat.decode(tokens.reply_ids)}{CLOSE}"
        shown = TokenIds(tokens.prompt_ids) + tokens.reply_ids
    return text


def _to_be_played(turn: Turn, chat: "Chat") -> str:
    constraint = turn.constraint
    if turn.choices:
        reply = f"one of: {', '.join(turn.choices)}"
    elif constraint:
        reply = _REPLIES.get(constraint.kind, f"a match of {constraint.source}")
    else:
        reply = "any text"
    prompt = chat.prompt(turn.messages, constraint.tools if constraint else ())
    return f"{chat.decode(prompt)}{OPEN}{reply}{CLOSE}"
