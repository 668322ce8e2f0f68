"""What is held out never enters training, and its figures say what was played."""

import csv
import json
import random
import re
import shutil
import unicodedata
from dataclasses import replace
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import tiny
from helpers import episode, lines, play, recipe, shared_file, small_run
from store_run import STORED
from toys import Cue
from typer.testing import CliRunner

import etude
from etude.cli.main import app
from etude.commands.data.convert import convert_data
from etude.commands.data.inspect import inspect_data
from etude.config.raw import from_call
from etude.data.episodes.files import write_episodes
from etude.data.tasks.questions import QUESTION_FIELDS, QuestionFinder
from etude.data.tasks.sources import for_collecting, load_tasks
from etude.data.tasks.split_names import split_in
from etude.report.findings import findings_of
from etude.report.metrics import outcomes, sampling_metrics
from etude.report.progress import describe_evaluation
from etude.report.stats import wilson_interval
from etude.setup.plan import plan_training
from etude.view.overview import overview

QUESTIONS = [
    "Où est le café {}?",
    "What is {} + 1?",
    "Name the capital of land {}.",
    "第{}题是什么\uff1f",
    "{}",
]
RESPELLINGS = [
    str,
    str.upper,
    lambda text: f"  {text.replace(' ', '  ')}\n",
    lambda text: text.replace(" ", "\u00a0"),
    lambda text: unicodedata.normalize("NFD", text),
    lambda text: text.rstrip("?."),
]


class Quiz(etude.Env):
    """Its expert wins where a task's `wins` is true, and a task's `fault` raises."""

    def reset(self, task):
        self.data = task.data
        return etude.Observation(str(task.data.get("question")), ["yes", "no"])

    def step(self, action):
        assert not self.data.get("fault"), "out of order"
        won = bool(self.data.get("wins")) and action == "yes"
        return etude.Step(etude.Observation("."), won, True, won)

    def expert(self):
        return "yes"


class Official(Quiz):
    def list_tasks(self):
        sizes = {"train": 5, "validation": 3, "seen": 6, "unseen": 4}
        return {
            name: [{"question": "Go.", "game": f"{name}{n}", "wins": n % 2} for n in range(size)]
            for name, size in sizes.items()
        }


def saved(name, rows):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".csv"):
        with open(name, "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    elif name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    else:
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def asking(numbers, **fields):
    return [{"question": f"What is {n} + 1?", "answer": n + 1, **fields} for n in numbers]


def chat(question, **fields):
    return {
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": "."}],
        **fields,
    }


def planned(**settings):
    warnings = []
    return plan_training(None, None, from_call(settings), warnings.append), warnings


def asked(plan):
    return [lesson.turns[0].messages[0]["content"] for lesson in plan.stage_data.by_stage[-1]]


def evaluated(env=Quiz, **settings):
    return etude.evaluate("expert", **{"env.name": env, **settings})


@pytest.mark.parametrize("seed", range(4))
def test_whatever_the_task_file_no_question_is_on_both_sides(seed):
    """The column `truth` says which question a row asks, however it is spelt."""
    rng = random.Random(seed)
    for _ in range(50):
        field, suffix = rng.choice(QUESTION_FIELDS), rng.choice([".csv", ".jsonl", ".parquet"])
        marks = rng.choice([[], ["train", "test"], ["train", "train", "dev", "test", "test_hard"]])
        as_chat, count = suffix != ".csv" and rng.random() < 0.3, rng.randint(1, 30)
        rows = []
        for number in range(rng.randint(5, 50)):
            truth = rng.randrange(count)
            text = rng.choice(RESPELLINGS)(QUESTIONS[truth % len(QUESTIONS)].format(truth))
            messages = [{"role": "system", "content": str(number)}, {"role": "user", "content": text}]
            row = {
                "line": number,
                field: messages if as_chat else text,
                "answer": rng.random(),
                "truth": truth,
            }
            rows.append(row | ({"split": marks[number % len(marks)]} if marks else {}))
        cut = rng.choice([0, rng.randrange(1, len(rows))])
        tasks = load_tasks(saved(f"a{suffix}", rows[cut:]), saved(f"b{suffix}", rows[:cut]) if cut else None)

        def truths(listed):
            return {int(task.data["truth"]) for task in listed}

        tests = [task for name, listed in tasks.sets.items() if name != "validation" for task in listed]
        assert tasks.all_held_out and not truths(tasks.train) & truths(tasks.all_held_out)
        assert not truths(tasks.sets.get("validation", ())) & truths(tests)
        assert truths([*tasks.train, *tasks.all_held_out]) == {row["truth"] for row in rows}
        if not marks and not cut:
            assert len(truths(tasks.test)) == max(1, round(len({row["truth"] for row in rows}) / 5))


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (
            [{"no": 10 * k + n, "city": f"C{n}", "answer": k} for k in (0, 1) for n in range(10)],
            {"prompt": "Find {city}"},
        ),
        (
            [{"instruction": "Translate", "input": f"w{n}", "output": k} for k in (0, 1) for n in range(10)],
            {},
        ),
        ([{"task": "Tap it", "image": f"{n}.png", "gt": k} for k in (0, 1) for n in range(10)], {}),
        ([{"no": 10 * k + n, "frage": f"Wo {n}?"} for k in (0, 1) for n in range(10)], {}),
    ],
)
def test_a_question_is_what_the_model_is_shown(rows, settings):
    tasks = recipe(env={"name": "tools", "tasks": rows, **settings}).tasks()
    held_out = [rows.index(task.data) for task in tasks.test]
    assert len(held_out) == 4 and [n + 10 for n in held_out[:2]] == held_out[2:]


