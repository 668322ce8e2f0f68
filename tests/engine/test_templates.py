"""Under every chat template that TRL bundles: a turn is trained as the template writes it, and read back."""

import functools
import random

import jsonschema
import numpy as np
import pytest
from families import TEMPLATES, tokenizer_for
from sweeps import sweep

from etude.core.calls import ToolCall
from etude.core.constraint import clean_tools, constraint_of
from etude.core.episode import Turn
from etude.core.policy import Reply, Request
from etude.engine.sampling.sequence import SequenceState
from etude.engine.text.chat import Chat
from etude.engine.text.template import SAMPLE_TOOLS, Template, said
from etude.engine.text.tokenize_turn import tokens_of
from etude.utils.errors import RunError

# One of each way to lay out a turn or a call. The others are variants of these, in the slow part.
_FAMILIES = """
cohere2 deepseek_r1_distill deepseekv3 deepseekv3_v5 deepseekv4_1_flash gemma4_v10 gemma4_v7 glm4_7 glm4moe
gptoss idefics3 inkling laguna lfm2_2_5 lfm2_2_5_v3 llama3_1 mistral mistral_large_4 muse_spark
nemotron_3_nano olmo3_instruct olmo3_think phi4_mini qwen2_5 qwen3 qwen3_5_nothink qwen3_6 qwen3_coder_v2
smollm2
"""
NAMES = sweep(sorted(file.stem for file in TEMPLATES.glob("*.jinja")), _FAMILIES.split())
SCHEMA = {
    "type": "object",
    "properties": {
        "to": {"$ref": "#/$defs/Address", "description": "Where."},
        "note": {"type": "string", "maxLength": 30, "description": "Words."},
        "unit": {
            "anyOf": [{"enum": ["grams", "ounces"], "type": "string"}, {"type": "null"}],
            "description": "Of?",
        },
        "speed": {"$ref": "#/$defs/Speed", "description": "How."},
        "fragile": {"type": "boolean", "description": "Whether."},
        "count": {"type": "integer", "minimum": 0, "maximum": 99, "description": "Many."},
    },
    "required": ["to"],
    "$defs": {
        "Speed": {"enum": ["overnight", "economy"], "type": "string"},
        "Address": {
            "type": "object",
            "properties": {
                "floors": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
                "postcode": {"type": "string", "pattern": "^[A-Z]{2}[0-9]$"},
                "via": {"anyOf": [{"$ref": "#/$defs/Address"}, {"type": "null"}]},
            },
            "required": ["postcode"],
            "additionalProperties": False,
        },
    },
}
TOOLS = clean_tools([{"name": "ship", "description": "Sends.", "parameters": SCHEMA}, {"name": "wait"}])
QUESTION = ({"role": "user", "content": "Send it."},)
CALLED = (
    *QUESTION,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {
                "id": "call_0aB1cD2eF3gH4iJ5",
                "type": "function",
                "function": {"name": "wait", "arguments": "{}"},
            }
        ],
    },
    {"role": "tool", "tool_call_id": "call_0aB1cD2eF3gH4iJ5", "name": "wait", "content": "Waited."},
)
TALKED = (*QUESTION, {"role": "assistant", "content": "Where?"}, {"role": "user", "content": "Home."})


@functools.cache
def chat_of(name, **arguments):
    tokenizer = tokenizer_for(name)
    if len(name) % 2:
        tokenizer.add_tokens(["<think>", "</think>"])
    return Chat(tokenizer, arguments)


def words(rng):
    pieces = rng.choices(
        ["a", "ab", "7", " ", "\n", "é", "{x}", '"', "\\", "[1, 2]", "<b>", "%"], k=rng.randrange(5)
    )
    return f"W{''.join(pieces)}."


def call(rng):
    if rng.random() < 0.2:
        return ToolCall("wait")
    address = {"floors": rng.choice([[], [True, False]]), "postcode": "AB1"}
    optional = {
        "note": words(rng),
        "unit": rng.choice(["grams", None]),
        "speed": "economy",
        "fragile": True,
        "count": 7,
    }
    given = {key: value for key, value in optional.items() if rng.random() < 0.5}
    return ToolCall("ship", {"to": rng.choice([address, {**address, "via": address}]), **given})


def turns(chat, seed, count):
    """Each has only what the template has a place for."""
    rng, syntax = random.Random(seed), chat.renderer.calls
    for _ in range(count):
        calls = tuple(call(rng) for _ in range(rng.choice([0, 1, 1 + (syntax.between is not None)])))
        sample = Reply("Both.", tool_calls=(ToolCall("wait"),))
        has_room = not calls or (
            syntax.joint is not None and "Both." in chat.decode(chat.exchange(QUESTION, TOOLS, sample)[1])
        )
        text = words(rng) if has_room and (not calls or rng.random() < 0.5) else ""
        yield (
            rng.choice([QUESTION, TALKED, CALLED]),
            Reply(text, tool_calls=calls, thought=rng.choice(["", f"T{words(rng)}"])),
        )


def as_message(reply):
    calls = [{"id": "call00000", "function": vars(each)} for each in reply.tool_calls]
    return {"role": "assistant", "content": reply.text, "tool_calls": calls, **reply.reasoning}


