"""Reads suite.toml: the contests, and the recipe of each entry."""

import hashlib
import json
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from etude.config.raw import RawSettings, merge
from etude.methods.parts.offline import Offline
from etude.methods.registry import METHODS

FOLDER = Path(__file__).parent
SEEDS, TUNING_SEED = (0, 1, 2), 100
MAX_GROUP = 4
# An entry's other keys are those of a recipe.
_LEAGUE_KEYS = ("episodes", "marks", "tested")


@dataclass(frozen=True)
class Control:
    """What stands for a method `without` its mechanism: another `entry`, or with None the model's start.

    `settings` turn the mechanism off in the method itself, and then `entry` is made from them.
    """

    without: str
    entry: str | None
    settings: RawSettings


@dataclass(frozen=True, kw_only=True)
class Contest:
    """Entries share `recipe`, the model that `start` describes, and a budget of `episodes`.

    Without `per_step`, each method's step has its default size. Success is also measured after so many
    episodes as `marks` has. `probe` has the settings of a second evaluation. `controls` are by entry.
    """

    name: str
    rules: str
    episodes: int
    recipe: RawSettings
    start: dict[str, Any]
    entries: dict[str, RawSettings]
    per_step: int | None = None
    marks: Sequence[int] = ()
    probe: RawSettings | None = None
    controls: dict[str, Control] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        """For a method that plays nothing after its first step."""
        return self.episodes // (self.per_step or self.episodes)


@dataclass(frozen=True)
class Entry:
    """`label` is a method's name, with a comma and a remark if the entry is a variant."""

    contest: Contest
    label: str

    @property
    def method(self) -> str:
        return self.label.partition(",")[0]

    @property
    def is_control(self) -> bool:
        """Whether it is a method with its mechanism turned off, and so has no rank."""
        return any(each.settings and each.entry == self.label for each in self.contest.controls.values())

    @property
    def settings(self) -> RawSettings:
        """The method's defaults, but for the size of a step."""
        contest, kind = self.contest, METHODS[self.method]
        own = {key: value for key, value in contest.entries[self.label].items() if key not in _LEAGUE_KEYS}
        shared = dict(contest.recipe)
        shared["method"] = {k: v for k, v in shared.get("method", {}).items() if k in kind.model_fields}
        usual_agent = shared["agent"]["name"]
        if (
            own.get("agent", {}).get("name", kind.implied_config().get("agent.name", usual_agent))
            != usual_agent
        ):
            shared.pop("agent", None)
        return merge(merge(shared, {"method": {"name": self.method, **self._sizes(own)}}), own)

    def _sizes(self, own: RawSettings) -> dict[str, int]:
        contest, kind = self.contest, METHODS[self.method]
        if not contest.per_step:
            return {}
        usual = min(kind.model_fields["group_size"].default, MAX_GROUP) if _has_groups(kind) else 1
        group = own.get("method", {}).get("group_size", usual)
        sizes = {"group_size": group} if _has_groups(kind) else {}
        if issubclass(kind, Offline):
            return {**sizes, "logged_tasks": contest.episodes // group}
        return {**sizes, "tasks_per_step": contest.per_step // group}

    @property
    def episodes(self) -> int:
        """The contest's budget, but for a variant that is given less."""
        return self.contest.entries[self.label].get("episodes", self.contest.episodes)

    @property
    def marks(self) -> list[int]:
        """Success is also measured after so many episodes."""
        return self.contest.entries[self.label].get("marks", list(self.contest.marks))

    @property
    def tested(self) -> RawSettings:
        """What changes for the evaluation."""
        return self.contest.entries[self.label].get("tested", {})

    @property
    def probe(self) -> RawSettings | None:
        """It stands in for the contest's agent, so a method that brings its own goes without."""
        return None if "agent.name" in METHODS[self.method].implied_config() else self.contest.probe

    @property
    def digest(self) -> str:
        """A result stands as long as this does."""
        return digest([self.settings, self.tested, self.contest.start, self.episodes, self.probe, self.marks])

    def changed(self, settings: RawSettings) -> "Entry":
        own = merge(self.contest.entries[self.label], settings)
        return Entry(replace(self.contest, entries={self.label: own}), self.label)


def _has_groups(kind: Any) -> bool:
    return "group_size" in kind.model_fields


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def read_suite(file: Path = FOLDER / "suite.toml") -> dict[str, Contest]:
    """A contest that is `like` another takes the recipe sections and other keys that it lacks from it."""
    tables: dict[str, dict[str, Any]] = {}
    for name, table in tomllib.loads(file.read_text()).items():
        model = tables.get(table.pop("like", None), {})
        tables[name] = {**model, **table, "recipe": model.get("recipe", {}) | table.get("recipe", {})}
        tables[name]["controls"] = table.get("controls", {})
    return {name: _contest(name, **table) for name, table in tables.items()}


def _contest(
    name: str, entries: dict[str, RawSettings], controls: dict[str, RawSettings], **others: Any
) -> Contest:
    found, every = {}, dict(entries)
    for label, table in controls.items():
        settings = dict(table)
        without, entry = settings.pop("without"), settings.pop("entry", None)
        if settings:
            entry = f"{label}, without {without}"
            every[entry] = merge(entries[label], settings)
        found[label] = Control(without, entry, settings)
    return Contest(name=name, entries=every, controls=found, **others)


def entries_of(contest: Contest) -> list[Entry]:
    return [Entry(contest, label) for label in contest.entries]
