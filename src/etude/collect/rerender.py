"""The turns that an agent would have recorded in a transcript that was edited, and never rolled out."""

from collections.abc import Sequence
from dataclasses import replace

from etude.agents.settings import AgentSettings
from etude.core.env import Observation, Step
from etude.core.episode import Episode, Turn
from etude.core.policy import Message, Reply, learner_of
from etude.utils.errors import RunError

# What the agent sees, and the turn whose reply and constraint follow.
TranscriptStep = tuple[Observation, Turn]


def in_step(episode: Episode) -> bool:
    """Each turn took one step."""
    return [turn.at_step for turn in episode.turns] == list(range(len(episode.steps)))


def steps_of(episode: Episode) -> list[TranscriptStep]:
    if len(episode.turns) != len(episode.steps) or not episode.start:
        raise RunError(
            "This method joins episodes at their steps, so the agent must call the policy once a step."
        )
    seen = [episode.start, *(step.observation for _, step in episode.steps)]
    return list(zip(seen, episode.turns, strict=False))


def with_correction(
    before: Sequence[TranscriptStep], result: Observation, thought: str, after: Sequence[TranscriptStep]
) -> list[TranscriptStep]:
    """A mistake and its result, a thought that takes no action, and the right way from where it parted."""
    (fresh, turn), *rest = after
    resumed = replace(fresh, text=f"OK.\n{fresh.text}", state=None)
    seen = Observation(result.text, images=result.images, speaker=fresh.speaker)
    return [*before, (seen, Turn(messages=(), reply=Reply(thought))), (resumed, turn), *rest]


class _Replay:
    """Both the agent's handle and its policy."""

    def __init__(self, episode: Episode, steps: Sequence[TranscriptStep]) -> None:
        self.task, self._steps, self._at = episode.task, steps, 0
        self.turns: list[Turn] = []

    @property
    def done(self) -> bool:
        return self._at == len(self._steps)

    @property
    def observation(self) -> Observation:
        return Observation("") if self.done else self._steps[self._at][0]

    async def step(self, action: str) -> Step:
        self._at += 1
        return Step(self.observation, done=self.done, success=self.done)

    async def restart(self) -> None:
        raise RunError("an edited transcript has one attempt")

    async def __call__(self, messages: Sequence[Message], **options: object) -> Reply:
        old = self._steps[self._at][1]
        reply = Reply(old.reply.text, tool_calls=old.reply.tool_calls, thought=old.reply.thought)
        self.turns.append(
            Turn(
                messages=tuple(messages),
                reply=reply,
                choices=old.choices,
                constraint=old.constraint,
                role=learner_of(old.role),
                speaker=old.speaker,
                origin="edited",
            )
        )
        return reply


async def rerender(agent: AgentSettings, episode: Episode, steps: Sequence[TranscriptStep]) -> list[Turn]:
    replay = _Replay(episode, steps)
    await agent.play(replay, replay)
    return replay.turns
