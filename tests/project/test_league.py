import json
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.league import claims, plots, records, report, versions
from benchmarks.league.__main__ import main
from benchmarks.league.controls import comparisons
from benchmarks.league.match import _goes_on, recipe_of
from benchmarks.league.rules import RULES
from benchmarks.league.standings import Standing, ranked, standings_of
from benchmarks.league.suite import SEEDS, Entry, entries_of, read_suite
from etude.collect.request import RolloutRequest
from etude.collect.runner import Runner
from etude.methods.registry import METHODS
from etude.utils.errors import UsageError

PAGE = Path(__file__).parents[2] / "docs" / "league.md"
SUITE = read_suite()
MAIN = "smollm2"
SMALL = """
[facts]
rules = "Facts"
episodes = 8
per_step = 4
marks = [4]
start = { skill = 0.5, episodes = 8, updates = 20 }

[facts.recipe]
model.lora_layers = "all"
method.learning_rate = 3e-3
env = { name = "facts.py:Facts", isolate = false }
agent.name = "history"
eval.episodes = 4

[facts.entries]
grpo = {}
eto = { method.tasks_per_step = 2 }
"grpo, broken" = { method.group_size = 2, env.colour = "red" }
"""


@pytest.fixture(scope="module")
def league():
    return {name: standings_of(contest, records.RESULTS) for name, contest in SUITE.items()}


def test_every_method_has_results_of_its_present_settings_on_every_seed(league):
    standings = [each for contest in league.values() for each in contest.values()]
    assert [each.entry.label for each in standings if len(each.runs) + len(each.errors) != len(SEEDS)] == []
    assert {each.entry.method for each in standings} == set(METHODS)


def test_every_method_stands_beside_a_control_on_a_task_where_its_mechanism_acts(league):
    compared = list(comparisons(league))
    assert {each.ours.entry.method for each in compared} == set(METHODS)
    assert [each.ours.entry.label for each in compared if not each.complete or each.idle] == []


def test_a_control_differs_from_its_entry_by_its_own_settings_and_has_no_rank(tmp_path):
    controls = """
[facts.controls]
grpo = { without = "a clip that never acts", method.clip_high = 9 }
eto = { without = "training" }
"""
    (suite := tmp_path / "suite.toml").write_text(SMALL.partition('"grpo, broken"')[0] + controls)
    (page := tmp_path / "page.md").write_text(
        "<!-- table facts -->\n<!-- end --><!-- table controls -->\n<!-- end -->"
    )
    grpo, _, control = entries_of(contest := read_suite(suite)["facts"])
    assert control.settings == {**grpo.settings, "method": {**grpo.settings["method"], "clip_high": 9}}

    words = ["--suite", str(suite), "--results", str(tmp_path / "results"), "--work", str(tmp_path / "work")]
    assert main([*words, "run"]) == main([*words, "report", "--page", str(page)]) == 0
    clip, training = comparisons({"facts": standings_of(contest, tmp_path / "results")})
    assert clip.idle and clip.difference[0] == 0 and training.difference == training.ours.gain
    ranking, _, compared = page.read_text(encoding="utf-8").partition("<!-- table controls -->")
    assert (
        "never acts" not in ranking and "| `grpo` | `facts` | a clip that never acts | Itself |" in compared
    )


def test_the_page_has_the_tables_that_the_results_give(league):
    text = PAGE.read_text(encoding="utf-8")
    assert report.with_tables(text, league) == text, "Run: python -m benchmarks.league report"
    assert "not run" not in [claim.judge(league)[0] for claim in claims.CLAIMS]


def test_the_page_explains_every_entry_without_a_gain(league):
    section = PAGE.read_text(encoding="utf-8").partition("## No gain")[2].partition("\n## ")[0]
    explained = {
        (contest, method)
        for methods, contests in re.findall(r"^\| (`.+?) \| (`.+?) \|", section, re.MULTILINE)
        for method in re.findall(r"`(\w+)`", methods)
        for contest in re.findall(r"`(\w+)`", contests)
    }
    stuck = {
        (name, e.entry.method)
        for name, each in league.items()
        for e in ranked(each.values())
        if e.runs and not e.improved
    }
    assert explained == stuck


def test_the_command_resumes_keeps_failures_and_reports(tmp_path, capsys):
    (suite := tmp_path / "suite.toml").write_text(SMALL)
    (page := tmp_path / "page.md").write_text("Before\n<!-- table facts -->\nold\n<!-- end -->\nAfter\n")
    words = ["--suite", str(suite), "--results", str(tmp_path / "results"), "--work", str(tmp_path / "work")]

    def played(*more, status):
        assert main([*words, "run", *more]) == status
        return [line.split(", seed")[0] for line in capsys.readouterr().out.splitlines()]

    assert played("--entries", "grpo", status=0) == ["facts, grpo"] * 3
    assert played(status=1) == ["facts, eto", "facts, grpo, broken"] * 3
    assert played(status=1) == ["facts, grpo, broken"] * 3
    rows = map(json.loads, (tmp_path / "results" / "facts.jsonl").read_text().splitlines())
    costs = {(row["entry"], row["own"], row["teacher"], row["steps"]) for row in rows if "end" in row}
    assert costs == {("grpo", 8, 0, 2), ("eto", 4, 4, 2)}

    assert main([*words, "report", "--page", str(page)]) == 0
    text = page.read_text(encoding="utf-8")
    assert text.startswith("Before\n") and text.endswith("After\n") and "old" not in text
    assert "`grpo`, broken (3 of 3 failed: UsageError)" in text

    assert "‡" not in text and "CPU seconds" in (tmp_path / "images" / "league-facts.svg").read_text()

    file = tmp_path / "results" / "facts.jsonl"
    assert {json.loads(line)["commit"] for line in file.read_text().splitlines()} == {versions.commit()}
    file.write_text(file.read_text().replace(versions.method_digest("eto"), "other code", 1))
    assert main([*words, "report", "--page", str(page)]) == 0
    assert re.findall(r"`(\w+)` ‡", page.read_text(encoding="utf-8")) == ["eto"]
    assert played("--entries", "eto", "grpo", status=0) == []
    assert played("--entries", "eto", "grpo", "--changed", status=0) == ["facts, eto"]

    assert main([*words, "try", "facts", "grpo", "method.learning_rate=1e-2", "episodes=4"]) == 0
    assert re.fullmatch(r"\d+% to \d+% in \d+ s\n", capsys.readouterr().out)
    suite.write_text(SMALL.replace("eto = { method", "eto = { method.beta = 0.2, method"))
    assert played("--entries", "eto", "grpo", status=0) == ["facts, eto"] * 3
    with pytest.raises(UsageError, match="no 'grop'"):
        main([*words, "run", "--entries", "grop"])


