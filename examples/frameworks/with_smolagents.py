"""An agent on smolagents, through Chat Completions.

etude train agent.function=examples/frameworks/with_smolagents.py:run
"""

from depot import Depot
from smolagents import LogLevel, OpenAIModel, ToolCallingAgent, tool


def run(task, base_url, api_key):
    depot = Depot(task["seed"])

    @tool
    def find_town(parcel: int) -> str:
        """Which town a parcel is in.

        Args:
            parcel: The parcel's number.
        """
        return depot.find_town(parcel)

    model = OpenAIModel("any", api_base=base_url, api_key=api_key)
    agent = ToolCallingAgent(tools=[find_town], model=model, max_steps=2, verbosity_level=LogLevel.OFF)
    return depot.outcome(agent.run(depot.question))
