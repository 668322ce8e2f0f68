"""The policy that an agent calls in a rollout. Each call is recorded as a turn."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from etude.agents.settings import role_of
from etude.collect.episode_builder import EpisodeBuilder, EpisodeOver
from etude.collect.fork_check import ForkCheck
from etude.collect.idling import IdleDeadline
from etude.collect.request import RolloutRequest, Setup, hinted
from etude.collect.scripted import scripted_reply
from etude.core.constraint import Constraint, Schema, Tool, ToolChoice, constraint_of
from etude.core.env import EnvHandle
from etude.core.episode import FAULTS
from etude.core.policy import ACTOR, FROZEN, ContextFull, Message, Reply, Request
from etude.utils.errors import describe
from etude.utils.seeds import derive
from etude.utils.text import clean_choices, clean_text

MAX_CALLS_BETWEEN_STEPS = 100


@dataclass(eq=False, repr=False)
class RolloutPolicy:
    """A reply comes from a fork's parent, from the request's script, or else from `_ask`."""

    _env: EnvHandle
    _request: RolloutRequest
    _setup: Setup
    _record: EpisodeBuilder
    _fork: ForkCheck
    _idle: IdleDeadline
    _ask: Callable[[Request], Awaitable[Reply]]

    async def __call__(
        self,
        messages: Sequence[Message],
        *,
        choices: Sequence[str] | None = None,
        regex: str | None = None,
        schema: Schema | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = "required",
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        speaker: str | None = None,
    ) -> Reply:
        self._record.calls_since_step += 1
        if self._record.calls_since_step > MAX_CALLS_BETWEEN_STEPS:
            self._record.end("max_calls")
            raise EpisodeOver
        if max_tokens is not None and max_tokens < 1:
            raise ValueError(f"max_tokens must be at least 1, not {max_tokens}")
        listed = clean_choices(choices)
        constraint = constraint_of(listed, regex, schema, tools, tool_choice)
        cap = max_tokens or self._setup.agent.max_tokens
        return await self.turn(messages, listed, constraint, cap, stop, speaker)

    async def turn(
        self,
        messages: Sequence[Message],
        choices: tuple[str, ...] | None,
        constraint: Constraint | None,
        max_tokens: int,
        stop: Sequence[str],
        speaker: str | None = None,
    ) -> Reply:
        if self._record.ending in FAULTS:
            raise EpisodeOver
        rollout, index = self._request, len(self._record.turns)
        name = self._env.observation.speaker if speaker is None else clean_text(speaker, "a speaker's name")
        turn = self._record.open_turn(messages, choices, constraint, self._env.observation, name)
        if old := self._fork.replayed(index, turn):
            self._record.answer(index, old.reply, old.role)
            return old.reply
        weights = self._setup.speaker_weights.get(name, "shared")
        role = role_of(name, weights)
        temperature = self._setup.temperature if rollout.temperature is None else rollout.temperature
        request = Request(
            hinted(turn.messages, self._hint),
            derive(rollout.seed, *rollout.branch, index),
            choices,
            max_tokens,
            clean_choices([stop] if isinstance(stop, str) else filter(None, stop)) or (),
            0.0 if weights == "greedy" else temperature,
            role if rollout.role == ACTOR or role == FROZEN else rollout.role,
            constraint,
            rollout.group,
            rollout.truncation,
        )
        if not rollout.script:
            reply = await self._sample(request)
        elif (text := rollout.script(turn)) is not None:
            reply = scripted_reply(request, text)
        else:
            raise EpisodeOver
        self._record.answer(index, reply, request.role)
        return reply

    @cached_property
    def _hint(self) -> str:
        hint, start = self._request.hint, self._record.start
        return hint if isinstance(hint, str) else hint.for_opening(start.text if start else "")

    async def unrecorded(self, request: Request) -> Reply:
        with self._idle.waiting():
            return await self._ask(request)

    async def _sample(self, request: Request) -> Reply:
        with self._idle.waiting():
            try:
                return await self._ask(request)
            except Exception as error:
                # Filling the context is the agent's doing, unless not even its first prompt fits.
                if isinstance(error, ContextFull) and self._record.heard:
                    self._record.end("context")
                else:
                    self._record.end("policy_error", describe(error))
                raise EpisodeOver(error) from None
