"""The environments of GEM."""

import logging
from typing import Any

from etude.core.env import Env, Observation, Step
from etude.core.task import Task
from etude.core.thoughts import without_thought
from etude.envs.adapters.common import OwnRandomness, succeeded
from etude.envs.code.sandbox import OPT_OUT
from etude.envs.rewards.verifier import Verifier
from etude.envs.runtime.resources import shared
from etude.utils.errors import UsageError, require_known
from etude.utils.extras import need

# GEM's other environments run a reply as a program, or hand it to SymPy's `eval`.
_ONLY_READ_REPLIES = ("gem.envs.game_env.", "gem.envs.qa_env:")
_REASONING_GYM = "gem.envs.reasoning_gym:"


class Gem(Env):
    """An environment of GEM by its id, such as game:GuessTheNumber-v0-easy.

    Needs the extra `gem` and Python 3.11. GEM uses the global random generators, so episodes take turns, each
    with its own state. Held-out tasks differ by seed only. Those that download a data set have not been run.

    Args:
        id: The environment's id. `rg:` tasks are verified in the sandbox.
        options: Keyword arguments for the environment.
        success_at: Where `info` does not say, the least last reward that makes a true ending a success.
        sandbox: GEM's maths and code environments evaluate replies themselves, and need `false`.
    """

    def __init__(
        self, id: str, options: dict[str, Any] | None = None, success_at: float = 1.0, sandbox: bool = True
    ) -> None:
        self._gem = shared(_import)
        known = self._gem.envs.registration.ENV_REGISTRY
        require_known(id, known, "GEM has no environment")
        self._id, self._options, self._success_at = id, options or {}, success_at
        code = str(known[id].entry_point)
        self._verifier: Verifier | None = None
        if code.startswith(_REASONING_GYM):
            self._verifier = shared(Verifier, "reasoning_gym", sandbox)
        elif sandbox and code.startswith("gem.") and not code.startswith(_ONLY_READ_REPLIES):
            raise UsageError(
                f"GEM's {id} evaluates what the model writes outside the sandbox. Give its problems as "
                f"env.tasks to env=code, or to env=tools with env.reward=math. {OPT_OUT}"
            )

    def reset(self, task: Task) -> Observation:
        self._randomness = OwnRandomness(task.seed)
        with self._randomness.in_use():
            self._world = self._gem.make(self._id, **self._options)
            if self._verifier:
                self._world.reward_fn = self._verify
            return _observe(*self._world.reset(seed=task.seed % 2**32))

    def step(self, action: str) -> Step:
        with self._randomness.in_use():
            seen, reward, terminated, truncated, info = self._world.step(without_thought(action))
        won = succeeded(info, terminated, reward, self._success_at)
        # Some games set both flags at a turn limit that is part of their rules.
        return Step(_observe(seen, info), reward, terminated, won, truncated=truncated and not terminated)

    def _verify(self, answer: str | None, entry: dict[str, Any]) -> float:
        assert self._verifier
        return self._verifier.score(self._world.name, {"size": 1, "seed": self._world.seed}, answer, entry)


def _observe(seen: object, info: dict[str, Any]) -> Observation:
    return Observation("\n".join(filter(None, [info.get("prefix"), str(seen).rstrip(), info.get("suffix")])))


def _import() -> Any:
    """Importing GEM turns on logging for the whole process."""
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    try:
        return need("gem", "gem")
    finally:
        root.setLevel(level)
        root.handlers[:] = handlers
