"""The scripted player whose episodes a small model is built from: partly right, and open to advice."""

import random

from benchmarks.league.rules import Rules
from etude.agents.correcting import ACCEPTED, PREDICTING, REFUSED
from etude.agents.planning import PLANNER, STRATEGIST
from etude.agents.recovering import GO_ON, HELPS
from etude.agents.settings import REFLECTOR
from etude.agents.verifying import CORRECT, WRONG
from etude.core.episode import Turn

GOOD_ADVICE = "Look first, then act on what you see."
# The chance of a right action under each. An adviser's `agent.pattern` must allow all of them.
ADVICE = {GOOD_ADVICE: 0.95, "Trust your habits.": 0.1, "Be quick about it.": 0.1}
THOUGHT, REGRET = "I should make progress.", "That was a mistake."
THINKING = "Think in one line about what to do next."


def reply(rules: Rules, skill: float, turn: Turn, rng: random.Random) -> str:
    seen = "\n".join(str(message["content"]) for message in turn.messages if message["role"] == "user")
    choices = turn.choices or ()
    if not choices and turn.speaker in (PLANNER, STRATEGIST, REFLECTOR):
        return rng.choice(list(ADVICE))
    if seen.endswith(THINKING):
        return THOUGHT
    if seen.endswith(PREDICTING):
        return rng.choice([ACCEPTED, REFUSED])
    if GO_ON in choices or HELPS in choices:
        return choices[rng.random() < 0.2]
    if CORRECT in choices:
        right = rules.solved(seen, seen.rpartition("Action: ")[2].partition("\n")[0])
        return (CORRECT if right else WRONG) if rng.random() < skill else rng.choice(choices)
    latest = max(ADVICE, key=seen.rfind)
    if rng.random() < (ADVICE[latest] if latest in seen else skill) and (good := rules.good(seen, choices)):
        return rng.choice(good) if not choices else good[0]
    return rules.slip(seen, choices, rng)
