"""An environment in this process, behind async calls with a deadline."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from etude.utils.errors import EtudeError
from etude.utils.threads import CallThread

# Calls a method of one environment by name.
Call = Callable[..., Awaitable[Any]]


class EnvTimeout(EtudeError):
    pass


@asynccontextmanager
async def deadline(method: str, seconds: float) -> AsyncIterator[None]:
    limit = asyncio.timeout(seconds)
    try:
        async with limit:
            yield
    except TimeoutError:
        if not limit.expired():
            raise
        raise EnvTimeout(f"the environment's {method} took over {seconds:g} s (env.timeout)") from None


@asynccontextmanager
async def open_here(factory: Callable[[], Any], timeout: float) -> AsyncIterator[Call]:
    thread = CallThread()
    env = None

    async def call(method: str, *arguments: object) -> Any:
        async with deadline(method, timeout):
            return await thread.call(partial(getattr(env, method), *arguments))

    try:
        async with deadline("constructor", timeout):
            env = await thread.call(factory)
        yield call
    finally:
        if thread.blocked:
            thread.stop()
            thread = CallThread()
        try:
            if hasattr(env, "close"):
                await call("close")
        finally:
            thread.stop()
