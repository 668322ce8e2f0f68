"""What each method needs beside an environment: files, and a stand-in model that knows the toy tasks."""

import json
import random
import re
from contextlib import contextmanager
from pathlib import Path

import serving
from toys import Cue

from etude.methods import METHODS
from etude.methods.critics import WithCritic
from etude.methods.logged import Logged


def right_action(seen):
    """At Cue, given the texts that the agent has been shown and has said. Elsewhere None."""
    cue = re.search(r"(?:^|\n\n)([xy])(?:\n|$)", seen[0])
    return cue and (cue[1] if len(seen) == 1 else "xy".replace(cue[1], ""))


def solved(transcript):
    texts = [text for line in transcript for text in line.values()]
    return all(texts[n] == right_action(texts[:n]) for n in range(1, len(texts), 2))


def tutor(body):
    """Answers rightly about Cue, and at random by the request's seed about anything else."""
    text, rng = body["messages"][-1]["content"], random.Random(body["seed"])
    fields = body.get("response_format", {}).get("json_schema", {}).get("schema", {}).get("properties", {})
    material = json.loads(text.partition("\n")[0]) if text.startswith(("[", "{")) else None
    if "scores" in fields:
        return json.dumps(
            {
                "scores": [
                    solved(material[0]) * 1 if right_action([material[0][0]["environment"]]) else rng.random()
                ]
            }
        )
    if "steps" in fields:
        return json.dumps({"steps": [rng.randrange(len(material))]})
    if "choice" not in fields:
        return "Be careful."
    options = fields["choice"]["enum"]
    if "tie" in options:
        first, second = (solved(material[side]) for side in ("first", "second"))
        known = right_action([material["first"][0]["environment"]])
        answer = known and ("tie" if first == second else "first" if first else "second")
    elif material is None:
        answer = right_action([message["content"] for message in body["messages"]])
    elif isinstance(material, list):
        answer = right_action([material[0]["environment"]]) and "05"[solved(material)]
    else:
        answer = right_action([text for message in material["seen"] for text in message.values()])
        if answer and "action" in material:
            answer = "good" if material["action"] == answer else "bad"
        elif isinstance(material.get("candidates"), dict):
            answer = next((n for n, offered in material["candidates"].items() if offered == answer), None)
    return json.dumps({"choice": answer if answer in options else rng.choice(options)})


def pairs_file():
    """Each of Cue's four situations, with the right and the wrong reply."""
    records = []
    for cue, other in ("xy", "yx"):
        first = [{"role": "user", "content": cue}]
        second = [*first, {"role": "assistant", "content": cue}, {"role": "user", "content": "?"}]
        for prompt, good, bad in ((first, cue, other), (second, other, cue)):
            records.append({"prompt": prompt, "chosen": good, "rejected": bad})
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    return "pairs.jsonl"


@contextmanager
def settings_for(method, env):
    Path("chat.jsonl").write_text(json.dumps({"instruction": "Hello", "output": "Hi"}))
    with serving.chat_server(tutor) as url:
        helped = {"method.helper": url}
        logged = {"method.logged_tasks": 4} if env is not Cue and issubclass(METHODS[method], Logged) else {}
        quick = {"method.critic_steps": 4} if issubclass(METHODS[method], WithCritic) else {}
        yield (
            {
                "r1_searcher": {} if env is Cue else {"method.search_steps": 1},
                "dpo": {"data": pairs_file()},
                "kto": {"data": pairs_file()},
                "fireact": {"method.teacher": url},
                "agenttuning": {"method.general": "chat.jsonl", "method.agent_share": 0.5},
                "atlas": helped,
                "star": {"method.teacher": "expert"},
                "rest_react": helped,
                "pae": {"method.proposer": url, "judge": url},
                "self_rewarding": {**helped, "method.gradings": 1},
                "agent_r": helped,
                "agent_q": helped,
                "steca": {**helped, "method.rollouts": 2},
                "rlhf": {**helped, "method.reward_steps": 1},
                "reward_model": helped,
                "sweet_rl": {} if env is Cue else {"method.judge_steps": 2},
                "swirl": helped,
                "pag": {"agent.critique_tokens": 0 if env is Cue else 2},
                "webrl": {} if env is Cue else {"method.proposer": url},
                "archer": {"method.token_baseline": True},
                "ipr": {"method.rollouts": 2, "method.min_gap": 0.1},
            }.get(method, {})
            | logged
            | ({} if env is Cue else quick)
        )
