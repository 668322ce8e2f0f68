"""Checks each of the `families`, for the table in docs/models.md. As a script, it writes that table."""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import peft
import tiny
import torch
import transformers
from families import FAMILIES, model_of

from etude.core.constraint import clean_tools, constraint_of
from etude.core.images import clean_images
from etude.core.policy import ACTOR, Request
from etude.core.update import Role
from etude.engine.export.transformers_model import write_model
from etude.engine.model.checkpoint_io import save_state
from etude.engine.settings import ModelSettings
from tests.engine.test_runners import PLAIN, nested_turns, outcome, random_turns

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
HEADER = (
    "| Family | Template | Path | Gradients | Free text | Tools | Images | Export |\n" + "|---" * 8 + "|\n"
)
_SPEED = {"type": "object", "properties": {"speed": {"enum": ["slow", "fast"], "type": "string"}}}
TOOLS = clean_tools(
    [{"name": "ship", "description": "Sends.", "parameters": {**_SPEED, "required": ["speed"]}}]
)
_PIXELS = np.random.default_rng(0).integers(0, 256, (2, 16, 24, 3), np.uint8)
WIDE, TALL = clean_images([_PIXELS[0], _PIXELS[1].transpose(1, 0, 2)])


def looking(*turns, seed=0, **options):
    """A conversation whose user shows these images in each turn."""
    messages = []
    for images in turns:
        messages += [
            {"role": "assistant", "content": "ok"},
            {"role": "user", "content": "?", "images": images},
        ]
    return Request(tuple(messages[1:]), seed, **options)


def same_gradients(fast, plain, turns):
    found, expected = outcome(fast, turns), outcome(plain, turns)
    scale = expected[2].abs().max()
    return scale > 1e-3 and all(
        (a - b).abs().max() < 1e-4 * min(scale, 1) for a, b in zip(found[1:], expected[1:], strict=True)
    )


def same_replies(fast, plain, requests):
    """The fast engine's replies, if the plain one draws the same."""
    found, expected = tiny.sample(fast, requests), tiny.sample(plain, requests)
    agree = all(
        a.tokens.reply_ids == b.tokens.reply_ids
        and np.allclose(a.tokens.logprobs, b.tokens.logprobs, atol=1e-4)
        for a, b in zip(found, expected, strict=True)
    )
    return found if agree else []


def _free_text(fast, plain):
    first = [tiny.ask("Hello" + "!" * (n % 2), n, max_tokens=2 + n) for n in range(4)]
    replies = same_replies(fast, plain, first)
    second = [
        Request((*asked.messages, {"role": "assistant", "content": "Hi"}, *asked.messages), 9, max_tokens=3)
        for asked in first[:2]
    ]
    return bool(replies and same_replies(fast, plain, second))


def _tools(fast, plain):
    requests = [tiny.ask("Send it.", constraint=constraint_of(None, None, None, TOOLS), max_tokens=200)]
    replies = same_replies(fast, plain, requests)
    calls = [call for reply in replies for call in reply.tool_calls]
    return bool(calls) and all(
        call.name == "ship" and call.arguments["speed"] in ("slow", "fast") for call in calls
    )


def _images(fast, plain):
    shown = [([WIDE],), ([TALL],), ([WIDE], [TALL]), ([TALL, WIDE],)]
    replies = same_replies(
        fast, plain, [looking(*each, seed=n, max_tokens=3) for n, each in enumerate(shown)]
    )
    return bool(replies) and same_gradients(fast, plain, [reply.tokens for reply in replies])


def _export(engine, name):
    """The adapter and the merged model, each in the checkpoint's own class, against what Etude samples."""
    (reply,) = tiny.sample(engine, [tiny.ask("Hello", max_tokens=3)])
    tokens, folder = reply.tokens, Path(tempfile.mkdtemp(dir=tiny.HOME))
    settings = ModelSettings(name=name, lora_layers=2, lora_rank=4, lora_alpha=8)
    save_state(folder, engine.weights, {ACTOR: torch.optim.SGD(engine.weights[ACTOR].values())})
    own = getattr(transformers, json.loads(Path(name, "config.json").read_text())["architectures"][0])
    for kind in ("adapter", "merged"):
        write_model(folder / kind, settings, [Role(ACTOR)], folder, kind == "merged", 1.0)
    models = [peft.PeftModel.from_pretrained(own.from_pretrained(name), folder / "adapter")]
    models.append(own.from_pretrained(folder / "merged"))
    ids, first = torch.tensor([[*tokens.prompt_ids, *tokens.reply_ids]]), len(tokens.prompt_ids) - 1
    logprobs = (model(input_ids=ids).logits[0, first:-1].log_softmax(-1) for model in models)
    picked = (each.gather(1, ids[0, first + 1 :, None])[:, 0].detach() for each in logprobs)
    return all(np.allclose(each, tokens.logprobs, atol=1e-4) for each in picked)


def row_of(name):
    family, folder = FAMILIES[name], model_of(name)
    fast, plain = (tiny.engine(folder, hardware=each) for each in ({"pack_tokens": 60}, PLAIN))
    simpler = fast.fallback and fast.runner.name == "tree"
    checks = [
        same_gradients(fast, plain, random_turns(0) + nested_turns()),
        _free_text(fast, plain),
        _tools(fast, plain),
        _images(fast, plain) if family.vision else None,
        _export(fast, folder),
    ]
    cells = [
        name,
        f"`{family.template}`" if family.template else "none",
        fast.runner.name + (", simpler" if simpler else ""),
    ]
    cells += ["" if passed is None else "yes" if passed else "**no**" for passed in checks]
    return f"| {' | '.join(cells)} |\n"


if __name__ == "__main__":
    table = HEADER + "".join(map(row_of, FAMILIES))
    PAGE.write_text(re.sub(r"\| Family \|.*\n(\|.*\n)*", lambda _: table, PAGE.read_text("utf-8")), "utf-8")
