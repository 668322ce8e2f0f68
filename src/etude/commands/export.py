"""`etude export`: a checkpoint's actor, with notes on how it was trained to be used."""

import json
import statistics
from pathlib import Path
from typing import Any

from etude.agents.settings import role_of
from etude.config.raw import RawSettings
from etude.core.policy import ACTOR
from etude.core.update import Role
from etude.data.episodes.files import read_episode_file
from etude.report.progress import Progress
from etude.store.run_folder import RunFolder, by_step, check_unused, step_of
from etude.training.oom import explaining_memory
from etude.utils import files
from etude.utils.credentials import masked_settings
from etude.utils.errors import UsageError

_UNDER = {
    "choices": "pick among each observation's choices",
    "regex": "match a regular expression",
    "schema": "fit a JSON schema",
}
_WITH_TOOLS = (
    "This policy was trained with tools, which etude.json lists. Prompt it with the export's own chat "
    "template, as in tokenizer.apply_chat_template(messages, tools=tools), and the system prompt of training."
)


@explaining_memory()
def run_export(
    run: Path, destination: Path, merge: bool, checkpoint: str | int, overrides: RawSettings
) -> Path:
    folder = RunFolder(run)
    with folder.reading(checkpoint) as saved:
        check_unused(destination)
        settings = folder.settings()
        model, speakers = folder.model(overrides), _speakers_in(saved)
        if merge and speakers:
            raise UsageError(
                f"Each of {', '.join(speakers)} has its own adapter, so they cannot be merged into one model."
            )
        constraint, tools = _last_constraint(folder)
        notes = {
            "speakers": speakers,
            "image_size": model.image_size,
            "image_tiles": model.image_tiles,
            "load_as": model.load_as,
            "base_model": model.name,
            "step": step_of(saved),
            "env": masked_settings(settings["env"]),
            "agent": masked_settings(settings["agent"]),
            "chat_format": model.chat_format,
            "template_args": model.template_args,
            "constraint": constraint,
            "choices": model.choices,
        }

        from etude.engine.model.export import write_model

        roles = [Role(ACTOR), *(Role(role_of(speaker, "own"), speaker=speaker) for speaker in speakers)]
        with files.atomically(destination.resolve(), new=True) as staging:
            staging.mkdir()
            chat = write_model(staging, model, roles, saved, merge, settings["agent"]["temperature"])
            notes["tools"] = tools and chat.renderer.template.as_given(tools)
            (staging / "etude.json").write_text(json.dumps(notes, indent=2), encoding="utf-8")
    if constraint in _UNDER:
        Progress().say(
            f"This policy was trained to {_UNDER[constraint]}. Constrain decoding in the same way "
            "when you use it: it learned only the odds among what that allows."
        )
    if tools:
        Progress().say(_WITH_TOOLS)
    return destination


def _speakers_in(checkpoint: Path) -> list[str]:
    """Those with an adapter of their own."""
    prefix = role_of("", "own")
    stems = (file.stem for file in checkpoint.glob(f"{prefix}*.safetensors"))
    return sorted(stem.removeprefix(prefix) for stem in stems if "." not in stem)


def _last_constraint(folder: RunFolder) -> tuple[str | None, Any]:
    """The commonest kind in the last step's turns, and their tools."""
    tables = list(by_step(folder.path / "episodes").values())[-1:]
    turns = [turn for table in tables for episode in read_episode_file(table) for turn in episode.turns]
    bound = [turn.constraint for turn in turns if turn.constraint and turn.constraint.binds]
    kinds = ["choices" for turn in turns if turn.choices] + ["tools" if c.tools else c.kind for c in bound]
    tools = next(filter(None, (turn.constraint and turn.constraint.tools for turn in turns)), None)
    return statistics.mode(kinds) if kinds else None, tools
