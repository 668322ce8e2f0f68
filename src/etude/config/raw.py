"""Settings before they are checked: read from a file, a command line or a call, and laid over each other."""

import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from etude.config.capture import CAPTURE, anchored_command
from etude.config.references import TASK_KEYS, references_in
from etude.core.fields import Holds
from etude.core.settings import Typed
from etude.data.files.records import read_text
from etude.utils import files
from etude.utils.errors import UsageError, suggest
from etude.utils.loading import reference_to, source_file, split_reference

RawSettings = dict[str, Any]

# `method = "grpo"` is short for `method.name = "grpo"`.
NAMED = ("model", "env", "agent", "method", "data", "judge", "callbacks")
_OF_TRAINING = (
    *("out", "steps", "stages", "sinks", "method.", "data.", "checkpoint.", "stop.", "callbacks."),
    *("curriculum.", "auxiliary.", "eval.every", "env.max_failed_steps"),
    *("hardware.learners", "hardware.shard", "hardware.rollout_workers"),
    *("hardware.address", "hardware.servers", "hardware.staleness"),
)
# Where `stages.0.steps=5` waits until the stages are known.
STAGE_CHANGES = "stages_changed"
# What a trained model must be loaded and prompted with.
EXPORTED_OF_MODEL = ("chat_format", "template_args", "choices", "load_as", "image_size", "image_tiles")
QUICK_START = "quickstart"
RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}
MAX_RECIPE_BYTES = 2**20
MAX_KEY_DEPTH = 16


def from_arguments(arguments: Sequence[str]) -> RawSettings:
    pairs = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals or not key:
            raise UsageError(f"Expected key=value, but got {argument!r}.")
        pairs.append((key, Typed(value)))
    return _nest(pairs)


def from_call(given: Mapping[str, object]) -> RawSettings:
    """Keys may be dotted or nested. Classes and functions stand for their names, and None for no setting."""
    settings = _nest([(k, os.fspath(v) if isinstance(v, os.PathLike) else v) for k, v in flatten(given)])
    taken: dict[str, Any] = {}
    for reference in references_in(settings):
        if isinstance(value := reference.value, os.PathLike):
            reference.replace(os.fspath(value))
        elif Holds.CODE in reference.kinds and not isinstance(value, str):
            if not callable(value):
                key = reference.key.removesuffix(".name")
                raise UsageError(f"Give {key} as a class, a function or a name, not as an instance.")
            reference.replace(reference_to(value, taken))
            # Whoever passes an object expects that very one to run.
            if reference.key.startswith(("env.", "agent.function")):
                settings[reference.key.partition(".")[0]].setdefault("isolate", False)
    return settings


def from_file(recipe: str | os.PathLike[str], overrides: RawSettings | None = None) -> RawSettings:
    """A built-in recipe or a TOML file. Relative paths in a file start from its folder."""
    path = RECIPES.get(str(recipe), Path(recipe))
    if not path.exists() and not path.suffix:
        raise UsageError(f"There is no recipe {str(recipe)!r}. {suggest(str(recipe), RECIPES)}")
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Use --resume to continue a run, or name its recipe.toml.")
    return anchored(read_toml(path), path.parent, overrides)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, MAX_RECIPE_BYTES))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None


def starting_point(recipe: str | os.PathLike[str] | None, overrides: RawSettings) -> RawSettings:
    """The quick start's prompt and limits suit its own environment only."""
    own = get(overrides, "env", "name") or get(overrides, "data", "name") or captures(overrides)
    return from_file(recipe or QUICK_START, overrides) if recipe or not own else {}


def captures(settings: RawSettings) -> bool:
    """Whether it names an agent that calls the model over HTTP."""
    named = get(settings, "agent", "name")
    return named == CAPTURE or (
        not named and any(get(settings, "agent", key) for key in ("function", "command"))
    )


def of_export(folder: Path) -> RawSettings:
    """What an export says of its model. Nothing for any other model."""
    return {"model": exported["model"]} if (exported := exported_with(folder)) else {}


