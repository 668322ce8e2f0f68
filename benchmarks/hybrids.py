"""Steps of the tool workload on small random hybrids: their tokens against a Llama's, and their time against
the plain path's. The models have 8 layers of width 256, and SmolLM2's tokenizer.

    python benchmarks/hybrids.py [--models qwen3_5_text lfm2] [--steps 3]
"""

import argparse
import statistics
import tempfile

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workloads import TOOL

from etude.collect.runner import Runner
from etude.engine.settings import ModelSettings
from etude.training.trainer import Trainer

SIZES = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
_THREE_IN_FOUR = ["linear_attention"] * 3 + ["full_attention"]
MODELS = {
    "llama": {},
    "qwen3_5_text": {
        "layer_types": _THREE_IN_FOUR * 2,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
    },
    "lfm2": {"layer_types": ["conv", "conv", "conv", "full_attention"] * 2},
    "granitemoehybrid": {
        "layer_types": _THREE_IN_FOUR * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 768,
        "mamba_n_heads": 8,
        "mamba_d_state": 64,
        "mamba_chunk_size": 64,
    },
}


def save(kind: str, folder: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(ModelSettings().name)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "pad_token_id": 0}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **SIZES, **ids, **MODELS[kind])
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def measure(folder: str, paths: list[str], steps: int) -> dict[str, list[dict[str, float]]]:
    """The paths take turns, so that a drift in the machine's speed touches all."""
    settings = {"model": {"name": folder, "lora_layers": "all"}}
    recipes = {path: TOOL.recipe({**settings, "hardware": {"path": path}}) for path in paths}
    found: dict[str, list[dict[str, float]]] = {path: [] for path in paths}
    with Runner(recipes["auto"].env, recipes["auto"].agent) as runner:
        trainers = {path: Trainer(recipe, recipe.tasks(), runner) for path, recipe in recipes.items()}
        if reason := trainers["auto"].engine.fallback:
            raise SystemExit(f"The model does not get the tree path: {reason}")
        for _ in range(steps):
            for path, trainer in trainers.items():
                trainer.engine.chat.stop_ids = frozenset()
                found[path].append(trainer.step())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", default=list(MODELS)[1:], choices=list(MODELS)[1:])
    parser.add_argument("--steps", type=int, default=3)
    given = parser.parse_args()

    print("| Model | Tokens, over a Llama's | Seconds, plain / tree | Times faster |\n|---|---|---|---|")
    for kind in ["llama", *given.models]:
        with tempfile.TemporaryDirectory() as folder:
            save(kind, folder)
            found = measure(folder, ["auto"] if kind == "llama" else ["auto", "plain"], given.steps)
        tokens = sum(step["tokens_computed"] for step in found["auto"])
        if kind == "llama":
            llamas = tokens
            continue
        tree, plain = ([step["seconds"] for step in found[path]] for path in ("auto", "plain"))
        ratios = [slow / fast for slow, fast in zip(plain, tree, strict=True)]
        seconds = f"{statistics.median(plain):.1f} / {statistics.median(tree):.1f}"
        faster = f"{statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"
        print(f"| `{kind}` | {tokens / llamas:.2f} | {seconds} | {faster} |", flush=True)


if __name__ == "__main__":
    main()