def test_one_prompt_for_many_problems():
    rows = [{"question": "What is my balance?", "user": n, "answer": n} for n in range(10)]
    with pytest.raises(etude.UsageError, match=r"each asks a question that is held out.*eval\.question"):
        planned(env={"name": "tools", "tasks": rows})
    named = recipe(env={"name": "tools", "tasks": rows}, eval={"question": ["question", "user"]})
    assert len(named.tasks().train) == len(recipe(env={"name": Quiz, "tasks": rows}).tasks().train) == 8
    with pytest.raises(etude.UsageError, match="'usr', which is no field"):
        recipe(env={"name": "tools", "tasks": rows}, eval={"question": "usr"}).tasks()


def test_a_test_file_is_played_whole_and_never_trained_on():
    file = saved("math_test.jsonl", asking(range(210)))
    result = evaluated(**{"env.tasks": file})
    assert (result.episodes, result.split) == (210, "test")
    with pytest.raises(etude.UsageError, match="a test file by its name"):
        planned(env={"name": "tools", "tasks": file})
    assert for_collecting(load_tasks(file)).training(0, 0).split == "test"
    other = saved("contest.jsonl", asking(range(20)))
    with pytest.raises(etude.UsageError, match="No task is left"):
        planned(env={"name": "tools", "tasks": other}, eval={"tasks": other})
    words = ["eval", "expert", f"env={__file__}:Quiz", "env.isolate=false", f"env.tasks={other}"]
    assert "4 of 20 tasks (validation)" in CliRunner().invoke(app, words).stdout


def test_validation_and_test_are_not_pooled():
    rows = [*asking(range(3), split="train"), *asking(range(3, 7), split="dev", wins=1)]
    rows += asking(range(6, 11), split="test")
    assert [task.data["answer"] for task in recipe(env={"name": Quiz, "tasks": rows}).tasks().test] == [
        4,
        5,
        6,
    ]
    test, validation = (evaluated(**{"env.tasks": rows}, eval=e) for e in ({}, {"split": "validation"}))
    assert (test.split, test.tasks, test.success) == ("test", 5, 0)
    assert (validation.tasks, validation.success) == (3, 1)
    moved = [{**rows[3], "split": "test"} if row is rows[3] else row for row in rows]
    assert not load_tasks(moved).matches(load_tasks(rows).fingerprint)


def test_an_environment_lists_its_own_splits():
    assert len(recipe(env=Official).tasks().train) == 5
    Path("r.toml").write_text(
        f'model = "expert"\nenv = {{name = "{__file__}:Official", isolate = false}}\neval.episodes = 2'
    )
    assert [etude.evaluate("r.toml", eval=e).episodes for e in ({}, {"split": "validation"})] == [6, 2]
    result = evaluated(Official, eval={"split": "unseen", "by": "wins"})
    assert {name: (each["tasks"], each["success"]) for name, each in result.by.items()} == {
        "0": (2, 0),
        "1": (2, 1),
    }
    with pytest.raises(etude.UsageError, match="validation, seen, unseen"):
        evaluated(Official, eval={"split": "train"})


