"""When a sequence is too long for one pass, and how a tree is then cut into chunks.

Each chunk but the last runs twice: for its keys and values, and again just before its backward pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from transformers import PreTrainedConfig, PreTrainedModel

from etude.engine.device.budget import activation_bytes
from etude.engine.device.hardware import Hardware
from etude.engine.forward.packing import Span

# Only on CUDA does the budget follow from memory. Elsewhere each of its tokens stands for this much, which
# is 4 GiB at the default. A fixed figure lets a run resume exactly, whatever is free then.
BUDGET_TOKEN_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Chunking:
    """A sequence of up to `budgets` times the token budget keeps all of its activations.

    A token takes `activation_bytes` if it keeps them, and otherwise `held_bytes`.
    """

    budgets: int
    activation_bytes: int
    held_bytes: int

    @classmethod
    def of(cls, model: PreTrainedModel, hardware: Hardware, frozen: int) -> Self:
        config = model.config.get_text_config()
        activations = activation_bytes(model, frozen, hardware.recompute)
        numbers = sum(map(_keys_and_values, list(config.per_layer_config)[frozen:]))
        # Keys and values, the copy that attention saves, and their fp32 gradients.
        held = numbers * (2 * hardware.dtype.itemsize + 4)
        spare = 0 if hardware.device.type == "cuda" else BUDGET_TOKEN_BYTES // activations
        return cls(max(2, spare), activations, held)

    def applies(self, length: int, budget: int) -> bool:
        """Where layers are recomputed, chunks may take more memory than they save."""
        return length > self.budgets * budget and self.held_bytes < self.activation_bytes


def _keys_and_values(config: PreTrainedConfig) -> int:
    """How many numbers an attention layer holds for a token."""
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return 2 * width * (getattr(config, "num_key_value_heads", None) or heads)


def spans_between(spans: Sequence[Span], first: int, end: int) -> list[Span]:
    """The parts of a tree's spans that add the tokens in the slots from `first` to before `end`."""
    parts = []
    for span in spans:
        offset = int(span.path[-1]) + 1 - len(span.path)
        start, stop = max(span.start, first - offset), min(len(span.path), end - offset)
        if start < stop:
            parts.append(Span(span.path[:stop], start))
    return parts
