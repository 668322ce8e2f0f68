"""Quicker forms of the modules that take most of a pass. Any module not recognised here runs as it is."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, finalize

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from etude.engine.kernels import experts
from etude.engine.kernels.cpu import decoder as cpu
from etude.engine.kernels.cpu import norm as native
from etude.engine.kernels.cpu.layer import WholeLayer
from etude.engine.kernels.cpu.library import takes
from etude.engine.kernels.cuda.available import triton_takes
from etude.engine.kernels.decoder import Attention, Mlp, fused_block
from etude.engine.kernels.projection import Projection, Switch, is_frozen_linear, project, project_trained

Overrides = dict[torch.nn.Module, Callable[..., Any]]

_SWITCHES: WeakKeyDictionary[torch.nn.Module, Switch] = WeakKeyDictionary()


def fuse(layers: torch.nn.Module) -> Switch:
    """Gives the modules their quicker forms, once. While the switch is off they run as they did."""
    if layers not in _SWITCHES:
        switch = _SWITCHES[layers] = Switch()
        forwards = fused_forwards(layers, switch)
        for module, fused in forwards.items():
            module.forward = partial(_switched, switch, fused, module.forward)
        finalize(layers, _unfuse, list(forwards))
    return _SWITCHES[layers]


def _unfuse(modules: list[torch.nn.Module]) -> None:
    """A module and its `forward` refer to each other, so its weights would wait for the garbage collector."""
    for module in modules:
        vars(module).pop("forward", None)


def _switched(
    switch: Switch,
    fused: Callable[..., object],
    stock: Callable[..., object],
    *args: object,
    **kwargs: object,
) -> Any:
    return (fused if switch.on else stock)(*args, **kwargs)


def fused_forwards(layers: torch.nn.Module, switch: Switch) -> Overrides:
    found: Overrides = {}
    inner: set[torch.nn.Module] = set()
    blocks = _blocks_for(next(layers.parameters()))
    for module in layers.modules():
        if module in inner or "forward" in vars(module):
            continue
        if is_frozen_linear(module):
            found[module] = Projection([module], switch)
            inner.update(module.modules())
        elif experts.takes(module):
            found[module] = partial(experts.adapted_experts, module)
            inner.update(module.modules())
        elif type(module) is torch.nn.Linear:
            found[module] = partial(project, weight=module.weight, bias=module.bias)
            if module.weight.requires_grad and not module.weight.is_cpu:
                found[module] = partial(project_trained, module, switch)
        elif normalise := _norm_kernel(module):
            found[module] = partial(_normalised, normalise, module)
        elif blocks and (block := fused_block(module, switch, *blocks)):
            found[module] = block
    for layer in layers.children():
        if "forward" not in vars(layer) and (whole := WholeLayer.of(layer, found, switch)):
            found[layer] = whole
    return found


def _blocks_for(weight: Tensor) -> tuple[type[Attention], type[Mlp]] | None:
    if triton_takes(weight):
        from etude.engine.kernels.cuda import decoder as cuda

        return cuda.Attention, cuda.Mlp
    return (cpu.Attention, cpu.Mlp) if takes(weight) else None


Normalise = Callable[[Tensor, Tensor, float], Tensor]


@torch.no_grad()
def _norm_kernel(module: Any) -> Normalise | None:
    """Transformers gives each family its own class, so the module's output is compared with the kernel's."""
    weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
    if epsilon is None or weight is None or weight.dim() != 1:
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    if weight.is_cuda:
        kernel: Normalise = _rms_norm
    elif takes(weight) and not weight.requires_grad:
        kernel = native.normalise
    else:
        return None
    # Far from a mean of zero, and in the second row so small that epsilon counts.
    x = torch.outer(torch.tensor([1.0, epsilon**0.5]), torch.linspace(1, 2, len(weight))).to(weight)
    tolerance = 4 * torch.finfo(weight.dtype).eps + 1e-5
    same = torch.allclose(module.forward(x).to(x), kernel(x, weight, epsilon), rtol=tolerance)
    return kernel if same else None


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """On CUDA, PyTorch has one kernel for it each way. Autocast would run it in fp32, between two copies."""
    with torch.autocast("cuda", enabled=False):
        return rms_norm(x, weight.shape, weight, epsilon)


def _normalised(normalise: Normalise, module: Any, x: Tensor) -> Tensor:
    weight = module.weight
    if x.dtype != weight.dtype or x.shape[-1:] != weight.shape:
        return type(module).forward(module, x)
    return normalise(x, weight, module.variance_epsilon)
