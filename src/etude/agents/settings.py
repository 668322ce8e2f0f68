"""The `agent` section of a recipe."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import PositiveFloat, PositiveInt, StringConstraints

from etude.core.component import Component
from etude.core.policy import ACTOR, BASE

AGENTS = {
    "history": "etude.agents.history:history",
    "window": "etude.agents.history:window",
    "summary": "etude.agents.history:summary",
    "tool_calling": "etude.agents.history:tool_calling",
    "react": "etude.agents.reasoning:react",
    "reflexion": "etude.agents.reasoning:reflexion",
    "mcts": "etude.agents.search:mcts",
    "e2cl": "etude.agents.correcting:e2cl",
    "pag": "etude.agents.verifying:pag",
    "debate": "etude.agents.teams:debate",
    "chain": "etude.agents.teams:chain",
    "mixture": "etude.agents.teams:mixture",
    "iagents": "etude.agents.informing:iagents",
    "memory": "etude.agents.remembering:memory",
    "agile": "etude.agents.remembering:agile",
    "plan_and_act": "etude.agents.planning:plan_and_act",
    "strategist": "etude.agents.planning:strategist",
    "blocks": "etude.agents.planning:blocks",
    "rollback": "etude.agents.recovering:rollback",
    "backtrack": "etude.agents.recovering:backtrack",
    "webcot": "etude.agents.recovering:webcot",
    "capture": "etude.agents.captured:capture",
}
EXECUTOR, REFLECTOR = "executor", "reflector"
F = TypeVar("F", bound=Callable[..., Any])
# A speaker has the actor's weights, an adapter of its own, or the starting model's, sampled or greedy.
Seat = Literal["shared", "own", "frozen", "greedy"]
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_]{1,40}$")]


class AgentSettings(Component):
    max_tokens: PositiveInt = 64
    temperature: PositiveFloat = 1.0
    speakers: Literal["shared", "own"] | dict[Name, Seat] = "shared"

    def seats(self, env: Component) -> dict[str, Seat]:
        """A speaker that is not among them shares."""
        if isinstance(self.speakers, dict):
            return self.speakers
        return dict.fromkeys(self.known_speakers(env), self.speakers)

    def known_speakers(self, env: Component) -> list[str]:
        """Only built-in parts say who speaks in them."""
        found = [(getattr(part.target, "_speakers", ()), part.arguments()) for part in (self, env)]
        return [name for names, given in found for name in (names(given) if callable(names) else names)]


def role_of(speaker: str, seat: Seat) -> str:
    return {"shared": ACTOR, "own": f"speaker-{speaker}"}.get(seat, BASE)


def speaking(
    names: Sequence[str] | Callable[[Any], Sequence[str]], usual: Any = "shared"
) -> Callable[[F], F]:
    """Declares a built-in agent's speakers, or how its settings give them, and its default for `speakers`."""

    def declare(agent: F) -> F:
        vars(agent).update(_speakers=names, _defaults={"speakers": usual})
        return agent

    return declare
