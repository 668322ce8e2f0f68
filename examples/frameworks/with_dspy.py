"""A ReAct agent on DSPy. Its cache is off, or a group's episodes would all be the first one.

etude train agent.function=examples/frameworks/with_dspy.py:run
"""

import dspy
from depot import Depot


def run(task, base_url, api_key):
    depot = Depot(task["seed"])
    agent = dspy.ReAct("question -> town", tools=[depot.find_town], max_iters=2)
    with dspy.context(lm=dspy.LM("openai/any", api_base=base_url, api_key=api_key, cache=False)):
        try:
            return depot.outcome(agent(question=depot.question).town)
        except dspy.AdapterParseError:  # The model's doing, so it is scored.
            return depot.outcome("")
