"""Comparisons, grids, findings and trackers."""

import csv
import importlib.machinery
import json
import random
import re
import sys
import types
from dataclasses import replace
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from helpers import TOYS, arguments, lines, small_run
from markdown_it import MarkdownIt
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Flat
from typer.testing import CliRunner

import etude
from etude.cli.main import app
from etude.commands.sweep import combinations
from etude.report.comparison import run_comparison
from etude.report.findings import findings_of
from etude.report.stats import paired_difference
from etude.view.comparison_table import FORMATS
from etude.view.overview import overview


def cli(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def test_pairing_sees_a_small_gain_that_separate_intervals_would_miss():
    theirs = [1] * 100 + [0] * 100
    mean, low, high = paired_difference([[1] * 110 + [0] * 90], [theirs])
    assert (mean, low, high) == pytest.approx((0.05, 0.018, 0.082), abs=1e-3)
    mean, low, high = paired_difference([[1, 1]], [[1, 1]])
    assert low < -0.5 < mean == 0 < 0.5 < high


@pytest.mark.parametrize(("tasks", "t"), [(3, 3.182), (4, 2.776), (30, 2.042)])
def test_the_interval_has_students_t_of_the_printed_tables(tasks, t):
    """Where the sides agree, the added half tasks alone make a standard error of 1 / (tasks + 1)."""
    _, _, high = paired_difference([[0.0] * tasks], [[0.0] * tasks])
    assert high == pytest.approx(t / (tasks + 1), abs=1e-3)


@pytest.mark.parametrize(("seeds", "luck"), [(1, 0.0), (3, 0.1)])
def test_equal_methods_are_within_noise_at_least_19_times_in_20(seeds, luck):
    rng, wrong = random.Random(0), 0
    for _ in range(400):
        ease = [rng.uniform(0.2, 0.8) for _ in range(60)]
        lucks = ([rng.gauss(0, luck) for _ in range(seeds)] for _ in range(2))
        _, low, high = paired_difference(
            *([[rng.random() < p + own for p in ease] for own in side] for side in lucks)
        )
        wrong += not low <= 0 <= high
    assert wrong <= 0.06 * 400


def test_only_names_and_numbers_make_a_grid():
    assert combinations(["agent.system=Go left,right", "method.thresholds=[0,1]", "env.code=1,2"]) == {}
    assert combinations(["method=a,b", "steps=1", "method.kl=0,1e-3"])["b-method.kl_1e_3"] == {
        "steps": "1",
        "method": {"name": "b", "kl": "1e-3"},
    }
    with pytest.raises(etude.UsageError, match="more than 256"):
        combinations([f"{key}={','.join(map(str, range(99)))}" for key in ("seed", "steps", "method.kl")])


def test_a_grid_ends_with_a_paired_table_and_goes_on_when_given_again():
    settings = small_run(
        "grid", steps=4, **{"env.name": f"{TOYS}:Cue", "env.isolate": False, "eval.episodes": 80}
    )
    del settings["method.group_size"], settings["optim.min_minibatch"]
    words = ["train", *arguments(settings), "seed=0,1"]
    assert cli(*words, "method=grpo,gigop").exit_code == 2 and not Path("grid").exists()
    done = cli(*words, "method=grpo,sft", "--json")
    first, second = json.loads(done.stdout)
    assert [(row["label"], len(row["runs"])) for row in (first, second)] == [("grpo", 2), ("sft", 2)]
    assert first["successes"] == [
        lines(f"{run}/evaluations.jsonl")[-1]["success_of_all"] for run in first["runs"]
    ]
    assert (
        second["difference"] == pytest.approx(second["success"] - first["success"])
        and second["paired_tasks"] == 80
    )
    written = Path(first["runs"][0], "episodes/step-000001.parquet").stat().st_mtime_ns
    again = cli(*words, "method=grpo,sft")
    assert again.exit_code == 0 and second["verdict"] in again.stdout
    assert Path(first["runs"][0], "episodes/step-000001.parquet").stat().st_mtime_ns == written
    assert (
        cli("compare", "grid", "--plot", "plot.svg").stdout == again.stdout
        and "<svg" in Path("plot.svg").read_text()
    )
    Path(first["runs"][0], "checkpoints/step-000004/actor.safetensors").write_bytes(b"half")
    broken = cli(*words, "method=grpo,sft")
    assert broken.exit_code == 1 and "1 of 4 runs failed" in broken.stderr and "baseline" in broken.stdout


def test_a_comparison_names_what_differs_and_pairs_only_the_same_tasks():
    common = {
        "env.name": f"{TOYS}:Cue",
        "env.isolate": False,
        "eval.episodes": 60,
        "method": "sft",
        "seed": 1,
    }
    for out, own in {
        "a": {"steps": 0},
        "b": {"steps": 0, "method.epochs": 2},
        "c": {"steps": 16, "method.tasks_per_step": 8},
        "d": {"steps": 0, "env.sign": 2.0},
    }.items():
        etude.train(**small_run(out, **{**common, **own}))
    rows = json.loads(cli("compare", *"abcd", "--json").stdout)
    assert [row["verdict"] for row in rows] == ["baseline", "within noise", "better", "other tasks"]
    assert [row["label"] for row in json.loads(cli("compare", "a", "b", "--json").stdout)] == [
        "sft method.epochs=1",
        "sft method.epochs=2",
    ]
    assert "With one seed" in cli("compare", "c", "a").stdout and "worse" in cli("compare", "c", "a").stdout
    assert cli("compare", "a", "nowhere").exit_code == cli("compare", "a", "--plot", "a.txt").exit_code == 2


def steps(count=20, **changes):
    healthy = {"method": "grpo", "tied_share": 0.3, "entropy": 0.6, "updates": 1, "gap": 0, "failed": 0}
    healthy |= {"truncated_share": 0, "updates_nonfinite": 0, "endings": {}, "explained_variance": 0.4}
    rising = {"success": lambda n: n / 30, "reward_mean": lambda n: n / 30}
    given = {**healthy, **rising, **changes}
    return [
        {"step": n + 1, **{k: v(n) if callable(v) else v for k, v in given.items()}} for n in range(count)
    ]


@pytest.mark.parametrize(
    ("changes", "kind", "setting"),
    [
        ({"tied_share": 1}, "tied", "method.group_size"),
        ({"entropy": lambda n: 0.6 * 0.7**n}, "entropy", "method.entropy"),
        ({"truncated_share": 0.8}, "cut", "agent.max_tokens"),
        ({"gap": 0.5}, "gap", "hardware.precision"),
        ({"success": 0.1}, "hacked", "env.reward_weights"),
        ({"method": "ppo", "explained_variance": -0.2}, "critic", "method.critic"),
    ],
)
def test_each_finding_names_a_setting_to_try(changes, kind, setting):
    (finding,) = findings_of(steps(**changes))
    assert (finding["kind"], finding["last"]) == (kind, 20) and setting in finding["message"]


def test_a_users_method_is_advised_only_of_settings_that_it_has():
    recipe = {"method": {"name": "sources/mine.py:Mine", "group_size": 4}}
    assert findings_of(steps(method="Mine", tied_share=1), recipe) == []  # It learns from ties.
    ailing = {"entropy": lambda n: 0.6 * 0.7**n, "explained_variance": -1, "updates_nonfinite": 1}
    found = findings_of(steps(method="Mine", tied_share=1, updates=0, **ailing), recipe)
    assert {finding["kind"] for finding in found} == {"tied", "entropy", "critic", "nonfinite"}
    assert re.findall(r"method\.\w+", str(found)) == ["method.group_size"]
    assert [finding["kind"] for finding in findings_of(steps(method="Mine", updates=0), recipe)] == [
        "nothing"
    ]


def test_a_users_loop_gets_findings_and_its_metrics_reach_the_viewer_and_trackers(capsys):
    def loop(session):
        for ctx in session.steps():
            ctx.rollout(2, group_size=2)
            ctx.metrics["total_bonus"] = 0.5 if ctx.step else None

    settings = small_run("run", steps=2, sinks="tensorboard", **{"env.name": Flat})
    etude.train_with(loop, **{key: value for key, value in settings.items() if not key.startswith("method")})
    shown, board = overview(Path("run")), EventAccumulator("run/tensorboard").Reload()
    assert shown["curves"]["total_bonus"] == [None, 0.5]
    assert [(event.step, event.value) for event in board.Scalars("train/total_bonus")] == [(2, 0.5)]
    (finding,) = shown["findings"]
    assert finding["kind"] == "tied" and "method." not in finding["message"]
    assert finding["message"] in capsys.readouterr().err


def test_a_healthy_run_has_no_findings():
    noise = random.Random(0)
    assert findings_of(steps()) == findings_of(steps(entropy=lambda n: 0.6 * 0.7**n, success=0.95)) == []
    assert findings_of(steps(200, success=0.3, reward_mean=lambda n: noise.gauss(0, 1))) == []


def test_trackers_get_the_runs_metrics_and_one_that_fails_does_not_stop_it(monkeypatch, capsys):
    logged = []

    def log(metrics):
        logged.append(metrics)
        assert len(logged) < 3, "the network is down"

    wandb = types.ModuleType("wandb")
    wandb.__spec__ = importlib.machinery.ModuleSpec("wandb", None)
    wandb.init = lambda **options: types.SimpleNamespace(log=log, define_metric=lambda *a, **k: 0)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    etude.train(**small_run("run", steps=3, sinks="tensorboard,wandb"))
    etude.train(resume="run", steps=4, sinks=["tensorboard"])
    metrics, board = lines("run/metrics.jsonl"), EventAccumulator("run/tensorboard").Reload()
    found = [(event.step, event.value) for event in board.Scalars("train/reward_parts/pay")]
    assert found == [(step["step"], pytest.approx(step["reward_parts"]["pay"])) for step in metrics]
    assert [event.step for event in board.Scalars("held_out/success")] == [0, 3, 4]
    assert logged[1]["train/loss"] == metrics[0]["loss"] and "No longer logging" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(etude.UsageError, match=r"'\.\[wandb\]'"):
        etude.train(model="/no/such/model", sinks="wandb")


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    settings = small_run(tmp_path_factory.mktemp("runs") / "grid", steps=1, sinks="tensorboard")
    settings |= {"env.isolate": False, "eval.episodes": 16, "eval.samples": 2}
    return etude.sweep({"method": ["grpo", "gigpo"], "seed": [0, 1]}, **settings)


@pytest.mark.parametrize(
    ("metric", "figure"),
    [
        ("reward", lambda after: after.reward_mean),
        ("pass@2", lambda after: after.pass_at_k["2"]),
        ("pass^2", lambda after: after.pass_all_k["2"]),
        ("tool_calls", lambda after: after.stats["tool_calls"]),
        ("reward_parts.pay", lambda after: after.reward_parts["pay"]),
    ],
)
def test_any_held_out_metric_is_compared_with_its_deviation_over_seeds(grid, metric, figure):
    first, second = run_comparison([grid[0].folder.parent], metric)
    assert first.values + second.values == [figure(result.after) for result in grid]
    assert second.deviation == pytest.approx(abs(second.values[0] - second.values[1]) / 2**0.5)
    low, high = second.difference_interval
    assert low < second.difference == pytest.approx(second.mean - first.mean) and second.difference < high


def test_a_steps_metric_is_compared_untested_and_an_unknown_one_lists_the_others(grid):
    home = grid[0].folder.parent
    _, second = run_comparison([home], "tokens_computed")
    assert second.values == [result.tokens_computed for result in grid[2:]] and second.verdict == "not tested"
    assert "pass@2, " in cli("compare", home, "--metric", "f1").stderr
    assert cli("compare", home, "--metric", "entropy", "--plot", "a.svg").exit_code == 0


def test_a_grid_keeps_its_baseline_unless_another_is_named(grid):
    home = grid[0].folder.parent
    assert [row.label for row in run_comparison([home])] == ["grpo", "gigpo"]
    for named in ("gigpo", str(grid[3].folder)):
        rows = run_comparison([home], baseline=named)
        assert (rows[0].label, rows[0].verdict) == ("gigpo", "baseline")
    assert "The rows are: grpo; gigpo" in cli("compare", home, "--baseline", "ppo").stderr


def test_a_label_stays_text_in_markdown_latex_and_csv(grid):
    label = '=1+1|<b>*a*</b> [x](y) `z` \\input{a_b} 5% & "$\n#'
    rows = [replace(row, label=label) for row in run_comparison([grid[0].folder.parent])]
    page = BeautifulSoup(MarkdownIt().enable("table").render(FORMATS["markdown"](rows)), "html.parser")
    assert [len(line.select("td")) for line in page.select("tbody tr")] == [8, 8]
    assert page.td.text == label.replace("\n", " ") and not page.td.find_all()
    latex = FORMATS["latex"](rows).splitlines()[4]
    assert r"\textbackslash{}input\{a\_b\} 5\% \& " in latex and len(re.findall(r"(?<!\\)&", latex)) == 7
    _, second = csv.DictReader(FORMATS["csv"](rows).splitlines())
    assert second["run"].startswith("'=1+1") and float(second["deviation"]) == rows[1].deviation
    assert cli("compare", grid[0].folder, "--format", "latex").stdout.startswith(r"\begin{tabular}")


def test_every_held_out_figure_reaches_a_tracker(grid):
    after, board = grid[0].after, EventAccumulator(str(grid[0].folder / "tensorboard")).Reload()
    wanted = {
        "pass_at_k/2": after.pass_at_k["2"],
        "pass_all_k/2": after.pass_all_k["2"],
        "stats/tool_calls": after.stats["tool_calls"],
        "success_interval/low": after.success_interval[0],
        "random_success": grid[0].random_success,
    }
    assert {key: board.Scalars(f"held_out/{key}")[-1].value for key in wanted} == pytest.approx(wanted)
