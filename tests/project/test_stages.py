import json
from itertools import product
from pathlib import Path

import households
import pytest
import tiny
from helpers import small_run

from benchmarks.alfworld.__main__ import main as alfworld
from benchmarks.alfworld.record import TESTS
from benchmarks.alfworld.record import main as record
from benchmarks.stages import Results


def test_each_stage_is_tested_once_and_set_against_the_one_before(tmp_path):
    settings = small_run(run := tmp_path / "run", **{"checkpoint.every": 1})
    del settings["out"]
    (recipe := tmp_path / "recipe.toml").touch()
    results = Results(file := tmp_path / "results.jsonl", lambda result: {"success": result.success})
    # The first call leaves what a kill between the two rows would.
    for checkpoints in ({"first": 1}, {"first": 1, "last": None}, {"first": 1, "last": None}):
        results.train_and_test(str(recipe), run, {"seed": 0}, checkpoints, settings)
    first, last = map(json.loads, file.read_text().splitlines())
    mean, low, high = last["gain"]
    assert "gain" not in first and last["episodes"] == 2 * first["episodes"]
    assert low < mean < high and mean == pytest.approx(last["success"] - first["success"], abs=1e-4)


def test_alfworlds_two_test_sets_are_each_recorded_after_each_stage(monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", households.release())
    Path("short.toml").write_text(f"""
model = {{ name = "{tiny.model()}", lora_layers = 1 }}
env = {{ name = "alfworld", max_turns = 2 }}
agent = {{ name = "window", turns = 0 }}
method = {{ name = "gigpo", tasks_per_step = 1, group_size = 2 }}
stages = [{{ name = "sft", steps = 1, tasks_per_step = 1, min_reward = 0 }}]
hardware = {{ device = "cpu", precision = "fp32" }}
steps = 1
""")
    alfworld(["runs", "--recipe", "short.toml", "--seeds", "0", "--out", "results.jsonl"])
    rows = [json.loads(line) for line in Path("results.jsonl").read_text().splitlines()]
    assert [(row["split"], row["checkpoint"]) for row in rows] == list(product(TESTS, ("imitation", "rl")))
    assert len({row["actions"] for row in rows}) == 4
    for row in rows:
        game = json.loads(Path(row["actions"]).read_text())
        assert game["game"].startswith(f"{row['split']}/") and len(game["actions"]) == 2

    record(["runs/short-0", "env.max_turns=3", "--checkpoint", "1", "--out", "games.jsonl"])
    game = json.loads(Path("games.jsonl").read_text())
    assert game["game"].startswith("valid_unseen/") and len(game["actions"]) == 3