@pytest.mark.parametrize(
    ("spent", "goes_on"),
    [([0], True), ([0, 40, 80], True), ([0, 45, 90], False), ([0, 100, 100], True), ([0, *[100] * 4], False)],
)
def test_a_run_stops_nearest_to_its_budget_or_after_its_offline_steps(spent, goes_on):
    assert _goes_on(spent, 100, 4) == goes_on


@pytest.mark.parametrize(
    "name", ["babyai", "sokoban", "search", "repair", "split", "haystack", "advice", "room"]
)
def test_the_rules_solve_their_task_from_the_prompts_alone(name):
    entry, rng = entries_of(SUITE[name])[0], random.Random(0)
    recipe = recipe_of(entry, 0)

    def script(turn):
        seen = "\n".join(message["content"] for message in turn.messages if message["role"] == "user")
        rules, choices = RULES[entry.contest.rules], turn.choices or ()
        return next(iter(rules.good(seen, choices)), None) or rules.slip(seen, choices, rng)

    with Runner(recipe.env, recipe.agent) as runner:
        episodes = runner.play(
            [RolloutRequest(recipe.tasks().training(n, 0), n, script=script) for n in range(20)], None
        )
    assert sum(episode.success for episode in episodes) >= 17


def standing(wins, calls=(0, 0, 0)):
    ends = [
        {"success": won / 100, "tasks": 100, "wins": f"{2**won - 1:x}", "calls": made}
        for won, made in zip(wins, calls, strict=False)
    ]
    return Standing(Entry(SUITE["babyai"], "grpo"), [{"end": end} for end in ends], [])


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        ((80, 82, 84), "held"),
        ((20, 22, 24), "not held"),
        ((30, 60, 99), "within noise"),
        ((99, 99), "not run"),
    ],
)
def test_a_claim_holds_only_beyond_the_noise_of_tasks_and_seeds(ours, verdict):
    claim = claims.Claim("", "", "a", "b", "one")
    assert claim.judge({"one": {"a": standing(ours), "b": standing((50, 52, 54))}})[0] == verdict


@pytest.mark.parametrize(("wins", "verdict"), [((90, 91, 92), "held"), ((30, 31, 32), "not held")])
def test_calls_that_are_saved_by_failing_do_not_count(wins, verdict):
    contest = {"a": standing(wins, (1.0, 1.1, 1.0)), "b": standing((90, 91, 92), (2.0, 2.0, 2.1))}
    assert claims.FewerCalls("", "", "a", "b", "one").judge({"one": contest})[0] == verdict


def test_times_in_another_precision_stay_out_of_the_table_and_the_plot(league):
    timed = {"cpu": "One CPU", "precision": "bf16", "seconds": 10, "curve": []}
    apart = {**timed, "precision": "fp32", "seconds": 1000}
    mixed = league[MAIN]["gigpo"]
    runs = [{**run, **change} for run, change in zip(mixed.runs, (timed, apart, timed), strict=True)]
    mixed = replace(mixed, runs=runs)

    text = report.with_tables(f"<!-- table {MAIN} -->\n<!-- end -->", {MAIN: {"gigpo": mixed}})
    assert "Timed on: One CPU in bf16." in text and "k | 10 |" in text
    by_episodes, by_time = (axis.lines[0] for axis in plots._race([mixed]).axes)
    assert by_episodes.get_ydata()[-1] == pytest.approx(sum(mixed.successes()) / 3)
    assert list(by_time.get_xdata()) == [0, 10]


def test_a_methods_version_covers_what_it_calls_and_not_its_prose():
    names = {module.__name__ for module in versions.modules_of("cispo")}
    assert {
        "etude.credit.baselines",
        "etude.losses.policy_gradient",
        "etude.methods.parts.policy_gradient",
    } <= names
    assert "etude.methods.parts.supervised" not in names
    source = 'def f(x):\n    """Doubles."""\n    return 2 * x  # Twice.\n'
    assert versions.behaviour(source) == versions.behaviour("def f(x): return (2*x)")
    assert versions.behaviour(source) != versions.behaviour(source.replace("2", "3"))


def test_the_main_contest_leaves_each_method_its_defaults():
    for entry in entries_of(SUITE[MAIN]):
        own = SUITE[MAIN].entries[entry.label].get("method", {})
        assert entry.settings["method"] == {"name": entry.method, **own}
