"""`etude export`: a checkpoint's actor, with notes on how it was trained to be used."""

import json
import statistics
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from etude.agents.settings import role_of
from etude.commands.export.card import Contents, model_card
from etude.commands.export.portable import copy_code, portable
from etude.config import raw
from etude.config.raw import RawSettings
from etude.core.constraint import Tool
from etude.core.hints import Hints
from etude.core.policy import ACTOR
from etude.core.settings import Settings
from etude.core.update import Role
from etude.data.episodes.files import read_episode_file
from etude.engine.settings import ModelSettings
from etude.report.progress import Progress
from etude.store.run_folder import RunFolder, by_step, check_unused, step_of
from etude.training.oom import explaining_memory
from etude.utils import files
from etude.utils.errors import UsageError

if TYPE_CHECKING:
    from etude.engine.text.chat import Chat

GGUF = "model.gguf"
_CONSTRAINED = (
    "This policy was trained to {}. Constrain decoding in the same way when you use it: it learned only the "
    "odds among what that allows."
)
_UNDER = {
    "choices": "pick among each observation's choices",
    "regex": "match a regular expression",
    "schema": "fit a JSON schema",
}
_WITH_HINTS = "Its prompts begin with texts from hints.json, which only etude.load and etude eval retrieve."
_WITH_TOOLS = (
    "This policy was trained with tools, which etude.json lists. Prompt it with the export's own chat "
    "template, as in tokenizer.apply_chat_template(messages, tools=tools), and the system prompt of training."
)


class ExportSettings(Settings):
    merge: bool = False
    format: Literal["transformers", "gguf"] = "transformers"
    precision: Literal["fp32", "bf16", "fp16", "q8_0"] | None = None
    with_code: bool = False
    converter: Path | None = None

    def form_of(self, model: ModelSettings, speakers: Sequence[str]) -> tuple[str, str]:
        """`adapter`, `whole` or `gguf`, and its precision."""
        form = (
            "gguf" if self.format == "gguf" else "whole" if self.merge or model.train == "full" else "adapter"
        )
        if form != "adapter" and speakers:
            raise UsageError(
                f"Each of {', '.join(speakers)} has its own adapter, so they cannot be merged into one model."
            )
        if form == "adapter" and self.precision not in (None, "fp32"):
            raise UsageError("An adapter stays in fp32. For another precision, add --merge.")
        if form != "gguf" and (self.precision == "q8_0" or self.converter):
            raise UsageError("q8_0 and a converter are for --format gguf.")
        if self.converter and not self.converter.is_file():
            raise UsageError(f"There is no converter at {self.converter}.")
        return form, self.precision or ("fp16" if form == "gguf" else "fp32")


@explaining_memory()
def run_export(
    run: Path, destination: Path, options: ExportSettings, checkpoint: str | int, overrides: RawSettings
) -> Path:
    folder = RunFolder(run)
    with folder.reading(checkpoint) as saved:
        check_unused(destination)
        settings = folder.settings()
        model, speakers = folder.model(overrides), _speakers_in(saved)
        form, precision = options.form_of(model, speakers)
        constraint, tools = _last_constraint(folder)
        advice = [_CONSTRAINED.format(_UNDER[constraint])] if constraint in _UNDER else []
        advice += [_WITH_TOOLS] if tools else []
        notes = {
            "speakers": speakers,
            "step": step_of(saved),
            "constraint": constraint,
            **{key: getattr(model, key) for key in raw.EXPORTED_OF_MODEL},
            **portable({"base_model": model.name, "env": settings["env"], "agent": settings["agent"]}),
        }

        from etude.engine.export.transformers_model import write_model

        roles = [Role(ACTOR), *(Role(role_of(speaker, "own"), speaker=speaker) for speaker in speakers)]
        write = partial(
            write_model,
            model=model,
            speakers=roles,
            checkpoint=saved,
            temperature=settings["agent"]["temperature"],
        )
        with files.atomically(destination.resolve(), new=True) as staging:
            staging.mkdir()
            if form == "gguf":
                chat = _write_gguf(
                    staging, write, model, options.converter, precision, settings["agent"], tools or ()
                )
            else:
                chat = write(staging, merge=options.merge, precision=precision)
            (hints := Hints.saved_in(saved)).save(staging)
            advice += [_WITH_HINTS] if hints.texts else []
            notes["tools"] = tools and chat.renderer.template.as_given(tools)
            (staging / "etude.json").write_text(json.dumps(notes, indent=2), encoding="utf-8")
            advice += chat.images.advice if chat.images else []
            contents = Contents(form, precision, bool(chat.images), chat.syntax.is_hermes, advice)
            card = model_card(folder, step_of(saved), model.name, contents)
            (staging / "README.md").write_text(card, encoding="utf-8")
            if copied := options.with_code and copy_code(folder, staging):
                advice.append(f"It holds your code: {', '.join(copied)}.")
    if form == "adapter" and Path(model.name).is_absolute():
        advice.append(f"The adapter names its base by the local path {model.name}. To share it, add --merge.")
    for line in advice:
        Progress().say(line)
    return destination


def _write_gguf(
    folder: Path,
    write: Callable[..., "Chat"],
    model: ModelSettings,
    converter: Path | None,
    precision: str,
    agent: RawSettings,
    tools: Sequence[Tool],
) -> "Chat":
    from etude.engine.export.gguf_model import check_convertible, convert_with, write_gguf
    from etude.engine.export.modelfile import modelfile
    from etude.engine.model.loading import load_config, load_tokenizer

    config = load_config(model)
    if not converter:
        check_convertible(config, load_tokenizer(model))
    with tempfile.TemporaryDirectory(dir=folder) as merged:
        chat = write(Path(merged), merge=True)
        if converter:
            convert_with(converter, Path(merged), folder / GGUF, precision)
        else:
            write_gguf(Path(merged), folder / GGUF, chat, precision)
    context = model.max_context or min(
        getattr(config.get_text_config(), "max_position_embeddings", 8192), 8192
    )
    text = modelfile(GGUF, chat, agent.get("system") or "", tools, agent["temperature"], context)
    (folder / "Modelfile").write_text(text, encoding="utf-8")
    return chat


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
