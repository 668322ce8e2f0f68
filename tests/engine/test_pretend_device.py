"""Whole runs on the pretend CUDA device, and that it sees what it is meant to see."""

import threading

import numpy as np
import pytest
import tiny
import torch
from helpers import lines, small_run
from pretend_device import CUDA, pretending

import etude
from etude.engine.device.transfer import to_device
from etude.engine.kernels.attention import layout

ON_CUDA = {"hardware.device": "cuda", "hardware.cache_gb": 0.01, "eval.episodes": 1, "steps": 1}


@pytest.mark.parametrize(
    "settings",
    [{}, {"env.free": True, "hardware.recompute": True}, {"model.choices": "sum", "hardware.path": "blocks"}],
    ids=["choices", "free", "whole_choices"],
)
def test_a_run_mixes_no_devices(settings):
    name = tiny.model(head_dim=16)
    with pretending() as device, device.counting() as counts:
        etude.train(**small_run("run", **{"model.name": name, **ON_CUDA, **settings}))
    (step,) = lines("run/metrics.jsonl")
    assert step["grad_norm"] > 0 and step["gap"] < 1e-4
    assert "mm" in {launch.name for launch in counts.launches}


def test_a_tensor_left_on_the_host_is_caught(monkeypatch):
    name, stock = tiny.model(head_dim=16), layout.Layout.kernel

    def kernel(self, window, cap, query, *rest):
        return stock(self, window, cap, query * torch.ones(query.shape[-1]), *rest)

    monkeypatch.setattr(layout.Layout, "kernel", kernel)
    with pytest.raises(AssertionError, match="mul mixed devices at etude"), pretending():
        tiny.engine(name, hardware={"device": "cuda", "path": "blocks"})


def test_numpy_on_another_thread_is_caught():
    with pytest.raises(AssertionError, match="NumPy"), pretending():
        thread = threading.Thread(target=torch.ones(2, device=CUDA).numpy)
        thread.start()
        thread.join()


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda x: x + to_device(np.ones(4), CUDA), 0),
        (lambda x: x * torch.tensor(2.0) + torch.arange(4, device=x.device), 0),
        (lambda x: torch.ones(4).to(x.device, non_blocking=True), 1),
        (lambda x: torch.tensor([1], device=x.device), 1),
        (lambda x: x.new_tensor([1]), 1),
        (lambda x: x.copy_(torch.ones(4)), 1),
        (lambda x: x[[0, 2]], 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.unique(), 1),
        (lambda x: x.cpu().numpy(), 1),
        (lambda x: (x.tolist(), x[0].item(), bool(x.any())), 3),
    ],
)
def test_waits_are_counted(work, waits):
    with pretending() as device, device.counting() as counts:
        work(torch.ones(4, device=CUDA))
    assert len(counts.waits) == waits


def test_launches_and_bytes_read_are_counted():
    with pretending() as device:
        cache, rows = torch.zeros(10, 4, device=CUDA), torch.arange(3, device=CUDA)
        with device.counting(watched=[cache]) as counts:
            cache.index_copy_(0, rows, cache.index_select(0, rows))
            cache[:5].sum()
    assert counts.bytes_read == (3 + 5) * 4 * 4
    assert [launch.name for launch in counts.launches] == ["index_select", "index_copy_", "sum"]
    assert counts.launches[0].shapes == ((10, 4), (3,), (3, 4))
