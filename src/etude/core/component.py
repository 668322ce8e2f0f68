"""Settings for a class or function of the user's: the common ones, and its own keyword arguments."""

import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, PydanticUserError, TypeAdapter, create_model

from etude.core.settings import Settings
from etude.utils.errors import UsageError


class Component(Settings):
    """`name` says what to load. `target` is the loaded object, whose parameters became further fields."""

    target: ClassVar[Callable[..., Any]]
    # The target's own defaults for the common settings. They count as set.
    own_defaults: ClassVar[Mapping[str, Any]] = {}
    _parameters: ClassVar[tuple[str, ...]] = ()

    name: str = Field(description="A built-in one, or your own as `file.py:Name` or `module:Name`")

    @classmethod
    def around(
        cls, target: Callable[..., object], values: Mapping[str, object], section: str, skip: int = 0
    ) -> Self:
        """Validate `values` against the signature of `target`, whose first `skip` parameters Etude fills."""
        model = cls.extended_by(target, section, skip)
        return model.parse({**model.own_defaults, **values}, section)

    @classmethod
    def extended_by(cls, target: Callable[..., object], section: str, skip: int = 0) -> type[Self]:
        """A built-in `target` may have `_defaults` for common settings that are not among its parameters."""
        named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        parameters = [
            p
            for p in list(inspect.signature(target).parameters.values())[skip:]
            if p.kind in named and not p.name.startswith("_") and p.name != "name"
        ]
        fields: dict[str, Any] = {}
        defaults = dict(getattr(target, "_defaults", {}))
        for parameter in parameters:
            default = ... if parameter.default is parameter.empty else parameter.default
            if parameter.name in cls.model_fields:
                if default not in (..., None):
                    defaults[parameter.name] = default
            elif hasattr(cls, parameter.name):
                raise UsageError(
                    f"The {section} cannot have a parameter named {parameter.name!r}: rename it."
                )
            else:
                fields[parameter.name] = (_annotation(target, parameter), default)
        model = create_model(cls.__name__, __base__=cls, **fields)
        model.target, model.own_defaults = staticmethod(target), defaults
        model._parameters = tuple(parameter.name for parameter in parameters)
        return model

    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._parameters}


def _annotation(target: Callable[..., object], parameter: inspect.Parameter) -> Any:
    """The declared type if pydantic can check it. Failing that, a text default means text."""
    function = inspect.getattr_static(target, "__init__") if isinstance(target, type) else target
    try:
        hint = typing.get_type_hints(function, include_extras=True)[parameter.name]
        TypeAdapter(hint)
    except (KeyError, NameError, TypeError, PydanticUserError):
        return str if isinstance(parameter.default, str) else Any
    return hint
