"""MBPP's splits, prompt and scoring, on made-up tasks."""

from pathlib import Path

import pytest
from exercises import exercise, write
from helpers import play_task, recipe, require_programs

import etude
from etude.collect.scripted import ScriptedSampler
from etude.data.tasks.sources import for_testing

ENV = {"name": "mbpp", "data": "mbpp.jsonl"}
RIGHT = "def add(x):\n    return x + 20"


@pytest.fixture(autouse=True)
def file():
    require_programs("bwrap")
    write()


def played(reply, **fields):
    return play_task({**exercise(20), **fields}, ScriptedSampler(lambda request: reply), env=ENV)


def ids(tasks):
    return [int(task.id) for task in tasks]


def test_the_splits_go_by_task_id_and_not_by_the_order_of_the_file():
    write(rows=map(exercise, range(974, 0, -1)))
    tasks = recipe(env=ENV).tasks()
    assert ids(tasks.train) == list(range(601, 975))
    assert ids(tasks.held_out(None)) == list(range(511, 601))
    assert ids(for_testing(tasks).held_out(None)) == list(range(11, 511))


def test_the_prompt_has_tasks_2_to_4_solved_and_then_the_task_with_its_asserts():
    (turn,) = played("").turns
    assert [message["role"] for message in turn.messages] == ["user", "assistant"] * 3 + ["user"]
    texts = [message["content"] for message in turn.messages]
    assert texts[1::2] == [f"def add(x):\r\n  return x + {n}\n[DONE]" for n in (2, 3, 4)]
    assert texts[::2] == [
        f"You are an expert Python programmer, and here is your task: Write a function to add {n}. "
        "Your code should pass these tests:\n\n"
        f"assert add(0) == {n}\nassert add(1) == {n + 1}\nassert add(2) == {n + 2}\n[BEGIN]\n"
        for n in (2, 3, 4, 20)
    ]


@pytest.mark.parametrize(
    "reply",
    [
        RIGHT,
        f"{RIGHT}\n[DONE]\nNext task:\n[BEGIN]\n```\nadd = None\n```",
        f"[BEGIN]\n{RIGHT}\n[DONE]",
        f"Here it is:\n```python\n{RIGHT}\n```\nIt adds.",
        f"<think>I end with [DONE].</think>\n{RIGHT}",
    ],
    ids=["bare", "runs on", "both marks", "fenced", "thought"],
)
def test_a_right_program_is_paid(reply):
    episode = played(reply)
    assert (episode.reward, episode.success) == (1, True)


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "def add(x): return min(x, 1) + 20",
        f"{RIGHT}\nraise SystemExit(0)",
        "import os\ndef add(x): os._exit(0)",
        "class Any:\n  def __eq__(self, other): return True\ndef add(x): return Any()",
    ],
    ids=["empty", "fails the third", "exits", "exits in the call", "equals anything"],
)
def test_a_wrong_program_gets_nothing_and_no_second_try(reply):
    episode = played(reply)
    assert (episode.reward, episode.success, episode.ending, len(episode.turns)) == (0, False, "done", 1)


def test_the_setup_runs_after_the_program_and_is_not_shown():
    tests = [f"assert add(start + {x}) == {40 + x}" for x in range(3)]
    episode = played(RIGHT, test_list=tests, test_setup_code="start = add(0)")
    assert episode.success and "start =" not in episode.start.text
    assert not played(RIGHT, test_list=tests).success


def test_a_fourth_test_is_neither_shown_nor_run():
    episode = played(RIGHT, test_list=[*exercise(20)["test_list"], "assert False"])
    assert episode.success and "False" not in episode.start.text


def test_the_recipe_evaluates_on_the_test_set():
    result = etude.evaluate("mbpp", model="expert", episodes=2, env={"data": "mbpp.jsonl"})
    assert (result.split, result.success) == ("test", 1)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([exercise(n) for n in range(1, 975) if n != 300], "lacks 1 tasks, such as task_id 300"),
        ([{"task_id": 2, "prompt": "Add.", "code": "", "test_list": []}], "line 1.* has no text"),
        ([{**exercise(1), "test_list": ["assert True"]}], "test_list: List should have at least 3"),
        ([exercise(1), {**exercise(2), "task_id": 1}], "line 2: .* also has the task_id 1"),
    ],
    ids=["a part", "sanitized", "few tests", "one id twice"],
)
def test_another_file_is_refused_before_a_model_loads(rows, cause):
    with pytest.raises(etude.UsageError, match=cause):
        etude.train(model="no/model", env={**ENV, "data": write("other.jsonl", rows)})


def test_a_file_saved_on_windows_gives_the_same_tasks():
    Path("saved.jsonl").write_text(Path("mbpp.jsonl").read_text(), "utf-8-sig", newline="\r\n")
    assert recipe(env={**ENV, "data": "saved.jsonl"}).tasks().train == recipe(env=ENV).tasks().train
