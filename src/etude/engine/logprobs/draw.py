"""Draws from the policy's distribution. A whole batch is read from the device at once."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from etude.core.policy import WHOLE, Tokens, Truncation
from etude.engine.device.transfer import to_device
from etude.engine.kernels.cpu import softmax as compiled
from etude.engine.kernels.cpu.library import takes
from etude.engine.logprobs.chunked import Logits
from etude.engine.logprobs.distribution import CHUNK_ROWS, Allowed, chunks

# On a device, a whole round of decoding shares one read of the output head.
DEVICE_ROWS = 256
# It divides the size of most vocabularies, which then need no padding.
BLOCK = 128
_NOT_FINITE = "the model gave logits that are not finite"


def draw(
    logits: Logits,
    states: Tensor,
    allowed: Sequence[Allowed],
    temperatures: Sequence[float],
    uniforms: Sequence[float],
    truncations: Sequence[Truncation] = (),
) -> list[tuple[int, float]]:
    """A token and its log-probability for each state, found by inverting the distribution at `uniforms`.

    So a draw depends on its own request's seed, whatever shares the batch. Temperature 0 takes the most
    likely token.
    """
    device = states.device
    inverse, wide_rows = (invert, CHUNK_ROWS) if states.is_cpu else (invert_by_blocks, DEVICE_ROWS)
    if takes(states):
        inverse = compiled.invert
    # MPS has no float64.
    points = np.array(uniforms, np.float32 if device.type == "mps" else np.float64)
    greedy = np.array(temperatures) == 0
    found, results = [], []
    truncates = any(each != WHOLE for each in truncations)
    for chunk, part in chunks(states, allowed, temperatures, wide_rows):
        rows, scores = np.array(chunk.rows), chunk.scores(logits, part)
        if truncates:
            scores = truncated(scores, [truncations[row] for row in chunk.rows])
        picks, logprobs = inverse(scores, to_device(points[rows, None], device))
        if greedy[rows].any():
            picks = torch.where(to_device(greedy[rows, None], device), scores.argmax(1, keepdim=True), picks)
        tokens = picks if chunk.columns is None else chunk.columns[picks]
        found.append(rows)
        # fp32 holds every id below 16 million exactly.
        results.append(torch.cat([tokens.float(), logprobs], dim=1))
    drawn = np.empty((len(allowed), 2), np.float32)
    drawn[np.concatenate(found)] = torch.cat(results).detach().cpu().numpy()
    if not np.isfinite(drawn).all():
        raise FloatingPointError(_NOT_FINITE)
    drawn[greedy, 1] = 0
    return list(zip(drawn[:, 0].astype(int).tolist(), drawn[:, 1].tolist(), strict=True))


def truncated(scores: Tensor, truncations: Sequence[Truncation]) -> Tensor:
    """Each row, without the tokens that its truncation leaves out."""
    top_k, top_p, min_p = to_device(np.array(truncations, np.float32), scores.device)[:, :, None].unbind(1)
    ordered, order = scores.sort(dim=1, descending=True, stable=True)
    dropped = (top_k > 0) & (torch.arange(scores.shape[1], device=scores.device) >= top_k)
    probabilities = ordered.masked_fill(dropped, -torch.inf).softmax(1)
    dropped |= (top_p < 1) & (probabilities.cumsum(1) - probabilities >= top_p)
    dropped |= probabilities < min_p * probabilities[:, :1]
    return scores.masked_fill(dropped.scatter(1, order, dropped), -torch.inf)


def invert(scores: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """A column of picks, and one of their log-probabilities."""
    logprobs = scores.log_softmax(1)
    cumulative = logprobs.exp().cumsum(1, dtype=torch.float64)
    picks = torch.searchsorted(cumulative, uniforms * cumulative[:, -1:], right=True)
    # The bound is for rows of NaN.
    picks = picks.clamp(max=scores.shape[1] - 1)
    return picks, logprobs.gather(1, picks)


def invert_by_blocks(scores: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """As `invert`, but it picks a block of tokens and then one of them.

    A running sum over a whole vocabulary loses rare tokens in fp32, and is slow on a GPU in float64.
    """
    probabilities = scores.softmax(1)
    if missing := -scores.shape[1] % BLOCK:
        probabilities = pad(probabilities, (0, missing))
    blocks = probabilities.unflatten(1, (-1, BLOCK))
    masses = blocks.sum(2)
    block, beyond = _first_to_reach(masses, uniforms)
    own = blocks.gather(1, block[:, :, None].expand(-1, 1, BLOCK))[:, 0]
    place, _ = _first_to_reach(own, 1 - beyond / masses.gather(1, block))
    # The bound is for rows of NaN, which may pick the padding.
    return place.add(block, alpha=BLOCK).clamp(max=scores.shape[1] - 1), own.gather(1, place).log()


def _first_to_reach(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """In each row, where the running sum first reaches its share of the total, and by how much it passes it.

    A parallel sum is rounded differently at each place, so it may rise where the weight is zero.
    """
    cumulative = weights.cumsum(1, dtype=shares.dtype).masked_fill_(weights == 0, -torch.inf)
    beyond = cumulative - shares * cumulative.amax(1, keepdim=True)
    least, places = beyond.masked_fill_(beyond < 0, torch.inf).min(1, keepdim=True)
    return places, least


def draw_choices(
    turns: Sequence[Tokens], logprobs: Sequence[Tensor], rngs: Sequence[random.Random]
) -> list[Tokens]:
    """The turns, each with one of its options as the reply. `logprobs` are over those options."""
    joined = torch.cat(list(logprobs))
    pairs = iter(torch.stack([joined, joined.exp()], dim=1).tolist())
    replies = []
    for turn, rng in zip(turns, rngs, strict=True):
        options = turn.options or ()
        own, weights = zip(*islice(pairs, len(options)), strict=True)
        if not all(map(math.isfinite, weights)):
            raise FloatingPointError(_NOT_FINITE)
        pick = rng.choices(range(len(own)), weights)[0] if turn.temperature else own.index(max(own))
        ids, logprob = options[pick].ids, own[pick] if turn.temperature else 0.0
        replies.append(replace(turn, reply_ids=ids, logprobs=(logprob, *[0.0] * (len(ids) - 1))))
    return replies
