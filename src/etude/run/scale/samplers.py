"""The run's own model as a sampler, wherever its episodes are played."""

import statistics
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from etude.collect.play import Play, rejoined
from etude.core.episode import Episode
from etude.core.policy import Answer, Request
from etude.engine.sampler import LocalSampler
from etude.run.scale.checks import Checks, Table
from etude.run.scale.crews import Crew
from etude.run.scale.player import Done, Job, OnProgress, Snapshot
from etude.run.scale.team import Team, in_order
from etude.run.scale.uploads import Uploads


class Samplers:
    """Without a `crew`, the one learner samples for itself.

    `computed` counts the tokens of replicas, and `gaps` has what the `checks` found, by role and version.
    """

    def __init__(
        self,
        team: Team,
        crew: Crew | None = None,
        uploads: Uploads | None = None,
        checks: Checks | None = None,
    ) -> None:
        self.team, self.crew, self.uploads, self._checks = team, crew, uploads, checks
        self.computed = 0
        self.gaps: dict[tuple[str, int], float] = {}
        self._latest: dict[str, Snapshot] = {}
        self._expected: dict[tuple[str, int], Table] = {}
        self._lock = threading.Lock()

    def present(self) -> "LocalSampler | Remote":
        """It samples with the learner's weights as they are when it is called."""
        return Remote(self, self._snapshot) if self.crew else LocalSampler(self.team.engine)

    def pinned(self, roles: Sequence[str]) -> "Remote":
        """It keeps these roles' weights as they are now, and may be called from another thread."""
        return Remote(self, {role: self._snapshot(role) for role in roles}.__getitem__)

    def run(self, job: Job, on_progress: OnProgress) -> Done:
        """One job at a time, since a player holds one version of each role."""
        with self._lock:
            if self.uploads:
                self.uploads.hold(job.snapshots.values())
            for role, snapshot in job.snapshots.items():
                if (role, snapshot.version) in self._expected:
                    self._check(role, snapshot)
            return self._dealt(job, on_progress)

    def _snapshot(self, role: str) -> Snapshot:
        assert self.crew
        version = self.team.engine.versions[role]
        if role not in self._latest or self._latest[role].version != version:
            if self.uploads:
                self._latest[role] = self.uploads.snapshot(role, version)
            else:
                self._latest[role] = Snapshot(version, self.crew.carry(partial(self.team.whole, role)))
            if self._checks and role in self.team.engine.weights:
                self._expected[role, version] = self._checks.expect(role, version)
        return self._latest[role]

    def _check(self, role: str, snapshot: Snapshot) -> None:
        assert self._checks
        servers = self.uploads.servers if self.uploads else ()
        samplers = [(s.url, f"the same model, and {s.needs['logprobs']}") for s in servers]
        asked = [self._checks.requests(role, group) for group in range(len(servers) or 1)]
        replies = iter(self._dealt(Job({role: snapshot}, requests=[r for own in asked for r in own])).results)
        expected = self._expected.pop((role, snapshot.version))
        self.gaps[role, snapshot.version] = statistics.fmean(
            self._checks.gap(expected, [next(replies) for _ in own], *sampler)
            for own, sampler in zip(asked, samplers or [("The sampler", "the same model")], strict=True)
        )

    def _dealt(self, job: Job, on_progress: OnProgress = lambda finished: None) -> Done:
        """A group stays with one player, and so do its later forks."""
        assert self.crew
        items: Sequence[Any] = job.plays or job.requests
        field = "plays" if job.plays else "requests"
        shares: list[list[int]] = [[] for _ in range(self.crew.size)]
        for n, item in enumerate(items):
            shares[item.group % self.crew.size].append(n)
        own: list[dict[str, Any]] = [{field: [items[n] for n in share]} for share in shares]
        done = self.crew.each([replace(job, **each) for each in own], on_progress)
        self.computed += sum(each.computed for each in done)
        return Done(in_order(shares, [each.results for each in done]), max(each.seconds for each in done))


class Remote:
    """A sampler that also plays whole episodes. `seconds` is the time of the player that worked longest."""

    busy, lockstep = False, True

    def __init__(self, samplers: Samplers, snapshot: Callable[[str], Snapshot]) -> None:
        self.seconds = 0.0
        self._samplers, self._snapshot = samplers, snapshot

    def advance(self, requests: Sequence[Request]) -> list[Answer]:
        return list(zip(requests, self._run(Job({}, requests=requests)), strict=True))

    def play(
        self, plays: Sequence[Play], temperature: float | None, on_progress: OnProgress
    ) -> list[Episode]:
        episodes = self._run(Job({}, plays, temperature=temperature), on_progress)
        return [replace(e, turns=rejoined(e.turns, play)) for e, play in zip(episodes, plays, strict=True)]

    def _run(self, job: Job, on_progress: OnProgress = lambda finished: None) -> Sequence[Any]:
        roles = sorted({play.role for play in job.plays} | {request.role for request in job.requests})
        if not roles:
            return []
        done = self._samplers.run(replace(job, snapshots={r: self._snapshot(r) for r in roles}), on_progress)
        self.seconds += done.seconds
        return done.results
