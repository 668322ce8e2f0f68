"""Budgets, early stopping, callbacks, validation on files, sweeps, and starting from a run."""

import json
import sqlite3
from pathlib import Path

import pytest
import tiny
import torch
from helpers import TOYS, final_state, lines, small_run

import etude
from etude.commands.sweep import combinations
from etude.config import raw
from etude.config.resolve import resolve
from etude.core.policy import Truncation
from etude.engine.logprobs.draw import truncated


@pytest.mark.parametrize(
    ("budget", "steps"), [({"episodes": 18}, 2), ({"tokens": 1}, 1), ({"minutes": 1e-9}, 1)]
)
def test_a_budget_ends_the_run_with_an_evaluation_and_holds_across_a_resume(budget, steps):
    result = etude.train(**small_run("run", steps=9, stop=budget))
    assert (result.steps, result.after.step, result.stages[0].after.step) == (steps,) * 3
    assert f"stop.{next(iter(budget))}" in result.stopped_because
    assert etude.train(resume="run").steps == steps
    longer = etude.train(resume="run", steps=steps + 1, stop=dict.fromkeys(budget, 10**6))
    assert (longer.steps, longer.stopped_because) == (steps + 1, None)


def test_patience_counts_evaluations_since_the_best():
    still = {"method.learning_rate": 1e-12, "eval.every": 2, "stop.patience": 2}
    result = etude.train(**small_run("run", steps=20, **still))
    assert result.steps == 4 and "has not improved" in result.stopped_because
    with pytest.raises(etude.UsageError, match=r"needs eval\.every"):
        etude.train(**small_run("other", **{"stop.patience": 2}))


def test_callbacks_add_metrics_and_may_stop_the_run():
    def longest(metrics, episodes):
        return {"longest": max(len(episode.turns) for episode in episodes)}

    def enough(metrics, episodes):
        if metrics["step"] == 2 and metrics["longest"]:
            raise etude.Stop("that will do")

    result = etude.train(**small_run("run", steps=5, callbacks=[longest, enough]))
    assert (result.steps, result.stopped_because) == (2, "that will do")
    assert lines("run/metrics.jsonl")[0]["longest"] == max(
        len(e.turns) for e in etude.read_episodes("run", 1)
    )
    etude.evaluate("run", episodes=2)
    with pytest.raises(etude.UsageError, match=r"function of \(metrics, episodes\)"):
        etude.train(**small_run("other", callbacks=lambda metrics: None))
    with pytest.raises(etude.RunError, match="cannot have 'success'"):
        etude.train(**small_run("other", callbacks=lambda metrics, episodes: {"success": 1}))


def write_pairs(file, numbers):
    pairs = [{"prompt": f"Number {n}?", "chosen": "yes", "rejected": "no"} for n in numbers]
    Path(file).write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_records_are_held_out_for_a_loss_and_a_preference_accuracy(method):
    write_pairs("pairs.jsonl", [*range(20), *range(20)])
    given = {
        "data": "pairs.jsonl",
        "data.validation": 0.25,
        "eval.every": 2,
        "env.name": None,
        "eval.episodes": None,
    }
    result = etude.train(**small_run("run", method=method, steps=8, **given))
    losses = [step.get("validation_loss") for step in lines("run/metrics.jsonl")]
    assert losses[::2] == [None] * 4 and losses[-1] < losses[1] and result.validation["loss"] == losses[-1]
    assert result.validation["accuracy"] == 1 and result.best_step == 8
    write_pairs("new.jsonl", range(50, 54))
    trained, untrained = (etude.evaluate_records(each, "new.jsonl") for each in ("run", tiny.model()))
    assert (trained.records, trained.accuracy) == (4, 1) and trained.loss < untrained.loss


def test_no_request_is_on_both_sides_and_the_loss_is_the_models_own():
    from etude.setup.stage_data import StageData

    write_pairs("pairs.jsonl", [*range(20), *range(20)])
    data = StageData(resolve({}, raw.from_call({"data": "pairs.jsonl", "data.validation": 0.25})), print)
    trained, held_out = (
        {r.turns[0].messages[0]["content"] for r in side[0]} for side in (data.by_stage, data.validation)
    )
    assert (len(trained), len(held_out), trained & held_out) == (15, 5, set())
    write_pairs("one.jsonl", [0])
    engine = tiny.engine(moved=False)
    prompt, reply = engine.chat.exchange([{"role": "user", "content": "Number 0?"}], (), etude.Reply("yes"))
    ids = torch.tensor([[*prompt, *reply]])
    expected = engine.roles.models()[0](ids, labels=ids.index_fill(1, torch.arange(len(prompt)), -100)).loss
    found = etude.evaluate_records(tiny.model(), "one.jsonl", hardware={"precision": "fp32"})
    assert found.loss == pytest.approx(expected.item(), abs=1e-4)


