"""The program of a worker process. It exchanges pickles with its parent over standard input and output."""

import asyncio
import inspect
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import IO, Any

import cloudpickle

from etude.isolation.local import Call, EnvTimeout, open_here
from etude.utils.errors import RunError, UsageError, describe
from etude.utils.keys import withheld
from etude.utils.loading import remember
from etude.utils.processes import kill_group

BEGUN = "begun"


def send(pipe: IO[bytes], message: object) -> None:
    pipe.write(cloudpickle.dumps(message))
    pipe.flush()


def _serve() -> None:
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # The environment's own prints and reads must not touch the pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    calls: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                calls.put(pickle.load(incoming))
        finally:
            kill_group(os.getpid())  # The parent is gone, perhaps killed in the middle of a call.

    threading.Thread(target=listen, daemon=True).start()
    loop = asyncio.new_event_loop()
    factory: Any = None
    env = None
    while True:
        method, arguments = calls.get()
        try:
            result = None
            if method == "load":
                sys.path[:] = arguments[0]
                factory, named = pickle.loads(arguments[1])
                remember(named)
            elif method == "host":
                return loop.run_until_complete(_host(factory, arguments[0], calls.get, outgoing))
            elif method == "open":
                env = factory()
            elif hasattr(env, method):
                result = getattr(env, method)(*arguments)
                result = loop.run_until_complete(result) if inspect.isawaitable(result) else result
            send(outgoing, (None, result))
        except Exception as error:
            kind = UsageError if isinstance(error, UsageError) else RunError
            send(outgoing, (kind(describe(error)), None))


async def _host(factory: Callable[[], Any], timeout: float, take: Callable[[], Any], pipe: IO[bytes]) -> None:
    """Serves many episodes at once. `take` blocks for the next call."""
    opened: dict[int, tuple[AsyncExitStack, Call]] = {}

    async def run(method: str, episode: int, *arguments: object) -> Any:
        if method == "open":
            stack = AsyncExitStack()
            opened[episode] = stack, await stack.enter_async_context(open_here(factory, timeout))
        elif method == "close":
            await opened.pop(episode)[0].aclose()
        else:
            return await opened[episode][1](method, *arguments)

    async def answer(method: str, number: int, *arguments: Any) -> None:
        send(pipe, (number, BEGUN, None))
        try:
            send(pipe, (number, None, await run(method, *arguments)))
        except Exception as error:
            kind = type(error) if type(error) in (UsageError, EnvTimeout) else RunError
            send(pipe, (number, kind(describe(error)), None))

    async with asyncio.TaskGroup() as calls:
        while (message := await asyncio.to_thread(take))[0] != "exit":
            calls.create_task(answer(message[0], *message[1]))


if __name__ == "__main__":
    with withheld():
        _serve()
