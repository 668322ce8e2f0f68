"""Plays the test questions against the run's GGUF export, in llama.cpp's server and in Ollama, on loopback.

    python -m benchmarks.text_to_sql.served FOLDER

FOLDER is that of `python -m benchmarks.text_to_sql`. Both programs must be on the PATH. From conda-forge,
give each its own environment: beside llama.cpp's libraries, Ollama crashes as it loads a model.
"""

import argparse
import json
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import openai
import tenacity

import etude
from benchmarks.text_to_sql.__main__ import MAX_TURNS, SYSTEM, TOOLS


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


def play(client: openai.OpenAI, tools: list[dict], question: str) -> tuple[str, int]:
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
                result = TOOLS[call.function.name](**json.loads(call.function.arguments))
            except Exception as error:
                result = f"Error: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            calls += 1
    return "", calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    export = (
        folder / "gguf"
        if (folder / "gguf").exists()
        else etude.export(folder / "run", folder / "gguf", format="gguf")
    )
    tasks = [json.loads(line) for line in (folder / "test.jsonl").read_text().splitlines()]
    tools = [
        {"type": "function", "function": each}
        for each in json.loads((export / "etude.json").read_text())["tools"]
    ]

    def report(name: str, client: openai.OpenAI) -> None:
        played = [play(client, tools, task["question"]) for task in tasks]
        right = sum(answer == task["answer"] for (answer, _), task in zip(played, tasks, strict=True))
        print(
            f"{name}: {right} of {len(tasks)}, with a call in {sum(calls > 0 for _, calls in played)}",
            flush=True,
        )

    port = free_port()
    words = [
        "llama-server",
        "--jinja",
        "-m",
        export / "model.gguf",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "-t",
        1,
    ]
    with serving(words, port) as client:
        report("llama-server", client)
    port = free_port()
    with tempfile.TemporaryDirectory() as home:
        variables = {**os.environ, "HOME": home, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
        with serving(["ollama", "serve"], port, variables) as client:
            create = ["ollama", "create", "agent", "-f", "Modelfile"]
            subprocess.run(create, cwd=export, env=variables, check=True, capture_output=True)
            report("Ollama", client)


if __name__ == "__main__":
    main()