def test_an_interval_counts_questions_and_not_their_repeats():
    rows = [*asking(range(6), wins=1), *asking(range(6, 10), fault=1)]
    results = [evaluated(eval={"tasks": rows, **e}) for e in ({}, {"episodes": 50}, {"samples": 3})]
    results.append(evaluated(eval={"tasks": [*rows, *({**row, "no": 1} for row in rows)]}))
    assert [result.episodes for result in results] == [10, 50, 30, 20]
    assert all(r.success == 0.6 and r.success_interval == wilson_interval(6, 10) for r in results)


def test_pass_at_1_counts_only_first_tries():
    class Second(Quiz):
        def step(self, action):
            return replace(super().step(action), stats={"retries": self.data["retries"]})

    rows = [*asking([0], wins=1, retries=0), *asking([1, 2, 3], wins=1, retries=1)]
    result = evaluated(Second, eval={"tasks": rows})
    assert (result.success, result.pass_at_k, result.pass_all_k) == (1, {"1": 0.25}, {"1": 0.25})
    assert describe_evaluation(result).endswith("pass@1 25.0%")


def test_no_record_of_data_holds_a_held_out_question():
    leaking = [
        "What is 7 + 1?",
        "Think first.\nQuestion: WHAT IS 7+1? Be brief.",
        "what is 7 + 1",
        "Q: 七加一",
    ]
    kept = ["What is 7 + 10?", "What is 77 + 1?", "What is 1 + 1?"]
    settings = {
        "env": {"name": "tools", "tasks": asking([1])},
        "eval.tasks": [*asking([7]), {"question": "七加一", "answer": 8}],
    }
    plan, warnings = planned(data=saved("chats.jsonl", [chat(q) for q in leaking + kept]), **settings)
    assert asked(plan) == kept and "4 records that hold a held-out question" in warnings[0]
    with pytest.raises(etude.UsageError, match=r"Every record of .* holds a held-out question"):
        planned(data=saved("all.jsonl", [chat(q) for q in leaking]), **settings)


def test_tasks_that_a_run_meets_later_are_looked_for_in_its_data():
    data = saved("chats.jsonl", [chat(f"What is {n} + 1?") for n in range(3)])
    etude.train(model=tiny.model(), data=data, steps=1, out="run", hardware={"device": "cpu"})
    assert etude.evaluate("run", env=Quiz, eval={"tasks": asking(range(1, 5))}).overlap == 2


def test_only_a_validation_set_picks_the_best_checkpoint():
    rows = [*asking(range(3), split="train"), *asking([3], split="test")]
    settings = {"env.name": Quiz, "steps": 1}
    assert etude.train(**small_run("test", **settings, **{"env.tasks": rows})).best_step is None
    result = etude.train(**small_run("both", **settings, **{"env.tasks": rows + asking([4], split="val")}))
    assert (result.best_step, result.after.split, result.after.tasks) == (1, "validation", 1)
    tested = etude.evaluate("both", checkpoint="best")
    assert (tested.split, tested.episodes) == ("test", 1)


def test_a_question_of_several_parts_is_found_only_whole():
    finder = QuestionFinder([("key", ["Translate this into French.", "cat"])])
    assert finder.keys_in(["### Instruction:\nTranslate this into French.\n### Input: cat"])
    assert not finder.keys_in(["Translate this into French.\ndog"]) and not finder.keys_in(["cat"])


def test_test_files_and_marked_records_are_left_out_of_data():
    saved(
        "set/train.jsonl",
        [chat("a"), chat("x", split="test"), chat("x", Split="Validation"), chat("b", split="train")],
    )
    for name in ("test.jsonl", "constraints_test.jsonl", "dev/0.jsonl", "test-00000-of-00001.parquet"):
        saved(f"set/{name}", [chat("x")])
    saved("set/latest.jsonl", [chat("c")])
    for source in ("set", "set/**/*"):
        plan, (warning,) = planned(data=source)
        assert sorted(asked(plan)) == ["a", "b", "c"] and re.search("2 records .* 4 files", warning)
        assert inspect_data(source, False, print).records == 3
    for source in ("set/test.jsonl", "set/dev"):
        with pytest.raises(etude.UsageError, match="nothing to train on, only 1 files that are held out"):
            planned(data=source)
        assert inspect_data(source, False, print).records == 1
    assert asked(planned(data=saved("dev/chats.jsonl", [chat("d")]))[0]) == ["d"]
    Path("train").mkdir()
    with pytest.raises(etude.UsageError, match="nothing to train on"):
        planned(data="dev/chats.jsonl")
    names = ["testSet.json", "mbpp-test.jsonl", "attested.jsonl", "test_data_train.jsonl", "retrieval.json"]
    assert list(map(split_in, names)) == ["test", "test", None, "train", None]


