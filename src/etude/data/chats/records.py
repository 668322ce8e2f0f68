"""The `data` section of a recipe, and a record as episodes that a method can learn from."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field, PositiveFloat, field_validator

from etude.core.episode import Episode, Turn
from etude.core.fields import AnyPath
from etude.core.settings import Settings
from etude.core.task import Task

# The task of a conversation from a file.
NO_TASK = Task("record")
Reasoning = bool | Literal["inline"]


class DataSettings(Settings):
    name: AnyPath | None = Field(
        None, description="Records to learn from: a file, a folder, a run, a glob or `hf://OWNER/NAME`"
    )
    validation: float = Field(
        0.0, ge=0, le=0.5, description="The share of prompts that is held out, for a validation loss"
    )
    skip_bad: bool = Field(False, description="Leave out records that cannot be read")
    skip_long: bool = Field(False, description="Leave out records that exceed the model's context")
    max_gib: PositiveFloat = Field(1.0, description="The limit on the unpacked size")
    reasoning: Reasoning = Field(
        True, description="Train on reasoning. `inline` keeps only what is written in a reply's text"
    )
    ignore: tuple[str, ...] = Field(
        (), description="Keys that records are trained without, in place of being refused. `*` is any"
    )
    form: Literal["auto", "env", "file"] = Field(
        "auto", description="Whose system prompt and tools hold. With `auto`, data and env must agree"
    )

    @field_validator("ignore", mode="before")
    @classmethod
    def _one_or_several(cls, given: object) -> object:
        return given.split(",") if isinstance(given, str) else given


@dataclass(frozen=True)
class Record:
    """An episode that holds only the turns to train. It is the better one if there is a `rejected`."""

    place: str
    episode: Episode
    rejected: Episode | None = None
    label: bool | None = None
    rewarded: bool = True

    @property
    def turns(self) -> tuple[Turn, ...]:
        return self.episode.turns + (self.rejected.turns if self.rejected else ())
