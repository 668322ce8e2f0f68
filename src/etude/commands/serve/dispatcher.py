"""The sessions of `etude serve`. Requests arrive on an event loop, and the model works on another thread."""

import asyncio
import queue
import secrets
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Protocol

from starlette.requests import Request as HttpRequest

from etude.commands.serve.recorder import RequestRecorder
from etude.core.policy import Answer, ContextFull, Reply, Request, counting
from etude.serve.calls import Call, Refusal
from etude.serve.response_items import ResponseStore
from etude.serve.retries import RetryTracker
from etude.serve.routes import has_key
from etude.serve.session import ConcurrencyLimit
from etude.utils.errors import EtudeError, RunError, describe
from etude.utils.loopback import is_local_request
from etude.utils.seeds import derive

if TYPE_CHECKING:
    from etude.engine.engine import Engine

DEFAULT_MAX_TOKENS = 512
MAX_REPLIES_AT_ONCE = 256
# In characters.
PIECE = 2**15
EPISODE_HEADER = "x-etude-episode"


class Served(Protocol):
    """A sampler whose replies can be streamed and given up."""

    @property
    def busy(self) -> bool: ...

    def advance(self, requests: Sequence[Request]) -> list[Answer]: ...

    def keep_only(self, wanted: Callable[[Request], bool]) -> list[Request]: ...

    def texts_so_far(self, wanted: Callable[[Request], bool]) -> list[tuple[Request, Reply]]: ...


class Dispatcher:
    def __init__(
        self,
        model: str,
        engine: "Engine | None",
        temperature: float,
        token: str | None,
        recorder: RequestRecorder | None,
    ) -> None:
        self._engine, self._context = engine, engine.context_limit if engine else 0
        self.model, self.temperature, self.recorder, self._token = model, temperature, recorder, token
        self.limit = ConcurrencyLimit(MAX_REPLIES_AT_ONCE)
        self.responses = ResponseStore()
        self._waiting: dict[Request, asyncio.Future[Reply | EtudeError]] = {}
        self._streams: dict[Request, Callable[[Reply], None]] = {}
        self._inbox: queue.SimpleQueue[Request] = queue.SimpleQueue()

    def session_for(self, request: HttpRequest) -> "_Session":
        headers = request.headers
        if self._token and not has_key(request, self._token):
            raise Refusal("This server needs its token as the API key.", 401, code="invalid_api_key")
        if not self._token and not is_local_request(headers.get("host"), headers.get("origin")):
            raise Refusal("Without a token, this server answers only programs that call it on loopback.", 403)
        return _Session(self, headers.get(EPISODE_HEADER, "")[:200])

    async def sample(self, request: Request, on_text: Callable[[Reply], None] | None) -> Reply:
        """`on_text` is for a reply that is streamed."""
        self._waiting[request] = asyncio.get_running_loop().create_future()
        if on_text:
            self._streams[request] = on_text
        self._inbox.put(request)
        try:
            answer = await self._waiting[request]
        finally:
            del self._waiting[request]
            self._streams.pop(request, None)
        if isinstance(answer, EtudeError):
            raise answer
        return answer

    def work(self, sampler: Served, loop: asyncio.AbstractEventLoop) -> None:
        """One round of the model's, or a short wait for a request."""
        try:
            requests = [] if sampler.busy else [self._inbox.get(timeout=0.2)]
        except queue.Empty:
            return
        requests += [self._inbox.get() for _ in range(self._inbox.qsize())]
        sampler.keep_only(self._waiting.__contains__)
        hopeless = list(filter(self._far_too_long, requests))
        requests = [request for request in requests if request not in hopeless]
        try:
            answers = sampler.advance([request for request in requests if request in self._waiting])
        except Exception as error:
            lost = [*requests, *sampler.keep_only(lambda request: False)]
            answers = [(request, RunError(f"the model failed: {describe(error)}")) for request in lost]
        full = ContextFull(f"the prompt leaves no room for a reply in a context of {self._context}")
        answers += [(request, full) for request in hopeless]
        texts = sampler.texts_so_far(self._streams.__contains__)
        loop.call_soon_threadsafe(self._tell, texts, answers)

    def _far_too_long(self, request: Request) -> bool:
        """To tokenise all of it would hold up the others. A template may shorten earlier replies."""
        if not self._engine:
            return False
        tokenizer = self._engine.chat.tokenizer
        text = "".join(message["content"] for message in request.messages if message["role"] != "assistant")
        pieces = (text[start : start + PIECE] for start in range(0, len(text), PIECE))
        sizes = (len(tokenizer.encode(piece, verbose=False)) for piece in pieces)
        return len(text) > PIECE and any(total > 2 * self._context for total in accumulate(sizes))

    def _tell(self, texts: list[tuple[Request, Reply]], answers: list[Answer]) -> None:
        for request, text in texts:
            if on_text := self._streams.get(request):
                on_text(text)
        for request, answer in answers:
            if request in self._waiting and not self._waiting[request].done():
                self._waiting[request].set_result(answer)


class _Session:
    def __init__(self, dispatcher: Dispatcher, name: str) -> None:
        self._id = f"reply-{secrets.token_hex(12)}"
        self.name, self.model, self.limit = name or self._id, dispatcher.model, dispatcher.limit
        self._dispatcher, self._recorder = dispatcher, dispatcher.recorder
        self.responses = dispatcher.responses

    @property
    def retries(self) -> RetryTracker:
        return self._recorder.recording(self.name).retries if self._recorder else RetryTracker()

    def reply_id(self) -> str:
        """A call that named no episode is one of its own, by this name."""
        return self._id

    async def reply(self, call: Call, index: int, on_text: Callable[[Reply], None]) -> Reply:
        dispatcher = self._dispatcher
        request = Request(
            call.messages,
            secrets.randbits(63) if call.seed is None else derive(call.seed, index),
            call.choices,
            call.max_tokens or DEFAULT_MAX_TOKENS,
            call.stop,
            dispatcher.temperature if call.temperature is None else call.temperature,
            constraint=call.constraint,
            truncation=call.truncation,
        )
        reply = await dispatcher.sample(request, on_text if call.stream else None)
        if self._recorder:
            self._recorder.add(self.name, call, reply)
        return reply

    async def count(self, call: Call) -> int:
        with self.limit.taking(1):
            reply = await self._dispatcher.sample(counting(call.messages, call.constraint), None)
        if not reply.tokens:
            raise Refusal("An agent's tokens cannot be counted before it runs.")
        return len(reply.tokens.prompt_ids)

    def withdraw(self, reply: Reply) -> None:
        if self._recorder:
            self._recorder.withdraw(self.name, reply)

    def call_id(self) -> str:
        return secrets.token_hex(5)[:9]

    def score(self, outcome: object) -> None:
        if not self._recorder or self.name not in self._recorder:
            raise Refusal(
                f"No episode of that name is being recorded. Name one in the header {EPISODE_HEADER}.", 404
            )
        self._recorder.close(self.name, outcome)
