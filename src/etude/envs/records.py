"""Checks the records of a benchmark's own files."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from etude.utils.errors import UsageError

M = TypeVar("M", bound=BaseModel)


def checked(shape: type[M], record: object, subject: str) -> M:
    """`subject` begins the message that names the first fault, as in `users.json: the record 7`."""
    try:
        return shape.model_validate(record)
    except ValidationError as error:
        first = error.errors()[0]
    field = ".".join(map(str, first["loc"])) or "form"
    if first["type"] == "missing":
        raise UsageError(f"{subject} has no {field}.")
    raise UsageError(f"{subject} has a bad {field}: {first['msg'].removeprefix('Value error, ')}.")
