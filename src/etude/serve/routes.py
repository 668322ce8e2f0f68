"""The routes that capture and serving share. What a call leads to is a session's affair."""

import hashlib
import secrets
from collections.abc import Callable
from functools import partial
from itertools import product
from types import ModuleType

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from etude.core.calls import parse_json
from etude.serve import anthropic, openai
from etude.serve.calls import Dialect, Refusal, refusal_of
from etude.serve.completion import Completion
from etude.serve.http import json_response, read_text
from etude.serve.outcome import outcome_of
from etude.serve.responses import Responses
from etude.serve.retries import Attempt
from etude.serve.session import Session

ENDPOINTS = {
    "chat/completions": "POST",
    "responses": "POST",
    "messages": "POST",
    "messages/count_tokens": "POST",
    "models": "GET",
    "models/{model:path}": "GET",
    "reward": "POST",
}
_PROTOCOLS = {
    "chat/completions": openai,
    "responses": openai,
    "messages": anthropic,
    "messages/count_tokens": anthropic,
}
# OpenAI's client wants a base URL with /v1 and Anthropic's one without, so either is taken from both.
_VERSIONS = ("", "/v1", "/v1/v1")


def api(session_for: Callable[[Request], Session], prefix: str = "") -> Starlette:
    """`session_for` may refuse a request. It can read the parameters of `prefix`."""
    routes = [
        Route(f"{prefix}{version}/{name}{end}", partial(_answer, name, session_for), methods=[method])
        for (name, method), version, end in product(ENDPOINTS.items(), _VERSIONS, ("", "/"))
    ]
    return Starlette(routes=routes, exception_handlers={404: _no_route, 405: _no_route})


def has_key(request: Request, key: str) -> bool:
    given = (request.headers.get("authorization", "").partition(" ")[2], request.headers.get("x-api-key", ""))
    return any(secrets.compare_digest(each.encode(), key.encode()) for each in given)


async def _answer(name: str, session_for: Callable[[Request], Session], request: Request) -> Response:
    protocol = _PROTOCOLS.get(name) or _protocol_of(request)
    try:
        session = session_for(request)
        if name == "models":
            return json_response(protocol.models(session.model))
        if "model" in request.path_params:
            return json_response(protocol.model(request.path_params["model"]))
        if (body := parse_json(text := await read_text(request))) is None:
            raise Refusal("The body is not JSON, or is nested too deeply.")
        if name == "reward":
            return _score(session, body)
        if not isinstance(body, dict):
            raise Refusal("The body must be a JSON object.")
        if name == "messages/count_tokens":
            return json_response(
                {"input_tokens": await session.count(anthropic.read({**body, "max_tokens": 1}))}
            )
        dialect: Dialect = Responses(session.responses) if name == "responses" else protocol
        return await Completion(session, dialect, dialect.read(body), _attempt(request, text)).response(
            request
        )
    except Exception as error:
        return _refused(protocol, refusal_of(error))


def _score(session: Session, outcome: object) -> Response:
    try:
        outcome_of(outcome)
    except ValueError as error:
        raise Refusal(f"This is no reward: {error}.") from None
    session.score(outcome)
    return json_response({"recorded": True})


def _attempt(request: Request, body: str) -> Attempt:
    retries = request.headers.get("x-stainless-retry-count", "")[:6]
    return Attempt(
        hashlib.sha256(body.encode()).digest(), int(retries) if retries.isdecimal() else 0, request.client
    )


async def _no_route(request: Request, error: Exception) -> Response:
    known = ", ".join(f"{method} /v1/{name}" for name, method in ENDPOINTS.items() if "{" not in name)
    message = f"There is no {request.method} {request.scope['path']:.200}. There are {known}."
    return _refused(_protocol_of(request), Refusal(message, 404))


def _protocol_of(request: Request) -> ModuleType:
    return anthropic if "anthropic-version" in request.headers else openai


def _refused(protocol: ModuleType, refusal: Refusal) -> Response:
    advice = {"retry-after": "1"} if refusal.status == 429 else {"x-should-retry": "false"}
    return json_response(protocol.error(refusal), refusal.status, advice)
