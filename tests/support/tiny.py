"""Tiny random models with a byte-level tokenizer, and engines around them."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from etude.core.policy import ACTOR, Request, answer_all
from etude.core.update import Role
from etude.engine.engine import Engine
from etude.engine.sampling.scheduler import LocalSampler
from etude.engine.settings import HardwareSettings, ModelSettings

CONTROL = ["<|eos|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
EOS, END, SYSTEM, USER, ASSISTANT = range(5)
TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + '<|end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>"
    "{% if enable_thinking is false %}{{ '<think></think>' }}{% endif %}{% endif %}"
)
VOCABULARY = 262

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": EOS,
    "pad_token_id": END,
}
_WINDOWED = {
    "head_dim": 8,
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
_FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "mistral": {"sliding_window": 4},
    "gemma2": {**_WINDOWED, "attn_logit_softcapping": 0.2, "final_logit_softcapping": 2.0},
    "gemma3_text": _WINDOWED,
    "gpt2": {"n_inner": 64},
    "mamba": {"state_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
}
HOME = Path(tempfile.mkdtemp(prefix="etude-tiny-"))
atexit.register(shutil.rmtree, HOME, ignore_errors=True)


def tokenizer(template=TEMPLATE, **options):
    """Single bytes and the one merge `ab`. Padding is the end-of-turn token, which is not end of text."""
    words = [*CONTROL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    backend = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(CONTROL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|eos|>", pad_token="<|end|>", chat_template=template, **options
    )


@functools.cache
def model(family="llama", template=TEMPLATE, **config):
    """The folder of a saved model."""
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(family, **{**SIZES, **_FAMILIES.get(family, {}), **config})
    built = transformers.AutoModelForCausalLM.from_config(settings)
    built.generation_config.update(do_sample=True, top_k=1, repetition_penalty=1.3)
    folder = tempfile.mkdtemp(dir=HOME)
    built.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return folder


SEEING_TEMPLATE = TEMPLATE.replace(
    "{{ '<|' + m.role + '|>' + m.content + '<|end|>\\n' }}",
    "{{ '<|' + m.role + '|>' }}{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}{{ '<|end|>\\n' }}",
)


@functools.cache
def seeing_model():
    """An Idefics3, as SmolVLM is, that makes four vectors of an image."""
    torch.manual_seed(0)
    words = tokenizer(SEEING_TEMPLATE)
    words.add_special_tokens(
        {"extra_special_tokens": ["<image>", "<fake_token_around_image>", "<global-img>"]}
    )
    text = {**SIZES, "model_type": "llama", "vocab_size": len(words), "max_position_embeddings": 16384}
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=text,
        vision_config={**sizes, "image_size": 32, "patch_size": 8},
        image_token_id=words.convert_tokens_to_ids("<image>"),
        pad_token_id=END,
    )
    folder = tempfile.mkdtemp(dir=HOME)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text('{"image_processor_type": "Idefics3ImageProcessor"}')
    return folder


def engine(name=None, *, roles=(Role(ACTOR),), moved=True, hardware=None, **settings):  # noqa: B008
    """With `moved`, the actor is nudged away from its start, so that every adapter weight has a gradient."""
    built = Engine(
        ModelSettings(
            name=name or model(), **{"lora_layers": 2, "lora_rank": 4, "lora_alpha": 8, **settings}
        ),
        HardwareSettings(**{"device": "cpu", "precision": "fp32", "cache_gb": 0.02, **(hardware or {})}),
        roles,
    )
    if moved:
        generator = torch.Generator().manual_seed(1)
        for weight in built.roles.trained[ACTOR].values():
            weight.data += 0.05 * torch.randn(weight.shape, generator=generator).to(weight.device)
    return built


def require(device):
    if not getattr(torch, device).is_available():
        pytest.skip(f"no {device} device")


def ask(text, seed=0, **options):
    return Request(({"role": "user", "content": text},), seed, **options)


def sample(engine, requests):
    return answer_all(LocalSampler(engine), requests)


def dictate(engine, monkeypatch, ids):
    """Make the model all but certain to write `ids`, one in each round of decoding."""
    script = iter(ids)

    def logits(model, states, columns):
        return 50.0 * torch.eye(VOCABULARY)[[next(script)] * len(states)]

    monkeypatch.setattr(engine.runner, "logits", logits)


def weights(engine, role=ACTOR):
    return torch.cat([weight.detach().flatten() for weight in engine.roles.trained[role].values()])


def take_gradient(engine, role=ACTOR):
    trained = list(engine.roles.trained[role].values())
    gradient = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in trained])
    for weight in trained:
        weight.grad = None
    return gradient
