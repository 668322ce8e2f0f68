"""The user's own tools, tasks and rewards."""

import json
import shutil
import sys
from pathlib import Path
from typing import Literal

import psutil
import pydantic
import pytest
import serving
import tiny
from helpers import ROOT, arguments, command, final_state, lines, play, play_task, results, saying, small_run

import etude
from etude.collect.request import RolloutRequest
from etude.envs.tools.functions import Function

QUESTION = {"question": "Two and two?", "answer": "4"}
TASKS = [{"question": n, "answer": n} for n in range(30)]
COUNTER = str(serving.SERVERS / "counter_mcp.py")


class Place(pydantic.BaseModel):
    city: str


def book(place: Place, json: int, task: etude.Task, title: Literal["Dr", "Ms"] = "Dr", _note=None):
    """Book a room.

    Args:
        json: How many nights.
    """
    task.data["booked"] = place.city
    return {"nights": json, "title": title}


async def divide(a: float, b: float):
    return a / b


def offline():
    raise ConnectionError("the service is down")


def with_tools(*replies, data=QUESTION, **settings):
    return play_task(
        data, saying(*replies), env={"name": "tools", "tools": [book, divide, offline], **settings}
    )


def test_the_schema_comes_from_the_signature_and_the_docstring():
    schema = Function(book).schema
    assert (schema["name"], schema["description"]) == ("book", "Book a room.")
    assert schema["parameters"]["required"] == ["place", "json"]
    assert schema["parameters"]["properties"] == {
        "place": {"$ref": "#/$defs/Place"},
        "json": {"type": "integer", "description": "How many nights."},
        "title": {"type": "string", "enum": ["Dr", "Ms"], "default": "Dr"},
        "_note": {"default": None},
    }


def test_tools_run_keep_state_in_their_own_task_and_the_reward_sees_it():
    def score(calls, task, reply):
        return {"booked": task.data["booked"] == "Lima", "calls": len(calls), "right": reply == "It is 4."}

    calls = [("book", {"place": {"city": "Lima"}, "json": "2"}), ("divide", {"a": 1, "b": 4})]
    episode = with_tools(*calls, "It is 4.", reward=score)
    assert results(episode)[:2] == ['{"nights": 2, "title": "Dr"}', "0.25"]
    assert episode.reward_parts == {"booked": 1, "calls": 2, "right": 1} and episode.success
    assert episode.stats == {"tool_calls": 2} and episode.task.data == QUESTION
    assert [m["role"] for m in episode.turns[-1].messages] == ["user", *["assistant", "tool"] * 2]


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        (("divide", {"a": 1, "b": 0}), "Error: ZeroDivisionError"),
        (("divide", {"a": "one", "c": 1}), "bad arguments for divide: a: Input should be a valid number"),
        (("multiply", {}), "there is no tool 'multiply'"),
        ('{"name": "divide", "arguments": {"a": ', "not a well-formed tool call"),
    ],
)
def test_a_bad_call_is_answered_and_the_episode_is_scored(reply, complaint):
    episode = with_tools(reply, ("answer", {"text": "4"}))
    assert complaint in results(episode)[0] and episode.success


def test_a_tool_that_is_down_or_a_reward_that_is_no_number_is_a_fault():
    assert "the service is down" in with_tools(("offline", {})).error
    for value in (float("nan"), None, "good"):
        assert with_tools("4", reward=lambda answer, value=value: value).ending == "env_error"


def test_never_answering_does_not_dodge_the_reward():
    episode = with_tools(
        *[("divide", {"a": 1, "b": 1})] * 2, max_turns=2, reward=lambda answer: -(answer == "")
    )
    assert (episode.ending, episode.reward) == ("truncated", -1)


def test_without_tools_the_reply_is_the_answer_and_a_tasks_text_is_not_a_template():
    env = {"name": "tools", "prompt": "Q: {question} {}", "reward": ["f1", "format"], "format": r"\d+ .*"}
    episode = play_task({"question": "{answer}?", "answer": "4"}, saying("4 apples"), env=env)
    assert episode.start == etude.Observation("Q: {answer}? {}") and not episode.success
    assert episode.reward_parts == pytest.approx({"f1": 2 / 3, "format": 1})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tasks": None}, "needs a file of tasks"),
        (
            {"tasks": [{"q": n, "answer": 1} for n in range(3)]},
            "one of the fields question, .* Its fields are q, answer",
        ),
        ({"tasks": ["a", "b", "c"]}, "one of the fields answer"),
        ({"tasks": [*TASKS, {"id": "Total", "question": "", "answer": 45}]}, "Task Total needs a value"),
        ({"prompt": "{city}"}, "no value in such a field"),
        ({"reward": "exakt"}, "Did you mean 'exact'"),
        ({"reward": "format"}, "need each other"),
        ({"reward": lambda gold, prediction: 0}, "It may take task, answer"),
        ({"reward": lambda response, answer: 0}, "The right answer is in task.data"),
        ({"tools": "missing.py"}, "there is no file"),
        ({"tools": [divide, divide]}, "Two tools are named 'divide'"),
        ({"mcp": "no-such-program --now"}, "'no-such-program' on the PATH"),
    ],
)
def test_mistakes_are_named_before_a_model_loads(settings, message):
    with pytest.raises(etude.UsageError, match=message):
        etude.train(model="no/model", env={"name": "tools", "tasks": TASKS, **settings})


