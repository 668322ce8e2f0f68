"""The whole tree in one call of the C kernel, which reads keys and values in place and needs no mask."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.engine.forward.spans import Spans
from etude.engine.kernels.cpu.library import Argument, call

_NO_WINDOW = 2**30
_LOG2_E = math.log2(math.e)


class CompiledAttention:
    """The spans must be in depth-first order, so that the tokens below any key are consecutive."""

    def __init__(self, spans: Spans, window: int | None) -> None:
        self._window = min(window or _NO_WINDOW, _NO_WINDOW)
        self.runs = _runs(spans)
        arrays = (self.runs, spans.table, spans.positions)
        self._arrays = [torch.from_numpy(np.ascontiguousarray(x, np.int64)) for x in arrays]
        self._tokens, self._keys = len(spans.positions), spans.capacity or int(spans.table.max()) + 1

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        # C checks no bounds.
        assert len(query) == self._tokens and key.shape == value.shape
        assert query.dtype == key.dtype == value.dtype and query.shape[2] == key.shape[2]
        inputs = (float(scale), query.contiguous(), key.contiguous(), value.contiguous(), sinks)
        return _Differentiable.apply(self, *inputs) if torch.is_grad_enabled() else self.attend(*inputs)[0]

    def attend(
        self, scale: float, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs and their log-sum-exps, to the base 2. A sink is one more key, whose value is zero."""
        output, totals = torch.empty_like(query), torch.empty(query.shape[:2], dtype=torch.float32)
        self.run("attend", scale, query, key, value, output, totals, None, None, None, None, 0)
        if sinks is None:
            return output, totals
        with_sinks = torch.logaddexp2(totals, sinks.float() * _LOG2_E)
        return output.mul_((totals - with_sinks).exp2()[..., None]), with_sinks

    def run(self, name: str, scale: float, query: Tensor, key: Tensor, *rest: Argument) -> None:
        call(name, *self.tree(query.shape[1], key), scale, query, key, *rest)

    def tree(self, heads: int, key: Tensor) -> list[Argument]:
        """The kernels' `Tree`."""
        slots, key_heads, width = key.shape
        # C checks no bounds.
        assert slots >= self._keys
        shape = (
            self._tokens,
            key_heads,
            heads // key_heads,
            width,
            self._window,
            key.dtype == torch.bfloat16,
        )
        return [*shape, len(self.runs), *self._arrays]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        kernel: CompiledAttention,
        scale: float,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
    ) -> Tensor:
        output, totals = kernel.attend(scale, query, key, value, sinks)
        ctx.kernel, ctx.scale = kernel, scale
        ctx.save_for_backward(query, key, value, output, totals, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *saved, sinks = ctx.saved_tensors
        query, key, _, output, totals = saved
        of_query = torch.empty_like(query)
        by_thread = torch.zeros((2, torch.get_num_threads(), *key.shape), dtype=torch.float32)
        ctx.kernel.run(
            "attend_backward", ctx.scale, *saved, gradient.contiguous(), of_query, *by_thread, key.numel()
        )
        of_sinks = None
        if ctx.needs_input_grad[-1]:
            of_sinks = -((sinks.float() * _LOG2_E - totals).exp2() * (gradient.float() * output).sum(-1)).sum(
                0
            )
        return None, None, of_query, *by_thread.sum(1), of_sinks


def _runs(spans: Spans) -> np.ndarray:
    """The stretches of keys between forks, as the kernel's `Run`s."""
    runs: list[tuple[int, int, int, int, int]] = []
    # On the present path: a stretch's first and end position, its offset in the table, and its first token.
    path: list[tuple[int, int, int, int]] = []
    token = 0

    def close_from(fork: int) -> None:
        while path and path[-1][1] > fork:
            start, end, offset, first = path.pop()
            if start < fork:
                path.append((start, fork, offset, first))
                start, offset = fork, offset + fork - start
            runs.append((offset, end - start, start, first, token))

    columns = np.stack([spans.offsets, spans.shared, spans.ends, spans.sizes], axis=1)
    for offset, fork, end, size in columns.tolist():
        close_from(fork)
        path.append((fork, end, offset + fork, token))
        token += size
    close_from(0)
    return np.array(runs)