@pytest.mark.parametrize("name", NAMES)
def test_a_turn_is_written_as_the_template_writes_it_and_read_back(name):
    chat, compared = chat_of(name), 0
    for messages, reply in turns(chat, name, 16):
        prompt, ids = chat.exchange(messages, TOOLS, reply)
        assert ids[-1] in chat.stop_ids and not chat.stop_ids & set(ids[:-1])
        assert chat.renderer.read(chat.written(ids[:-1]), chat.begun(prompt), TOOLS) == reply
        turn = chat.begun(prompt) + chat.written(ids)
        assert turn.count("<think>") <= turn.count("</think>") <= 1
        # Where the template keeps both the prompt and the thought, its conversation holds the same text.
        whole = chat.renderer.template.render([*messages, as_message(reply)], TOOLS)
        # DiffusionGemma's opens a new turn after a result, though its own prompt goes on with the old one.
        at_odds = name.startswith("diffusion_gemma") and messages is CALLED
        if whole.startswith(chat.decode(prompt)) and reply.thought in whole and not at_odds:
            compared += 1
            assert whole.startswith(chat.decode(prompt + ids[:-1]))
    assert compared or chat.renderer.turn.begun
    own = Template(chat.tokenizer, (TEMPLATES / f"{name}.jinja").read_text("utf-8"), {}, inlines=False)
    if own.shows("4321", [said(calls=[("ship", {"count": 4321})])], SAMPLE_TOOLS):
        assert "etude_writes_calls = True" not in chat.tokenizer.chat_template


def sampled(chat, request, pick):
    """The reply of a model that takes `pick(allowed ids, ids so far)` at each decision."""
    draft = SequenceState(request, chat, 10**6)
    while not (reply := draft.finished(0)):
        allowed = draft.following or range(len(chat.tokenizer))
        if isinstance(allowed, bytes):
            allowed = np.flatnonzero(
                np.unpackbits(np.frombuffer(allowed, np.uint8), bitorder="little")
            ).tolist()
        draft.add(pick(allowed, draft.ids), 0.0)
    return reply


@pytest.mark.parametrize("name", NAMES)
def test_what_imitation_trains_is_what_play_can_sample(name):
    chat = chat_of(name)
    auto, required = (constraint_of(None, None, None, TOOLS, how) for how in ("auto", "required"))
    cases = [
        (m, r, None, auto)
        for m, r in turns(chat, name, 5)
        if not (r.text and r.tool_calls and chat.renderer.calls.text_follows)
    ]
    cases += [
        (TALKED, Reply("", tool_calls=(call(random.Random(name)),)), None, required),
        (QUESTION, Reply("12"), None, constraint_of(None, "[0-9]+", None, None)),
        (TALKED, Reply('{"a": 1}'), None, constraint_of(None, None, {"type": "object"}, None)),
        (QUESTION, Reply("go"), ("go", "go on", "stay"), None),
    ]
    for messages, reply, choices, constraint in cases:
        tools = constraint.tools if constraint else ()
        prompt, ids = chat.exchange(messages, tools, reply)
        if prompt != chat.prompt(messages, tools):
            continue  # The template's prompt leaves no room for this thought.
        trained = tokens_of(
            Turn(messages=messages, reply=reply, choices=choices, constraint=constraint), chat
        )
        assert trained.allowed, chat.decode(ids)
        text = chat.decode(trained.prompt_ids + trained.reply_ids)
        assert chat.decode(prompt + ids).startswith(text) if choices else chat.decode(prompt + ids) == text
        request = Request(messages, 0, choices, 999, constraint=constraint)
        played = sampled(chat, request, lambda allowed, so_far, ids=trained.reply_ids: ids[len(so_far)])
        assert (played.thought, played.text, played.tool_calls) == (
            reply.thought,
            reply.text,
            reply.tool_calls,
        )
        assert (played.tokens.prompt_ids, played.tokens.reply_ids) == (trained.prompt_ids, trained.reply_ids)


@pytest.mark.parametrize("name", NAMES)
def test_types_reach_the_prompt_and_bind_a_random_models_calls(name):
    chat, rng = chat_of(name), random.Random(name)
    prompt = chat.decode(chat.prompt(QUESTION, TOOLS))
    assert all(word in prompt for word in ("postcode", "overnight", "ounces"))
    request = Request(QUESTION, 0, None, 200, constraint=constraint_of(None, None, None, TOOLS[:1]))
    for _ in range(3):
        reply = sampled(chat, request, lambda allowed, _: rng.choice(allowed))
        assert not reply.text and not reply.thought and len(reply.tool_calls) == 1, reply.text
        jsonschema.validate(reply.tool_calls[0].arguments, SCHEMA)


@pytest.mark.parametrize("name", ["gemma4", "lfm2_2_5_v3", "qwen3_coder_v2"])
def test_any_value_of_an_open_schema_is_read_back_and_a_malformed_one_is_refused(name):
    chat, rng = chat_of(name), random.Random(0)
    pair = {"type": "array", "prefixItems": [{"type": "integer"}, {"const": "x"}]}
    table = {"type": "object", "additionalProperties": {"type": "array", "minItems": 1}}
    properties = {"pair": pair, "table": table, "any": {}, "either": {"type": ["boolean", "integer"]}}
    schema = {"type": "object", "properties": properties, "required": ["pair", "table", "either"]}

    def request(parameters):
        tools = [{"name": "f", "parameters": parameters}]
        return Request(QUESTION, 0, None, 120, constraint=constraint_of(None, None, None, tools))

    def pick(allowed, _):
        """An exponent could make a number that is not finite, which is no valid call."""
        return rng.choice([token for token in allowed if chat.piece(token) not in ("e", "E")] or allowed)

    for _ in range(4):
        reply = sampled(chat, request(schema), pick)
        assert reply.tool_calls, reply.text
        jsonschema.validate(reply.tool_calls[0].arguments, schema)
    with pytest.raises(RunError):
        SequenceState(request({"properties": {"a": {"type": "object", "properties": 7}}}), chat, 10**6)
