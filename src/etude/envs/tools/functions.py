"""Python functions as tools. The schema comes from the signature, and its descriptions from the docstring."""

import asyncio
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from etude.core.calls import dump
from etude.core.task import Task
from etude.envs.tools.box import BadCall
from etude.utils.credentials import masked_result
from etude.utils.errors import RunError, UsageError
from etude.utils.loading import load, load_module, split_reference

# These say that the tool is broken or out of reach. Any other error is taken to be the caller's doing.
FAULTS = (ConnectionError, TimeoutError, MemoryError, ImportError, NameError, RunError)


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class Function:
    """A parameter that is declared as a `Task`, or is called `task` and has no type, gets the task."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        name = getattr(function, "__name__", type(function).__name__)
        documentation = docstring_parser.parse(inspect.getdoc(function) or "")
        meanings = {parameter.arg_name: parameter.description for parameter in documentation.params}
        try:
            self._model = self._arguments_model(meanings)
            parameters = self._model.model_json_schema(schema_generator=_Untitled)
        except (NameError, PydanticUserError) as error:
            cause = str(error).partition("\n")[0]
            raise UsageError(f"The tool {name} has a parameter that JSON cannot express: {cause}") from None
        del parameters["title"], parameters["additionalProperties"]
        description = " ".join((documentation.description or "").split())
        self.schema = {"name": name, "description": description, "parameters": parameters}

    def __call__(self, arguments: Mapping[str, object], task: Task) -> str:
        try:
            given = self._model.model_validate(arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise BadCall("; ".join(problems)) from None
        values = {self._names[field]: getattr(given, field) for field in given.model_fields_set}
        try:
            result = completed(self._function(**values, **dict.fromkeys(self._task_names, task)))
        except FAULTS:
            raise
        except Exception as error:
            plain = type(error) is ValueError
            result = f"Error: {error}" if plain else f"Error: {type(error).__name__}: {error}"
        if isinstance(result, BaseModel):
            result = result.model_dump_json()
        return masked_result(result if isinstance(result, str) else dump(result))

    def _arguments_model(self, meanings: Mapping[str, str | None]) -> type[BaseModel]:
        hints = typing.get_type_hints(self._function, include_extras=True)
        self._task_names: list[str] = []
        self._names: dict[str, str] = {}
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(self._function).parameters.items():
            if hints.get(name, Task if name == "task" else None) is Task:
                self._task_names.append(name)
            elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                default = ... if parameter.default is parameter.empty else parameter.default
                described: dict[str, Any] = {"description": meanings[name]} if meanings.get(name) else {}
                # Under its own name, a parameter could clash with one of pydantic's attributes.
                self._names[field := f"argument{len(fields)}"] = name
                fields[field] = (hints.get(name, Any), Field(default, alias=name, **described))
        return create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)


def completed(result: object) -> Any:
    """The value of a plain or an async function."""
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def load_functions(references: Sequence[str], besides: Sequence[object] = ()) -> list[Function]:
    """A whole file gives the functions in its `__all__`, or else the public ones that it defines."""
    functions: list[Any] = []
    for reference in references:
        if split_reference(reference)[1] and ":" in reference:
            named = load(reference, "env.tools")
            functions += named if isinstance(named, list | tuple) else [named]
            continue
        module = load_module(reference, "env.tools")
        own = [
            name
            for name, value in vars(module).items()
            if inspect.isfunction(inspect.unwrap(value) if callable(value) else value)
            and value.__module__ == module.__name__
            and not name.startswith("_")
        ]
        found = [getattr(module, name) for name in getattr(module, "__all__", own)]
        if not (found := [function for function in found if function not in besides]):
            raise UsageError(f"env.tools: {reference} defines no public function to use as a tool.")
        functions += found
    if strays := [function for function in functions if not callable(function)]:
        raise UsageError(f"env.tools must name functions, but one is {strays[0]!r:.100}.")
    return [Function(function) for function in functions]
