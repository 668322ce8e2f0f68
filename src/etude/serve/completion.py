"""Answers one call, whole or as a stream. A reply that does not reach the client is withdrawn."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from etude.core.policy import Reply
from etude.serve.calls import Answer, Call, Dialect, Refusal, as_asked, refusal_of
from etude.serve.http import json_response, while_connected
from etude.serve.retries import Attempt
from etude.serve.session import Session


class Completion:
    def __init__(self, session: Session, protocol: Dialect, call: Call, attempt: Attempt) -> None:
        self._session, self._protocol, self._call, self._attempt = session, protocol, call, attempt
        self._id = session.reply_id()
        self._known, self._sent = [Reply("")] * call.n, [Reply("")] * call.n
        self._changed = asyncio.Event()

    async def response(self, request: Request) -> Response:
        """A stream begins with its first text, so that a failure before that has an HTTP status."""
        if repeated := self._session.retries.open(self._attempt):
            self._withdraw(repeated)
        try:
            if not self._call.stream:
                return await while_connected(request, self._whole())
            events = self._events()
            return _EventStream(await while_connected(request, anext(events)), events, self._protocol)
        except BaseException:
            self._withdraw(self._attempt)
            raise

    async def _whole(self) -> Response:
        with self._sampling() as tasks:
            await asyncio.wait(tasks)
            return json_response(self._protocol.whole(self._id, self._call, self._answers(tasks)))

    async def _events(self) -> AsyncGenerator[str, None]:
        events = list(self._protocol.opening(self._id, self._call))
        with self._sampling() as tasks:
            while await self._changed.wait() and not all(task.done() for task in tasks):
                self._changed.clear()
                yield "".join([*events, *self._new_text()])
                events = []
            closing = self._protocol.closing(self._id, self._call, self._answers(tasks))
        yield "".join([*events, *self._new_text(), *closing])

    @contextmanager
    def _sampling(self) -> Iterator[list[asyncio.Task[Reply]]]:
        with self._session.limit.taking(self._call.n):
            tasks = [asyncio.create_task(self._sample(index)) for index in range(self._call.n)]
            asyncio.gather(*tasks, return_exceptions=True).add_done_callback(lambda _: self._changed.set())
            try:
                yield tasks
            except BaseException:
                self._withdraw(self._attempt)
                for task in tasks:
                    task.cancel()
                raise

    async def _sample(self, index: int) -> Reply:
        def on_text(so_far: Reply) -> None:
            self._known[index] = as_asked(so_far, self._call)
            self._changed.set()

        self._attempt.replies.append(reply := await self._session.reply(self._call, index, on_text))
        if self._attempt.void:
            self._withdraw(self._attempt)
            raise Refusal("A retry has taken this request's place.", 409)
        on_text(reply)
        return self._known[index]

    def _new_text(self) -> Iterator[str]:
        for index, (sent, now) in enumerate(zip(self._sent, self._known, strict=True)):
            if len(now.thought) > len(sent.thought) or len(now.text) > len(sent.text):
                yield from self._protocol.more(self._id, self._call, index, sent, now)
                self._sent[index] = now

    def _answers(self, tasks: list[asyncio.Task[Reply]]) -> list[Answer]:
        replies = [task.result() for task in tasks]
        return [Answer(reply, [self._session.call_id() for _ in reply.tool_calls]) for reply in replies]

    def _withdraw(self, attempt: Attempt) -> None:
        attempt.void = True
        while attempt.replies:
            self._session.withdraw(attempt.replies.pop())


class _EventStream(StreamingResponse):
    """It closes its generator as soon as the client leaves, which Starlette leaves to garbage collection."""

    def __init__(self, first: str, rest: AsyncGenerator[str, None], protocol: Dialect) -> None:
        async def events() -> AsyncIterator[str]:
            yield first
            try:
                async for event in rest:
                    yield event
            except Exception as error:
                yield protocol.error_event(refusal_of(error))

        super().__init__(events(), headers={"cache-control": "no-cache"}, media_type="text/event-stream")
        self._rest = rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._rest):
            await super().__call__(scope, receive, send)
