"""Weights and optimiser state as safetensors files, keyed by the names of the weights."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from etude.core.errors import RunError
from etude.engine.roles import Weights, load_weights
from etude.engine.state_store import StateStore

Optimizers = dict[str, torch.optim.Adam]
STORE_FILE = "critic-states.safetensors"


def save_state(folder: Path, trained: Mapping[str, Weights], optimizers: Optimizers) -> None:
    for role, weights in trained.items():
        moments = {
            f"{name}/{key}": tensor
            for name, weight in weights.items()
            for key, tensor in optimizers[role].state.get(weight, {}).items()
        }
        _write(folder / f"{role}.safetensors", weights)
        _write(folder / f"{role}.optimizer.safetensors", moments)


def load_state(folder: Path, trained: Mapping[str, Weights], optimizers: Optimizers | None = None) -> None:
    for role, weights in trained.items():
        load_weights(weights, _read(folder / f"{role}.safetensors"))
        if optimizers:
            numbers = {name: n for n, name in enumerate(weights)}
            state: dict[int, dict[str, torch.Tensor]] = {}
            for key, tensor in _read(folder / f"{role}.optimizer.safetensors").items():
                name, _, part = key.rpartition("/")
                state.setdefault(numbers[name], {})[part] = tensor.clone()
            optimizers[role].load_state_dict({**optimizers[role].state_dict(), "state": state})


def save_store(folder: Path, store: StateStore) -> None:
    if tensors := store.tensors():
        _write(folder / STORE_FILE, tensors)


def load_store(folder: Path, store: StateStore, device: torch.device) -> None:
    store.restore(_read(folder / STORE_FILE) if (folder / STORE_FILE).exists() else {}, device)


def _write(file: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, file)


def _read(file: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"The checkpoint file {file} is damaged ({error}). Move its folder away to use the one before."
        ) from error
