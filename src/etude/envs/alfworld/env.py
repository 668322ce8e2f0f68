"""ALFWorld as an environment."""

from functools import lru_cache
from pathlib import Path
from typing import ClassVar, Literal

from etude.core.env import Env, Observation, Step, invalid
from etude.core.fields import DataPath
from etude.core.task import Task
from etude.envs.alfworld.achievements import Achievements
from etude.envs.alfworld.expert import Expert
from etude.envs.alfworld.games import GAME_FILE, Engine, Outcome, find_release, list_games, read_game
from etude.envs.alfworld.official import Official
from etude.envs.alfworld.problem import Problem, parse_problem
from etude.envs.alfworld.simulator import Simulator
from etude.envs.alfworld.wording import Wording, wording_of
from etude.utils.errors import UsageError
from etude.utils.extras import installed
from etude.utils.seeds import derive

# A group's episodes, and every fork of them, start from one parse.
KEPT_GAMES = 256

TaskType = Literal[
    "pick_and_place_simple",
    "look_at_obj_in_light",
    "pick_clean_then_place_in_recep",
    "pick_heat_then_place_in_recep",
    "pick_cool_then_place_in_recep",
    "pick_two_obj_and_place",
]


class AlfWorld(Env):
    """Find, clean, heat, cool and put away things in a room, by text commands. Pays 1 on success.

    Fetch the games with `pip install alfworld && alfworld-download`. Those not marked solvable are left out.
    Training has 3,554. `eval.split` is `validation` (the 200 of `valid_train`), `valid_unseen` (134) or
    `valid_seen` (140), and `eval.by=task_type` gives success by type. Each game is played in its own wording,
    `put X in/on Y` or the newer `move X to Y`, and a model trained on one does badly on the other. The expert
    reads only the game's text, searches in a fixed order, and can take over in any state.

    Args:
        data: The folder that holds `json_2.1.1`. By default `$ALFWORLD_DATA`, or `~/.cache/alfworld`.
        engine: Etude's simulator, or TextWorld and its GPL planner, which need the extra `alfworld`.
        constrained: Choose among the admissible commands. With `false`, other commands count as `invalid`.
        task_types: Only games of these types, in every split. By default all six.
    """

    _defaults: ClassVar = {"max_turns": 50}
    _reports_achievements = True

    def __init__(
        self,
        data: DataPath | None = None,
        engine: Literal["simulator", "official"] = "simulator",
        constrained: bool = True,
        task_types: list[TaskType] | None = None,
    ) -> None:
        if engine == "official":
            installed("alfworld", "alfworld")
        self._release, self._task_types = find_release(data), task_types
        self._official, self._constrained = engine == "official", constrained

    def list_tasks(self) -> dict[str, list[dict[str, object]]]:
        listed = list_games(self._release)
        if not self._task_types:
            return listed
        chosen = {
            split: [g for g in games if g["task_type"] in self._task_types] for split, games in listed.items()
        }
        if not any(chosen.values()):
            raise UsageError(f"{self._release} has no games of the types in env.task_types.")
        return {split: games for split, games in chosen.items() if games}

    def reset(self, task: Task) -> Observation:
        file = self._release / task.data["game"] / GAME_FILE
        self._engine: Engine = Official(read_game(file)) if self._official else simulate(file)
        self._outcome = self._engine.reset()
        self._expert, self._achievements = Expert(self._outcome.text), Achievements(task.data["game"])
        return self._observation(self._outcome)

    def step(self, action: str) -> Step:
        admissible = action.strip() in self._outcome.commands
        self._outcome = outcome = self._engine.step(action)
        self._expert.observe(outcome.text)
        seen = self._observation(outcome)
        if not admissible:
            return invalid(seen)
        won = outcome.won
        return Step(seen, float(won), won, won, achieved=self._achievements.after(outcome.text))

    def expert(self) -> str | None:
        return self._expert.act(self._outcome.commands)

    def _observation(self, outcome: Outcome) -> Observation:
        """The same words may be seen with other things in hand, which the admissible commands tell apart."""
        state = f"{outcome.text} {derive(*outcome.commands):x}"
        return Observation(outcome.text, outcome.commands if self._constrained else None, state=state)


def simulate(file: Path) -> Simulator:
    try:
        return Simulator(*_parsed(file, file.stat().st_mtime_ns))
    except FileNotFoundError:
        raise UsageError(f"There is no game {file}.") from None
    except ValueError as error:
        raise UsageError(f"The simulator cannot play {file}: {error}. Try env.engine=official.") from None


@lru_cache(KEPT_GAMES)
def _parsed(file: Path, modified: int) -> tuple[Problem, Wording]:
    game = read_game(file)
    return parse_problem(game.problem), wording_of(game)
