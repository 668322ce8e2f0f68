"""Plays one episode: gives the agent its handle and its policy, and records what passes through them.

However the episode goes, the outcome is one `Episode`. A fault becomes its ending and never a reward.
"""

import asyncio
import copy
import json
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NoReturn

from etude.agents.settings import AgentSettings
from etude.collect.play import Divergence, Play
from etude.core.env import Observation, Step, reward_parts
from etude.core.episode import FAULTS, Ending, Episode, Turn
from etude.core.errors import describe
from etude.core.policy import ContextFull, Message, Reply, Request
from etude.core.seeds import derive
from etude.core.sequences import common_prefix
from etude.core.task import Task
from etude.core.text import clean_choices, clean_text
from etude.envs.hosts import Call, EnvHost, EnvTimeout, reset
from etude.envs.settings import EnvSettings

MAX_CALLS_BETWEEN_STEPS = 100
_UNANSWERED = Reply("")


class _Over(BaseException):
    """Unwinds the agent when its episode cannot go on. An agent's `except Exception` lets it pass."""


@dataclass(frozen=True)
class Setup:
    """What all episodes of a batch share."""

    env: EnvSettings
    agent: AgentSettings
    host: EnvHost
    temperature: float


class Rollout:
    """This is the agent's `EnvHandle`, and `_policy` is its `Policy`."""

    observation: Observation

    def __init__(self, play: Play, setup: Setup, ask: Callable[[Request], Awaitable[Reply]]) -> None:
        self._play, self._setup, self._ask = play, setup, ask
        # Group members must not see each other's changes to the task's data.
        self.task: Task = copy.deepcopy(play.task)
        self._start: Observation | None = None
        self._turns: list[Turn] = []
        self._steps: list[tuple[str, Step]] = []
        self._ending: Ending | None = None
        self._error: str | None = None
        self._divergence: Divergence | None = None
        self._calls_since_step = self._waits = 0
        self._idle_deadline: asyncio.Timeout | None = None
        self._stepping = asyncio.Lock()

    async def run(self) -> Episode:
        try:
            async with self._setup.host.open() as call:
                await self._reset(call)
                await self._run_agent()
        except _Over:
            pass
        except (Exception, SystemExit) as error:
            self._note_env_fault(error)
        if self._divergence:
            raise self._divergence
        return self._episode()

    @property
    def done(self) -> bool:
        return self._ending is not None

    async def step(self, action: str) -> Step:
        action = clean_text(action, "an action (pass reply.text)")
        async with self._stepping:
            if self.done:
                raise _Over
            with self._waiting():
                try:
                    step = await self._call("step", action)
                    if not isinstance(step, Step):
                        raise TypeError(f"step must return an etude.Step, not {type(step).__name__}")
                except (Exception, SystemExit) as error:
                    self._note_env_fault(error)
                    raise _Over from None
            self._record_step(action, step)
        return step

    async def _reset(self, call: Call) -> None:
        self._call = call
        self._start = self.observation = await reset(call, self.task)
        if self._play.parent and self._start != self._play.parent.start:
            self._diverge("the environment started differently")

    async def _run_agent(self) -> None:
        agent, seconds = self._setup.agent, self._setup.env.timeout
        deadline = self._idle_deadline = asyncio.timeout(seconds)
        try:
            async with deadline:
                await agent.target(self, self._policy, **agent.arguments())
        except (Exception, SystemExit, BaseExceptionGroup, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            if deadline.expired():
                self._end("timeout", f"the agent called neither policy nor environment for {seconds:g} s")
            elif not (isinstance(error, BaseExceptionGroup) and error.subgroup(_Over)):
                self._end("agent_error", describe(error))
        finally:
            self._idle_deadline = None
        if len(self._turns) <= self._play.at and self._play.parent and self._ending not in FAULTS:
            self._diverge("the agent stopped before the turn to fork at")

    async def _policy(
        self,
        messages: Sequence[Message],
        *,
        choices: Sequence[str] | None = None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        self._calls_since_step += 1
        if self._calls_since_step > MAX_CALLS_BETWEEN_STEPS:
            self._end("max_calls")
            raise _Over
        if self._ending in FAULTS:
            raise _Over
        if max_tokens is not None and max_tokens < 1:
            raise ValueError(f"max_tokens must be at least 1, not {max_tokens}")
        index, turn = len(self._turns), self._open_turn(messages, clean_choices(choices))
        self._turns.append(turn)
        play = self._play
        if play.parent and index <= play.at:
            recorded = play.parent.turns[index]
            if (recorded.messages, recorded.choices) != (turn.messages, turn.choices):
                self._diverge(f"the agent sent other messages at turn {index}")
        if play.parent and index < play.at:
            reply = recorded.reply
        else:
            reply = await self._sample(
                Request(
                    turn.messages,
                    derive(play.seed, *play.branch, index),
                    turn.choices,
                    max_tokens or self._setup.agent.max_tokens,
                    clean_choices([stop] if isinstance(stop, str) else filter(None, stop)) or (),
                    self._setup.temperature,
                )
            )
        self._turns[index] = replace(self._turns[index], reply=reply)
        return reply

    async def _sample(self, request: Request) -> Reply:
        with self._waiting():
            try:
                return await self._ask(request)
            except Exception as error:
                # Filling the context is the agent's doing, unless not even its first prompt fits.
                if isinstance(error, ContextFull) and any(t.reply is not _UNANSWERED for t in self._turns):
                    self._end("context")
                else:
                    self._end("policy_error", describe(error))
                raise _Over from None

    def _open_turn(self, messages: Sequence[Message], choices: tuple[str, ...] | None) -> Turn:
        if (
            isinstance(messages, str)
            or not messages
            or not all(isinstance(m, dict) and "role" in m for m in messages)
        ):
            raise TypeError("a policy takes a list of messages, each a dict with a role and content")
        given = tuple(messages)
        shared = [(common_prefix(turn.messages, given), n) for n, turn in enumerate(self._turns)]
        kept, parent = max(shared, default=(0, None))
        # Agents go on to change their lists, so new messages are copied. Old ones are the parent's.
        added = json.loads(clean_text(json.dumps(given[kept:], ensure_ascii=False), "a message"))
        earlier = () if parent is None else self._turns[parent].messages[:kept]
        state = self.observation.text if self.observation.state is None else self.observation.state
        return Turn(
            messages=(*earlier, *added), reply=_UNANSWERED, state=state, choices=choices, parent=parent
        )

    def _record_step(self, action: str, step: Step) -> None:
        parent, number = self._play.parent, len(self._steps)
        if (
            parent
            and len(self._turns) <= self._play.at
            and parent.steps[number : number + 1] != ((action, step),)
        ):
            self._diverge(f"step {number} had another action or result")
        self._steps.append((action, step))
        self._calls_since_step = 0
        self.observation = step.observation
        answered = [n for n, turn in enumerate(self._turns) if turn.reply is not _UNANSWERED]
        if answered:
            turn = self._turns[answered[-1]]
            self._turns[answered[-1]] = replace(turn, reward=turn.reward + self._weighted([step]))
        if step.done:
            self._end("done")
        elif step.truncated:
            self._end("truncated")
        elif len(self._steps) >= self._setup.env.max_turns:
            self._end("max_turns")

    def _weighted(self, steps: Sequence[Step]) -> float:
        weights = self._setup.env.reward_weights
        return math.fsum(weights.get(k, 1.0) * v for step in steps for k, v in reward_parts(step).items())

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """The agent's own deadline runs only while it waits for neither policy nor environment."""
        self._waits += 1
        self._move_deadline(None)
        try:
            yield
        finally:
            self._waits -= 1
            if not self._waits:
                self._move_deadline(asyncio.get_running_loop().time() + self._setup.env.timeout)

    def _move_deadline(self, when: float | None) -> None:
        if self._idle_deadline and not self._idle_deadline.expired():
            self._idle_deadline.reschedule(when)

    def _end(self, ending: Ending, error: str | None = None) -> None:
        """The first ending stands, except that a fault overrides a good one."""
        if self._ending is None or (ending in FAULTS and self._ending not in FAULTS):
            self._ending, self._error = ending, error and clean_text(error, "an error")

    def _note_env_fault(self, error: BaseException) -> None:
        self._end("timeout" if isinstance(error, EnvTimeout) else "env_error", describe(error))

    def _diverge(self, how: str) -> NoReturn:
        self._divergence = Divergence(
            f"A fork of task {self.task.id} diverged from the episode that it replays: {how}. "
            "Agent and environment must depend only on the task, the replies and the observations."
        )
        self._end("agent_error")
        raise _Over

    def _episode(self) -> Episode:
        play, steps = self._play, [step for _, step in self._steps]
        kept = [n for n, turn in enumerate(self._turns) if turn.reply is not _UNANSWERED]
        places: dict[int | None, int] = {old: new for new, old in enumerate(kept)}
        turns = [replace(self._turns[n], parent=places.get(self._turns[n].parent)) for n in kept]
        if play.parent and len(turns) > play.at:
            turns[: play.at] = play.parent.turns[: play.at]
        names = dict.fromkeys(name for step in steps for name in reward_parts(step))
        return Episode(
            task=play.task,
            turns=tuple(turns),
            reward=self._weighted(steps),
            reward_parts={name: math.fsum(reward_parts(s).get(name, 0.0) for s in steps) for name in names},
            success=bool(steps) and steps[-1].success and self._ending not in FAULTS,
            ending=self._ending or "agent_stopped",
            error=self._error,
            group=play.group,
            sample=play.sample,
            seed=play.seed,
            branch=play.branch,
            shared_turns=play.at,
            start=self._start,
            steps=tuple(self._steps),
        )
