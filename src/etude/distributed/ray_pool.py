"""Rollout workers: Ray actors that each hold environments, agents and a sampler.

Ray starts a lost one again and repeats its job. A job's episodes come back all together or not at all, so
none is counted twice. Those that may not be replayed come back from the new worker as faults.
"""

import math
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

from etude.collect.request import RolloutRequest
from etude.core.episode import Episode
from etude.distributed.placement import wants_gpus
from etude.distributed.rollout_worker import Job, JobResult, OnProgress, RolloutWorker
from etude.distributed.worker_pool import Tensors
from etude.engine.settings import HardwareSettings
from etude.utils.errors import EtudeError, RunError, describe

# It is given the fraction of a GPU that the worker has.
OpenWorker = Callable[[float, ExitStack], RolloutWorker]

MAX_LOSSES = 3
# It covers a wait for a new node.
SILENT_SECONDS = 600.0
HEARTBEAT_SECONDS = 0.25
CLOSING_SECONDS = 5.0
_NOT_REPLAYED = "its rollout worker was lost. Set env.replayable=true if its actions are safe to repeat."


class _Actor:
    def __init__(self, open_worker: OpenWorker, gpus: float) -> None:
        self._open, self._stack = partial(open_worker, gpus), ExitStack()
        self._worker: RolloutWorker | None = None
        self._id, self._finished = uuid.uuid4().hex, 0

    def do(self, job: Job, only_for: tuple[str, int] | None) -> tuple[str, JobResult | EtudeError]:
        """`only_for` is the heartbeat of the one worker that may run it.

        An error is returned, since Ray would wrap one that is raised in its own.
        """
        if only_for and only_for[0] != self._id:
            return self._id, JobResult([_lost(request) for request in job.rollouts])
        try:
            self._worker = self._worker or self._open(self._stack)
            return self._id, self._worker.do(job, partial(setattr, self, "_finished"))
        except Exception as error:
            return self._id, error if isinstance(error, EtudeError) else RunError(describe(error))
        finally:
            self._finished = 0

    def heartbeat(self) -> tuple[str, int]:
        return self._id, self._finished

    def close(self) -> None:
        self._stack.close()


def _lost(request: RolloutRequest) -> Episode:
    place: dict[str, Any] = {
        key: getattr(request, key) for key in ("task", "seed", "group", "sample", "branch")
    }
    return Episode(**place, ending="env_error", error=_NOT_REPLAYED)


class RayPool:
    def __init__(
        self,
        ray: ModuleType,
        hardware: HardwareSettings,
        open_worker: OpenWorker,
        warn: Callable[[str], None],
        may_replay: bool,
    ) -> None:
        self._ray, self._warn, self._may_replay = ray, warn, may_replay
        self.size, self.replaced = hardware.rollout_workers, 0
        free, cpus = ray.available_resources(), hardware.threads or 1
        gpus = 0.0
        if not hardware.servers and wants_gpus(ray, hardware):
            # A cluster that has no GPU up yet is asked for one each.
            up = ray.cluster_resources().get("GPU")
            gpus = 1 / math.ceil(self.size / max(int(free.get("GPU", 0)), 1)) if up else 1.0
        self._needs = f"Each needs {cpus} CPU and {gpus:.2g} GPU"
        if free.get("CPU", 0) < cpus * self.size or free.get("GPU", 0) < round(gpus * self.size, 3):
            warn(f"Waiting for Ray to find room for {self.size} rollout workers. {self._needs}.")
        actor = ray.remote(_Actor).options(
            num_cpus=cpus,
            num_gpus=math.floor(gpus * 1e4) / 1e4,
            scheduling_strategy="SPREAD",
            max_restarts=-1,
            max_task_retries=MAX_LOSSES,
            max_concurrency=2,
        )
        self._actors = [actor.remote(open_worker, gpus) for _ in range(self.size)]
        self._worker_ids: dict[int, str] = {}

    def close(self) -> None:
        closing = [actor.close.options(max_task_retries=0).remote() for actor in self._actors]
        self._ray.wait(closing, num_returns=self.size, timeout=CLOSING_SECONDS)
        for actor in self._actors:
            self._ray.kill(actor)

    def carry(self, read: Callable[[], Tensors]) -> Callable[[], Tensors]:
        return partial(self._ray.get, self._ray.put(read()))

    def each(self, jobs: Sequence[Job], on_progress: OnProgress) -> list[JobResult]:
        running = {n: self._start(n, job) for n, job in enumerate(jobs) if job.rollouts or job.requests}
        done, finished = [JobResult([]) for _ in jobs], [0] * self.size
        heartbeats: dict[int, tuple[Any, float]] = {}
        while running:
            self._ray.wait(list(running.values()), num_returns=len(running), timeout=HEARTBEAT_SECONDS)
            for n, work in list(running.items()):
                if (result := self._result(n, work)) is not None:
                    if isinstance(result, EtudeError):
                        raise result
                    done[n], finished[n] = result, len(jobs[n].rollouts)
                    del running[n]
                elif n not in heartbeats:
                    heartbeats[n] = self._heartbeat(n), time.monotonic()
                elif (count := self._result(n, heartbeats[n][0])) is not None:
                    finished[n] = count
                    del heartbeats[n]
                elif time.monotonic() - heartbeats[n][1] > SILENT_SECONDS:
                    raise RunError(
                        f"A rollout worker has not answered for {SILENT_SECONDS:g} s. {self._needs}."
                    )
            on_progress(sum(finished))
        return done

    def _start(self, number: int, job: Job) -> Any:
        """Ray fills in the heartbeat once, and gives that same value to each repeat."""
        only_for = self._heartbeat(number) if job.rollouts and not self._may_replay else None
        return self._actors[number].do.remote(job, only_for)

    def _heartbeat(self, number: int) -> Any:
        return self._actors[number].heartbeat.options(max_task_retries=-1).remote()

    def _result(self, number: int, answer: object) -> Any:
        """None if it has not come yet."""
        if not self._ray.wait([answer], timeout=0)[0]:
            return None
        try:
            worker_id, value = self._ray.get(answer)
        except self._ray.exceptions.RayError as error:
            raise RunError(
                f"A rollout worker was lost, and so were its replacements: {error!s:.1000}"
            ) from None
        if self._worker_ids.setdefault(number, worker_id) != worker_id:
            self._worker_ids[number] = worker_id
            self.replaced += 1
            fate = "took over its episodes" if self._may_replay else "began, and its episodes count as faults"
            self._warn(f"A rollout worker was lost. A new one {fate}.")
        return value
