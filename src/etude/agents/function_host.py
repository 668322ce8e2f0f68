"""Runs a captured function outside the trainer's process, so that a crash costs only its own episode.

All episodes share one worker. If it ends, those that it held begin again, each in a worker of its own.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path

from etude.isolation.shared_worker import MAX_SUSPECTS_AT_ONCE, Lost, SharedWorker
from etude.isolation.worker import pickle_factory, require_unchanged
from etude.utils.loading import files_behind, load

# A call lasts a whole episode, which has its own deadline for being idle.
_NO_TIMEOUT = 1e6


class FunctionHost:
    """It lives as long as its event loop."""

    def __init__(self, function: str) -> None:
        self._factory = pickle_factory(_Loaded(function), {"function": function})
        self._shared: SharedWorker | None = None
        self._suspects = asyncio.Semaphore(MAX_SUSPECTS_AT_ONCE)
        self._closing = asyncio.create_task(self._close_with_loop())

    async def call(self, task: object, base_url: str, api_key: str, restart: Callable[[], None]) -> object:
        """`restart` is to forget the episode's calls so far."""
        if not (self._shared and self._shared.alive):
            self._shared = SharedWorker(self._factory, _NO_TIMEOUT)
        try:
            return await _run(self._shared, task, base_url, api_key)
        except Lost:
            restart()
        async with self._suspects:
            own = SharedWorker(self._factory, _NO_TIMEOUT)
            try:
                return await _run(own, task, base_url, api_key)
            finally:
                own.close()

    async def _close_with_loop(self) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            if self._shared:
                self._shared.close()


async def _run(worker: SharedWorker, *arguments: object) -> object:
    await asyncio.shield(asyncio.wrap_future(worker.ready))
    async with worker.open() as call:
        return await call("run", *arguments)


class _Loaded:
    """To a worker, it is the factory of an environment whose `run` is the function."""

    def __init__(self, function: str) -> None:
        self._function = function
        self._code = {file: file.read_bytes() for file in files_behind(function).values()}

    def __reduce__(self) -> tuple[object, ...]:
        return _factory, (self._function, self._code)


def _factory(function: str, code: dict[Path, bytes]) -> Callable[[], object]:
    require_unchanged(code)
    return partial(_Caller, load(function, "agent.function"))


class _Caller:
    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function

    def run(self, task: object, base_url: str, api_key: str) -> object:
        return self._function(task, base_url=base_url, api_key=api_key)
