"""A script in the place of the capable model that some methods consult as helper, teacher or judge."""

import json
import random
import re
from typing import Any

from benchmarks.league import facts
from benchmarks.league.novice import GOOD_ADVICE, REGRET, THINKING, THOUGHT
from benchmarks.league.rules import Rules
from etude.core.policy import Request

NAME = "tutor"
_NO_TASK = "wander about"
_COMMENT = "The first speaker should say what it is."
# By a phrase of the method's request.
_WRITTEN = {
    THINKING: THOUGHT,
    "As the agent, say in one line why": REGRET,
    "As the agent": THOUGHT,
    "You took the wrong action": REGRET,
    "In one sentence, say what one of the speakers": _COMMENT,
    "plan": GOOD_ADVICE,
    "Write a short lesson": GOOD_ADVICE,
}


class Tutor:
    """It reads only the request, and judges it by the task's rules. `questions` counts the requests."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self.questions = rules, 0

    def __call__(self, request: Request) -> str:
        self.questions += 1
        text = str(request.messages[-1]["content"])
        if not text.startswith(("[", "{")):
            seen = "\n".join(str(m["content"]) for m in request.messages if m["role"] == "user")
            return THOUGHT if text.endswith(THINKING) else self._rules.good(seen, request.choices or ())[0]
        first_line, _, instruction = text.partition("\n")
        material = json.loads(first_line)
        if request.choices:
            return self._choose(material, request)
        if request.constraint:
            return json.dumps(self._fill_in(material, json.loads(request.constraint.source)["properties"]))
        if "Write the task that these steps" in instruction:
            faced = re.match(r"You see a (\w+ \w+) 1 forward[.,]", material["steps"][-1].rpartition("\n")[2])
            return f"go to the {faced[1]}" if faced else _NO_TASK
        if "Write one new task" in instruction:
            return facts.ask(random.Random(request.seed))
        return next(written for phrase, written in _WRITTEN.items() if phrase in instruction)

    def _choose(self, material: Any, request: Request) -> str:
        if isinstance(material, list):
            return "5" if self._solved(material) else "0"
        if "task" in material and "steps" in material and "yes" in (request.choices or ()):
            return "no" if material["task"] == _NO_TASK else "yes"
        if "first" in material:
            first, second = self._solved(material["first"]), self._solved(material["second"])
            return "tie" if first == second else "first" if first else "second"
        good = self._rules.good("\n".join(said["user"] for said in material["seen"] if "user" in said), ())
        if "action" in material:
            return "good" if material["action"] in good else "bad"
        offers = material["candidates"]
        offers = offers if isinstance(offers, dict) else dict(zip(offers, offers, strict=True))
        best = [key for action in good for key, offer in offers.items() if offer == action]
        return best[0] if best else random.Random(request.seed).choice(list(offers))

    def _fill_in(self, material: Any, fields: dict[str, Any]) -> dict[str, Any]:
        if "scores" in fields:
            return {"reason": "", "scores": [int(self._solved(lines)) for lines in material]}
        if "template" in fields:
            return {"speaker": "first", "template": "says", "text": "it is", "sign": 1}
        if isinstance(material, dict):
            return {"steps": list(range(len(material["strategies"]))) * material["success"]}
        # A step is critical if its action differs from the one before. The latest come first.
        actions = [None, *(step["action"] for step in material)]
        return {"steps": [n for n in reversed(range(len(material))) if actions[n + 1] != actions[n]]}

    def _solved(self, transcript: list[dict[str, str]]) -> bool:
        seen = "\n".join(line["environment"] for line in transcript if "environment" in line)
        return len(transcript) > 1 and self._rules.solved(seen, transcript[-2]["agent"])
