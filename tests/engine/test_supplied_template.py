"""The template that Etude supplies for tools: with it, plain Transformers prompts as training did."""

import json
import re
from pathlib import Path
from typing import Literal

import pytest
import tiny
from helpers import small_run
from transformers import AutoTokenizer
from transformers.utils import get_json_schema

import etude
from etude.config.raw import of_export
from etude.core.calls import ToolCall
from etude.core.constraint import clean_tools
from etude.core.policy import Reply
from etude.engine.model.loading import load_chat
from etude.engine.settings import ModelSettings
from etude.engine.text.chat import Chat
from etude.engine.text.schemas import inlined
from etude.envs.tools.functions import Function
from tests.engine.test_templates import QUESTION, TEMPLATES, TOOLS, chat_of


def find(word: str, pages: list[int], how: Literal["all", "any"] | None = None, most: int | float = 3) -> str:
    """Finds a word
    in some pages.

    Args:
        word: What to look for.
        pages: Where.
        how: Which.
        most: How many.
    """
    return word


ARGUMENTS = {"word": 'a,b: "c" \\', "pages": [1, 2]}
CALL = {"id": "call_1", "type": "function", "function": {"name": "find", "arguments": ARGUMENTS}}
LOG = [
    {"role": "system", "content": "Be brief."},
    *QUESTION,
    {"role": "assistant", "content": None, "tool_calls": [CALL, CALL]},
    *[{"role": "tool", "tool_call_id": "call_1", "content": "Page 2."}] * 2,
]


@pytest.mark.parametrize("name", ["smollm2", "gemma3", "llama3", "phi4_mini"])
def test_every_spelling_of_a_log_and_its_tools_gives_the_ids_of_training(name):
    chat = chat_of(name)
    trained = list(chat.prompt(LOG, clean_tools([Function(find).schema])))
    for tools in ([find], [get_json_schema(find)], [{"type": "function", "function": Function(find).schema}]):
        for arguments in (
            ARGUMENTS,
            json.dumps(ARGUMENTS),
            json.dumps(ARGUMENTS, separators=(",", ":"), indent=1),
        ):
            calls = [{**CALL, "function": {"name": "find", "arguments": arguments}}] * 2
            log = [*LOG[:2], {"role": "assistant", "tool_calls": calls}, *LOG[3:]]
            assert (
                chat.tokenizer.apply_chat_template(log, tools=tools, add_generation_prompt=True)["input_ids"]
                == trained
            )


def test_the_supplied_form():
    chat = chat_of("smollm2")
    assert chat.decode(chat.prompt(QUESTION, TOOLS)).endswith(
        "user\nTools:\n"
        '- ship(to: {floors?: array<boolean> maxItems=2, postcode: string pattern="^[A-Z]{2}[0-9]$", '
        'via?: object}, note?: string maxLength=30, unit?: "grams" | "ounces", '
        'speed?: "overnight" | "economy", fragile?: boolean, '
        "count?: integer minimum=0 maximum=99) Sends.\n"
        "  to: Where.\n  note: Words.\n  unit: Of?\n  speed: How.\n  fragile: Whether.\n"
        "  count: Many.\n- wait()\n"
        'To call a tool, reply with <tool_call>{"name": NAME, "arguments": {...}}</tool_call>\n\n'
        "Send it.<|im_end|>\n<|im_start|>assistant\n"
    )
    calls = (ToolCall("find", ARGUMENTS), ToolCall("wait"))
    text = chat.decode(chat.exchange(QUESTION, TOOLS, Reply("So.", tool_calls=calls))[1])
    assert [ToolCall(**json.loads(each)) for each in re.findall("<tool_call>(.*?)</tool_call>", text)] == [
        *calls
    ]


def test_without_tools_a_supplied_template_writes_what_the_models_own_does():
    own = (TEMPLATES / "smollm2.jinja").read_text("utf-8")
    render, messages = chat_of("smollm2").tokenizer.apply_chat_template, [*QUESTION, *QUESTION]
    assert render(messages, tokenize=False) == render(messages, tokenize=False, chat_template=own)


def test_the_plain_format_is_the_one_of_stored_runs():
    chat = Chat(tiny.tokenizer(), {}, chat_format="plain")
    call = ToolCall("find", ARGUMENTS).action
    assert chat.decode(chat.prompt(LOG, clean_tools([Function(find).schema]))) == (
        "<|system|>Be brief.\n\nTools:\n"
        '- find(word: string, pages: {"items": {"type": "integer"}, "type": "array"}, '
        'how?: {"anyOf": [{"enum": ["all", "any"], "type": "string"}, {"type": "null"}]}, '
        'most?: {"anyOf": [{"type": "integer"}, {"type": "number"}]}) Finds a word in some pages.\n'
        "  word: What to look for.\n  pages: Where.\n  how: Which.\n  most: How many.\n"
        'To call a tool, reply with {"name": NAME, "arguments": {...}}.<|end|>\n'
        f"<|user|>Send it.<|end|>\n<|assistant|>{call}\n{call}<|end|>\n"
        "<|user|>Result: Page 2.\nResult: Page 2.<|end|>\n<|assistant|>"
    )
    assert (
        chat.decode(chat.exchange(QUESTION, TOOLS, Reply("", tool_calls=(ToolCall("find", ARGUMENTS),)))[1])
        == call + "<|end|>"
    )
    Path("etude.json").write_text('{"choices": "trie"}')
    assert of_export(Path())["model"]["chat_format"] == "plain"


def test_definitions_that_multiply_are_inlined_only_so_far():
    twice = {f"D{n}": {"properties": {key: {"$ref": f"#/$defs/D{n + 1}"} for key in "ab"}} for n in range(40)}
    schema = {"properties": {"x": {"$ref": "#/$defs/D0"}}, "$defs": twice}
    assert len(json.dumps(inlined(schema))) < 10_000
    assert (
        len(chat_of("smollm2").prompt(QUESTION, clean_tools([{"name": "f", "parameters": schema}]))) < 10_000
    )


def test_an_export_prompts_with_the_ids_of_training_inside_etude_and_outside(capsys):
    Path("tools.py").write_text("def wait(unit: str | None = None) -> str:\n    return 'Waited.'\n")
    tasks = [{"question": f"When {n}?", "answer": "now"} for n in range(12)]
    env = {
        "env.name": "tools",
        "env.tools": "tools.py",
        "env.tasks": tasks,
        "env.max_turns": 3,
        "env.isolate": False,
    }
    agent = {"agent.name": "tool_calling", "agent.tool_choice": "required", "agent.max_tokens": 24}
    etude.train(**small_run("run", steps=1, **env, **agent, **{"model.template_args.enable_thinking": False}))
    turn = max((t for e in etude.read_episodes("run", 1) for t in e.turns), key=lambda t: len(t.messages))
    assert turn.messages[-1]["role"] == "tool"
    for folder, merge in [("adapter", False), ("merged", True)]:
        etude.export("run", folder, merge=merge)
        tools = json.loads(Path(folder, "etude.json").read_text())["tools"]
        tokenizer = AutoTokenizer.from_pretrained(folder)
        outside = tokenizer.apply_chat_template(list(turn.messages), tools=tools, add_generation_prompt=True)
        assert tuple(outside["input_ids"]) == turn.reply.tokens.prompt_ids
    again = load_chat(ModelSettings(name="merged"))
    assert again.prompt(turn.messages, tools) == turn.reply.tokens.prompt_ids and again.syntax.is_hermes
    assert "export's own chat template" in capsys.readouterr().err
