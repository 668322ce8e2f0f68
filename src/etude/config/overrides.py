"""How the choice of a component changes the settings around it."""

import inspect
from pathlib import Path

from etude.agents.settings import AgentSettings
from etude.config import raw
from etude.config.capture import CAPTURE, OUTSIDE
from etude.config.raw import RawSettings
from etude.config.sections import DEFAULT_NAMES, NO_ENV, agent_function, method_class, refuse_renamed
from etude.core.settings import Settings
from etude.envs.settings import EnvSettings
from etude.utils.errors import UsageError

# A run writes all of these into its recipe, with every field of each.
_ALWAYS_RECORDED = {
    "steps",
    "seed",
    "sinks",
    "model",
    "env",
    "agent",
    "method",
    "eval",
    "checkpoint",
    "hardware",
}


def with_implied(values: RawSettings) -> RawSettings:
    last = raw.get(values, "method", "name") or DEFAULT_NAMES["method"]
    required = [
        (name, key, value)
        for name in (*(stage.method.name for stage in values["stages"]), last)
        for key, value in method_class(name).implied_config().items()
        if not key.startswith("eval.")
    ]
    values = raw.merge({**method_class(last).implied_config(), **{key: v for _, key, v in required}}, values)
    for name, key, value in required:
        if key in method_class(name).required_config and (given := raw.get(values, *key.split("."))) != value:
            raise UsageError(f"{name} needs {key.removesuffix('.name')}={value}, but it is {given}.")
    return values


def same_component(a: object, b: object) -> bool:
    """Equal names, wherever the files now lie."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same_component, a, b))
    return Path(str(a).rpartition(":")[2]).name == Path(str(b).rpartition(":")[2]).name


def laid_over(base: RawSettings, overrides: RawSettings) -> RawSettings:
    """Another method takes away what the old one implied, and brings what it implies itself."""
    base, overrides = (
        raw.merge({"agent": CAPTURE, "env": OUTSIDE}, each) if raw.captures(each) else each
        for each in (base, overrides)
    )
    old = raw.get(base, "method", "name") or DEFAULT_NAMES["method"]
    new = raw.get(overrides, "method", "name") or old
    if not same_component(old, new):
        for key, value in method_class(old).implied_config().items():
            base = _without(base, key, value)
        for key, value in method_class(new).implied_config().items():
            if not key.startswith("eval.") or raw.get(base, *key.split(".")) == 1:
                overrides = raw.merge({key: value}, overrides)
    return raw.merge(_kept(base, overrides), overrides)


def without_model(base: RawSettings, overrides: RawSettings) -> RawSettings:
    """A model of another name inherits neither the commit of the old one nor the trust in its code."""
    new = raw.get(overrides, "model", "name")
    if not new or raw.get(base, "model", "name") in (None, new):
        return dict(base)
    kept = {
        key: value for key, value in base["model"].items() if key not in ("revision", "trust_remote_code")
    }
    return {**base, "model": kept}


def _kept(base: RawSettings, overrides: RawSettings) -> RawSettings:
    """When another component is picked, keep only the settings of the old one that mean something to it."""
    base, recorded = without_model(base, overrides), base.keys() >= _ALWAYS_RECORDED
    for section in ("env", "agent", "method"):
        old = raw.get(base, section, "name") or DEFAULT_NAMES.get(section)
        new = raw.get(overrides, section, "name")
        if isinstance(base.get(section), dict) and old and new and not same_component(old, new):
            kept = _keys_to_keep(section, base[section], old, new, recorded)
            base[section] = {key: value for key, value in base[section].items() if key in kept}
    return base


def _keys_to_keep(section: str, table: RawSettings, old: str, new: str, recorded: bool) -> set[str]:
    if section == "agent":
        parameters = inspect.signature(agent_function(new)).parameters
        return {*AgentSettings.model_fields, *parameters} - {"speakers"}
    if section == "env":
        # A run on data records the usual limits, which must not replace an environment's own.
        keys = _changed(EnvSettings, table) if recorded and old == NO_ENV else table.keys()
        return (keys & EnvSettings.model_fields.keys()) - {"replayable", "extra_files"}
    refuse_renamed(method_class(old), table)
    given = _changed(method_class(old), table) if recorded else set(table)
    return given & method_class(new).model_fields.keys()


def _changed(settings: type[Settings], table: RawSettings) -> set[str]:
    """A run's recipe lists every field, so being in the table does not show that the user chose it."""
    fields = settings.model_fields
    return {key for key, value in table.items() if key not in fields or fields[key].default != value}


def _without(settings: RawSettings, dotted: str, value: object) -> RawSettings:
    """Less that setting, if it has that value. A component takes its own settings with it."""
    section, key = dotted.split(".")
    if raw.get(settings, section, key) != value:
        return settings
    return {**settings, section: {k: v for k, v in settings[section].items() if key not in (k, "name")}}
