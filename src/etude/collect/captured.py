"""The rollout of a captured agent, which has its own environment and calls the model over HTTP."""

from collections.abc import Sequence

from etude.collect.episode_builder import EpisodeOver
from etude.collect.rollout import Rollout
from etude.core.constraint import Constraint
from etude.core.env import Step
from etude.core.policy import Message, Reply, counting
from etude.utils.errors import RunError


class CapturedRollout(Rollout):
    """This is the agent's `OutsideHandle`."""

    async def ask(
        self,
        messages: Sequence[Message],
        choices: tuple[str, ...] | None,
        constraint: Constraint | None,
        max_tokens: int | None,
        stop: Sequence[str],
    ) -> Reply:
        limit, cap = self._max_turns, self._setup.agent.max_tokens
        if self._record.heard + self._idle.waits >= limit:
            self._record.end("max_turns")
            raise RunError(f"The episode has made its {limit} calls (env.max_turns).")
        try:
            reply = await self._policy.turn(messages, choices, constraint, min(max_tokens or cap, cap), stop)
        except EpisodeOver as over:
            failure = RunError(f"The episode has failed: {self._record.error}")
            raise over.args[0] if over.args else failure from None
        if self._record.ending == "context":  # The agent has shortened its prompt.
            self._record.ending = None
        return reply

    async def count(self, messages: Sequence[Message], constraint: Constraint | None) -> int:
        if not (tokens := (await self._policy.unrecorded(counting(messages, constraint))).tokens):
            raise RunError("Only a local model can count tokens.")
        return len(tokens.prompt_ids)

    def withdraw_all(self) -> None:
        for turn in self._record.turns:
            self._record.withdraw(turn.reply)

    def withdraw(self, reply: Reply) -> None:
        self._record.withdraw(reply)

    def finish(self, answer: str | None, step: Step) -> None:
        self._record.finish(answer, step)
        self._record.end("done")
