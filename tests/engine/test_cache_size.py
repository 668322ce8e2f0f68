"""The KV cache follows free memory, counts who shares the device, and yields to updates on a GPU."""

import json
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import tiny
import torch
from helpers import recipe, small_run
from pretend_device import pretending

import etude
from etude.collect.runner import Runner
from etude.core.policy import ACTOR
from etude.core.update import Role, Update
from etude.distributed import sharing
from etude.distributed.build import assemble
from etude.engine.device import capacity, hardware, memory_plan
from etude.engine.device.cache_size import IDLE_CACHE_BYTES, gpu_cache_bytes, host_cache_bytes
from etude.engine.device.capacity import GIB, HOST
from etude.engine.forward.kv_store import MAX_SLOTS, KVStore
from etude.engine.parallel.ranks import Ranks
from etude.engine.settings import HardwareSettings, ModelSettings
from etude.engine.training.learner import Learner
from etude.losses.policy_gradient import Likelihood, PolicyLoss
from tests.engine.test_learner import EXAMPLES

UPDATE = Update(ACTOR, EXAMPLES, PolicyLoss(Likelihood()))
# Compiled attention takes no narrower heads.
WIDE = {"head_dim": 16}


@pytest.fixture
def host(monkeypatch):
    """Sets the machine's total and available GiB. It has no cgroup until the file `own` names one."""
    monkeypatch.setattr(capacity, "GROUPS", Path())
    monkeypatch.setattr(capacity, "OWN_GROUPS", Path("own"))

    def set_memory(total, available):
        memory = SimpleNamespace(total=int(total * GIB), available=int(available * GIB))
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)

    return set_memory


@pytest.fixture(params=["pretend", "cuda"])
def on_a_device(request):
    with ExitStack() as stack:
        tiny.require("cuda") if request.param == "cuda" else stack.enter_context(pretending())
        yield {"device": "cuda", "path": "blocks"}


@pytest.mark.parametrize(
    ("total", "available", "caches", "size"),
    [(7.6, 5, 1, 1), (15.5, 12, 1, 2), (62, 60, 1, 8), (62, 60, 3, 4), (62, 4, 1, 1), (7.6, 0.5, 1, 0.25)],
)
def test_the_hosts_caches_leave_most_of_its_memory(host, total, available, caches, size):
    host(total, available)
    assert host_cache_bytes(HOST, GIB, caches) == size * GIB


@pytest.mark.parametrize(
    ("own", "limit", "stat"),
    [
        ("0::/job/step", "job/memory.max", "anon {}\nfile 9000000000\n"),
        ("4:memory:/job", "memory/job/memory.limit_in_bytes", "total_rss {}\ntotal_cache 9000000000\n"),
    ],
    ids=["cgroup 2", "cgroup 1"],
)
def test_a_containers_limit_counts_with_what_it_uses_but_not_its_cached_files(host, own, limit, stat):
    host(500, 400)
    Path("own").write_text(own)
    Path(limit).parent.mkdir(parents=True)
    Path(limit).write_text(str(16 * GIB))
    for used, size in ((1, 4), (13, 1)):
        Path(limit).with_name("memory.stat").write_text(stat.format(used * GIB))
        assert host_cache_bytes(HOST, 0) == size * GIB


def test_the_processes_of_a_run_divide_the_host(host):
    host(64, 60)
    model = ModelSettings(name=tiny.model())
    cases = [
        ({}, 1),
        ({"staleness": 1}, 1),
        ({"rollout_workers": 3}, 1),
        ({"shard": True}, 4),
        ({"cache_gb": 3}, 4),
    ]
    sizes = [
        sharing.with_host_cache(model, HardwareSettings(device="cpu", **s), n).cache_gb for s, n in cases
    ]
    assert sizes == [16, 8, 4, 2, 3]


def test_a_run_on_the_host_keeps_its_cache_where_other_memory_is_free(host, monkeypatch, capsys):
    sizes, build = [], KVStore.__init__
    monkeypatch.setattr(KVStore, "__init__", lambda *a: sizes.append(a[2].cache_bytes / GIB) or build(*a))
    host(2, 2)
    etude.train(**small_run("run", steps=0))
    host(1, 0.4)
    etude.train(resume="run")
    assert "KV cache of 0.5 GiB, and 0.4 GiB are free" in capsys.readouterr().err
    info = json.loads(Path("run/run.json").read_text())
    assert info["hardware"].pop("cache_gb") == 0.5 and "cache_gb" not in Path("run/recipe.toml").read_text()
    Path("run/run.json").write_text(json.dumps(info))  # As a release wrote it.
    etude.train(resume="run")
    etude.train(resume="run", hardware={"cache_gb": 0.125})
    assert sizes == [0.5, 0.5, 1, 0.125]


def test_a_devices_cache_takes_most_of_it_but_for_helpers_and_frozen_layers():
    room, needed = 70 * GIB, 3 * GIB
    assert gpu_cache_bytes(room, needed, "both", 0) == 60 * GIB
    assert gpu_cache_bytes(room, needed, "helper", 0) == 7.5 * GIB
    assert gpu_cache_bytes(room, needed, "both", 0.5) == 35 * GIB
    assert gpu_cache_bytes(needed, needed, "both", 0) == IDLE_CACHE_BYTES


