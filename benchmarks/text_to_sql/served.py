"""Plays the tutorial's test questions against a run's GGUF export, through the `openai` client on loopback.

    python -m benchmarks.text_to_sql.served RUN --llama-server PROGRAM --ollama PROGRAM

From conda-forge, give each program its own environment: beside llama.cpp's libraries, Ollama crashes as it
loads a model.
"""

import argparse
import json
import os
import runpy
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openai
import tenacity

import etude
from benchmarks.text_to_sql.make_data import SYSTEM

MAX_TURNS = 4
run_sql = runpy.run_path(str(Path(__file__).parents[2] / "examples/sql/tools.py"))["run_sql"]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(
    words: list[object], port: int, variables: dict[str, str] | None = None
) -> Iterator[openai.OpenAI]:
    process = subprocess.Popen(
        list(map(str, words)), env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        tenacity.Retrying(stop=tenacity.stop_after_delay(60), wait=tenacity.wait_fixed(1))(client.models.list)
        yield client
    finally:
        process.terminate()
        process.wait()


def play(client: openai.OpenAI, tools: list[Any], question: str) -> tuple[str, int]:
    """The answer, and how many tools were called. It is greedy and has no constraint."""
    messages, calls = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}], 0
    for _ in range(MAX_TURNS):
        asked = {"messages": messages, "tools": tools, "temperature": 0, "max_tokens": 64}
        message = client.chat.completions.create(model="agent", **asked).choices[0].message
        if not message.tool_calls:
            return (message.content or "").strip(), calls
        messages.append(message.to_dict())
        for call in message.tool_calls:
            try:
                result = run_sql(**json.loads(call.function.arguments))
            except Exception as error:
                result = f"Error: {type(error).__name__}: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            calls += 1
    return "", calls


def report(name: str, client: openai.OpenAI, export: Path, tasks: Sequence[etude.Task]) -> None:
    schemas = json.loads((export / "etude.json").read_text())["tools"]
    tools = [{"type": "function", "function": schema} for schema in schemas]
    played = [play(client, tools, task.data["question"]) for task in tasks]
    right = sum(answer == task.data["answer"] for (answer, _), task in zip(played, tasks, strict=True))
    calling = sum(calls > 0 for _, calls in played)
    print(f"{name}: {right} of {len(tasks)}, with a call in {calling}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--ollama", default="ollama")
    parser.add_argument("--questions", type=int, default=42)
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as home:
        played = Path(home, "episodes.parquet")
        own = etude.evaluate(given.run, out=played, eval={"temperature": 0, "episodes": given.questions})
        tasks = [episode.task for episode in etude.read_episodes(played)]
        print(f"etude eval: {round(own.success * len(tasks))} of {len(tasks)}", flush=True)
        export = etude.export(given.run, Path(home, "gguf"), format="gguf")

        port = free_port()
        options = ["--jinja", "--host", "127.0.0.1", "--port", port, "--threads", 1]
        with serving([given.llama_server, "--model", export / "model.gguf", *options], port) as client:
            report("llama-server", client, export, tasks)

        port = free_port()
        variables = {**os.environ, "HOME": home, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
        with serving([given.ollama, "serve"], port, variables) as client:
            create = [given.ollama, "create", "agent", "-f", "Modelfile"]
            subprocess.run(create, cwd=export, env=variables, check=True, capture_output=True)
            report("Ollama", client, export, tasks)


if __name__ == "__main__":
    main()
