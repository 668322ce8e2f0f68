"""The loopback server through which outside agents call the model, with a URL and a key for each episode."""

import asyncio
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from starlette.requests import Request

from etude.core.policy import OutsideHandle, Reply
from etude.serve.calls import Call, Refusal
from etude.serve.http import listen, serve
from etude.serve.response_items import ResponseStore
from etude.serve.retries import RetryTracker
from etude.serve.routes import api, has_key
from etude.serve.session import ConcurrencyLimit

MAX_REPLIES_AT_ONCE = 64


class EpisodeSession:
    """`posted` is the outcome that the agent sent, if it did."""

    model = "etude"

    def __init__(self, handle: OutsideHandle, origin: str) -> None:
        self.name, self.key = secrets.token_hex(8), f"etude-{secrets.token_urlsafe(24)}"
        self.url = f"{origin}/episodes/{self.name}/v1"
        self.retries, self.limit = RetryTracker(), ConcurrencyLimit(MAX_REPLIES_AT_ONCE)
        self.responses = ResponseStore()
        self.posted: object = None
        self._handle, self._calls = handle, 0
        self._waiting: set[asyncio.Task[Any] | None] = set()
        self._open = True

    def reply_id(self) -> str:
        return f"reply-{secrets.token_hex(12)}"

    async def reply(self, call: Call, index: int, on_text: Callable[[Reply], None]) -> Reply:
        if not self._open:
            raise Refusal("This episode is over.", 401)
        self._waiting.add(task := asyncio.current_task())
        try:
            return await self._handle.ask(
                call.messages, call.choices, call.constraint, call.max_tokens, call.stop
            )
        finally:
            self._waiting.discard(task)

    async def count(self, call: Call) -> int:
        return await self._handle.count(call.messages, call.constraint)

    def restart(self) -> None:
        """The agent begins again, and nothing that it did so far counts."""
        for task in filter(None, self._waiting):
            task.cancel()
        self._handle.withdraw_all()
        self.retries, self.posted, self._calls = RetryTracker(), None, 0

    def withdraw(self, reply: Reply) -> None:
        self._handle.withdraw(reply)

    def call_id(self) -> str:
        """Alike in every episode, so that their prompts are. Mistral's templates want nine characters."""
        self._calls += 1
        return f"call{self._calls:05d}"

    def score(self, outcome: object) -> None:
        self.posted = outcome

    def close(self) -> None:
        self._open = False
        for task in filter(None, self._waiting):
            task.cancel()


class Gateway:
    """It lives as long as its event loop."""

    _running: ClassVar[dict[asyncio.AbstractEventLoop, "Gateway"]] = {}

    def __init__(self) -> None:
        listener = listen("127.0.0.1", 0)
        self._origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._sessions: dict[str, EpisodeSession] = {}
        self._server = asyncio.create_task(serve(listener, api(self._session_for, "/episodes/{name}")))

    @classmethod
    def here(cls) -> "Gateway":
        if (loop := asyncio.get_running_loop()) not in cls._running:
            cls._running[loop] = gateway = cls()
            gateway._server.add_done_callback(lambda _: cls._running.pop(loop))
        return cls._running[loop]

    @contextmanager
    def session(self, handle: OutsideHandle) -> Iterator[EpisodeSession]:
        session = EpisodeSession(handle, self._origin)
        self._sessions[session.name] = session
        try:
            yield session
        finally:
            self._sessions.pop(session.name).close()

    def _session_for(self, request: Request) -> EpisodeSession:
        session = self._sessions.get(request.path_params["name"])
        if not session or not has_key(request, session.key):
            raise Refusal(
                "This key is not that of a running episode at this URL.", 401, code="invalid_api_key"
            )
        return session
