"""The base of every block of settings, and its error messages."""

import tomllib
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Self, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError

from etude.utils.errors import UsageError, suggest
from etude.utils.text import clean_text


class Typed(str):
    """A value as typed on the command line. The field that receives it decides whether it is text."""


def literal(value: object) -> Any:
    if isinstance(value, Mapping):
        return {key: literal(item) for key, item in value.items()}
    if not isinstance(value, Typed):
        return value
    try:
        # Python users write False, and as text it would count as true.
        (parsed,) = tomllib.loads(f"v = {value.lower() if value in ('True', 'False') else value}").values()
    except (ValueError, RecursionError):
        return str(value)
    return parsed if isinstance(parsed, bool | int | float | str | list | dict) else str(value)


def _is_text(annotation: object) -> bool:
    """Whether a field of this type takes nothing but text, or None."""
    if get_origin(annotation) is Annotated:
        return _is_text(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return all(map(_is_text, get_args(annotation)))
    return annotation in (str, NoneType)


def _is_unicode(value: object) -> bool:
    """Bytes of a command line that are not UTF-8 arrive as halves of surrogate pairs."""
    if isinstance(value, Mapping | list | tuple):
        return all(map(_is_unicode, value.items() if isinstance(value, Mapping) else value))
    return not isinstance(value, str) or clean_text(value, "a setting") == value


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    @classmethod
    def __pydantic_init_subclass__(cls, **options: object) -> None:
        """A field that only changes an inherited default keeps its description."""
        super().__pydantic_init_subclass__(**options)
        for base in (base for base in cls.__mro__[1:] if issubclass(base, BaseModel)):
            for name in cls.model_fields.keys() & base.model_fields.keys():
                field = cls.model_fields[name]
                field.description = field.description or base.model_fields[name].description

    @classmethod
    def parse(cls, values: Mapping[str, object], section: str = "") -> Self:
        """Validate `values`, or raise a `UsageError` that names each bad key as the user writes it."""
        prefix = f"{section}." if section else ""
        text = {name for name, field in cls.model_fields.items() if _is_text(field.annotation)}
        given = {
            key: str(value) if key in text and isinstance(value, Typed) else literal(value)
            for key, value in values.items()
        }
        for key, value in given.items():
            # Tasks have a file of their own, in JSON. The rest is saved as TOML, which has no such escape.
            if not (key == "tasks" and isinstance(value, list)) and not _is_unicode(value):
                raise UsageError(f"Bad value {value!a:.200} for '{prefix}{key}': it is not UTF-8.")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problems: dict[str, str] = {}
            for problem in error.errors():
                key = str(problem["loc"][0]) if problem["loc"] else ""
                reason = problem["msg"].removeprefix("Value error, ")
                if problem["type"] == "extra_forbidden":
                    message = f"Unknown setting '{prefix}{key}'. {suggest(key, cls.model_fields)}"
                elif problem["type"] == "missing":
                    message = f"The setting '{prefix}{key}' is required."
                elif key:
                    message = f"Bad value {problem['input']!r} for '{prefix}{key}': {reason}."
                else:
                    message = f"Bad settings for '{section}': {reason}."
                problems.setdefault(key, message)
            raise UsageError("\n".join(problems.values())) from None