def test_functions_from_a_notebook_reach_a_worker():
    def double(n: int):
        return 2 * n

    episode = with_tools(
        ("double", {"n": 2}), "4", tools=[double], reward=lambda answer: answer == "4", workers=1
    )
    assert results(episode)[0] == "4" and episode.success


def test_a_file_of_tools_trains_from_the_command_and_resumes_from_the_runs_copies():
    Path("mine").mkdir()
    Path("mine/my.py").write_text("import beside_my\n" + (ROOT / "examples/parcels.py").read_text())
    Path("mine/beside_my.py").touch()
    Path("mine/tasks.csv").write_text(
        "Parcels;\r\nQuestion;Parcel\r\n;\r\n" + "".join(f"Where?;{n}\r\n" for n in range(9))
    )
    env = {"env.name": "tools", "env.tasks": "mine/tasks.csv", "env.tools": "mine/my.py", "env.max_turns": 2}
    env |= {"env.reward": '["mine/my.py:score"]', "agent.max_tokens": 45, "method.entropy": 0.01}
    done = command("train", *arguments(small_run("parts", steps=1, **env)))
    assert done.returncode == 0, done.stderr
    etude.train(**small_run("whole", **{**env, "env.reward": ["mine/my.py:score"]}))
    shutil.rmtree("mine")
    etude.train(resume="parts", steps=2)
    assert final_state("parts") == final_state("whole")
    first = lines("parts/metrics.jsonl")[0]
    assert first["stats"].keys() == {"tool_calls"} and first["updates"] and first["gap"] < 1e-4
    notes = json.loads((etude.export("parts", "out") / "etude.json").read_text())
    assert notes["constraint"] == "tools" and [t["name"] for t in notes["tools"]] == [
        "find_van",
        "find_town",
        "answer",
    ]
    assert notes["base_model"] == Path(tiny.model()).name


def test_the_tool_example_is_short_and_needs_both_calls():
    assert len((ROOT / "examples/parcels.py").read_text().splitlines()) < 30

    async def courier(env, policy):
        ask = lambda name, **given: env.step(etude.ToolCall(name, given).action)  # noqa: E731
        van = (await ask("find_van", parcel=7)).observation.text.split()[4] if env.task.seed % 2 else "red"
        await env.step((await ask("find_town", van=van)).observation.text)

    file = ROOT / "examples/parcels.py"
    env = {"name": "tools", "tools": str(file), "reward": f"{file}:score", "prompt": "?"}
    episodes = play(
        [RolloutRequest(etude.Task("t", n, {"parcel": "7"}), n) for n in range(80)], env=env, agent=courier
    )
    assert all(e.success for e in episodes[1::2]) and sum(e.success for e in episodes[::2]) < 14


@pytest.mark.parametrize(("per_episode", "second"), [(False, "now 4"), (True, "now 2")])
def test_an_mcp_server_is_shared_or_each_episodes_own(per_episode, second):
    env = {"name": "tools", "mcp": COUNTER, "mcp_per_episode": per_episode, "concurrency": 1}
    policy = saying(("add", {"amount": 2}), ("add", {"amount": -1}), ("add", {}), "4")
    episodes = play([RolloutRequest(etude.Task("t", 0, QUESTION), n) for n in range(2)], policy, env=env)
    assert [results(e)[0] for e in episodes] == ["now 2", second] and all(e.success for e in episodes)
    assert all(text.startswith("Error") for text in results(episodes[0])[1:3])
    assert episodes[0].start.tools[0]["parameters"]["required"] == ["amount"]
    assert not psutil.Process().children()


def test_an_mcp_server_that_dies_costs_its_episode_and_is_started_again():
    async def agent(env, policy):
        await env.step(etude.ToolCall(*[("crash", {}), ("add", {"amount": 1})][env.task.seed]).action)

    env = {"name": "tools", "mcp": f"{sys.executable} {COUNTER}", "concurrency": 1}
    first, second = play(
        [RolloutRequest(etude.Task("t", n, QUESTION), n) for n in range(2)], env=env, agent=agent
    )
    assert "the MCP server failed" in first.error and results(second) == ["now 1"]


def test_an_mcp_server_by_url_joins_functions():
    with serving.program(sys.executable, COUNTER) as url:
        episode = with_tools(("add", {"amount": 3}), ("divide", {"a": 1, "b": 2}), "4", mcp=f"{url}/mcp")
    assert results(episode)[:2] == ["now 3", "0.5"]
