"""Runs plain functions off the event loop, so that one that blocks can be given up on."""

import asyncio
import ctypes
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

# A call this quick finishes before the next one starts, so quick environments never run side by side.
HEAD_START_SECONDS = 0.005


class CallThread:
    """One thread for all of an environment's calls, since some libraries tie their objects to a thread.

    It is a daemon, unlike an executor's, so a call that never returns cannot hold up the process's exit.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._latest: Future[Any] | None = None
        self._thread = threading.Thread(target=self._serve, name="etude-env", daemon=True)
        self._thread.start()

    @property
    def blocked(self) -> bool:
        return self._latest is not None and not self._latest.done()

    async def call(self, function: Callable[[], Any]) -> Any:
        self._latest = future = Future[Any]()
        future.set_running_or_notify_cancel()
        self._calls.put((future, function))
        if wait([future], HEAD_START_SECONDS).done:
            return future.result()
        return await asyncio.wrap_future(future)

    def stop(self) -> None:
        """End the thread. A call still running is interrupted as soon as it executes Python code."""
        if self.blocked:
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            future, function = call
            try:
                future.set_result(function())
            except (SystemExit, StopIteration) as error:
                # Neither may pass into an event loop: one would end it, and the other is refused.
                future.set_exception(RuntimeError(f"the environment raised {error!r}"))
            except BaseException as error:
                future.set_exception(error)
