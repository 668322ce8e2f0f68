"""An agent on the OpenAI Agents SDK, through the Responses API.

etude train agent.function=examples/frameworks/with_agents_sdk.py:run
"""

from agents import (
    Agent,
    MaxTurnsExceeded,
    ModelBehaviorError,
    OpenAIProvider,
    RunConfig,
    Runner,
    function_tool,
)
from depot import Depot
from openai import AsyncOpenAI


async def run(task, base_url, api_key):
    depot = Depot(task["seed"])
    agent = Agent(name="Clerk", instructions="Name only the town.", tools=[function_tool(depot.find_town)])
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        config = RunConfig(model_provider=OpenAIProvider(openai_client=client), tracing_disabled=True)
        try:
            result = await Runner.run(agent, depot.question, max_turns=3, run_config=config)
        except (MaxTurnsExceeded, ModelBehaviorError):  # The model's doing, so it is scored.
            return depot.outcome("")
    return depot.outcome(result.final_output)
