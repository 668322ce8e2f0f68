"""At load, checks a faster runner against the padded one, so that no model is trained wrongly."""

import random

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from etude.engine.device.budget import is_out_of_memory
from etude.engine.device.hardware import Hardware
from etude.engine.forward.hf_forward import TreeForward
from etude.engine.forward.model_checks import attention_windows, check_modules, scans_from_zero
from etude.engine.forward.packing import MIN_PREFIX, Ids, Tree, merge
from etude.engine.forward.padded_runner import PaddedRunner
from etude.engine.forward.recurrent import StateTable
from etude.engine.forward.runner import ModelRunner, Positions
from etude.engine.forward.segments import Segments
from etude.engine.forward.sequence import RunningSequence
from etude.engine.forward.spans import Spans
from etude.engine.forward.stock_runner import StockRunner
from etude.engine.forward.tree_runner import TreeRunner
from etude.engine.kernels.attention.flex import TILE
from etude.engine.kernels.attention.layout import Layout, Store, Unsupported
from etude.utils.errors import RunError, describe

# The mean difference in log-probability that rounding explains, as a share of their standard deviation.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.1}
# The same for a gradient, as a share of its norm.
GRADIENT_TOLERANCE = {torch.float32: 1e-2, torch.bfloat16: 0.3}
# Here an unexpected exception is an error, since a slower run would waste costly hours and hide the bug.
STRICT_DEVICES = ("cuda",)


def choose_runner(
    model: PreTrainedModel, hardware: Hardware, pack_tokens: int, frozen: int, flex: bool, fused: bool
) -> tuple[ModelRunner, str | None]:
    """The fastest runner that agrees with the padded one, and the reason if a faster one did not."""
    plain = PaddedRunner(hardware, pack_tokens)
    reason = None
    choices = [(frozen, fused, flex), (frozen, fused, False), (0, False, False)]
    for frozen_layers, with_fused, with_flex in dict.fromkeys(choices):
        try:
            forward = TreeForward(hardware, frozen_layers, with_fused)
            return _checked(model, hardware, plain, forward, with_flex), reason
        except Unsupported as error:
            reason = str(error)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            reason = f"the tree path failed with {describe(error).splitlines()[0]}"
            if hardware.device.type in STRICT_DEVICES:
                slower = "blocks" if with_flex else "plain"
                raise RunError(
                    f"The model's self-check stopped, because {reason}. hardware.path={slower} does without "
                    "that path, and is slower."
                ) from error
    runner, other = choose_stock(model, hardware, pack_tokens)
    return runner, f"{reason}, and {other}" if other else reason


def choose_stock(
    model: PreTrainedModel, hardware: Hardware, pack_tokens: int
) -> tuple[ModelRunner, str | None]:
    """The stock runner, or else the padded one and the reason."""
    plain = PaddedRunner(hardware, pack_tokens)
    try:
        return _checked_stock(model, hardware, plain), None
    except Unsupported as error:
        return plain, str(error)
    except Exception as error:  # Models that come this far keep their caches in all manner of ways.
        if is_out_of_memory(error):
            raise
        return plain, f"the stock path failed with {describe(error).splitlines()[0]}"


def _checked(
    model: PreTrainedModel, hardware: Hardware, plain: PaddedRunner, forward: TreeForward, flex: bool
) -> TreeRunner:
    check_modules(model)
    tree = TreeRunner(model, hardware, plain.pack_tokens, forward, flex)
    _check_layers(model, tree)
    _check_isolation(model, TreeForward(hardware, 0, forward.fused), hardware.device)
    _compare(model, tree, plain, TOLERANCE[hardware.dtype])
    if flex and any(weight.requires_grad for weight in model.parameters()):
        _check_flex_gradient(model, hardware, forward.fused)
    return tree


def _checked_stock(model: PreTrainedModel, hardware: Hardware, plain: PaddedRunner) -> StockRunner:
    stock = StockRunner(hardware, plain.pack_tokens, scans_from_zero(model))
    _compare(model, stock, plain, TOLERANCE[hardware.dtype])
    return stock


def _check_layers(model: PreTrainedModel, tree: TreeRunner) -> None:
    windows, declared = tree.cache.store.windows, attention_windows(model)
    if list(windows) != list(declared):
        raise Unsupported("not every attention layer is one that Transformers lets us replace")
    if windows != declared:
        raise Unsupported("its layers do not tell attention about their sliding window")


