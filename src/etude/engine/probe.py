"""At load, checks the tree path against the plain one, so that no model is trained wrongly."""

import random
from typing import Any

import torch
from torch import Tensor

from etude.core.errors import describe
from etude.engine.attention import Unsupported
from etude.engine.hardware import Hardware
from etude.engine.loading import decoder_layers
from etude.engine.path import Path
from etude.engine.plain_path import PlainPath
from etude.engine.tree import Ids
from etude.engine.tree_path import TreePath

# The mean difference in log-probability that rounding explains, as a share of their standard deviation.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.1}


def choose_path(model: Any, hardware: Hardware, pack_tokens: int, frozen: int) -> tuple[Path, str | None]:
    """The fastest path that agrees with the plain one, and the reason if that is the plain one itself."""
    plain = PlainPath(hardware, pack_tokens)
    reason = None
    for frozen_layers in dict.fromkeys([frozen, 0]):
        try:
            _check_config(model)
            tree = TreePath(model, hardware, pack_tokens, frozen_layers)
            _check_layers(model, tree)
            _compare(model, tree, plain, TOLERANCE[hardware.dtype])
            return tree, None
        except Unsupported as error:
            reason = str(error)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reason = f"the tree path failed with {describe(error)}"
    return plain, reason


def _check_config(model: Any) -> None:
    """Refuse what only shows at lengths beyond the probe's."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if other := sorted(kinds - {"full_attention", "sliding_attention"}):
        raise Unsupported(f"it has layers of the kind {', '.join(other)}")


def _check_layers(model: Any, tree: TreePath) -> None:
    if len(tree.windows) != len(decoder_layers(model)):
        raise Unsupported("not every layer is an attention layer that Transformers lets us replace")
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(tree.windows)
    if tree.windows != [window if kind == "sliding_attention" else None for kind in kinds]:
        raise Unsupported("its layers do not tell attention about their sliding window")


def _compare(model: Any, tree: TreePath, plain: PlainPath, tolerance: float) -> None:
    rng = random.Random(0)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    stem, left, right = (tuple(rng.randrange(vocabulary) for _ in range(n)) for n in (5, 4, 3))
    sequences = [(*stem, 0, *left), (*stem, 1, *right)]
    ends = [[len(sequence) - 1] for sequence in sequences]
    everywhere = [range(len(sequence)) for sequence in sequences]

    def agree(states: Tensor, positions: Any, when: str) -> None:
        expected = plain.logits(model, plain.states(model, sequences, positions), None).log_softmax(-1)
        found = tree.logits(model, states, None).log_softmax(-1)
        if not (found - expected).abs().mean() <= tolerance * expected.std() + 1e-6:
            raise Unsupported(f"the tree path's log-probabilities differ {when}")

    _check_isolation(model, tree, sequences, slice(len(stem), len(sequences[0])))
    with torch.no_grad():
        agree(tree.states(model, sequences, everywhere), everywhere, "in training")
        tree.extend(model, [sequence[:-1] for sequence in sequences], "probe", True)
        agree(tree.extend(model, sequences, "probe", False), ends, "in sampling")
        agree(tree.states(model, sequences, everywhere), everywhere, "when frozen layers are reused")
    tree.forget()


def _check_isolation(model: Any, tree: TreePath, sequences: list[Ids], first_branch: slice) -> None:
    """The second branch must have no gradient at all in the first. Unlike a tolerance, this holds in bf16."""
    embedded: list[Tensor] = []

    def watch(module: Any, inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(watch), torch.enable_grad():
        state = tree.states(model, sequences, [[0], [len(sequences[1]) - 1]])[1]
        (gradient,) = torch.autograd.grad(state.float().pow(3).sum(), embedded[0])
    if gradient[0, first_branch].any():
        raise Unsupported("it mixes tokens outside attention, as recurrent layers do")
