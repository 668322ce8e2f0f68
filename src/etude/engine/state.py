"""Weights and optimiser state as safetensors files, keyed by the names of the weights."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from etude.core.errors import RunError
from etude.engine.roles import Roles, load_weights

Optimizers = dict[str, torch.optim.Adam]


def save_state(folder: Path, roles: Roles, optimizers: Optimizers) -> None:
    for role, weights in roles.trained.items():
        moments = {
            f"{name}/{key}": tensor
            for name, weight in weights.items()
            for key, tensor in optimizers[role].state.get(weight, {}).items()
        }
        for file, tensors in ((f"{role}.safetensors", weights), (f"{role}.optimizer.safetensors", moments)):
            save_file({k: v.detach().cpu().contiguous() for k, v in tensors.items()}, folder / file)


def load_state(folder: Path, roles: Roles, optimizers: Optimizers | None = None) -> None:
    for role, weights in roles.trained.items():
        load_weights(weights, _read(folder / f"{role}.safetensors"))
        if optimizers:
            numbers = {name: n for n, name in enumerate(weights)}
            state: dict[int, dict[str, torch.Tensor]] = {}
            for key, tensor in _read(folder / f"{role}.optimizer.safetensors").items():
                name, _, part = key.rpartition("/")
                state.setdefault(numbers[name], {})[part] = tensor.clone()
            optimizers[role].load_state_dict({**optimizers[role].state_dict(), "state": state})


def _read(file: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"The checkpoint file {file} is damaged ({error}). Move its folder away to use the one before."
        ) from error
