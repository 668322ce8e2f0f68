"""An agent on pydantic-ai, with a tool and a typed output, through the Responses API.

etude train agent.function=examples/frameworks/with_pydantic_ai.py:run agent.max_tokens=32 steps=12
"""

from depot import Depot
from openai import AsyncOpenAI
from pydantic import BaseModel
from pydantic_ai import Agent, UnexpectedModelBehavior, UsageLimitExceeded, UsageLimits
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider


class Place(BaseModel):
    town: str


async def run(task, base_url, api_key):
    depot = Depot(task["seed"])
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        model = OpenAIResponsesModel("any", provider=OpenAIProvider(openai_client=client))
        agent = Agent(model, instructions="First call find_town.", tools=[depot.find_town], output_type=Place)
        try:
            result = await agent.run(depot.question, usage_limits=UsageLimits(request_limit=3))
        except (UnexpectedModelBehavior, UsageLimitExceeded):  # The model's doing, so it is scored.
            return depot.outcome("")
    return depot.outcome(result.output.town)
