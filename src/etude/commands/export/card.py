"""An export's model card: what it is, its held-out figures, how to load it, and its recipe."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from etude.commands.export.portable import portable
from etude.report.evaluation import Evaluation
from etude.report.progress import describe_evaluation, describe_records
from etude.store.run_folder import RunFolder

_ADAPTER = """from peft import PeftConfig, PeftModel
from transformers import {kind}, GenerationConfig

base = PeftConfig.from_pretrained("DIR").base_model_name_or_path
model = PeftModel.from_pretrained({kind}.from_pretrained(base), "DIR")
model.generation_config = GenerationConfig.from_pretrained("DIR")  # PEFT would keep the base model's"""
_WHOLE = """from transformers import {kind}

model = {kind}.from_pretrained("DIR", dtype="auto")"""
_PROMPT = """from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("DIR")
inputs = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_tensors="pt")
"""
_GGUF = """llama-server --jinja -m model.gguf
ollama create my-agent -f Modelfile"""


@dataclass(frozen=True)
class Contents:
    """`form` is `adapter`, `whole` or `gguf`. `advice` is what the export's user must know of its prompts."""

    form: str
    precision: str
    sees: bool
    has_hermes_calls: bool
    advice: Sequence[str]


def model_card(folder: RunFolder, step: int, base: str, contents: Contents) -> str:
    recipe = portable(folder.settings())
    library = {"adapter": "peft", "whole": "transformers", "gguf": "gguf"}[contents.form]
    metadata = {
        **({} if Path(base).is_absolute() else {"base_model": base}),
        "library_name": library,
        "pipeline_tag": "image-text-to-text" if contents.sees else "text-generation",
        "tags": ["etude", "agent"],
    }
    header = "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in metadata.items()), "---"])
    what = "A LoRA adapter" if contents.form == "adapter" else f"A model in {contents.precision}"
    sections = [
        header,
        f"# An agent trained with Etude\n\n{what}, from step {step} of the recipe below.",
        "## Held-out results",
        _fenced("text", "\n".join(_results(folder, step))),
        "## Use",
        *_use(contents),
        *contents.advice,
        "## Recipe",
        _fenced("toml", tomli_w.dumps(recipe).strip()),
    ]
    return "\n\n".join(sections) + "\n"


def _results(folder: RunFolder, step: int) -> list[str]:
    evaluations, lines = folder.evaluations(), []
    for when, at in {"Before training": 0, "This checkpoint": step}.items():
        if at in evaluations:
            result = Evaluation.stored(evaluations[at])
            lines.append(
                f"{when}: {describe_evaluation(result)}; temperature {result.setup['temperature']:g}"
            )
    if (chance := folder.info.get("random_success")) is not None:
        lines.append(f"A random policy: {chance:.1%}")
    scored = [each for each in folder.metrics() if each["step"] == step and "validation_loss" in each]
    lines += [
        f"On records: {describe_records(m['validation_loss'], m['validation_accuracy'])}" for m in scored
    ]
    return lines if step in evaluations or scored else [*lines, "This checkpoint was not evaluated."]


def _use(contents: Contents) -> list[str]:
    if contents.form == "gguf":
        note = "The Modelfile lists the tools that were trained, so give Ollama the same ones."
        return [_fenced("sh", _GGUF), f"The figures are of the model before it was converted. {note}"]
    kind = "AutoModelForImageTextToText" if contents.sees else "AutoModelForCausalLM"
    parts = [
        _fenced("python", (_ADAPTER if contents.form == "adapter" else _WHOLE).format(kind=kind)),
        "Prompt it with its own chat template, which writes tools, calls and results as they were trained.",
        _fenced("python", _PROMPT),
    ]
    if contents.form == "whole" and contents.precision == "fp32":
        parts.append(
            "16 bits would round away much of a small update, so give vLLM or SGLang `--dtype float32`."
        )
    if contents.has_hermes_calls:
        parts.append(
            "`llama-server --jinja` reads its calls, and so does vLLM with "
            "`--enable-auto-tool-choice --tool-call-parser hermes`."
        )
    return parts


def _fenced(language: str, text: str) -> str:
    """The fence is longer than any in the text, which may be a user's."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text.strip()}\n{fence}"
