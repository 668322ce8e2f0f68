"""The one definition of the policy's next-token distribution, for the sampler and the learner alike.

It is the softmax of logits over temperature, among the allowed tokens. Nothing else enters it: a
checkpoint's generation settings are ignored.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.utils.checkpoint import checkpoint

from etude.engine.tiles import TILE_ROWS, Logits, tiled_logprobs

CHUNK_ROWS = 128

Allowed = tuple[int, ...] | None


@dataclass(frozen=True)
class _Chunk:
    """Some rows that are all free or all constrained. `ids` are the columns in use, if not all.

    `temperature` is None when it is 1 for all.
    """

    rows: list[int]
    temperature: Tensor | None
    ids: list[int] | None = None
    barred: Tensor | None = None

    def logprobs(self, logits: Logits, states: Tensor) -> Tensor:
        columns = None if self.ids is None else torch.tensor(self.ids, device=states.device)
        scores = logits(states, columns)
        if self.temperature is not None:
            scores = scores / self.temperature
        if self.barred is not None:
            scores = scores.masked_fill(self.barred, -torch.inf)
        return scores.log_softmax(-1)


def _chunks(
    states: Tensor, allowed: Sequence[Allowed], heat: Sequence[float], free_rows: int = CHUNK_ROWS
) -> Iterator[tuple[_Chunk, Tensor]]:
    device = states.device
    for free, size in ((True, free_rows), (False, CHUNK_ROWS)):
        kind = [row for row, ids in enumerate(allowed) if (ids is None) == free]
        if not kind:
            continue
        parts = states.index_select(0, torch.tensor(kind, device=device)).split(size)
        for n, part in enumerate(parts):
            rows = kind[n * size : (n + 1) * size]
            heats = [heat[row] or 1.0 for row in rows]
            temperature = None if set(heats) == {1.0} else torch.tensor(heats, device=device)[:, None]
            if free:
                yield _Chunk(rows, temperature), part
                continue
            sets = {allowed[row] or () for row in rows}
            ids = sorted(set().union(*sets))
            masks = {each: ~np.isin(ids, each) for each in sets}
            barred = torch.from_numpy(np.stack([masks[allowed[row] or ()] for row in rows]))
            yield _Chunk(rows, temperature, ids, barred.to(device)), part


def draw(
    logits: Logits,
    states: Tensor,
    allowed: Sequence[Allowed],
    temperatures: Sequence[float],
    uniforms: Sequence[float],
) -> list[tuple[int, float]]:
    """A token and its log-probability for each state, found by inverting the distribution at `uniforms`.

    So a draw depends on its own request's seed, whatever shares the batch. Temperature 0 takes the most
    likely token.
    """
    drawn: dict[int, tuple[int, float]] = {}
    for chunk, part in _chunks(states, allowed, temperatures):
        logprobs = chunk.logprobs(logits, part)
        if logprobs.device.type == "mps":  # which has no float64
            logprobs = logprobs.cpu()
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        if not cumulative[:, -1].isfinite().all():
            raise FloatingPointError("the model gave logits that are not finite")
        points = cumulative.new_tensor([[uniforms[row]] for row in chunk.rows]) * cumulative[:, -1:]
        picks = torch.searchsorted(cumulative, points, right=True)
        greedy = [temperatures[row] == 0 for row in chunk.rows]
        if any(greedy):
            best = logprobs.argmax(-1, keepdim=True)
            picks = torch.where(picks.new_tensor(greedy)[:, None].bool(), best, picks)
        values = logprobs.gather(1, picks)[:, 0].tolist()
        for row, pick, value, certain in zip(chunk.rows, picks[:, 0].tolist(), values, greedy, strict=True):
            drawn[row] = (pick if chunk.ids is None else chunk.ids[pick], 0.0 if certain else value)
    return [drawn[row] for row in range(len(allowed))]


def score(
    logits: Logits,
    states: Tensor,
    allowed: Sequence[Allowed],
    temperatures: Sequence[float],
    targets: Sequence[int],
    with_entropy: bool,
    frozen_columns: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The log-probability of each target, and the entropy of its distribution (zero unless asked for).

    `frozen_columns` is the size of the vocabulary, if `logits` comes from a frozen head that can be sliced.
    """

    def run(chunk: _Chunk, part: Tensor) -> Tensor:
        wanted = [targets[row] for row in chunk.rows]
        columns = wanted if chunk.ids is None else np.searchsorted(chunk.ids, wanted).tolist()
        logprobs = chunk.logprobs(logits, part)
        places = torch.tensor(columns, device=part.device)[:, None]
        chosen = logprobs.gather(1, places)[:, 0]
        if chunk.ids is not None:
            # The same value. Choices become nearly certain, and then fp32 rounds away the slope 1 - p.
            chosen = logsigmoid(chosen - logprobs.scatter(1, places, -1e30).logsumexp(1))
        if not with_entropy:
            return torch.stack([chosen, torch.zeros_like(chosen)], dim=1)
        finite = logprobs if chunk.barred is None else logprobs.masked_fill(chunk.barred, 0.0)
        return torch.stack([chosen, -(logprobs.exp() * finite).sum(-1)], dim=1)

    tiled_columns = None if with_entropy else frozen_columns
    results, order = [], []
    for chunk, part in _chunks(states, allowed, temperatures, TILE_ROWS if tiled_columns else CHUNK_ROWS):
        if chunk.ids is None and tiled_columns:
            wanted = torch.tensor([[targets[row]] for row in chunk.rows], device=part.device)
            heat = torch.ones_like(wanted).float() if chunk.temperature is None else chunk.temperature
            chosen = tiled_logprobs(logits, tiled_columns, part, heat, wanted)
            results.append(torch.stack([chosen, torch.zeros_like(chosen)], dim=1))
        elif chunk.ids is None and len(allowed) > CHUNK_ROWS and torch.is_grad_enabled():
            # Autograd would keep every chunk's logits for the backward pass.
            results.append(checkpoint(run, chunk, part, use_reentrant=False))
        else:
            results.append(run(chunk, part))
        order += chunk.rows
    both = torch.cat(results).index_select(0, torch.tensor(order, device=states.device).argsort())
    return both[:, 0], both[:, 1]
