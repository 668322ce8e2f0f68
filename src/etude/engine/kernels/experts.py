"""Routed experts under LoRA. PEFT would add the adapter to every expert's whole weight, in every pass."""

from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor


def takes(module: Any) -> bool:
    """Whether it is PEFT's wrapper of experts that Transformers lays out in its usual way."""
    if not isinstance(module, ParamWrapper):
        return False
    experts = module.get_base_layer()
    return getattr(experts, "has_gate", False) and not experts.has_post_expert_norm


def adapted_experts(wrapper: ParamWrapper, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """`chosen` has each token's experts, and `shares` their weights in its output."""
    experts = wrapper.get_base_layer()
    order = chosen.flatten().argsort(stable=True)
    numbers, counts = (
        each.tolist() for each in chosen.flatten()[order].unique_consecutive(return_counts=True)
    )
    inputs = x.index_select(0, order // chosen.shape[1])
    gated = experts._apply_gate(_project(wrapper, "gate_up_proj", inputs, numbers, counts))
    outputs = _project(wrapper, "down_proj", gated, numbers, counts)
    by_token = outputs.index_select(0, order.argsort()).unflatten(0, chosen.shape)
    return (by_token * shares[..., None]).sum(1).to(x.dtype)


def _project(wrapper: ParamWrapper, name: str, x: Tensor, numbers: list[int], counts: list[int]) -> Tensor:
    """Each of the experts with these `numbers` takes its count of rows."""
    experts = wrapper.get_base_layer()
    weight, adapter = getattr(experts, name), _adapter(wrapper, name)
    weight = weight if experts.is_transposed else weight.mT
    outputs = []
    for number, rows in zip(numbers, x.to(weight.dtype).split(counts), strict=True):
        y = rows @ weight[number]
        if adapter:
            downs, ups, scale = adapter
            y = torch.addmm(y, rows @ downs[number], ups[number], alpha=scale)
        outputs.append(y + getattr(experts, f"{name}_bias")[number] if experts.has_bias else y)
    return torch.cat(outputs)


def _adapter(wrapper: Any, name: str) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], float] | None:
    """Each expert's two factors, as [inputs, rank] and [rank, outputs], and their scale."""
    while isinstance(wrapper, ParamWrapper) and wrapper.parameter_name != name:
        wrapper = wrapper.base_layer
    if not isinstance(wrapper, ParamWrapper) or wrapper.disable_adapters:
        return None
    (active,) = wrapper.active_adapters
    if active not in wrapper.lora_A:
        return None
    left, right, scale = wrapper.get_delta_factors(active)
    downs, ups = (left, right) if wrapper.get_base_layer().is_transposed else (right.mT, left.mT)
    return downs.unbind(), ups.unbind(), scale
