"""MBPP under its makers' protocol."""

from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, Field, PositiveInt

from etude.core.env import Env, Observation, Step
from etude.core.fields import DataPath
from etude.core.task import Task
from etude.core.thoughts import without_thought
from etude.data.tasks.split_names import TEST, TRAIN, VALIDATION
from etude.data.tasks.task_files import read_task_file
from etude.envs.code.sandbox import Sandbox
from etude.envs.records import checked
from etude.envs.rewards.unit_tests import program_in, tests_of
from etude.envs.runtime.resources import shared
from etude.utils.errors import UsageError

EXAMPLES = (2, 3, 4)
SPLITS = {TRAIN: range(601, 975), VALIDATION: range(511, 601), TEST: range(11, 511)}
# Some copies of the file have the makers' further "challenge" tests after these.
TESTS = 3
BEGIN, DONE = "[BEGIN]", "[DONE]"
_WANTED = "env.data must be MBPP's whole mbpp.jsonl."


class Problem(BaseModel):
    task_id: int
    text: str
    code: str
    test_list: list[str] = Field(min_length=TESTS)
    test_setup_code: str | None = None


class Mbpp(Env):
    """Write a Python function for an MBPP task in one try. Pays 1 if it passes the task's three asserts.

    Needs bubblewrap. Training has tasks 601 to 974, validation 511 to 600, and the test set 11 to 510.
    Success is pass@1. The prompt is the makers' (Austin and co-authors, 2021), with tasks 2, 3 and 4 as
    examples. It shows the asserts, so training can learn to special-case them: `code` keeps some hidden.
    Three training tasks have the text of a test task, and are kept.

    Unlike the makers' plain text, the examples are earlier turns of a chat. The program is the reply up to
    `[DONE]`, or the last fenced block in that. Each assert runs by itself, after any `test_setup_code`, and
    compares plain data as in `code`.

    Args:
        data: `mbpp.jsonl`, from the folder `mbpp` of github.com/google-research/google-research.
        sandbox: With `false`, the model's code runs with your own rights.
        seconds: The processor time of one assert.
        memory_mb: The address space of one assert.
    """

    _defaults: ClassVar = {"timeout": 600}

    def __init__(
        self, data: DataPath, sandbox: bool = True, seconds: PositiveInt = 10, memory_mb: PositiveInt = 1024
    ) -> None:
        self._problems = shared(_read, data)
        self._sandbox = shared(Sandbox, sandbox, seconds, memory_mb)

    def list_tasks(self) -> dict[str, list[dict[str, Any]]]:
        return {
            split: [{"id": n, **self._problems[n].model_dump()} for n in ids] for split, ids in SPLITS.items()
        }

    def reset(self, task: Task) -> Observation:
        self._problem = checked(Problem, dict(task.data), f"MBPP's task {task.id}")
        self._tests = tests_of(task)[:TESTS]
        examples = [
            {"role": role, "content": write(self._problems[n])}
            for n in EXAMPLES
            for role, write in (("user", _request), ("assistant", _solution))
        ]
        return Observation(_request(self._problem), messages=examples)

    def step(self, action: str) -> Step:
        program = program_in(without_thought(action).partition(DONE)[0].split(BEGIN)[-1])
        won = all(test.failure(program, self._sandbox) is None for test in self._tests)
        return Step(Observation("Submitted."), float(won), done=True, success=won)

    def expert(self) -> str:
        return _solution(self._problem)


def _request(problem: Problem) -> str:
    tests = "\n".join(problem.test_list[:TESTS])
    return (
        f"You are an expert Python programmer, and here is your task: {problem.text} "
        f"Your code should pass these tests:\n\n{tests}\n{BEGIN}\n"
    )


def _solution(problem: Problem) -> str:
    return f"{problem.code}\n{DONE}"


def _read(file: str) -> dict[int, Problem]:
    """A part of the benchmark is refused, since its figure would pass for the whole's."""
    problems: dict[int, Problem] = {}
    for place, record in read_task_file(Path(file)):
        problem = checked(Problem, record, f"{place}, as a task of MBPP's mbpp.jsonl,")
        if problems.setdefault(problem.task_id, problem) != problem:
            raise UsageError(f"{place}: an earlier, different task also has the task_id {problem.task_id}.")
    if missing := sorted(set(EXAMPLES).union(*SPLITS.values()) - problems.keys()):
        raise UsageError(f"{file} lacks {len(missing)} tasks, such as task_id {missing[0]}. {_WANTED}")
    return problems
