"""One worker for all episodes at once, each on a thread as it would be in process.

The model can then batch them all, and they can share what is slow to start, but a crash stays out of the
trainer. The child announces each call before running it, so that a crash can be traced to its suspects.
"""

import asyncio
import itertools
import queue
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from typing import Any

from etude.isolation.child import BEGUN
from etude.isolation.local import Call, EnvTimeout
from etude.isolation.worker import Worker
from etude.utils.errors import RunError, describe

# Episodes of a lost worker that may begin again at once, each in a worker of its own.
MAX_SUSPECTS_AT_ONCE = 8
# The child keeps the deadlines. One that is silent for this much longer is frozen.
FROZEN_SECONDS = 2.0


class Lost(RunError):
    """The worker ended under this episode. A `suspect` had a call running then, beside some other's."""

    def __init__(self, message: str, suspect: bool) -> None:
        super().__init__(message)
        self.suspect = suspect


class SharedWorker:
    def __init__(self, factory: bytes, timeout: float) -> None:
        self.ready = Future[None]()
        self.ready.set_running_or_notify_cancel()
        self._worker, self._timeout = Worker(factory), timeout
        self._numbers = itertools.count()
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._waiting: dict[int, Future[Any]] = {}
        self._begun: set[int] = set()
        self._lock = threading.Lock()
        self._end: str | None = None
        self._frozen = False
        self._heard = 0
        threading.Thread(target=self._read, name="etude-shared-worker", daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._end is None and not self._frozen

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Call]:
        episode = next(self._numbers)

        async def call(method: str, *arguments: object) -> Any:
            return await self._call(episode, method, arguments)

        await call("open")
        try:
            yield call
        finally:
            with suppress(Lost):
                await call("close")

    def close(self) -> None:
        """The child gets a moment to end by itself, so that its files are flushed."""
        self._outbox.put(("exit", ()))
        self._worker.kill(after=FROZEN_SECONDS if self.ready.done() else 0)

    async def _call(self, episode: int, method: str, arguments: tuple[object, ...]) -> object:
        number, future = next(self._numbers), Future[Any]()
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._end:
                raise Lost(self._end, suspect=False)
            self._waiting[number] = future
        self._outbox.put((method, (number, episode, *arguments)))
        answer = asyncio.wrap_future(future)
        try:
            while not answer.done():
                heard = self._heard
                await asyncio.wait([answer], timeout=self._timeout + FROZEN_SECONDS)
                if not answer.done() and self._heard == heard:
                    self._frozen = True
                    self._worker.kill()
            return answer.result()
        finally:
            answer.cancel()

    def _write(self) -> None:
        with suppress(RunError):
            while message := self._outbox.get():
                self._worker.send(*message)

    def _read(self) -> None:
        try:
            self._worker.start()
            self._worker.send("host", (self._timeout,))
            threading.Thread(target=self._write, name="etude-shared-worker", daemon=True).start()
            self.ready.set_result(None)
            while True:
                number, error, result = self._worker.receive()
                self._heard += 1
                if error == BEGUN:
                    self._begun.add(number)
                    continue
                self._begun.discard(number)
                future = self._waiting.pop(number)
                future.set_exception(error) if error else future.set_result(result)
        except Exception as error:
            self._fail_all(error)

    def _fail_all(self, error: Exception) -> None:
        self._worker.kill()
        self._outbox.put(None)
        frozen = f"the environment froze its process for over {self._timeout:g} s (env.timeout)"
        with self._lock:
            self._end = frozen if self._frozen else describe(error)
        if not self.ready.done():
            self.ready.set_exception(error)
        for number, future in self._waiting.items():
            if self._begun == {number}:
                future.set_exception((EnvTimeout if self._frozen else RunError)(self._end))
            else:
                # With no call begun, a thread left in the background did it, and that could be anyone's.
                future.set_exception(Lost(self._end, suspect=number in self._begun or not self._begun))
