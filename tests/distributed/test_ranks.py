"""Two ranks over gloo give what one gives, with whole models and with FSDP2."""

import gc
import os
import random
import tempfile
import zlib
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path

import pytest
import tiny
import torch
from helpers import ROOT
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM

from etude.core.policy import ACTOR, FROZEN, Option, Tokens
from etude.core.update import Example, Role, Update
from etude.core.value import Head, ValueUpdate
from etude.distributed.launch import spawned
from etude.distributed.learner_group import LearnerGroup
from etude.engine.engine import Engine
from etude.engine.parallel.load_balance import balanced, tree_size
from etude.engine.parallel.ranks import Ranks
from etude.engine.settings import HardwareSettings, ModelSettings, OptimSettings
from etude.engine.training.learner import Learner
from etude.losses.policy_gradient import Clipped, PolicyLoss
from etude.losses.value import BradleyTerry, Squared
from etude.utils.errors import RunError
from etude.utils.variables import environment
from tests.engine.test_critics import QUERIES, TARGETS
from tests.engine.test_learner import EXAMPLES, Preference, weighed
from tests.engine.test_teacher import ForwardKl

pytestmark = pytest.mark.xdist_group("ranks")

ROLES = [
    Role(ACTOR, max_grad_norm=0.05),
    Role(FROZEN, trained=False),
    Role("critic", head=Head(("v", "q"), 2)),
    Role("reader", head=Head(("v", "q"), 2, on=FROZEN)),
]
OPTIONS = (Option((7, 8), 1), Option((9,), 1), Option((7, 10, 11), 2))
LISTED = [
    Example(tokens=Tokens((20, 21, n), (9,), (-1.0,), options=OPTIONS), advantage=n - 30.5, unit=n)
    for n in (30, 31)
]
WEIGHED = weighed([replace(e, entropy_bonus=0.01) for e in (*EXAMPLES, *LISTED)], "episode-mean")
UPDATES = {
    "tokens": Update(ACTOR, WEIGHED, PolicyLoss(Clipped(0.9, 9))),
    "episodes": Update(ACTOR, WEIGHED, PolicyLoss(Clipped(0.9, 9, unit="episode"))),
    "pairs": Update(ACTOR, WEIGHED, Preference()),
    "values": ValueUpdate("critic", TARGETS[:40], Squared()),
    "ranked": ValueUpdate("critic", TARGETS[:40], BradleyTerry()),
    "stored": ValueUpdate("reader", TARGETS[:40], Squared()),
}
LAYOUTS = {
    "lora": ("lora", {}),
    "full": ("full", {}),
    "sharded lora": ("lora", {"shard": True}),
    "sharded full": ("full", {"shard": True}),
    "sharded, recomputed": ("full", {"shard": True, "recompute": True}),
    "sharded, plain": ("full", {"shard": True, "path": "plain"}),
}


@pytest.fixture(scope="module")
def pair():
    hardware = HardwareSettings(device="cpu", learners=2, threads=1)
    folders = [
        Path(__file__).parent,
        ROOT,
        ROOT / "tests/support",
        ROOT / "src",
        os.environ.get("PYTHONPATH", ROOT),
    ]
    with environment({"PYTHONPATH": os.pathsep.join(map(str, folders))}), spawned(hardware) as ranks:
        yield ranks


def load(model, hardware, roles, rank):
    """Weights that start at zero are moved, or others would have no gradient."""
    rank.engine = Engine(model, hardware, roles, 0, rank.ranks)
    for weights in rank.engine.weights.values():
        for name, weight in weights.items():
            if weight.requires_grad and ("lora_B" in name or "value_head" in name) and not weight.any():
                generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
                weight.data += 0.05 * torch.randn(weight.shape, generator=generator)


def group_of(ranks, train="lora", name=None, roles=ROLES, **hardware):
    model = ModelSettings(name=name or tiny.model(), train=train, lora_layers=2, lora_rank=4)
    usual = {"device": "cpu", "precision": "fp32", "cache_gb": 0.02, "pack_tokens": 25}
    learners = LearnerGroup(ranks, ExitStack())
    learners.all(partial(load, model, HardwareSettings(**usual | hardware), roles))
    learners.enter(roles, 1e-3, OptimSettings(warmup_steps=0))
    return learners


def whole(learners, role, part):
    """`part` of each weight. Rows are put together, and what is not cut must be equal on all ranks."""
    each = learners.all(lambda m: {n: part(m, w) for n, w in m.engine.weights[role].items()})
    cut = learners.engine.shard_spec.names.get(role, ())
    for name in each[0].keys() - cut:
        torch.testing.assert_close(each[-1][name], each[0][name], atol=0, rtol=0)
    found = {name: tensor for name, tensor in each[0].items() if tensor is not None}
    return {n: torch.cat([own[n] for own in each]) if n in cut else t.clone() for n, t in found.items()}


def gradient(learners, shares):
    work = Learner.value_gradient if isinstance(shares[0], ValueUpdate) else Learner.gradient
    report, *_ = learners.each(lambda rank, share: work(rank.learner, share), shares)
    return whole(learners, shares[0].role, lambda rank, weight: weight.grad), torch.tensor(report.loss)


