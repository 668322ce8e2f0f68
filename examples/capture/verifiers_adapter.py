"""Plays an environment of Prime Intellect's `verifiers` 0.4 as a captured agent.

`verifiers` needs older packages than Etude does, so run this with a Python of its own. ENV.toml is the
library's own configuration of the environment, and must say where each agent's harness runs:

    taskset = { id = "my-taskset" }
    agent = { harness = { id = "null" }, runtime = { type = "subprocess" } }

    PYTHON verifiers_adapter.py ENV.toml --list 500 > tasks.jsonl
    etude train agent.command="PYTHON verifiers_adapter.py ENV.toml" env.tasks=tasks.jsonl

Every agent that names no model of its own is played by the model in training.
"""

import argparse
import asyncio
import json
import os
import sys
import tomllib
from collections import Counter
from pathlib import Path

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields


def load(file):
    config = vf.resolve_env_config(settings := tomllib.loads(file.read_text("utf-8")))
    for name in agent_config_fields(config):
        if "runtime" not in settings.get(name, {}):
            sys.exit(f"{file} must set {name}.runtime, since the default is a hosted service.")
    return vf.load_environment(config)


def list_tasks(env, most):
    """The question lets Etude keep training and held-out tasks apart. The answer stays in the taskset."""
    for task in env.taskset.take(most):
        prompt = task.data.prompt
        question = prompt if isinstance(prompt, str) else task.key
        print(json.dumps({"id": str(task.data.idx), "question": question}))


async def play(env, number):
    (task,) = env.taskset.include(idx=[number])
    client = vf.EvalClientConfig(base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY")
    async with env.serving():
        episode = await env.run_episode(task, vf.ModelContext(model="etude", client=client))
    if not episode.ok:
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        sys.exit("; ".join(f"{error.type}: {error.message}" for error in errors))
    traces, parts = [trace for trace in episode.traces if trace.agent.trainable], Counter()
    for trace in traces:
        parts.update({name: part.value / len(traces) for name, part in trace.rewards.items() if part})
    return {"reward": parts}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("--list", type=int, metavar="N", help="Print the first N tasks, and play none.")
    given = parser.parse_args()
    if given.list:
        list_tasks(load(given.config), given.list)
    else:
        print(json.dumps(asyncio.run(play(load(given.config), int(json.loads(input())["id"])))))
