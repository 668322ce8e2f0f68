"""E2CL's agent, which predicts the environment's complaint and mends its action before taking it."""

from collections.abc import Sequence

from pydantic import NonNegativeInt

from etude.agents.dialogue import Dialogue, dialogue_agent
from etude.core.policy import Message, Reply

ACCEPTED = "Accepted."
REFUSED = "Refused:"
PREDICTING = f"Will that be accepted? Say {ACCEPTED} or {REFUSED} and why."
FEEDBACK_WORDS = 12


def feedback_prompt(messages: Sequence[Message], action: Reply) -> tuple[Message, ...]:
    return _after(messages, action, PREDICTING)


def repair_prompt(messages: Sequence[Message], action: Reply, feedback: str) -> tuple[Message, ...]:
    return _after(messages, action, f"{feedback}\nGive an action that will be accepted.")


@dialogue_agent()
async def e2cl(dialogue: Dialogue, *, repairs: NonNegativeInt = 1) -> None:
    """Predicts whether each action will be accepted, and mends it first if not. Trained by method=e2cl.

    Args:
        repairs: How many times an action may be mended.
    """
    while not dialogue.done:
        messages = dialogue.messages()
        action = await dialogue.ask(messages)
        for _ in range(repairs):
            feedback = await dialogue.policy(feedback_prompt(messages, action), max_tokens=3 * FEEDBACK_WORDS)
            if not feedback.text.lstrip().startswith(REFUSED):
                break
            action = await dialogue.ask(repair_prompt(messages, action, feedback.text))
        await dialogue.take(action)


def _after(messages: Sequence[Message], action: Reply, request: str) -> tuple[Message, ...]:
    return (*messages, {"role": "assistant", "content": action.written}, {"role": "user", "content": request})