def test_five_workers_that_load_at_once_leave_their_learner_what_it_claimed(monkeypatch):
    weights, device = 3 * GIB, torch.device("cuda", 0)
    monkeypatch.setattr(sharing, "current_gpu", lambda: "shared")
    monkeypatch.setattr(memory_plan, "free_memory", lambda device: 70 * GIB)
    monkeypatch.setattr(memory_plan, "memory_of", lambda device: 80 * GIB)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: weights)
    beside, apart = (sharing.share_of_worker(1 / 5, {gpu: 0.5}).room(device) for gpu in ("shared", "other"))
    held = weights + memory_plan.CONTEXT_BYTES
    assert (5 * (held + beside), 5 * (held + apart)) == pytest.approx((40 * GIB, 80 * GIB))


def test_an_update_has_the_memory_of_the_trained_layers_and_the_frozen_ones_survive(on_a_device):
    engine, requests = (
        tiny.engine(tiny.model(**WIDE), hardware=on_a_device),
        [tiny.ask("hello", max_tokens=2)],
    )
    store, first = engine.runner.cache.store, tiny.sample(engine, requests)[0].tokens
    whole, frozen, generation = sum(x.nbytes for x in store.tensors), store.layers[0].keys, store.generation
    assert engine.logprobs(ACTOR, [first]) and store.generation == generation
    Learner(engine, [Role(ACTOR)], 1e-3).gradient(UPDATE)  # The weights keep their version.
    assert [len(layer.keys) for layer in store.layers.values()] == [store.capacity, 0, 0] and not len(
        store.last_hidden
    )
    store.reserve()
    for tensor in store.tensors[2:-1]:
        tensor.fill_(torch.nan)
    with engine.roles.use(ACTOR) as model:
        lowest, calls = next(m for name, m in model.named_modules() if name.endswith(".0.mlp")), []
    lowest.register_forward_hook(lambda *_: calls.append(1))
    assert tiny.sample(engine, requests)[0].tokens.logprobs == pytest.approx(first.logprobs, abs=1e-4)
    assert not calls and store.layers[0].keys is frozen and sum(x.nbytes for x in store.tensors) == whole


def test_scoring_that_runs_out_of_memory_takes_the_caches_before_it_halves_its_budget():
    with pretending():
        engine = tiny.engine(hardware={"device": "cuda", "path": "blocks", "pack_tokens": 256})
        store = engine.runner.cache.store

        def work():
            if len(store.last_hidden):
                raise torch.OutOfMemoryError("CUDA out of memory")
            return engine.runner.pack_tokens

        with torch.no_grad():
            assert engine.backbones[ACTOR].attempt(ACTOR, work) == 256


def test_a_replica_that_samples_during_updates_keeps_its_cache_and_leaves_them_room():
    settings = {"hardware.device": "cuda", "hardware.path": "blocks", "hardware.staleness": 1}
    given = recipe(**small_run("run", **settings))
    with pretending(memory=GIB), ExitStack() as stack:
        first = assemble(
            given, stack.enter_context(Runner(given.env, given.agent)), Ranks(), stack, print
        ).learners.first
        learner, replica = first.engine, first.worker._source._engine
        learner.backbones[ACTOR].make_room()
        assert len(replica.runner.cache.store.last_hidden) and not len(learner.runner.cache.store.last_hidden)
    assert GIB / 4 < replica.memory.cache_bytes < 0.9 * (GIB - learner.memory.update_bytes)


def test_alone_on_cuda_the_cache_fills_the_device_and_comes_back_after_each_update():
    tiny.require("cuda")
    name = tiny.model(head_dim=128, num_key_value_heads=4, num_hidden_layers=8)
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0]
    settings = {"device": "cuda", "path": "blocks", "cache_gb": None}
    engine = tiny.engine(name, train="full", hardware=settings)
    learner = Learner(engine, [Role(ACTOR)], 1e-3)
    for _ in range(2):
        tiny.sample(engine, [tiny.ask("hello", max_tokens=2)])
        assert engine.runner.capacity < MAX_SLOTS and torch.cuda.mem_get_info()[0] < 0.3 * free
        learner.update(UPDATE)
        assert torch.cuda.mem_get_info()[0] > 0.7 * free


@pytest.mark.parametrize(("chip", "dtype"), [("Apple M1 Pro", torch.float32), ("Apple M4", torch.bfloat16)])
def test_apples_device_is_taken_only_by_name_and_within_what_metal_recommends(monkeypatch, host, chip, dtype):
    host(32, 20)
    calls = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: chip)
    monkeypatch.setattr(torch.mps, "set_per_process_memory_fraction", calls.append)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: calls.append("emptied"))
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 21 * GIB)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 3 * GIB)
    assert hardware.choose_device("auto") == HOST
    chosen = hardware.choose_hardware(HardwareSettings(device="mps"))
    assert chosen.dtype == dtype and capacity.free_memory(chosen.device) == 18 * GIB
    assert calls == [1.0, "emptied"] and host_cache_bytes(chosen.device, 3 * GIB) == 4 * GIB
    with pytest.raises(etude.UsageError, match=r"there are 21\.0 GiB on the device mps"):
        capacity.require_room("It", 22 * GIB, chosen.device, "")
