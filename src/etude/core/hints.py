"""Texts that are retrieved into an episode's prompts, by its first observation."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from etude.utils import files
from etude.utils.similarity import nearest

FILE = "hints.json"


@dataclass(frozen=True)
class Hints:
    """An episode reads the `count` of `texts` whose keys share most words with its first observation.

    They stand at the head of each of its prompts, with the nearest last.
    """

    texts: Mapping[str, str] = field(default_factory=dict)
    count: int = 1

    def for_opening(self, opening: str) -> str:
        """:meta private:"""
        return "\n\n".join(
            self.texts[key] for key in reversed(nearest(opening, list(self.texts), self.count))
        )

    def save(self, folder: Path) -> None:
        """:meta private:"""
        if self.texts:
            (folder / FILE).write_text(json.dumps(asdict(self), indent=2), encoding="utf-8")

    @classmethod
    def saved_in(cls, folder: Path) -> Self:
        """:meta private:"""
        return cls(**files.read_json(folder / FILE)) if (folder / FILE).is_file() else cls()
