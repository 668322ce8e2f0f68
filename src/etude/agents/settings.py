"""The `agent` section of a recipe."""

from pydantic import PositiveFloat, PositiveInt

from etude.core.component import Component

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
    "capture": "etude.agents.captured:capture",
}


class AgentSettings(Component):
    max_tokens: PositiveInt = 64
    temperature: PositiveFloat = 1.0
