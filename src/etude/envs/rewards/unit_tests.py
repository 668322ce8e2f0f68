"""Programs checked by a task's tests."""

import ast
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.core.env import cut
from etude.core.task import Task
from etude.core.thoughts import without_thought
from etude.data.files.cells import value_in
from etude.envs.code.sandbox import MAX_OUTPUT, Sandbox
from etude.envs.tasks.fields import field_of
from etude.utils.errors import UsageError

MAX_SHOWN = 10_000
_COMPARING = (Path(__file__).with_name("sandboxed") / "comparing.py").read_text()
_UNREADABLE = (ValueError, TypeError, SyntaxError, MemoryError, RecursionError)
# Equal values may be written at different lengths, as 0 and False are. A much longer one is not parsed.
_MAX_LENGTH_RATIO = 10


@dataclass(frozen=True)
class Test:
    """Statements to run after the program, or else its input and the output that it must print."""

    statements: str = ""
    input: str = ""
    output: str = ""

    def __str__(self) -> str:
        given, wanted = cut(self.input, MAX_SHOWN), cut(self.output, MAX_SHOWN)
        return cut(self.statements, MAX_SHOWN) or f"Input:\n{given}\nOutput:\n{wanted}"

    def failure(self, program: str, sandbox: Sandbox) -> str | None:
        """What went wrong, if anything."""
        if not self.statements:
            run = sandbox.run(program, self.input)
            right = run.output.split() == self.output.split()
            return run.error or (None if right else f"It printed:\n{run.output}")
        statements, expression, expected = _apart(self.statements)
        # A program that exits early, with whatever status, does not reach the mark.
        mark = secrets.token_hex(8)
        test = f"{_COMPARING}\nrun(program, {statements!r}, {expression!r}, {mark!r})"
        run = sandbox.run(program, after=f"exec({test!r}, {{'program': globals()}})")
        if len(pieces := run.output.split(mark)) != 3:
            return run.error or "The program exited before the test ran."
        return None if _equal(pieces[1], expected) else f"AssertionError: the result is {pieces[1]}"


def tests_of(task: Task) -> list[Test]:
    """Reads MBPP's `test_list`, HumanEval's `test` and `entry_point`, and lists of inputs and outputs."""
    given = field_of(task, ("tests", "test_list", "test"))
    if isinstance(given, str):
        called = f"\ncheck({task.data['entry_point']})" if "entry_point" in task.data else ""
        given = listed if isinstance(listed := value_in(given), list) else [given + called]
    if given == []:
        raise UsageError(f"Task {task.id} has an empty list of tests.")
    setup = task.data.get("test_setup_code") or ""
    return [_test(each, setup, task) for each in (given if isinstance(given, list) else [given])]


def program_in(reply: str) -> str:
    """The last fenced block after any thought, or else all that follows it."""
    said = without_thought(reply)
    blocks = re.findall(r"^```[^\n]*\n(.*?)(?:^```|\Z)", said, re.DOTALL | re.MULTILINE)
    return blocks[-1] if blocks else said


def _test(given: object, setup: str, task: Task) -> Test:
    if isinstance(given, str) and given.strip():
        return Test(f"{setup}\n{given}".strip())
    if not (isinstance(given, dict) and "output" in given):
        raise UsageError(
            f"Task {task.id}: a test must be Python statements, or an object with input and output."
        )
    test = Test(input=_lines(given.get("input", "")), output=_lines(given["output"]))
    if len(test.output.encode(errors="replace")) >= MAX_OUTPUT:
        raise UsageError(
            f"Task {task.id}: a test expects more than the {MAX_OUTPUT:,} bytes that a program may print."
        )
    return test


def _lines(given: Any) -> str:
    are_lines = isinstance(given, list) and all(isinstance(each, str) for each in given)
    return "\n".join(given) if are_lines else str(given)


def _apart(statements: str) -> tuple[str, str, object]:
    """Of a last `assert EXPRESSION == LITERAL`, the literal stays outside the sandbox."""
    with suppress(*_UNREADABLE):
        match ast.parse(statements).body:
            case [*before, ast.Assert(ast.Compare(left, [ast.Eq()], [right]))]:
                return ast.unparse(ast.Module(before, [])), ast.unparse(left), ast.literal_eval(right)
    return statements, "None", None


def _equal(written: str, expected: object) -> bool:
    with suppress(*_UNREADABLE):
        if len(written) <= _MAX_LENGTH_RATIO * len(repr(expected)) + 100:
            return ast.literal_eval(written) == expected
    return False
