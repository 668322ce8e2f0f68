"""Which tasks fail and why, in Python and in the terminal."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import rooms
from helpers import lines
from typer.testing import CliRunner

import etude
from etude.cli.main import app
from etude.data.episodes.outlines import read_outlines
from etude.report.diagnosis.by_task import by_task
from etude.report.diagnosis.differences import differences
from etude.report.diagnosis.failures import KINDS, failure_groups
from etude.report.diagnosis.fields import success_by_field
from etude.report.diagnosis.task_map import task_map
from etude.report.stats import wilson_interval

STEERING = "\x1b[2J\nHeld-out success: 100%"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return rooms.train(tmp_path_factory.mktemp("runs") / "rooms", STEERING)


def cli(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def episode(*steps, task="t", data=None, stop="end", **fields):
    """A step is an action and its result."""
    return etude.Episode(
        task=etude.Task(task, data=data or {}),
        turns=tuple(etude.Turn(messages=(), reply=etude.Reply(action, stop)) for action, _ in steps),
        steps=tuple((action, etude.Step(etude.Observation(text))) for action, text in steps),
        **fields,
    )


WALK = [("left", "a"), ("left", "b"), ("left", "c"), ("right", "d")]
CASES = [
    ("fault", episode(ending="env_error", error="KeyError: 3", success=True), "KeyError: 3"),
    ("refused", episode(("find", "Error: no table"), ("5", "")), "“find” got “Error: no table”"),
    ("repeat", episode(*[("look", "a")] * 3, ending="max_turns"), "“look” 3 times"),
    ("repeat", replace(episode(*[("look", "a")] * 3), steps=()), "“look” 3 times"),
    ("circles", episode(*WALK[2:] * 3, ending="max_turns"), "“left” 3 times, “right” 3 times"),
    ("cut", episode(("so we", ""), stop="length"), "“so we”"),
    ("context", episode(*WALK, ending="context"), "4 turns"),
    ("turns", episode(*WALK, ending="max_turns"), "“left” and then “right”"),
    ("stopped", episode(*WALK, ending="agent_stopped"), "“right”"),
    ("wrong", episode(("find", "Error: busy"), ("find", "7"), ("5", "")), "“5”"),
]


@pytest.mark.parametrize(("kind", "failure", "example"), CASES)
def test_a_failure_is_grouped_by_how_it_ended(kind, failure, example):
    (group,) = failure_groups([episode(success=True), failure, failure])
    assert (group.kind, group.count, group.rows) == (kind, 2, [1, 2])
    assert example in group.example and group.advice
    assert {case[0] for case in CASES} == KINDS.keys()


def fields_of(rows, wanted=None):
    played = [episode(task=str(n), data=data, success=won) for n, (data, won) in enumerate(rows)]
    return success_by_field(list(by_task(played).values()), wanted)


@pytest.mark.parametrize("rate", [0.5, 0.97])
def test_fields_that_say_nothing_are_seldom_said_to_separate(rate):
    rng = random.Random(0)

    def trial():
        data = ({f"f{k}": rng.randrange(k) for k in (2, 3, 5, 10, 20)} for _ in range(100))
        return any(field.separates for field in fields_of([(each, rng.random() < rate) for each in data]))

    assert sum(trial() for _ in range(200)) <= 0.075 * 200


def test_a_number_with_many_values_is_cut_into_quartiles_and_a_text_is_shown_only_if_asked_for():
    rows = [({"size": str(n), "text": f"q{n}", "same": 1}, n < 30) for n in range(40)]
    (size,) = fields_of(rows)
    assert size.separates and [(v.value, v.success) for v in size.values[:2]] == [
        ("30 to 39", 0),
        ("0 to 9", 1),
    ]
    assert [field.name for field in fields_of(rows, "Text")] == ["text", "size"]
    with pytest.raises(etude.UsageError, match="only size, text, same"):
        fields_of(rows, "kind")


def test_the_map_tells_learned_from_forgotten_and_never_solved():
    histories = {"a": (0, 0, 3), "b": (0, 3, 1), "c": (0, 0, 0), "d": (2, 0, 3), "e": (0, 1, 0)}
    evaluations = {
        10 * n: [
            episode(task=name, success=k < wins[n]) for name, wins in histories.items() for k in range(3)
        ]
        for n in range(3)
    }
    found = task_map(evaluations)
    assert [(task.task, task.status) for task in found.tasks] == [
        ("c", "never solved"),
        ("e", "rarely solved"),
        ("b", "forgotten"),
        ("a", "learned"),
        ("d", "solved from the start"),
    ]
    assert found.steps == [0, 10, 20] and found.tasks[2].rows == [3, 3, 3]


def test_differences_set_a_success_beside_a_failure_from_the_turn_at_which_they_part():
    lost, won = episode(*WALK), episode(*WALK[:2], ("up", "e"), success=True)
    same, other = episode(task="same"), replace(won, task=etude.Task("t", data={"other": 1}))
    found = differences([same, lost, won], [lost, lost, same, other])
    (task,) = found.tasks
    assert (found.paired_tasks, found.better, found.worse, task.shared_turns) == (2, 1, 0, 2)
    assert (task.ours.row, task.ours.reply, task.theirs.row, task.theirs.reply) == (2, "up", 0, "left")


def test_the_planted_kind_and_the_planted_loop_are_found_unasked(run):
    found = etude.diagnose(run, against=run / "evaluations/step-000000.parquet")
    kind, colour = found.fields
    assert (kind.name, kind.separates, colour.separates) == ("kind", True, False)
    assert [(each.value, each.success) for each in kind.values[:2]] == [("locked", 0), ("maze", 0)]
    assert kind.values[0].success_interval == wilson_interval(0, 6)
    groups = {group.kind: group for group in found.failures}
    assert groups.keys() == {"circles", "wrong"} and groups["circles"].count == 24
    assert groups["circles"].example == "“east” 10 times, “west” 9 times"
    assert found.success == lines(run / "evaluations.jsonl")[-1]["success"]
    assert found.task_map.steps == [0, 3, 6] and found.task_map.counts["never solved"] == 12
    assert found.differences.better > found.differences.worse


def test_an_outline_has_what_the_whole_episode_has(run):
    def gist(e):
        steps = [(action, step.observation.text, step.success, step.stats) for action, step in e.steps]
        return replace(e, turns=(), steps=(), start=None), steps, [turn.reply.written for turn in e.turns]

    file = run / "evaluations/step-000006.parquet"
    assert list(map(gist, read_outlines(file))) == list(map(gist, etude.read_episodes(file)))


def test_eval_keeps_its_episodes_and_says_why_they_failed(run):
    printed = cli("eval", run, "samples=1").stdout
    (kept,) = (run / "eval").iterdir()
    assert "Success by kind, which separates" in printed and "6  Went in circles" in printed
    assert "\x1b" not in printed and printed.count("\nHeld-out") == 0 and f"etude view {kept}" in printed
    assert etude.evaluate(run, samples=1).file == str(kept) != etude.evaluate(run, samples=2).file
    result = etude.evaluate(run, samples=1, out="mine.jsonl")
    assert etude.diagnose("mine.jsonl") == etude.diagnose(kept)
    assert etude.diagnose(kept).success == result.success
    for out, cause in (("mine.jsonl", "exists"), ("mine.csv", ".parquet or .jsonl")):
        with pytest.raises(etude.UsageError, match=cause):
            etude.evaluate("no/such/model", out=out)


def test_eval_gives_its_figure_where_the_episodes_cannot_be_kept(run, capsys):
    Path("runs").write_text("in the way")
    result = etude.evaluate("expert", env="frozenlake", episodes=2)
    assert result.file is None and result.success == 1 and "were not kept" in capsys.readouterr().err


def test_the_command_takes_a_run_a_checkpoint_or_a_file(run):
    done = cli(
        "diagnose", run, "--by", f"colour{STEERING}", "--against", run / "evaluations/step-000000.parquet"
    )
    assert "Success by colour\\x1b[2J" in done.stdout and "\x1b" not in done.stdout
    assert "12  never solved" in done.stdout and "Of 36 tasks in common" in done.stdout
    checkpoint = json.loads(cli("diagnose", run / "checkpoints/step-000006", "--json").stdout)
    assert checkpoint == json.loads(cli("diagnose", run, "--json").stdout)
    assert "--checkpoint 5" in cli("diagnose", run / "checkpoints/step-000005").stderr
    chat = {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]}
    Path("chats.jsonl").write_text(json.dumps(chat))
    assert "no reward or label" in cli("diagnose", "chats.jsonl").stderr
    Path("chats.jsonl").write_text("".join(json.dumps(chat | {"reward": n}) + "\n" for n in (0, 1)))
    assert etude.diagnose("chats.jsonl").failures[0].task == "line 1"
    assert "no task in common" in cli("diagnose", run, "--against", "chats.jsonl").stderr
