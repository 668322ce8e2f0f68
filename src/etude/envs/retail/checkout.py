"""What Etude reads of a user's copy of tau-bench. Its Python files are parsed, and never run."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from etude.core.constraint import Tool, clean_tools
from etude.data.files.records import read_text
from etude.envs.records import checked
from etude.envs.retail.store import Store
from etude.utils.errors import UsageError

_ENVS = "tau_bench/envs"
_SPLITS = {"train": "train", "validation": "dev", "test": "test"}
_CUSTOMER = "LLMUserSimulationEnv"
# Stands for a task's instruction in the customer's prompt.
_SLOT = "\0"


class _Action(BaseModel):
    name: str
    kwargs: dict[str, Any]


class _Task(BaseModel):
    user_id: str
    instruction: str
    actions: list[_Action]
    outputs: list[str]


class Checkout:
    """`tools` has the description of each of the named tools, in that order."""

    def __init__(self, root: str, tools: Iterable[str]) -> None:
        envs = _envs_in(root)
        self.store = Store(str(envs / "retail"), "env.checkout")
        self.tools = [_tool(envs / "retail/tools" / f"{name}.py") for name in tools]
        self._prompt = _customer_prompt(envs / "user.py")

    def customer_role(self, instruction: str) -> str:
        return self._prompt.replace(_SLOT, instruction)


def list_tasks(root: str) -> dict[str, list[dict[str, Any]]]:
    """An id such as `test-7` has the task's index in tau-bench."""
    folder = _envs_in(root) / "retail"
    return {split: _tasks(folder / f"tasks_{name}.py", name) for split, name in _SPLITS.items()}


def _envs_in(root: str) -> Path:
    if not Path(root, _ENVS, "retail").is_dir():
        raise UsageError(
            f"env.checkout: {root} has no folder {_ENVS}/retail. Name a clone of sierra-research/tau-bench."
        )
    return Path(root, _ENVS)


@contextmanager
def _reading(file: Path, what: str) -> Iterator[ast.Module]:
    try:
        yield ast.parse(read_text(file), file.name)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise UsageError(f"{file}: cannot read {what}: {error}.") from None


def _tasks(file: Path, split: str) -> list[dict[str, Any]]:
    name = f"TASKS_{split.upper()}"
    with _reading(file, "the tasks") as module:
        listed = _assigned(module.body).get(name)
        if not isinstance(listed, ast.List):
            raise ValueError(f"there is no list {name}")
        tasks = [
            checked(_Task, _data(node), f"{file}: the task on line {node.lineno}") for node in listed.elts
        ]
    return [{"id": f"{split}-{n}", **task.model_dump()} for n, task in enumerate(tasks)]


def _data(node: ast.expr) -> Any:
    """A literal, in which `Task(...)` and `Action(...)` stand for their keyword arguments."""
    match node:
        case ast.Call(ast.Name("Task" | "Action"), [], keywords):
            return {keyword.arg: _data(keyword.value) for keyword in keywords}
        case ast.List(items):
            return [_data(item) for item in items]
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError(f"line {node.lineno} has code where a plain value should be") from None


def _tool(file: Path) -> Tool:
    with _reading(file, "the tool's description") as module:
        (tool,) = clean_tools([_data(_returned(_function(module, "get_info")))]) or ()
        if tool["name"] != file.stem:
            raise ValueError(f"it is of {tool['name']!r}")
        return tool


def _customer_prompt(file: Path) -> str:
    with _reading(file, "the customer's prompt") as module:
        owners = [node for node in module.body if isinstance(node, ast.ClassDef) and node.name == _CUSTOMER]
        if not owners:
            raise ValueError(f"there is no class {_CUSTOMER}")
        builder, names = _function(owners[0], "build_system_prompt"), {"instruction": _SLOT}
        for name, value in _assigned(builder.body).items():
            names[name] = _text(value, names)
        if _SLOT not in (prompt := _text(_returned(builder), names)):
            raise ValueError("it has no place for the instruction")
        return prompt


def _text(node: ast.expr, names: Mapping[str, str]) -> str:
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Name(name) if name in names:
            return names[name]
        case ast.BinOp(left, ast.Add(), right):
            return _text(left, names) + _text(right, names)
        case ast.JoinedStr(parts):
            return "".join(_text(part, names) for part in parts)
        case ast.FormattedValue(value, -1, None):
            return _text(value, names)
        case ast.IfExp(test, value) if ast.unparse(test) == "instruction is not None":
            return _text(value, names)
    raise ValueError(f"line {node.lineno} has code where plain text should be")


def _assigned(body: Iterable[ast.stmt]) -> dict[str, ast.expr]:
    return {ast.unparse(line.targets[0]): line.value for line in body if isinstance(line, ast.Assign)}


def _function(scope: ast.AST, name: str) -> ast.FunctionDef:
    for node in ast.walk(scope):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return node
    raise ValueError(f"there is no function {name}")


def _returned(function: ast.FunctionDef) -> ast.expr:
    if isinstance(last := function.body[-1], ast.Return) and last.value:
        return last.value
    raise ValueError(f"{function.name} does not end by returning it")
