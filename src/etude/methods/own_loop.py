"""What the recipe of `etude.train_with` holds in a method's place."""

from typing import ClassVar

from pydantic import Field, TypeAdapter, field_serializer

from etude.core.update import Role
from etude.methods.method import Method, Source

OWN_LOOP = "own_loop"


class OwnLoop(Method):
    """The roles of a user's loop, so that its run can be evaluated, exported and served without its code."""

    learns_from: ClassVar[Source] = "either"

    declared_roles: tuple[Role, ...] = Field(description="What `train_with` was given as `roles`")

    @field_serializer("declared_roles")
    def _as_tables(self, roles: tuple[Role, ...]) -> list[dict[str, object]]:
        return TypeAdapter(list[Role]).dump_python(list(roles), mode="json", exclude_defaults=True)

    def roles(self) -> list[Role]:
        return list(self.declared_roles)
