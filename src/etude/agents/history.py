"""Agents that show observations as user messages and send each reply to the environment."""

from pydantic import NonNegativeInt

from etude.core.env import EnvHandle
from etude.core.policy import Message, Policy


async def history(env: EnvHandle, policy: Policy, *, system: str = "", show_choices: bool = False) -> None:
    """Shows the whole episode so far."""
    await _play(env, policy, None, system, show_choices)


async def window(
    env: EnvHandle, policy: Policy, *, turns: NonNegativeInt = 2, system: str = "", show_choices: bool = False
) -> None:
    """Shows the present observation and the few turns before it."""
    await _play(env, policy, turns, system, show_choices)


async def _play(env: EnvHandle, policy: Policy, turns: int | None, system: str, show_choices: bool) -> None:
    opening: list[Message] = [{"role": "system", "content": system}] if system else []
    past: list[Message] = []
    while not env.done:
        seen = env.observation
        listed = f"\nChoices: {', '.join(seen.choices)}" if show_choices and seen.choices else ""
        past.append({"role": "user", "content": seen.text + listed})
        shown = past if turns is None else past[-2 * turns - 1 :]
        reply = await policy([*opening, *shown], choices=seen.choices)
        past.append({"role": "assistant", "content": reply.text})
        await env.step(reply.text)