def weights(learners, role=ACTOR):
    return whole(learners, role, lambda rank, weight: weight.detach())


def lopsided(update):
    """One unit and the rest, then all on the second rank, then all on the first."""
    field = "targets" if isinstance(update, ValueUpdate) else "examples"
    items = getattr(update, field)
    few = [item for item in items if item.unit == 1]
    rest = [item for item in items if item.unit != 1]
    return [
        [replace(update, **{field: own}) for own in cut] for cut in ((few, rest), ([], items), (items, []))
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_give_the_gradient_of_one_with_even_uneven_and_empty_shares(pair, layout):
    train, hardware = LAYOUTS[layout]
    one, two = group_of(Ranks(), train), group_of(pair, train, **hardware)
    assert bool(two.engine.shard_spec.names.get(ACTOR)) == (train == "full" and "sharded" in layout)
    for name, update in UPDATES.items():
        if "," in layout and name not in ("episodes", "ranked"):
            continue
        expected = gradient(one, [update])
        assert max(each.abs().max() for each in expected[0].values()) > 1e-3
        divided = two.divided_targets if isinstance(update, ValueUpdate) else two.divided
        for shares in (divided(update), *lopsided(update)):
            torch.testing.assert_close(gradient(two, shares), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("layout", list(LAYOUTS)[:4])
def test_two_ranks_step_score_and_copy_as_one_does(pair, layout):
    train, hardware = LAYOUTS[layout]
    found = []
    for ranks in (Ranks(), pair):
        learners = group_of(ranks, train, name=tiny.model(tie_word_embeddings=True), **hardware)
        turns = [example.tokens for example in WEIGHED]
        before = learners.logprobs(ACTOR, turns)
        reports = [learners.update(UPDATES[name]) for name in ("tokens", "values", "pairs")]
        assert learners.update(replace(UPDATES["tokens"], examples=[])).skipped == "empty"
        assert reports[0].grad_norm > ROLES[0].max_grad_norm and learners.logprobs(ACTOR, turns) != before
        scores = [learners.logprobs(role, turns) for role in (ACTOR, FROZEN)]
        metrics = [(r.turns, r.grad_norm, sorted(r.metrics["kl_old"])) for r in reports]
        found.append(
            (scores, learners.values("critic", QUERIES[:9]), metrics, learners.logprobs(ACTOR, turns[:1]))
        )
        assert learners.whole(ACTOR).keys() == weights(learners).keys()
        torch.testing.assert_close(learners.whole(ACTOR), weights(learners), atol=0, rtol=0)
    torch.testing.assert_close(found[1], found[0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("layout", ["lora", "sharded full"])
def test_two_ranks_distil_from_a_teacher_as_one_does(pair, layout):
    train, hardware = LAYOUTS[layout]
    roles = [Role(ACTOR), Role("teacher", model=tiny.model("mistral", hidden_size=48), trained=False)]
    found, turns = [], [example.tokens for example in WEIGHED]
    for ranks in (Ranks(), pair):
        learners = group_of(ranks, train, roles=roles, **hardware)
        taught, own = (learners.top_k(role, turns, 3) for role in ("teacher", ACTOR))
        examples = [replace(e, top_k=top) for e, top in zip(WEIGHED, taught, strict=True)]
        update = Update(ACTOR, examples, ForwardKl())
        states = [learners.hidden_states(role, turns) for role in ("teacher", ACTOR)]
        shares = (learners.divided(update), lopsided(update)[1] if ranks is pair else [update])
        found.append((taught, own, states, [gradient(learners, each) for each in shares]))
    torch.testing.assert_close(found[1], found[0], atol=1e-5, rtol=1e-4)


def test_a_sharded_checkpoint_opens_at_any_world_size(pair, tmp_path):
    def state(learners):
        def moment(key):
            return lambda rank, weight: rank.learner.optimizers[ACTOR].state[weight][key]

        return weights(learners), weights(learners, "critic"), whole(learners, ACTOR, moment("exp_avg_sq"))

    name = tiny.model(vocab_size=tiny.VOCABULARY + 1)  # Its rows do not divide evenly.
    learners = group_of(pair, "full", name, shard=True)
    for update in ("tokens", "values"):
        learners.update(UPDATES[update])
    expected = state(learners)
    for number, (ranks, shard) in enumerate([(Ranks(), False), (pair, True), (pair, False)]):
        (folder := tmp_path / str(number)).mkdir()
        learners.save(folder)
        assert (folder / "actor.shard-2-of-2.safetensors").exists() == (number != 1)
        learners = group_of(ranks, "full", name, shard=shard)
        learners.load(folder, {})
        torch.testing.assert_close(state(learners), expected, atol=0, rtol=0)
    (folder / "actor.shard-1-of-2.safetensors").unlink()
    with pytest.raises(RunError, match=r"shard-1-of-2\.safetensors is damaged"):
        learners.load(folder, {})


def saved_in(dtype, family="llama", **config):
    """A tiny model's folder, with its weights in `dtype`."""
    folder = tempfile.mkdtemp(dir=".")
    AutoModelForCausalLM.from_pretrained(tiny.model(family, **config), dtype=dtype).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(Path(folder).absolute())


def peak_while_loading(model, shard, rank):
    """The most bytes that PyTorch had allocated. The memory map of the model's file is left out."""
    hardware = HardwareSettings(device="cpu", precision="fp32", cache_gb=1e-3, shard=shard, path="plain")
    gc.collect()  # Or the end of an earlier engine would be counted.
    # The profiler sees only its own thread.
    with (
        environment({"HF_DEACTIVATE_ASYNC_LOAD": "1"}),
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen,
    ):
        rank.engine = Engine(model, hardware, ROLES[:2], 0, rank.ranks)
    events = sorted(seen.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    sizes = [event.nbytes() for event in events if event.name() == "[memory]"]
    mapped = Path(model.name, "model.safetensors").stat().st_size
    return max(accumulate(size for size in sizes if abs(size) != mapped))


def test_no_rank_holds_a_whole_model_or_its_reference_while_it_loads(pair):
    name = saved_in(torch.bfloat16, num_hidden_layers=12, hidden_size=64, intermediate_size=256)
    model, size = ModelSettings(name=name, train="full"), 2 * Path(name, "model.safetensors").stat().st_size
    (whole,) = LearnerGroup(Ranks(), ExitStack()).all(partial(peak_while_loading, model, False))
    peaks = LearnerGroup(pair, ExitStack()).all(partial(peak_while_loading, model, True))
    # Each rank ends with half of the actor and half of the reference.
    assert [peak / size for peak in (whole, *peaks)] == pytest.approx([2, 1.05, 1.05], abs=0.08)


@pytest.mark.parametrize("kind", ["bf16", "misdeclared", "recurrent", "hybrid"])
def test_shards_have_the_numbers_of_the_whole_model_whatever_its_files_hold(pair, kind):
    if kind == "misdeclared":
        config = Path(name := saved_in(torch.float32), "config.json")
        config.write_text(config.read_text().replace("float32", "bfloat16"))
    elif kind == "hybrid":
        name = saved_in(torch.bfloat16, "lfm2")
    else:  # Gemma scales its embeddings by a buffer, and the other fails the self-check.
        name = saved_in(torch.bfloat16, "gemma2" if kind == "bf16" else "mamba")
    one, two = (group_of(ranks, "full", name, ROLES[:2], shard=True) for ranks in (Ranks(), pair))
    assert one.engine.fallback == two.engine.fallback and bool(one.engine.fallback) == (kind == "recurrent")
    torch.testing.assert_close(weights(two), weights(one), atol=0, rtol=0)
    update, turns = UPDATES["tokens"], [example.tokens for example in WEIGHED]
    torch.testing.assert_close(
        gradient(two, two.divided(update)), gradient(one, [update]), atol=1e-5, rtol=1e-5
    )
    torch.testing.assert_close(two.logprobs(FROZEN, turns), one.logprobs(FROZEN, turns), atol=1e-5, rtol=1e-5)


def test_a_fault_on_one_rank_fails_the_update_on_all_and_changes_nothing(pair):
    learners = group_of(pair)
    before, good = weights(learners), UPDATES["tokens"]
    broken = replace(good, examples=[replace(good.examples[1], advantage=[1.0] * 99)])
    with pytest.raises(RunError, match="99 advantages"):
        learners.each(lambda rank, share: rank.learner.update(share), [good, broken])
    poisoned = replace(good, examples=[replace(good.examples[1], advantage=float("nan"))])
    reports = learners.each(lambda rank, share: rank.learner.update(share), [good, poisoned])
    assert [report.skipped for report in reports] == ["nonfinite"] * 2
    torch.testing.assert_close(weights(learners), before, atol=0, rtol=0)


def test_shares_are_balanced_by_computed_tokens_and_not_by_rows():
    stem = tuple(range(100, 300))
    siblings = [(*stem, n) for n in range(60)]
    loners = [(n,) * 130 for n in (1, 2)]
    assert balanced(siblings + loners, range(62), 2) == [[60, 61], list(range(60))]


@pytest.mark.parametrize("seed", range(20))
def test_shares_hold_every_sequence_once_keep_units_whole_and_are_near_even(seed):
    rng = random.Random(seed)
    prompts = [tuple(rng.choices(range(50), k=rng.randint(20, 60))) for _ in range(rng.randint(1, 40))]
    episodes = [rng.choice(prompts) + tuple(rng.choices(range(50), k=30)) for _ in range(rng.randint(0, 150))]
    sequences = [episode[: len(episode) - cut] for episode in episodes for cut in (0, 10, 20)]
    units, count = [n // 3 for n in range(len(sequences))], rng.randint(2, 9)
    shares = balanced(sequences, units, count)
    assert len(shares) == count and sorted(n for share in shares for n in share) == list(range(len(units)))
    assert sum(len({units[n] for n in share}) for share in shares) == len(episodes)
    largest = max(tree_size([sequences[n] for n in share]) for share in shares)
    assert largest <= tree_size(sequences) / count + 2 * 90
