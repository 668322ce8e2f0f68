"""Blocks on a CPU, through the two halves of PyTorch's fused kernel.

Calling them directly gives each row's log-sum-exp. So a prefix common to the whole pass is attended once,
without a mask, and joined to the rest. It also lets the backward pass gather keys again instead of keeping
a copy for every block.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from etude.engine.attention.blocks import Block, form_blocks, shared_length
from etude.engine.tree import Span

MAX_QUERIES = 128
CALL_COST = 2_000
MIN_COMMON = 128
# Below this many queries, the heads that share a key head are stacked into one taller matrix.
FEW_QUERIES = 32

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class CpuAttention:
    def __init__(self, spans: Sequence[Span], window: int | None, dtype: torch.dtype) -> None:
        common = min(min(span.start, shared_length(span.path, spans[0].path)) for span in spans)
        self.common: Block | None = None
        if window is None and common >= MIN_COMMON:
            rows = slice(0, sum(span.size for span in spans))
            self.common = Block(rows, torch.from_numpy(spans[0].path[:common]), None)
            spans = [Span(span.path[common:], span.start - common) for span in spans]
        self.blocks = form_blocks(spans, window, MAX_QUERIES, CALL_COST, torch.device("cpu"), dtype)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if torch.is_grad_enabled():
            return _Differentiable.apply(self, query, key, value, scale)
        return self.attend(query, key, value, scale)[0]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The outputs and their log-sum-exps."""
        query = query.unflatten(1, (key.shape[1], -1))
        parts = [_attend(block, query, key, value, scale) for block in self.blocks]
        output, total = (torch.cat(each) for each in zip(*parts, strict=True))
        if self.common:
            other, its_total = _attend(self.common, query, key, value, scale)
            output.lerp_(other, (its_total - total).sigmoid_()[..., None].to(output.dtype))
            total = torch.logaddexp(total, its_total)
        return output.flatten(1, 2), total


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: CpuAttention, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        output, total = kernel.attend(query, key, value, scale)
        ctx.kernel, ctx.scale = kernel, scale
        ctx.save_for_backward(query, key, value, output, total)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, total = ctx.saved_tensors
        gradient, query, output = (x.unflatten(1, (key.shape[1], -1)) for x in (gradient, query, output))
        of_query, of_key, of_value = (torch.zeros(x.shape) for x in (query, key, value))
        # Given the whole row's output and log-sum-exp, each set of keys has a gradient of its own.
        for block in filter(None, [*ctx.kernel.blocks, ctx.kernel.common]):
            g, q, o, t = (x[block.rows].movedim(0, 2) for x in (gradient, query, output, total))
            k, v = (_gather(x, block, q.shape[1]) for x in (key, value))
            dq, dk, dv = _backward(g, q, k, v, o, t, 0.0, False, attn_mask=block.mask, scale=ctx.scale)
            of_query[block.rows] += dq.movedim(2, 0)
            of_key.index_add_(0, block.keys, dk.sum(1, dtype=torch.float32).transpose(0, 1))
            of_value.index_add_(0, block.keys, dv.sum(1, dtype=torch.float32).transpose(0, 1))
        return None, of_query.flatten(1, 2), of_key, of_value, None


def _attend(block: Block, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Queries are [tokens, key heads, query heads for each, width]. The kernel's batch is the key heads."""
    q, mask = query[block.rows].movedim(0, 2), block.mask
    shape = q.shape
    if shape[2] < FEW_QUERIES:
        q = q.reshape(shape[0], 1, -1, shape[3])
        mask = None if mask is None else mask.repeat(shape[1], 1)
    k, v = (_gather(x, block, q.shape[1]) for x in (key, value))
    output, total = _forward(q, k, v, attn_mask=mask, scale=scale)
    return output.reshape(shape).movedim(2, 0), total.reshape(shape[:3]).movedim(2, 0)


def _gather(stored: Tensor, block: Block, heads: int) -> Tensor:
    return stored.index_select(0, block.keys).transpose(0, 1)[:, None].expand(-1, heads, -1, -1)
