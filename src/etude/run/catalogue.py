"""The built-in parts, each with the first line of its own description."""

import inspect
from typing import Any

from etude.agents.settings import AGENTS
from etude.core.errors import UsageError, suggest
from etude.core.loading import load
from etude.envs.settings import ENVS
from etude.methods import METHODS
from etude.run.layers import RECIPES


def _summary(target: Any) -> str:
    return (inspect.getdoc(target) or "").partition("\n")[0]


def catalogue(kind: str) -> list[dict[str, str]]:
    kinds = {
        "methods": lambda: {name: _summary(method) for name, method in METHODS.items()},
        "envs": lambda: {name: _summary(load(name, "env", ENVS)) for name in ENVS},
        "agents": lambda: {name: _summary(load(name, "agent", AGENTS)) for name in AGENTS},
        "recipes": lambda: {
            name: path.read_text().partition("\n")[0].lstrip("# ") for name, path in RECIPES.items()
        },
    }
    if kind not in kinds:
        raise UsageError(f"Cannot list {kind!r}. {suggest(kind, kinds)}")
    return [{"name": name, "summary": summary} for name, summary in kinds[kind]().items()]
