import json

import pytest
from helpers import small_run

from benchmarks.stages import Results


def test_each_stage_is_tested_once_and_set_against_the_one_before(tmp_path):
    settings = small_run(run := tmp_path / "run", **{"checkpoint.every": 1})
    del settings["out"]
    (recipe := tmp_path / "recipe.toml").touch()
    results = Results(file := tmp_path / "results.jsonl", lambda result: {"success": result.success})
    for _ in range(2):
        results.train_and_test(str(recipe), run, {"seed": 0}, {"first": 1, "last": None}, settings)
    first, last = map(json.loads, file.read_text().splitlines())
    mean, low, high = last["gain"]
    assert "gain" not in first and last["episodes"] == 2 * first["episodes"]
    assert low < mean < high and mean == pytest.approx(last["success"] - first["success"], abs=1e-4)
