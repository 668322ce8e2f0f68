"""The manual's pages, the code on them, and the files that they take a reader to have."""

import functools
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import households
import samples
import tiny
import transformers
from helpers import ROOT

import etude

# To run an earlier release's manual, name a folder that holds its README.md and docs/.
HOME = Path(os.environ.get("ETUDE_MANUAL", ROOT))
PAGES = {file.stem: file.read_text("utf-8") for file in [HOME / "README.md", *sorted(HOME.glob("docs/*.md"))]}
REFERENCE = {file.stem: file.read_text("utf-8") for file in sorted(HOME.glob("docs/reference/*.md"))}
_BLOCK = re.compile(r"^([ \t]*)(```+|~~~+)(.*)\n((?s:.*?))^\1\2[ \t]*$", re.MULTILINE)


def blocks(text):
    """The language and the code of each fenced block."""
    return [(m[3].strip(), re.sub(f"(?m)^{m[1]}", "", m[4])) for m in _BLOCK.finditer(text)]


def commands(code):
    return [words for line in code.replace("\\\n", " ").splitlines() if (words := shlex.split(line, True))]


def block_commands(text):
    return [words for language, code in blocks(text) if language == "sh" for words in commands(code)]


def without_variables(words):
    """The variables that a command begins by setting, and the rest of it."""
    start = next(n for n, word in enumerate(words) if "=" not in word)
    return dict(word.split("=", 1) for word in words[:start]), words[start:]


def inline_commands(text):
    spans = (span.replace("\\|", "|") for span in re.findall(r"`([^`]+)`", _BLOCK.sub("", text)))
    return [shlex.split(span) for span in spans if re.match(r"(etude|make|pip|python)\s", span)]


def all_commands(text):
    return [without_variables(words)[1] for words in inline_commands(text) + block_commands(text)]


def file_name(code):
    """A Python block that begins with `# name.py` is that file."""
    return (named := re.match(r"# (\w+\.py)\n", code)) and named[1]


def files_of(text):
    return {file_name(code): code for _, code in blocks(text) if file_name(code)}


def furnish(page):
    """Fills the working folder and gives the page's text. A Hub name is a folder there, with a tiny model."""
    text = PAGES[page]
    Path("examples").symlink_to(ROOT / "examples")
    Path("HuggingFaceTB").mkdir()
    for size in ("135M", "360M"):
        Path(f"HuggingFaceTB/SmolLM2-{size}-Instruct").symlink_to(_model())
    Path("HuggingFaceTB/SmolVLM-256M-Instruct").symlink_to(tiny.seeing_model())
    for each in [*PAGES.values(), text]:
        for name, code in files_of(each).items():
            Path(name).write_text(code)
    if "alfworld" in text:
        households.release()
    for name, make in _ASSUMED.items():
        if name in text:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            make(name)
    if "a copy of `examples/sql`" in text:
        shutil.copytree(ROOT / "examples/sql", ".", dirs_exist_ok=True)
    return text


def _model():
    return tiny.model(num_hidden_layers=2, max_position_embeddings=32768)


def _encoder(name):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=tiny.VOCABULARY, **sizes)).save_pretrained(name)
    tiny.tokenizer().save_pretrained(name)


@functools.cache
def _run():
    out = Path(tempfile.mkdtemp(dir=tiny.HOME), "run")
    return etude.train(model=_model(), out=out).folder


def _text(text):
    return lambda name: Path(name).write_text(text)


def _records(records):
    listed = list(records)
    return lambda name: Path(name).write_text(
        "\n".join(map(json.dumps, listed)) if name.endswith("l") else json.dumps(listed)
    )


def _program(name):
    Path(name).write_text(_PROGRAM)
    Path(name).chmod(0o755)


_PROGRAM = f"""#!{sys.executable} -S
import http.client, json, os, urllib.parse

url = urllib.parse.urlsplit(os.environ["OPENAI_BASE_URL"])
body = json.dumps(dict(messages=[dict(role="user", content=json.loads(input())["question"])]))
connection = http.client.HTTPConnection(url.netloc)
headers = dict(Authorization="Bearer " + os.environ["OPENAI_API_KEY"])
connection.request("POST", url.path + "/chat/completions", body, headers)
print(len(json.load(connection.getresponse())["choices"][0]["message"]["content"]) % 2)
"""
_ENV = """import etude


class {}(etude.Env):
    def reset(self, task):
        return etude.Observation("Say something.")

    def step(self, action):
        return etude.Step(etude.Observation("Thanks."), reward=len(action) % 2, done=True)
"""
_TEAM = """async def team(env, policy):
    while not env.done:
        seen = [{"role": "user", "content": env.observation.text}]
        plan = await policy(seen, speaker="planner")
        told = [*seen, {"role": "user", "content": plan.text}]
        await env.step((await policy(told, choices=env.observation.choices, speaker="worker")).text)
"""
_TASKS = [
    {
        "question": f"Double {n}.",
        "answer": str(2 * n),
        "tests": [f"assert x == {2 * n}"],
        "solution": f"x = 2 * {n}",
    }
    for n in range(10)
]
_CHATS = [
    {"messages": [{"role": "user", "content": t["question"]}, {"role": "assistant", "content": t["answer"]}]}
    for t in _TASKS
]
_CALL = {"type": "function", "function": {"name": "population", "arguments": {"city": "Lima"}}}
_LOG = [
    {"role": "user", "content": "How large is Lima?"},
    {"role": "assistant", "tool_calls": [_CALL]},
    {"role": "tool", "content": "10000000"},
    {"role": "assistant", "content": "10000000"},
]
_PAIRS = [{"prompt": task["question"], "chosen": task["answer"], "rejected": "No."} for task in _TASKS]
# What a page may take its reader to have, in this manual or a released one.
_ASSUMED = {
    "tasks.csv": _text("question,answer\n" + "".join(f"{t['question']},{t['answer']}\n" for t in _TASKS)),
    "tasks.jsonl": _records(_TASKS),
    "chats.jsonl": _records(_CHATS),
    "logs.jsonl": _records([{"messages": _LOG}]),
    **dict.fromkeys(["pairs.json", "pairs.jsonl"], _records(_PAIRS)),
    **dict.fromkeys(["train.json", "FIRST_50.json"], _records(samples.questions(20)[:10])),
    **dict.fromkeys(["dev.json", "NEXT_50.json"], _records(samples.questions(20)[10:])),
    **dict.fromkeys(["shop", "tau-bench/tau_bench/envs/retail"], samples.shop),
    "my_env.py": _text(_ENV.format("Task")),
    "chat.py": _text(_ENV.format("Chat")),
    "my_team.py": _text(_TEAM),
    "./my-program": _program,
    "FacebookAI/roberta-base": _encoder,
    **dict.fromkeys(
        ["runs/a", "runs/b", "runs/earlier", "runs/my-run"], lambda to: shutil.copytree(_run(), to)
    ),
    **dict.fromkeys(["my-export", "DIR"], lambda to: etude.export(_run(), to)),
}
