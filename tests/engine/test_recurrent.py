"""Recurrent layers on the tree path, and the stock path for models that cannot take it."""

import random
from dataclasses import replace

import pytest
import tiny
import torch
from families import model_of
from family_table import same_gradients, same_replies
from helpers import final_state, lines, small_run

import etude
from etude.core.policy import Request
from etude.engine.forward.sequence import RunningSequence
from tests.engine.test_runners import PLAIN, nested_turns, outcome, random_turns

HYBRIDS = ["LFM2", "Qwen3-Next", "Granite 4"]


def pair(name, hardware=None, **settings):
    return [tiny.engine(model_of(name), hardware=each, **settings) for each in (hardware, PLAIN)]


@pytest.mark.parametrize("settings", [{"lora_layers": 3}, {"train": "full"}])
@pytest.mark.parametrize("name", HYBRIDS)
def test_gradients_cross_forks_that_lie_a_token_apart_and_the_edges_of_chunks(name, settings):
    fast, plain = pair(name, {"pack_tokens": 32}, **settings)
    assert fast.fallback is None
    turns = random_turns(2, count=24, longest=2) + nested_turns()
    assert same_gradients(fast, plain, turns)
    fast.runner.chunking = replace(fast.runner.chunking, budgets=1, held_bytes=0)
    assert same_gradients(fast, plain, turns)
    assert same_gradients(
        tiny.engine(model_of(name), hardware={"pack_tokens": 60, "recompute": True}, **settings), plain, turns
    )


@pytest.mark.parametrize("cache_gb", [0.02, 1e-4])
@pytest.mark.parametrize("name", ["LFM2", "Qwen3-Next", "Jamba", "BLOOM"])
def test_sequences_that_fork_end_and_return_at_random_get_the_plain_paths_logits(name, cache_gb):
    fast, plain = pair(name, {"pack_tokens": 9, "cache_gb": cache_gb})
    rng, pasts, running = random.Random(0), [(5, 6, 7)], []
    model, reference = fast.roles.models()[0], plain.roles.models()[0]
    for round_ in range(40):
        running = [each for each in running if rng.random() < 0.8 and len(each.ids) < 20]
        for each in running:
            each.ids.extend(rng.choices([5, 6], k=rng.choice([1, 1, 1, 3])))
        while len(running) < min(fast.runner.max_running, 3):
            past = rng.choice(pasts)[:16]
            kept = past[: rng.choice([len(past), rng.randint(1, len(past))])]
            running.append(RunningSequence(kept + tuple(rng.choices([5, 6], k=rng.randint(0, 3)))))
        rows = [tuple(each.ids) for each in running]
        pasts += rows
        with torch.no_grad():
            found = fast.runner.logits(model, fast.runner.extend(model, running, round_ // 25, True), None)
            expected = torch.stack([reference(torch.tensor([row])).logits[0, -1] for row in rows])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    if fast.runner.name == "tree":
        states = fast.runner.cache.store.upper_states
        assert 0 < len(states) <= states.capacity


@pytest.mark.parametrize("family", ["llama", "lfm2", "mamba"])
def test_the_cost_of_an_episode_is_linear_in_its_turns(family):
    engine = tiny.engine(tiny.model(family), hardware={"path": "stock"} if family == "llama" else None)
    assert engine.runner.name == ("tree" if family == "lfm2" else "stock")
    before, messages, turns = engine.runner.computed, (), []
    for n in range(12):
        messages += ({"role": "user", "content": f"Turn {n}"},)
        (reply,) = tiny.sample(engine, [Request(messages, n, choices=("go left", "go right", "wait"))])
        messages += ({"role": "assistant", "content": reply.text},)
        turns.append(reply.tokens)
    length, sampled = len(turns[-1].prompt_ids) + len(turns[-1].reply_ids), engine.runner.computed - before
    outcome(engine, turns)
    assert sampled <= length and engine.runner.computed - before - sampled <= 2 * length


def test_the_stock_path_decodes_prompts_of_different_lengths_in_one_batch():
    fast, plain = pair("Mistral", {"path": "stock"})
    passes = []
    fast.roles.models()[0].register_forward_hook(lambda *_: passes.append(1))
    requests = [tiny.ask("z" * n, n, max_tokens=10) for n in range(1, 7)]
    assert same_replies(fast, plain, requests) and len(passes) <= 6 + 9


@pytest.mark.parametrize("name", ["Qwen3-Next", "Jamba"])
def test_a_run_resumes_exactly(name):
    settings = {"model.name": model_of(name), "model.lora_layers": 2, "env.free": True}
    etude.train(**small_run("whole", steps=3, **settings))
    etude.train(**small_run("parts", steps=2, **settings))
    etude.train(resume="parts", steps=3)
    assert final_state("whole") == final_state("parts")
    assert all(step["gap"] < 1e-4 for step in lines("whole/metrics.jsonl"))


@pytest.mark.parametrize("name", [*HYBRIDS, "gpt-oss", "Gemma 4"])
def test_in_bf16_the_tree_path_is_as_near_to_fp32_as_the_plain_one(name):
    fast, plain = (
        tiny.engine(model_of(name), hardware={"precision": "bf16", **each}) for each in ({}, PLAIN)
    )
    assert fast.fallback is None
    turns = random_turns(0)
    exact = outcome(tiny.engine(model_of(name)), turns)
    for found, stock, right in list(zip(outcome(fast, turns), outcome(plain, turns), exact, strict=True))[
        ::2
    ]:
        assert (found - right).norm() < 3 * (stock - right).norm()


def test_the_self_check_finds_a_state_that_is_lost(monkeypatch):
    monkeypatch.setattr("etude.engine.forward.model_checks.scans_from_zero", lambda model: False)
    engine = tiny.engine(model_of("Mamba"))
    assert engine.runner.name == "stock" and "tree path's log-probabilities differ" in engine.fallback
