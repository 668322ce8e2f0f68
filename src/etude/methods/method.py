"""What the training loop asks of a method."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from etude.collect.scoring import Scorer
from etude.core.episode import Episode
from etude.core.fields import Holds, fields_holding, values_holding
from etude.core.policy import ACTOR, EXPERT
from etude.core.settings import Settings
from etude.core.update import Role
from etude.data.chats.records import Record
from etude.data.tasks.sources import MAX_EPISODES
from etude.methods.context import Context
from etude.methods.needs import DATA, ENV, ENV_OR_DATA, Need, expert, not_expert, template_fields
from etude.utils.errors import UsageError

# With `either`, a method learns from the recipe's data if it has any. With `both`, from that as well.
Source = Literal["env", "data", "either", "both"]
_SOURCES = {"env": ENV, "data": DATA, "either": ENV_OR_DATA, "both": ENV}


class Method(Settings):
    """A way to train. Its pydantic fields are the recipe's `method` section.

    Each step calls `learn(ctx, collect(ctx))`. A method is frozen: what it must remember goes in `ctx.state`
    or `ctx.buffer`.
    """

    #: `env`, `data`, `either` (the data if there is any) or `both`.
    learns_from: ClassVar[Source] = "env"
    #: It learns from another's demonstrations, and so has a higher default rate and adapters on every layer.
    imitates: ClassVar[bool] = False
    #: Its `collect` only draws tasks and plays them, and so may run ahead under `hardware.staleness`.
    supports_async: ClassVar[bool] = False
    #: Defaults for settings of other sections, by dotted key.
    config_defaults: ClassVar[Mapping[str, object]] = {}
    #: Settings of other sections that must have these values.
    required_config: ClassVar[Mapping[str, object]] = {}
    requirements: ClassVar[tuple[Need, ...]] = ()
    teacher_skips_agent: ClassVar[bool] = False

    name: str = Field(description="A built-in method, or your own as `file.py:Name`")

    def roles(self) -> list[Role]:
        """Everything that has weights. The default is the actor alone."""
        return [Role(ACTOR)]

    def collect(self, ctx: Context) -> list[Episode]:
        """The step's episodes, which are recorded and counted. The default plays none."""
        return []

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        """Make any number of updates. It may sample and play between them."""
        raise NotImplementedError

    def usable(self, records: Sequence[Record]) -> list[Record]:
        """Those records of the data that it can learn from.

        A conversation is shown here without its turns.
        """
        return list(records)

    @property
    def records_per_step(self) -> float | None:
        """How many records a step takes, if it goes through the data in passes."""
        return None

    @property
    def scorer(self) -> Scorer | None:
        """The critic, if it can choose among episodes or actions at inference."""
        return None

    @property
    def label(self) -> str:
        """The name without the file of a user's method."""
        return self.name.rpartition(":")[2]

    @property
    def source(self) -> Source:
        """A teacher that the user names takes the place of data."""
        named = set(values_holding(self, Holds.TEACHER).values()) - {EXPERT}
        return "env" if self.learns_from == "either" and named else self.learns_from

    def needs(self, has_data: bool) -> list[Need]:
        """What is checked before a model loads."""
        helpers = values_holding(self, Holds.HELPER)
        needs = [_SOURCES[self.source], *(not_expert(key) for key in helpers if helpers[key] == EXPERT)]
        if EXPERT in self.helpers(has_data):
            needs.append(expert(self.teacher_skips_agent))
        needs += [template_fields(*each) for each in values_holding(self, Holds.TEMPLATE).items()]
        return [*needs, *self.requirements]

    def helpers(self, has_data: bool) -> list[str]:
        """The other models that it samples from."""
        teachers = values_holding(self, Holds.TEACHER) if self.source == "env" or not has_data else {}
        return [*teachers.values(), *values_holding(self, Holds.HELPER).values()]

    @model_validator(mode="after")
    def _step_within_limit(self) -> Self:
        sizes = (getattr(self, "tasks_per_step", 1), getattr(self, "group_size", 1))
        if all(isinstance(size, int) for size in sizes) and math.prod(sizes) > MAX_EPISODES:
            raise ValueError(f"tasks_per_step times group_size is over the limit of {MAX_EPISODES:,}")
        return self

    def _check_roles(self) -> None:
        roles = {role.name: role for role in self.roles()}
        if ACTOR not in roles or roles[ACTOR].head or not roles[ACTOR].trained:
            raise UsageError(f"{self.label} needs a role named {ACTOR!r} that is trained and has no head.")
        for role in self.roles():
            if not re.fullmatch(r"\w+", role.name, re.ASCII):
                raise UsageError(f"The role {role.name!r} names a file, so use letters, digits and _.")
            if role != roles[role.name]:
                raise UsageError(f"The role {role.name!r} is declared twice, differently.")
            if role.head and role.head.on and role.head.on not in roles:
                raise UsageError(f"The role {role.name!r} reads {role.head.on!r}, which is not declared.")

    @classmethod
    def implied_config(cls) -> dict[str, object]:
        return {**cls.config_defaults, **cls.required_config}

    @classmethod
    def required(cls) -> list[str]:
        """The fields that have no default."""
        return [key for key, field in cls.model_fields.items() if field.is_required() and key != "name"]

    @classmethod
    def parse(cls, values: Mapping[str, object], section: str = "") -> Self:
        if values.keys() <= cls.model_fields.keys():
            for kind, word in ((Holds.MODEL, "model"), (Holds.FILE, "file")):
                for key in fields_holding(cls, kind):
                    if key in cls.required() and key not in values:
                        advice = f"Name one with method.{key}={word.upper()}."
                        raise UsageError(f"{values['name']} needs a {word} as its {key}. {advice}")
        method = super().parse(values, section)
        method._check_roles()
        return method
