"""`etude serve --agent`: each request is a question to the whole agent, and its answer is the reply."""

from collections.abc import Callable, Sequence

from etude.commands.agent import Agent
from etude.core.episode import Episode
from etude.core.policy import WHOLE, Answer, Reply, Request
from etude.utils.errors import EtudeError, RunError, UsageError


class AgentSampler:
    """Requests that wait together are played as one batch."""

    busy = False

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def advance(self, requests: Sequence[Request]) -> list[Answer]:
        refusal = UsageError(
            "This server runs an agent with its own tools, so a request may have only messages."
        )
        refused = [each for each in requests if each.constraint or each.choices or not each.max_tokens]
        asked = [each for each in requests if each not in refused]
        plays = [
            self._agent.request(
                each.messages,
                each.seed % 2**31,
                temperature=each.temperature,
                **({} if each.truncation == WHOLE else each.truncation._asdict()),
            )
            for each in asked
        ]
        replies = map(_reply_of, self._agent.play(plays) if plays else ())
        return [*((each, refusal) for each in refused), *zip(asked, replies, strict=True)]

    def keep_only(self, wanted: Callable[[Request], bool]) -> list[Request]:
        return []

    def texts_so_far(self, wanted: Callable[[Request], bool]) -> list[tuple[Request, Reply]]:
        return []


def _reply_of(episode: Episode) -> Reply | EtudeError:
    if episode.failed:
        return RunError(f"The agent failed: {episode.error}")
    return Reply("", "length") if episode.answer is None else Reply(episode.answer)
