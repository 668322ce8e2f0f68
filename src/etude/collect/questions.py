"""Prompts that ask a model about episodes, and the tasks that a model proposes."""

from etude.core.calls import dump
from etude.core.episode import Episode, Turn
from etude.core.policy import Message
from etude.core.task import Task

PROPOSED = "proposed-"


def question(instruction: str, content: object) -> tuple[Message, ...]:
    """The content is JSON, so that what an environment wrote cannot pass for an instruction."""
    return ({"role": "user", "content": f"{dump(content)}\n\n{instruction}"},)


def seen_at(turn: Turn) -> list[dict[str, str]]:
    """What the agent had been shown and had said."""
    return [
        {str(m["role"]): f"{m.get('content') or ''}{dump(m['tool_calls']) if 'tool_calls' in m else ''}"}
        for m in turn.messages
    ]


def as_example(episode: Episode) -> str:
    """A success as plain text, for a model to read before it acts."""
    seen = [episode.start, *(step.observation for _, step in episode.last_attempt)]
    lines = ["An episode that succeeded:"]
    for observation, (action, _) in zip(seen, episode.last_attempt, strict=False):
        lines += [f"Observation: {observation.text if observation else ''}", f"Action: {action}"]
    return "\n".join(lines)


def proposal(place: int, task: Task, text: str) -> Task:
    """It has a question and no answer."""
    return Task(f"{PROPOSED}{place}", task.seed, {"question": text})
