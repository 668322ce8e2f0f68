"""The messages of an episode so far, on which the built-in agents are written."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from etude.core.calls import dump
from etude.core.env import EnvHandle, Step
from etude.core.images import with_images
from etude.core.messages import system_of, with_system
from etude.core.policy import Message, Policy, Reply
from etude.utils.errors import RunError

PASSES_NOTES = "this agent would pass one speaker's notes to another. Try agent=history"
NO_WAY_BACK = (
    "the same actions led to another state, so this environment cannot be rolled back. Try agent=history"
)
# Why a built-in agent may be unable to play an environment, whatever the model says.
MISFITS = (PASSES_NOTES, NO_WAY_BACK)
_SHARED_ARGS = """
    system: A system prompt, which goes before the task's own.
    show_choices: List the observation's choices in the prompt."""

Agent = Callable[..., Awaitable[None]]


class Dialogue:
    """Where an environment has several speakers, each has rounds of its own, and sees no others.

    An agent that keeps notes beside them would carry those from one speaker to the next, and is `alone`.
    """

    def __init__(
        self, env: EnvHandle, policy: Policy, system: str, show_choices: bool, alone: bool = False
    ) -> None:
        self.env, self.policy, self.show_choices = env, policy, show_choices
        self._system, self._alone = system, alone
        self._begin()

    async def restart(self) -> None:
        """Another attempt, on a new environment and with no history."""
        await self.env.restart()
        self._begin()

    def _begin(self) -> None:
        self._before = _with_system(self._system, self.env.observation.messages)
        self._calls = 0
        self.speaker = self.env.observation.speaker
        self._rounds: dict[str, list[list[Message]]] = {self.speaker: [[{"role": "user", **self._shown()}]]}
        self.steps: list[Step] = []

    @property
    def done(self) -> bool:
        return self.env.done

    @property
    def rounds(self) -> list[list[Message]]:
        """The present speaker's turns, each from what it was shown to its reply. The last is open."""
        return self._rounds[self.speaker]

    def messages(self, start: int = 0, preface: str = "") -> list[Message]:
        """The rounds from `start` on. `preface` goes before the first observation among them."""
        shown = [message for turn in self.rounds[start:] for message in turn]
        # A tool's result cannot stand without its call.
        opening = next((n for n, message in enumerate(shown) if message["role"] == "assistant"), len(shown))
        texts = [message["content"] for message in shown[:opening]]
        if preface:
            texts.insert(0, preface)
        images = [url for message in shown[:opening] for url in message.get("images", ())]
        first = with_images({"role": "user", "content": "\n\n".join(texts)}, images)
        return [*self._before, first, *shown[opening:]]

    def prompt(self, text: str) -> list[Message]:
        """A text in place of the history, with the present observation's images."""
        return [*self._before, with_images({"role": "user", "content": text}, self.env.observation.images)]

    def transcript(self, start: int = 0, end: int | None = None) -> str:
        """Some rounds as plain text, for a model to read about."""
        lines = []
        for message in (message for turn in self.rounds[start:end] for message in turn):
            label = "Action" if message["role"] == "assistant" else "Observation"
            lines.append(f"{label}: {_as_text(message)}")
        return "\n".join(lines)

    def actions(self, end: int) -> list[str]:
        """What was done in the rounds before `end`."""
        messages = (message for turn in self.rounds[:end] for message in turn)
        return [_as_text(message) for message in messages if message["role"] == "assistant"]

    async def act(self, messages: Sequence[Message], **options: object) -> None:
        await self.take(await self.ask(messages, **options))

    async def ask(self, messages: Sequence[Message], **options: Any) -> Reply:
        """An action under the observation's constraint. `options` are the policy's."""
        seen = self.env.observation
        return await self.policy(
            messages, choices=seen.choices, regex=seen.regex, schema=seen.schema, tools=seen.tools, **options
        )

    async def take(self, reply: Reply) -> None:
        """Carry out an action, and open the next round."""
        if reply.tool_calls:
            await self._run_calls(reply)
        else:
            self.rounds[-1].append({"role": "assistant", "content": reply.text, **reply.reasoning})
            self.steps.append(await self.env.step(reply.text))
        if self._passed_on:
            if self._alone:
                raise RunError(PASSES_NOTES)
            self.speaker = self.env.observation.speaker
        elif reply.tool_calls:
            return
        self._rounds.setdefault(self.speaker, []).append([{"role": "user", **self._shown()}])

    @property
    def _passed_on(self) -> bool:
        return not self.env.done and self.env.observation.speaker != self.speaker

    async def _run_calls(self, reply: Reply) -> None:
        entries: list[Message] = []
        results: list[Message] = []
        for call in reply.tool_calls:
            if self.env.done or self._passed_on:
                break
            self._calls += 1
            name = f"call{self._calls:05d}"  # Mistral's templates insist on nine letters and digits.
            function = {"name": call.name, "arguments": dump(call.arguments)}
            entries.append({"id": name, "type": "function", "function": function})
            self.steps.append(await self.env.step(call.action))
            result = {"content": "Done."} if self._passed_on else self._shown()
            results.append({"role": "tool", "tool_call_id": name, "name": call.name, **result})
        self.rounds[-1].append(
            {"role": "assistant", "content": reply.text, **reply.reasoning, "tool_calls": entries}
        )
        self.rounds.append(results)

    def _shown(self) -> dict[str, Any]:
        seen = self.env.observation
        listed = f"\nChoices: {', '.join(seen.choices)}" if self.show_choices and seen.choices else ""
        return with_images({"content": seen.text + listed}, seen.images)


def dialogue_agent(alone: bool = False) -> Callable[[Agent], Agent]:
    """Makes `run(dialogue, *, ...)` the agent `run(env, policy, *, ..., system, show_choices)`."""

    def decorate(run: Agent) -> Agent:
        async def agent(
            env: EnvHandle, policy: Policy, *, system: str = "", show_choices: bool = False, **own: object
        ) -> None:
            await run(Dialogue(env, policy, system, show_choices, alone), **own)

        # An agent's settings and their descriptions are read from its signature and docstring.
        env, policy, *shared, _ = inspect.signature(agent).parameters.values()
        _, *own = inspect.signature(run).parameters.values()
        vars(agent)["__signature__"] = inspect.Signature([env, policy, *own, *shared])
        agent.__annotations__ |= run.__annotations__
        agent.__doc__ = (inspect.getdoc(run) or "") + ("" if own else "\n\nArgs:") + _SHARED_ARGS
        return functools.update_wrapper(agent, run, ("__module__", "__name__", "__qualname__"))

    return decorate


def _with_system(system: str, messages: Sequence[Message]) -> list[Message]:
    """Templates take one system message, so the agent's goes at the head of the task's."""
    own = system_of(messages)
    joined = "\n\n".join(dict.fromkeys(filter(None, [system, own])))
    return with_system(messages, joined)


def _as_text(message: Message) -> str:
    calls = ["{name}({arguments})".format(**call["function"]) for call in message.get("tool_calls", ())]
    return " ".join(filter(None, [message["content"], *calls]))


def with_note(messages: Sequence[Message], note: str) -> list[Message]:
    """At the end of the last message, so that all before it is a shared prefix."""
    *earlier, last = messages
    return [*earlier, {**last, "content": f"{last['content']}\n\n{note}"} if note else last]