def exported_with(folder: Path) -> RawSettings:
    """The settings that an export records: of its model, and of the agent and environment of its run."""
    if not (folder / "etude.json").is_file():
        return {}
    notes = {
        "chat_format": "plain",
        "load_as": "causal_lm",
        "image_tiles": False,
        **files.read_json(folder / "etude.json"),
    }
    model = {key: notes.get(key) for key in EXPORTED_OF_MODEL}
    return merge({}, {"model": model, "env": notes.get("env"), "agent": notes.get("agent")})


def for_playing(overrides: RawSettings, also: Sequence[str] = ()) -> RawSettings:
    """Where nothing is trained, `episodes` and `samples` need no section, and some keys have no effect.

    The command has a use of its own for those in `also`. A method is named for the agent that it implies.
    """
    for key, _ in flatten(overrides):
        if key.startswith(_OF_TRAINING) and key not in ("method.name", *also):
            raise UsageError(
                f"{key} would have no effect, since it is a setting of etude train. Leave it out."
            )
    return merge({}, {f"eval.{k}" if k in ("episodes", "samples") else k: v for k, v in overrides.items()})


def anchored(settings: RawSettings, folder: Path, beside: RawSettings | None = None) -> RawSettings:
    """With absolute paths, which hold from any working folder. They will be merged with `beside`."""
    settings = merge({}, settings)
    for reference in references_in(settings, beside):
        if reference.value and isinstance(reference.value, str):
            reference.replace(_anchored_text(reference.value, reference.kinds, folder))
    return settings


def _anchored_text(text: str, kinds: frozenset[Holds], folder: Path) -> str:
    def absolute(name: str) -> str:
        return os.path.abspath(folder / os.path.expanduser(name))

    if Holds.CODE in kinds:
        file, name = split_reference(text)
        # A command may end in a file's name too.
        is_file = source_file(text) and (Holds.COMMAND not in kinds or os.path.isfile(absolute(file)))
        return absolute(file) + name if is_file else text
    if Holds.COMMAND in kinds:
        return anchored_command(text, folder)
    if Holds.PATH in kinds:
        return text if text.startswith("hf://") else absolute(text)
    # A model that is not a folder here is on the Hub.
    exists = os.path.isdir if Holds.MODEL in kinds else os.path.exists
    return absolute(text) if exists(absolute(text)) else text


def holds_tasks(key: str) -> bool:
    return tuple(key.split(".")) in TASK_KEYS


def map_texts(settings: RawSettings, change: Callable[[str, str], Any]) -> RawSettings:
    """A copy with each text put through `change`, which is given its dotted key. Tasks are not entered."""

    def visit(key: str, value: object) -> Any:
        if isinstance(value, Mapping):
            return {name: visit(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list | tuple) and not holds_tasks(key):
            return [visit(f"{key}.{n}", item) for n, item in enumerate(value)]
        return change(key, value) if isinstance(value, str) else value

    return {key: visit(key, value) for key, value in settings.items()}


def merge(lower: RawSettings, upper: RawSettings) -> RawSettings:
    return _nest([*flatten(lower), *flatten(upper)])


def get(settings: RawSettings, section: str, key: str) -> Any:
    return settings[section].get(key) if isinstance(settings.get(section), dict) else None


def flatten(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        # Below the sections a table is a value, and its keys may hold dots of their own.
        if isinstance(value, Mapping) and not prefix:
            yield from flatten(value, f"{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value


def _nest(pairs: Sequence[tuple[str, Any]]) -> RawSettings:
    """A later pair wins, but tables are joined."""
    settings: RawSettings = {}
    for key, value in pairs:
        key = re.sub(r"^stages(?=\.\d+\.)", STAGE_CHANGES, key)
        *tables, last = f"{key}.name".split(".") if key in NAMED else key.split(".")
        if len(tables) > MAX_KEY_DEPTH:
            raise UsageError(f"The key {key:.60} is nested more than {MAX_KEY_DEPTH} deep.")
        table = settings
        for name in tables:
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise UsageError(f"Cannot set {key!r}, because {name!r} is a single value.")
        if isinstance(value, Mapping):
            value = {**table[last], **value} if isinstance(table.get(last), dict) else dict(value)
        table[last] = value
    return settings