def test_the_same_command_starts_a_run_and_resumes_it():
    etude.train(**small_run("whole", steps=3))
    etude.train(**small_run("parts", steps=3, **{"stop.episodes": 1}))
    assert etude.train(**small_run("parts", steps=3, **{"stop.episodes": 999})).steps == 3
    assert final_state("whole") == final_state("parts")
    with pytest.raises(etude.UsageError, match=r"already holds a run, and not this one.*seed"):
        etude.train(**small_run("parts", seed=1))


def test_a_sweep_covers_a_stages_field_and_a_cell_is_one_of_its_runs():
    grid = {"stages.0.steps": [1, 2]}
    settings = small_run("grid", steps=1, stages=[{"name": "grpo", "tasks_per_step": 2, "group_size": 2}])
    (second,) = etude.sweep(grid, cell=1, **settings)
    assert [path.name for path in Path("grid").iterdir()] == [second.folder.name] == ["stages.0.steps_2"]
    assert [result.steps for result in etude.sweep(grid, **settings)] == [2, 3]
    with pytest.raises(etude.UsageError, match="from 0 to 1"):
        etude.sweep(grid, cell=2, **settings)
    with pytest.raises(etude.UsageError, match=r"no stages\.3"):
        etude.sweep({"stages.3.steps": [1]}, **settings)
    with pytest.raises(etude.UsageError, match="stages cannot change"):
        etude.train(resume=second.folder, **{"stages.0.group_size": 3})


def test_commas_make_a_grid_of_an_environments_numbers_and_not_of_its_texts():
    assert len(combinations(["env=frozenlake", "env.size=3,4", "env.slippery=true,false"])) == 4
    assert combinations(["env=frozenlake", "agent.system=1,2"]) == {}
    (_, last) = combinations(["env=frozenlake", "stages=sft", "stages.0.learning_rate=1e-3,1e-4"]).values()
    assert resolve({}, last).stages[0].method.learning_rate == 1e-4


def test_a_run_starts_from_a_run_or_from_one_of_its_checkpoints(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    etude.train(**small_run("first", steps=2, **{"env.free": True, "checkpoint.every": 1}))
    unset = {"model.lora_layers": None, "env.free": True, "steps": 0}
    for name, start, step in (("a", "first", 2), ("b", "first/checkpoints/step-000001", 1)):
        etude.train(**small_run(name, **{"model.name": start, **unset}))
        theirs = Path(f"first/checkpoints/step-00000{step}/actor.safetensors").read_bytes()
        assert Path(name, "checkpoints/step-000000/actor.safetensors").read_bytes() == theirs
    with pytest.raises(etude.UsageError, match="no checkpoint step-000007"):
        etude.train(**small_run("c", **{"model.adapter": "first/checkpoints/step-000007"}))


BESIDE = """
import sqlite3
from pathlib import Path

DATABASE = sqlite3.connect(f"file:{Path(__file__).with_name('shop.db')}?mode=ro", uri=True)

def look() -> str:
    "Looks."
    return "seen"
"""


def test_a_runs_recipe_repeats_it_where_the_tools_open_a_file_beside_them():
    Path("tools.py").write_text(BESIDE)
    sqlite3.connect("shop.db").execute("CREATE TABLE t (a)").connection.close()
    tasks = [{"question": f"{n}?", "answer": "1"} for n in range(10)]
    env = {
        "env.name": "tools",
        "env.tools": "tools.py",
        "env.tasks": tasks,
        "env.max_turns": 1,
        "eval.episodes": None,
    }
    etude.train(**small_run("run", steps=0, **env))
    assert not etude.evaluate("run/recipe.toml").failed
    etude.train(**small_run("listed", steps=0, **env, **{"env.extra_files": ["shop.db"]}))
    Path("tools.py").unlink()
    assert not etude.evaluate("listed/recipe.toml").failed


def test_truncation_keeps_the_tokens_that_transformers_keeps():
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    scores = 2 * torch.randn(4, 50, generator=torch.Generator().manual_seed(0))
    cuts = [Truncation(top_k=5), Truncation(top_p=0.8), Truncation(min_p=0.1), Truncation(20, 0.9, 0.05)]
    for row, found, cut in zip(scores, truncated(scores, cuts), cuts, strict=True):
        expected = row[None]
        for warper in (
            TopKLogitsWarper(cut.top_k or 50),
            TopPLogitsWarper(cut.top_p),
            MinPLogitsWarper(cut.min_p),
        ):
            expected = warper(None, expected)
        assert torch.equal(found, expected[0]) and found.isinf().any()


@pytest.mark.parametrize("choices", ["trie", "sum"])
def test_an_evaluation_with_top_k_of_one_is_greedy(choices):
    def reward(**sampling):
        given = {
            "env": f"{TOYS}:Dice",
            "episodes": 40,
            "model.choices": choices,
            "hardware.precision": "fp32",
        }
        return etude.evaluate(tiny.model(), eval=sampling, **given).reward_mean

    assert reward(top_k=1) == reward(temperature=0) != reward()
