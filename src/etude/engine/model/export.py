"""Writes a trained actor so that Transformers and PEFT load it without Etude."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import GenerationConfig

from etude.core.update import Role
from etude.engine.model.checkpoint_io import load_state
from etude.engine.model.loading import load_model, no_progress_bars
from etude.engine.model.roles import Adapters, build_roles
from etude.engine.settings import ModelSettings
from etude.engine.text.chat import Chat
from etude.engine.text.supplied import with_defaults

_ADAPTER = """An adapter that was trained with Etude. `etude.json` says how it was prompted and constrained.

```python
from peft import AutoPeftModelForCausalLM
from transformers import GenerationConfig

model = AutoPeftModelForCausalLM.from_pretrained("DIR")
model.generation_config = GenerationConfig.from_pretrained("DIR")
```

Without the last line PEFT samples as the base model does, and may not stop at the end of a turn.
"""
_SEEING_ADAPTER = """An adapter that was trained with Etude. `etude.json` says how it was prompted.

```python
from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText, GenerationConfig

base = PeftConfig.from_pretrained("DIR").base_model_name_or_path
model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), "DIR")
model.generation_config = GenerationConfig.from_pretrained("DIR")
```
"""
_WHOLE = """A model that was trained with Etude. `etude.json` says how it was prompted and constrained.

```python
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("DIR", dtype="float32")
```

16 bits would round away much of a small update, so give vLLM or SGLang `--dtype float32`.
"""
_PROMPTS = """
Prompt it with the chat template in this folder, which writes tools, calls and results as they were trained.

```python
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("DIR")
inputs = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_tensors="pt")
```
"""
_SERVERS = """
`llama-server --jinja` reads its calls, and so does vLLM with
`--enable-auto-tool-choice --tool-call-parser hermes`.
"""


def write_model(
    folder: Path,
    model: ModelSettings,
    speakers: Sequence[Role],
    checkpoint: Path,
    merge: bool,
    temperature: float,
) -> Chat:
    # In bf16, adding a small update to a weight would round much of it away.
    base, chat = load_model(model, torch.float32, torch.device("cpu"))
    if model.quantization and merge:
        base = base.dequantize(torch.float32)  # The adapter was trained on the rounded weights.
    roles = build_roles(base, model, speakers, seed=0)
    load_state(checkpoint, roles.trained)
    if isinstance(roles, Adapters) and not merge:
        roles.save_adapters(folder)
        advice = _SEEING_ADAPTER if chat.images else _ADAPTER
    else:
        with no_progress_bars():
            roles.merged().save_pretrained(folder)
        advice = _WHOLE.replace("CausalLM", "ImageTextToText") if chat.images else _WHOLE
    advice += _PROMPTS + (_SERVERS if chat.syntax.is_hermes else "")
    card = folder / "README.md"
    # PEFT has written a form to fill in, whose metadata the Hub reads.
    metadata = re.match(r"---\n.*?\n---\n", card.read_text("utf-8") if card.exists() else "", re.DOTALL)
    card.write_text((metadata[0] if metadata else "") + advice, encoding="utf-8")
    chat.tokenizer.chat_template = with_defaults(chat.tokenizer.chat_template, model.template_args)
    chat.tokenizer.save_pretrained(folder)
    if chat.images:
        chat.images.save(folder)
    # The policy that was trained, in place of the base model's sampling settings.
    GenerationConfig(
        do_sample=True,
        temperature=temperature,
        top_k=0,
        top_p=1.0,
        bos_token_id=chat.tokenizer.bos_token_id,
        eos_token_id=sorted(chat.stop_ids),
        pad_token_id=chat.end_id if chat.tokenizer.pad_token_id is None else chat.tokenizer.pad_token_id,
    ).save_pretrained(folder)
    return chat
