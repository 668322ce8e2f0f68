"""The tree path against the plain one, and the self-check that chooses between them."""

import random

import pytest
import tiny
import torch
from helpers import lines, small_run

import etude
from etude.core.policy import ACTOR, Tokens
from etude.core.update import Example, Role, Update
from etude.engine.forward import self_check, tree_runner
from etude.engine.forward.packing import merge, split_into_packs
from etude.engine.kernels.attention.blocks import BlockAttention
from etude.engine.training.learner import Learner
from etude.losses.aggregation import weigh
from etude.losses.policy_gradient import Clipped, PolicyLoss

FAMILIES = ["llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "gpt2"]
PLAIN = {"path": "plain"}


def random_turns(seed, count=14, longest=9):
    """Turns that branch off earlier ones at random places, some free and some constrained."""
    rng = random.Random(seed)
    pasts, turns = [()], []
    for _ in range(count):
        past = rng.choice(pasts)
        added = tuple(rng.randrange(5, 9) for _ in range(rng.randint(1, longest)))
        prompt = past[: rng.choice([len(past), rng.randint(0, len(past))])] + added
        reply = tuple(rng.randrange(5, 9) for _ in range(rng.randint(1, 4)))
        allowed = tuple(tuple(sorted({t, *rng.sample(range(5, 30), rng.choice([0, 1, 3]))})) for t in reply)
        logprobs = tuple(-rng.uniform(0.5, 5) for _ in reply)
        turns.append(Tokens(prompt, reply, logprobs, rng.choice([None, allowed]), rng.choice([1.0, 0.7])))
        pasts.append(prompt + reply)
    return turns


def nested_turns():
    """A system prompt, two tasks below it and three episodes below each, with a turn inside each stretch."""
    turns = []
    for task in (10, 11):
        for episode in (12, 13, 14):
            ids = tuple(token + n % 3 for token in (5, task * 3, episode * 5) for n in range(40))
            turns += [Tokens(ids[:end], ids[end : end + 3], (-5.5,) * 3) for end in (38, 78, 100, 117)]
    return turns


def outcome(engine, turns, unit="token", entropy_bonus=0.1):
    """Log-probabilities, loss and gradient. Without an entropy bonus, a frozen head is read in chunks."""
    rng = random.Random(0)
    examples = [
        Example(
            tokens=turn,
            advantage=rng.gauss(0, 1),
            entropy_bonus=entropy_bonus,
            reference_logprobs=turn.decision_logprobs,
        )
        for turn in turns
    ]
    units = [examples[n::4] for n in range(4)]
    update = Update(ACTOR, weigh(units, "episode-mean"), PolicyLoss(Clipped(0.9, 5.0, unit=unit), kl=0.01))
    report = Learner(engine, [Role(ACTOR)], 1e-3).backward(update)
    logprobs = torch.tensor([value for turn in engine.logprobs(ACTOR, turns) for value in turn])
    return logprobs, torch.tensor(report.loss), tiny.take_gradient(engine).cpu()


def assert_same(found, expected):
    assert expected[2].abs().max() > 1e-2
    for a, b in zip(found, expected, strict=True):
        torch.testing.assert_close(a, b, atol=1e-4, rtol=0)


@pytest.mark.parametrize("train", ["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_paths_agree_on_random_trees(family, train):
    fast = tiny.engine(tiny.model(family), train=train, hardware={"pack_tokens": 40})
    plain = tiny.engine(tiny.model(family), train=train, hardware=PLAIN)
    assert (fast.runner.name, fast.fallback, plain.runner.name) == ("tree", None, "plain")
    for seed in range(3):
        turns, unit = random_turns(seed), ["token", "turn", "episode"][seed]
        assert_same(outcome(fast, turns, unit), outcome(plain, turns, unit))
    assert_same(outcome(fast, turns, unit, 0.0), outcome(plain, turns, unit, 0.0))
    assert fast.runner.computed < plain.runner.computed


@pytest.mark.parametrize("family", FAMILIES)
def test_paths_sample_alike_and_the_update_reuses_frozen_layers(family):
    fast, plain = (tiny.engine(tiny.model(family), hardware=hardware) for hardware in ({}, PLAIN))
    requests = [
        tiny.ask("a shared start " + "z" * (n % 3), n, max_tokens=3 + n, choices=choices)
        for n in range(6)
        for choices in (None, ("1", "10", "go on", "go back"))
    ]
    turns = [reply.tokens for reply in tiny.sample(fast, requests)]
    for found, expected in zip(turns, tiny.sample(plain, requests), strict=True):
        assert found.reply_ids == expected.tokens.reply_ids
        assert found.logprobs == pytest.approx(expected.tokens.logprobs, abs=1e-4)

    with fast.roles.use(ACTOR) as model:
        lowest = next(m for name, m in model.named_modules() if name.endswith(".0.mlp"))
    calls = []
    lowest.register_forward_hook(lambda *_: calls.append(1))
    assert_same(outcome(fast, turns), outcome(plain, turns))
    assert not calls


def test_long_trees_are_split_into_blocks_with_the_same_result():
    turns = random_turns(0, count=8, longest=330)
    name = tiny.model("gemma3_text", max_position_embeddings=4096)
    fast = tiny.engine(name, hardware={"pack_tokens": 4096})
    assert_same(outcome(fast, turns), outcome(tiny.engine(name, hardware=PLAIN), turns))


def test_attention_cost_is_linear_in_the_number_of_branches():
    def pairs(branches):
        tree = merge([(0,) * 20 + (n,) * 50 for n in range(1, branches + 1)])
        return sum(mask.numel() for mask in BlockAttention(tree.spans, None, None, 1, torch.ones(1)).masks)

    assert pairs(100) < 11 * pairs(10)


def test_equal_contexts_and_earlier_turns_are_computed_once():
    engine = tiny.engine()
    before = engine.runner.computed
    replies = tiny.sample(engine, [tiny.ask("hello", seed, choices=("x", "y")) for seed in range(50)])
    assert {reply.text for reply in replies} == {"x", "y"}
    assert engine.runner.computed - before == len(replies[0].tokens.prompt_ids)
    before = engine.runner.computed
    tiny.sample(engine, [tiny.ask("hello!", choices=("x", "y"))])
    assert engine.runner.computed - before == len("!") + 3


def test_a_small_cache_evicts_and_gives_the_same_replies():
    small, plain = tiny.engine(hardware={"cache_gb": 4e-5}), tiny.engine(hardware=PLAIN)
    assert 40 < small.runner.capacity < 80
    requests = [tiny.ask(f"{n % 7} is a number, {n % 2}", n, max_tokens=8) for n in range(30)]
    turns = [reply.tokens for reply in tiny.sample(small, requests)]
    assert [t.reply_ids for t in turns] == [reply.tokens.reply_ids for reply in tiny.sample(plain, requests)]
    assert_same(outcome(small, turns), outcome(plain, turns))
    with pytest.raises(etude.RunError, match="cache_gb"):
        tiny.sample(small, [tiny.ask("z" * 100)])


def test_a_model_that_cannot_run_as_a_tree_falls_back_and_trains(capsys):
    etude.train(**small_run("run", **{"model.name": tiny.model("mamba"), "env.free": True}))
    assert "stock path" in capsys.readouterr().err
    for step in lines("run/metrics.jsonl"):
        assert step["updates"] == 2 and step["grad_norm"] > 0 and step["gap"] < 1e-4


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_self_check_finds_recurrence_that_no_config_declares(precision, monkeypatch):
    monkeypatch.setattr("etude.engine.forward.hf_forward.recurrent_modules", lambda layers: [])
    assert (
        "outside the attention" in tiny.engine(tiny.model("lfm2"), hardware={"precision": precision}).fallback
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_self_check_finds_wrong_logits(precision, monkeypatch):
    assert tiny.engine(hardware={"precision": precision}).fallback is None
    right = tree_runner.output_logits
    monkeypatch.setattr(tree_runner, "output_logits", lambda *given: 1.5 * right(*given))
    engine = tiny.engine(hardware={"precision": precision})
    assert engine.runner.name == "stock" and "differ" in engine.fallback


def test_a_bug_in_the_fast_runner_is_named_and_on_cuda_is_an_error(monkeypatch):
    monkeypatch.setattr(tree_runner, "output_logits", lambda *given: {}["oops"])
    assert "KeyError: 'oops'" in tiny.engine().fallback
    monkeypatch.setattr(self_check, "STRICT_DEVICES", ("cpu",))
    with pytest.raises(etude.RunError, match=r"KeyError: 'oops'.*hardware\.path=plain"):
        tiny.engine()
    assert "replace its attention" in tiny.engine(tiny.model("mpt")).fallback


def test_the_self_check_finds_a_window_that_only_the_mask_knows():
    assert "sliding window" in tiny.engine(tiny.model("llama", sliding_window=500)).fallback


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_flex_attention_agrees_with_the_plain_path_on_a_split_tree(family):
    """Forward only: on a CPU, PyTorch has no backward pass for it."""
    fast, plain = (tiny.engine(tiny.model(family), hardware=h) for h in ({"pack_tokens": 60}, PLAIN))
    fast.runner.flex = True
    turns = nested_turns()
    assert any(pack.prefix_ends for pack in split_into_packs([turn.prompt_ids for turn in turns], 60))
    for found, expected in zip(fast.logprobs(ACTOR, turns), plain.logprobs(ACTOR, turns), strict=True):
        assert found == pytest.approx(expected, abs=1e-4)
