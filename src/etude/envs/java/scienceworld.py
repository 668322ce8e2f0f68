"""The experiments of ScienceWorld."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from etude.core.env import Env, Observation, Step
from etude.core.task import Task
from etude.envs.java.jvm import GoldPath, Jvm
from etude.envs.runtime.resources import shared
from etude.utils.errors import require_known

_UNKNOWN = "No known action matches that input"


class ScienceWorld(Env):
    """A science experiment in a simulated house, played in free text. Pays each rise in its score.

    Needs the extra `scienceworld` and Java. Scores rise to 1, and a loss pays nothing more. Its test
    variations are held out. Episodes take turns in one JVM. The expert follows the gold path, which holds
    only while the episode has followed it.

    Args:
        level: The name of one of its tasks.
        simplifications: Its simplifications, joined by commas.
    """

    # The simulator has global state, so episodes take turns in it.
    _defaults: ClassVar = {"max_turns": 50, "concurrency": 16, "timeout": 300}

    def __init__(self, level: str = "find-non-living-thing", simplifications: str = "easy") -> None:
        self._jvm = shared(Jvm, "scienceworld", "scienceworld")
        with self._jvm.lock:
            self._world = _simulator(self._jvm)
            levels = list(self._world.getTaskNames())
            known = ["easy", *self._world.getPossibleSimplifications().split(", ")]
        require_known(level, levels, "ScienceWorld has no level")
        for word in filter(None, simplifications.split(",")):
            require_known(word, known, "ScienceWorld has no simplification")
        self._generator = _singleton(self._jvm.classes.scala.util, "Random")
        self._counter = _singleton(self._jvm.classes.util, "UniqueIdentifier")
        self._objects = 0
        self._level, self._simplifications = level, simplifications
        self._actions: list[str] = []
        self._gold: GoldPath | None = None
        self._score = 0.0

    def reset(self, task: Task) -> Observation:
        variations = shared(_variations, self._jvm, self._level)[task.split]
        self._variation = variations[task.seed % len(variations)]
        with self._turn():
            self._world.load(self._level, self._variation, self._simplifications, False)
            room = self._world.step("look around")
            forms = ", ".join(form for form in self._world.getPossibleActions() if form != "reset task")
            return Observation(f"{self._world.getTaskDescription()}\nActions: {forms}.\n\n{room}")

    def step(self, action: str) -> Step:
        action = action.strip().partition("\n")[0]
        self._actions.append(action)
        if self._gold:
            self._gold.follow(action)
        with self._turn():
            text, score, ended = self._world.step(action), self._world.getScore(), self._world.getCompleted()
        gain, self._score = max(score - self._score, 0.0), max(score, self._score)
        stats = {"invalid": float(text.startswith(_UNKNOWN))}
        return Step(Observation(text), gain, ended or score < 0, ended and score > 0.995, stats=stats)

    def expert(self) -> str | None:
        if self._gold is None:
            # Finding it means playing the task through, so it is done apart and only when asked.
            with self._jvm.lock:
                self._generator.setSeed(self._variation)
                solver = _simulator(self._jvm)
                solver.load(self._level, self._variation, self._simplifications, True)
                self._gold = GoldPath(list(solver.getGoldActionSequence()))
            for action in self._actions:
                self._gold.follow(action)
        return self._gold.next()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """All simulators share one random generator and one counter of objects, so each call sets both."""
        with self._jvm.lock:
            self._generator.setSeed(1000 * self._variation + len(self._actions))
            getattr(self._counter, "count_$eq")(self._objects)
            yield
            self._objects = self._counter.count()


def _simulator(jvm: Jvm) -> Any:
    return jvm.classes.scienceworld.runtime.pythonapi.PythonInterface()


def _singleton(package: object, name: str) -> Any:
    """A Scala object, as Java sees it."""
    return getattr(getattr(package, f"{name}$"), "MODULE$")


def _variations(jvm: Jvm, level: str) -> dict[str, list[int]]:
    with jvm.lock:
        world = _simulator(jvm)
        world.load(level, 0, "", False)
        return {"train": list(world.getVariationsTrain()), "test": list(world.getVariationsTest())}
