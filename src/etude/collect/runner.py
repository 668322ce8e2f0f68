"""Plays episodes against a sampler. Training and evaluation both come through here.

Agents and environments live on an event loop in a thread of its own, and the model stays on the
caller's thread. So a notebook's running loop is left alone, and Ctrl-C arrives where it can be handled.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import wait
from typing import Any, Self, TypeVar

from etude.agents.settings import AgentSettings
from etude.collect.batch import Batch
from etude.collect.play import Play
from etude.collect.rollout import Setup
from etude.core.episode import Episode
from etude.core.errors import RunError
from etude.core.policy import Answer, Sampler
from etude.envs.hosts import EnvHost
from etude.envs.settings import EnvSettings

GRACE_SECONDS = 2.0
T = TypeVar("T")


class Runner:
    def __init__(self, env: EnvSettings, agent: AgentSettings) -> None:
        self._env, self._agent = env, agent
        self._host = EnvHost(env)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="etude-episodes", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(GRACE_SECONDS)
        self._host.close()

    def play(
        self,
        plays: Sequence[Play],
        sampler: Sampler,
        temperature: float | None = None,
        on_progress: Callable[[int], None] = lambda finished: None,
    ) -> list[Episode]:
        """One episode for each play, in order. With workers, environments step while the model works."""
        lockstep = not self._env.workers
        temperature = self._agent.temperature if temperature is None else temperature
        batch = Batch(plays, Setup(self._env, self._agent, self._host, temperature), lockstep)
        try:
            self._on_loop(batch.start(), batch)
            answers: list[Answer] = []
            while (requests := self._on_loop(batch.exchange(answers, not sampler.busy), batch)) is not None:
                on_progress(len(batch.episodes))
                answers = sampler.advance(requests)
                while lockstep and sampler.busy:
                    answers += sampler.advance([])
        finally:
            closing = asyncio.run_coroutine_threadsafe(batch.cancel(), self._loop)
            wait([closing], self._env.timeout + GRACE_SECONDS)
        return [batch.episodes[index] for index in range(len(plays))]

    def _on_loop(self, work: Coroutine[Any, Any, T], batch: Batch) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        asked = time.monotonic()
        while not wait([future], 0.5).done:
            if time.monotonic() - max(asked, batch.last_progress) > self._env.timeout + GRACE_SECONDS:
                raise RunError(
                    f"An async agent or environment blocked the event loop for over {self._env.timeout:g} s "
                    "(env.timeout). Make blocking methods plain ones, or set env.workers."
                )
        return future.result()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):
            self._loop.run_forever()