def _branches(model: PreTrainedModel, shared: int, own: int = 3) -> list[Ids]:
    rng = random.Random(0)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    prefix, left, right = (tuple(rng.randrange(vocabulary) for _ in range(n)) for n in (shared, own + 1, own))
    return [(*prefix, 0, *left), (*prefix, 1, *right)]


@torch.no_grad()
def _compare(model: PreTrainedModel, fast: ModelRunner, plain: PaddedRunner, tolerance: float) -> None:
    sequences = _branches(model, MIN_PREFIX)
    ends = [[len(sequence) - 1] for sequence in sequences]
    tails = [range(MIN_PREFIX - 4, len(sequence)) for sequence in sequences]

    def logprobs(runner: ModelRunner, positions: Positions) -> Tensor:
        found: dict[int, Tensor] = {}
        for pack, states in runner.states(model, sequences, positions):
            found.update(zip(pack, states.split([len(positions[i]) for i in pack]), strict=True))
        return runner.logits(model, torch.cat([found[0], found[1]]), None).log_softmax(-1)

    def agree(found: Tensor, expected: Tensor, when: str) -> None:
        if not (found - expected).abs().mean() <= tolerance * expected.std() + 1e-6:
            raise Unsupported(f"the {fast.name} path's log-probabilities differ {when}")

    def extended(running: list[RunningSequence], growing: bool) -> Tensor:
        return fast.logits(model, fast.extend(model, running, "self-check", growing), None).log_softmax(-1)

    expected, budget = logprobs(plain, tails), fast.pack_tokens
    # The second sequence goes on from an earlier turn, and the first forks from it where nothing ended.
    extended([RunningSequence(sequences[1][:-3])], True)
    running = [RunningSequence(sequence[:-1]) for sequence in sequences]
    extended(running, True)
    for each, sequence in zip(running, sequences, strict=True):
        each.ids.append(sequence[-1])
    agree(extended(running, False), logprobs(plain, ends), "in sampling")
    for pack_tokens, when in ((1, "when a tree is split"), (budget, "in training")):
        fast.pack_tokens = pack_tokens
        agree(logprobs(fast, tails), expected, when)
    fast.forget()


def _check_isolation(model: PreTrainedModel, forward: TreeForward, device: torch.device) -> None:
    """The second branch must have no gradient at all in the first. Unlike a tolerance, this holds in bf16."""
    tree = merge(_branches(model, 5))
    gradient = _input_gradient(model, forward, tree, Layout(Spans.of(tree.spans), device))
    if gradient[tree.spans[1].start : tree.spans[0].size].any():
        raise Unsupported("it mixes tokens outside the attention and recurrent layers that Etude knows")


def _check_flex_gradient(model: PreTrainedModel, hardware: Hardware, fused: bool) -> None:
    """Against blocks and the model's own modules, on a shared prefix and tiles that are full, partial and
    skipped. It compiles all that an update will run.
    """
    shared = TILE + MIN_PREFIX
    sequences = _branches(model, shared, TILE + MIN_PREFIX)
    prefix, tree = merge([sequences[0][:shared]]), merge(sequences, shared)

    def gradient(flex: bool) -> Tensor:
        forward, segments = TreeForward(hardware, 0, fused and flex), Segments()

        def run(store: Store, states: StateTable) -> Tensor:
            layout = Layout(Spans.of(prefix.spans), hardware.device, store, flex, states)
            return forward.last_hidden(model, prefix.tokens, layout, None, layout.positions)

        segments.open(shared, np.arange(shared), run, keep_activations=False)
        layout = Layout(Spans.of(tree.spans), hardware.device, segments.store(), flex, segments.state_table())
        # The other tokens reach the last one only through attention.
        return _input_gradient(model, forward, tree, layout)[:-1].float()

    found, expected = gradient(flex=True), gradient(flex=False)
    if not (found - expected).norm() <= GRADIENT_TOLERANCE[hardware.dtype] * expected.norm():
        raise Unsupported("the tree path's gradient differs with FlexAttention")


def _input_gradient(model: PreTrainedModel, forward: TreeForward, tree: Tree, layout: Layout) -> Tensor:
    """Of a function of the last token's state, in each token's embedding. No weight gets a gradient."""
    embedded: list[Tensor] = []

    def watch(module: torch.nn.Module, inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(watch), torch.enable_grad():
        last = layout.positions.new_tensor([len(tree.tokens) - 1])
        state = forward.last_hidden(model, tree.tokens, layout, None, last)
        (gradient,) = torch.autograd.grad(state.float().pow(3).sum(), embedded[0])
    return gradient[0]