def test_the_episodes_of_an_evaluation_are_left_out_even_if_renamed_or_converted():
    shutil.copytree(STORED / "format-2", "runs/test-run")
    assert len(asked(planned(data="runs/**/*.parquet")[0])) == 8
    shutil.copy("runs/test-run/evaluations/step-000001.parquet", "mine.parquet")
    convert_data("mine.parquet", Path("mine.jsonl"), "trl", False, print)
    for source in ("mine.parquet", "mine.jsonl"):
        with pytest.raises(etude.UsageError, match="only 16 records whose split is held out"):
            planned(data=source)


def test_a_training_episode_of_a_task_that_is_now_held_out_is_left_out():
    tasks = [etude.Task(str(n), n, {"level": n}) for n in range(2)]
    played = [replace(each, task=task) for each, task in zip(play(2, env=Cue), tasks, strict=True)]
    write_episodes(Path("old.parquet"), played, 0)
    plan, _ = planned(
        data="old.parquet", env={"name": Cue, "tasks": [{"level": 0}]}, eval={"tasks": [{"level": 1}]}
    )
    assert [lesson.episode.task.id for lesson in plan.stage_data.by_stage[-1]] == ["0"]


def test_the_official_splits_of_gsm8k_lose_nothing():
    tasks = load_tasks(*(str(shared_file(f"benchmarks/gsm8k/{name}.jsonl")) for name in ("train", "test")))
    assert (tasks.split, len(tasks.held_out(None)), tasks.left_out["train"]) == ("test", 1319, 0)


def test_the_viewer_counts_the_faults_of_a_stored_run_as_failures():
    run = shutil.copytree(STORED / "format-2", Path("run"))
    for name, counts in [
        ("metrics", {"episodes": 8, "scored": 2, "failed": 6}),
        ("evaluations", {"success_of_all": 0.25}),
    ]:
        saved(
            f"run/{name}.jsonl",
            [{**record, **counts, "success": 1.0} for record in lines(f"run/{name}.jsonl")],
        )
    shown = overview(run)
    assert shown["curves"]["success"] == [0.25] and shown["held_out"][-1]["success"] == 0.25
    assert shown["held_out"][-1]["success_interval"] == wilson_interval(0.25, 1)


def step(number, wins=0, losses=0, faults=0):
    """Each episode is a group of two that tied."""
    kinds = [{"success": True}] * wins + [{}] * losses + [{"ending": "env_error", "error": "down"}] * faults
    played = [episode(1.0, group, **kind) for group, kind in enumerate(kinds) for _ in range(2)]
    figures = {"step": number, "method": "grpo", "updates": 0, "updates_nonfinite": 0, "gap": 0}
    return figures | outcomes(played) | sampling_metrics(played)


def test_findings_tell_a_solved_task_and_faults_from_a_lack_of_signal():
    def kinds(*steps):
        return [finding["kind"] for finding in findings_of(steps)]

    learning = step(1, 4, 4) | {"tied_share": 0.5}
    assert kinds(learning, step(2, 8), step(3, 8), step(4, 7, 1), step(5, 6, 2)) == []
    assert kinds(learning, step(2, 1, 7), step(3, 0, 8), step(4, 1, 7)) == ["tied"]
    assert kinds(step(1, 8)) == ["solved"] and "signal" not in findings_of([step(1, 8)])[0]["message"]
    assert kinds(step(1, 1, 0, 7)) == ["failed"] and step(1, 1, 0, 7)["success"] == 1 / 8


def test_check_does_not_pass_held_out_tasks_that_are_all_faults():
    rows = [*asking(range(4), split="train", wins=1), *asking(range(4, 8), split="test", fault=1)]
    words = ["check", f"{__file__}:Quiz", "env.isolate=false", f"env.tasks={saved('t.jsonl', rows)}"]
    done = CliRunner().invoke(app, words)
    assert done.exit_code == 1 and "4 of 4 held-out episodes were faults" in done.stdout
