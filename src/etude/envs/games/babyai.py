"""BabyAI's grid worlds, told in words or shown as the agent sees them."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, Literal

import gymnasium
import numpy as np
from minigrid.core.actions import Actions
from minigrid.core.constants import IDX_TO_COLOR, IDX_TO_OBJECT, STATE_TO_IDX
from minigrid.envs.babyai.core import roomgrid_level
from minigrid.envs.babyai.core.verifier import GoToInstr
from minigrid.utils.baby_ai_bot import BabyAIBot

from etude.core.env import Env, Observation, Step, invalid
from etude.core.task import Task
from etude.utils.errors import require_known

MOVES = {"left": Actions.left, "right": Actions.right, "forward": Actions.forward}
ACTIONS = {**MOVES, "pick up": Actions.pickup, "drop": Actions.drop, "toggle": Actions.toggle}
_DOOR_STATES = {index: name for name, index in STATE_TO_IDX.items()}
_MAX_VIEWS = 2048
_views: dict[Hashable, dict[str, Any]] = {}

# The generator prints each layout that it rejects. Redirecting stdout would affect every thread.
roomgrid_level.print = lambda *args: None


class BabyAI(Env):
    """Follow an instruction in a grid world, seeing only what lies ahead. Pays 1 on success.

    Replies are choices: in one-room go-to levels only `left`, `right` and `forward`. Tasks are held out by
    seed, and the expert is MiniGrid's bot.

    Args:
        level: Any BabyAI level. Larger ones need more `env.max_turns`.
        view: In words (`You see a red ball 2 forward 1 left.`), or as a picture beside the mission.
    """

    def __init__(self, level: str = "GoToObj", view: Literal["text", "picture"] = "text") -> None:
        self._in_words = view == "text"
        levels = {name.split("-")[1]: name for name in gymnasium.registry if name.startswith("BabyAI-")}
        short = level.removeprefix("BabyAI-").partition("-v")[0]
        require_known(short, levels, "BabyAI has no level")
        world: Any = gymnasium.make(levels[short], disable_env_checker=True).unwrapped
        world.gen_obs = self._view
        self._world = world

    def reset(self, task: Task) -> Observation:
        seen, _ = self._world.reset(seed=task.seed)
        one_room = self._world.num_rows == self._world.num_cols == 1
        self._actions = MOVES if one_room and isinstance(self._world.instrs, GoToInstr) else ACTIONS
        self._bot: BabyAIBot | None = None
        self._taken: Actions | None = None
        self._last = self._observe(seen)
        return self._last

    def step(self, action: str) -> Step:
        if action not in self._actions:
            return invalid(replace(self._last, text=f"That is not an action.\n{self._last.text}"))
        self._taken = self._actions[action]
        seen, reward, terminated, truncated, _ = self._world.step(self._taken)
        self._last = self._observe(seen)
        won = reward > 0
        cut = truncated and not terminated
        return Step(self._last, float(won), terminated, won, truncated=cut, achieved=self._gone_to())

    def _gone_to(self) -> dict[str, str]:
        faced = self._world.grid.get(*self._world.front_pos)
        return {"go to": f"go to the {faced.color} {faced.type}"} if faced and faced.type != "wall" else {}

    def expert(self) -> str | None:
        """MiniGrid's bot. It keeps a plan, so once asked it must be asked at every turn."""
        taken = self._taken if self._bot else None
        self._bot = self._bot or BabyAIBot(self._world)
        suggested = self._bot.replan(taken)
        return next((word for word, action in self._actions.items() if action == suggested), None)

    def close(self) -> None:
        self._world.close()

    def _view(self) -> dict[str, Any]:
        """Drawing the view is most of a step, and the episodes of a group keep meeting the same states."""
        world = self._world
        things = tuple(thing and thing.encode() for thing in (world.carrying, *world.grid.grid))
        state = (world.mission, world.width, *world.agent_pos, world.agent_dir, things)
        if (view := _views.get(state)) is None:
            if len(_views) >= _MAX_VIEWS:
                _views.clear()
            view = _views[state] = type(world).gen_obs(world)
        return view

    def _observe(self, seen: dict[str, Any]) -> Observation:
        mission, actions = f"Mission: {seen['mission']}.", list(self._actions)
        if self._in_words:
            return Observation(f"{mission}\n{describe_view(seen['image'])}", actions)
        return Observation(mission, actions, images=[self._world.get_frame(highlight=False, agent_pov=True)])


def describe_view(image: np.ndarray) -> str:
    """Words for MiniGrid's first-person view, nearest thing first. Hidden cells are not in it."""
    size = len(image)
    things, carried = [], ""
    for x, column in enumerate(image.tolist()):
        for y, (kind, colour, state) in enumerate(column):
            name, ahead, right = IDX_TO_OBJECT[kind], size - 1 - y, x - size // 2
            if name == "wall" and (ahead, right) == (1, 0):
                things.append((2 * size, "a wall ahead"))
            if name in ("unseen", "empty", "wall", "floor"):
                continue
            words = [_DOOR_STATES[state]] if name == "door" else []
            words += [IDX_TO_COLOR[colour], name]
            words.insert(0, "an" if words[0] == "open" else "a")
            if ahead == right == 0:
                carried = f" You carry {' '.join(words)}."
                continue
            words += [f"{ahead} forward"] if ahead else []
            words += [f"{abs(right)} {'right' if right > 0 else 'left'}"] if right else []
            things.append((ahead + abs(right), " ".join(words)))
    return f"You see {', '.join(text for _, text in sorted(things)) or 'nothing'}.{carried}"
