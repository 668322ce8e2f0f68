"""Gymnasium's environments."""

import re
from typing import Any

import gymnasium
from rich.text import Text

from etude.core.calls import dump
from etude.core.env import Env, Observation, Step, invalid
from etude.core.fields import CodeRef
from etude.core.task import Task
from etude.envs.adapters.common import succeeded
from etude.envs.runtime.resources import shared
from etude.utils.errors import UsageError
from etude.utils.loading import load

_COLOURS = ("black", "red", "green", "yellow", "blue", "magenta", "cyan", "white")


class Gym(Env):
    """Any Gymnasium environment with text or discrete actions: a registered id, or file.py:Class.

    An observation is its text, or else the ANSI drawing, or else JSON. Choices come from `action_mask`,
    `valid_actions` or `admissible_commands` in `info`, and success from `is_success`, `success` or `won`. A
    task's data goes to `reset` as options. Held-out tasks differ by seed only.

    Args:
        id: A registered id, `module:Id` or `file.py:Class`.
        options: Keyword arguments for the environment.
        actions: A name for each discrete action.
        instructions: Text that goes before the first observation.
        success_at: Where `info` does not say, the least last reward that makes a true ending a success.
    """

    def __init__(
        self,
        id: CodeRef,
        options: dict[str, Any] | None = None,
        actions: list[str] | None = None,
        instructions: str = "",
        success_at: float = 1.0,
    ) -> None:
        self._world = _make(id, options or {})
        self._instructions, self._success_at = instructions, success_at
        space = getattr(self._world, "action_space", None)
        self._numbers: dict[str, int] | None = None
        if isinstance(space, gymnasium.spaces.Discrete):
            numbers = range(int(space.start), int(space.start + space.n))
            if actions and not len(set(actions)) == len(actions) == len(numbers):
                raise UsageError(f"env.actions needs {len(numbers)} different names, one for each action.")
            self._numbers = dict(zip(actions or map(str, numbers), numbers, strict=True))
        elif isinstance(space, gymnasium.spaces.Box | gymnasium.spaces.MultiDiscrete | gymnasium.spaces.Dict):
            raise UsageError(f"The actions of {id} are {space}. A language agent needs text or Discrete.")

    def reset(self, task: Task) -> Observation:
        seen, info = self._world.reset(seed=task.seed, **({"options": task.data} if task.data else {}))
        self._last = self._observe(seen, info, self._instructions)
        return self._last

    def step(self, action: str) -> Step:
        if self._numbers and action not in self._numbers:
            return invalid(Observation(f"That is not an action.\n{self._last.text}", self._last.choices))
        taken = self._numbers[action] if self._numbers else action
        seen, reward, terminated, truncated, info = self._world.step(taken)
        self._last = self._observe(seen, info)
        won = succeeded(info, terminated, reward, self._success_at)
        return Step(self._last, reward, terminated, won, truncated=truncated and not terminated)

    def close(self) -> None:
        self._world.close()

    def _observe(self, seen: object, info: dict[str, Any], opening: str = "") -> Observation:
        if isinstance(seen, str):
            text = seen
        elif self._world.render_mode == "ansi":
            text = _without_colours(self._world.render())
        else:
            text = dump(seen.tolist() if hasattr(seen, "tolist") else seen)
        choices = info.get("valid_actions", info.get("admissible_commands"))
        if self._numbers:
            mask = info.get("action_mask", [1] * len(self._numbers))
            choices = [name for name, open_now in zip(self._numbers, mask, strict=True) if open_now]
        return Observation(f"{opening}\n\n{text}" if opening else text, choices)


def _make(name: str, options: dict[str, Any]) -> Any:
    if re.search(r"\.py:\w+$|^__main__:", name):
        return shared(load, name, "env.id")(**options)
    try:
        world = gymnasium.make(name, disable_env_checker=True, **options)
        if world.render_mode is None and "ansi" in world.metadata.get("render_modes", ()):
            world.close()
            world = gymnasium.make(name, disable_env_checker=True, **{"render_mode": "ansi", **options})
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise UsageError(f"Gymnasium could not make {name!r}: {error}") from None
    return world


def _without_colours(drawing: str) -> str:
    """Colour is how text games show where things are, so a coloured cell is marked in words."""
    styled = Text.from_ansi(drawing)
    text = styled.plain
    for start, end, style in reversed(styled.spans):
        colour = re.sub(r"color\((\d)\)", lambda match: _COLOURS[int(match[1]) % 8], str(style))
        text = f"{text[:start]}[{text[start:end]}: {colour}]{text[end:]}"
    return text.strip("\n")
