"""`etude chat`: a person at the terminal asks a trained agent, and sees the calls that it makes."""

import sys
from typing import TextIO

from etude.commands.agent import Agent
from etude.core.policy import Message
from etude.utils.text import printable_lines

NEW = "/new"
MAX_RESULT_SHOWN = 300


def chat_in_terminal(agent: Agent, screen: TextIO) -> None:
    """Until the input ends. Each question goes with the earlier questions and answers."""

    def show(text: str, end: str = "\n") -> None:
        print(printable_lines(text), end=end, file=screen, flush=True)

    history: list[Message] = []
    show(f"{NEW} begins a new conversation, and Ctrl-D leaves.\n> ", end="")
    for line in map(str.strip, sys.stdin):
        if line == NEW:
            history = []
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            (episode,) = agent.run_all([asked if history else line])
            for action, step in episode.steps[: None if episode.answer is None else -1]:
                show(f"  {action}\n  -> {step.observation.text[:MAX_RESULT_SHOWN]}")
            if episode.answer is None:
                show(f"(No answer: {episode.error or episode.ending})")
            else:
                show(episode.answer)
                history = [*asked, {"role": "assistant", "content": episode.answer}]
        show("> ", end="")
    show("")
