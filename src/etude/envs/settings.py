"""The `env` section of a recipe."""

from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from etude.core.component import Component

ENVS = {"babyai": "etude.envs.babyai:BabyAI", "frozenlake": "etude.envs.frozenlake:FrozenLake"}


class EnvSettings(Component):
    max_turns: PositiveInt = 20
    timeout: PositiveFloat = 60.0
    tasks: str | list[Any] | None = None
    reward_weights: dict[str, float] = Field(default_factory=dict)
    workers: NonNegativeInt = 0
    concurrency: PositiveInt = 256
    max_failed_steps: PositiveInt = 3
