"""A model behind an OpenAI-compatible URL, named as `MODEL@URL`, or as `URL` if it is the only one there.

A URL that ends in `/responses` is called through the Responses API, and any other through chat completions.
"""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from etude.backends import responses
from etude.backends.addresses import ADDRESS, base_url, is_openais, key_for
from etude.backends.completions import CAP, fields_of, reply_of
from etude.backends.refusals import CONTEXT_FULL, fields_named
from etude.backends.thread_pool import PendingCalls
from etude.core.calls import dump
from etude.core.policy import Answer, ContextFull, Reply, Request
from etude.utils.credentials import masked
from etude.utils.errors import EtudeError, RunError, UsageError
from etude.utils.extras import need
from etude.utils.text import printable

if TYPE_CHECKING:
    from openai import APIError
    from openai.types.chat import ChatCompletion

MAX_IN_FLIGHT = 16
RETRIES = 4
TIMEOUT_SECONDS = 300.0
_REFUSED = (400, 413, 422)
# A server that refuses one of these by name is asked again without it. Each has what is lost by that.
_OPTIONAL = {
    "max_tokens": None,
    "stop": None,
    "seed": "its replies cannot be repeated",
    "temperature": "it samples at its own",
    "response_format": "such a reply is only asked for in the prompt",
    "tool_choice": "it decides by itself whether to call a tool",
}
# Of these it may take one value and refuse another.
_BY_VALUE = ("temperature", "response_format", "tool_choice")
_COUNTS_THE_CAP = re.compile(r"max.(new.)?tokens|completion|output", re.IGNORECASE)
_KEY_ADVICE = "Set ETUDE_API_KEY, or ETUDE_API_KEYS if there are several servers"


def is_endpoint(name: str) -> bool:
    return bool(ADDRESS.fullmatch(name))


class Endpoint:
    """Its replies have no token ids, so they can be scored and stored but not trained on-policy.

    `any_temperature` is for a model whose temperature Etude chose, and which may as well use its own.
    """

    def __init__(self, name: str, any_temperature: bool = False) -> None:
        address = ADDRESS.fullmatch(name)
        if not address:
            raise UsageError(
                f"{name!r} is not an endpoint. Write MODEL@URL, as in my-model@http://localhost:8000/v1."
            )
        url = address["url"].rstrip("/")
        self._url, self._any_temperature = base_url(url.removesuffix("/responses")), any_temperature
        self._has_responses = url.endswith("/responses")
        key = key_for(self._url) or "none"
        if urlsplit(self._url).username:
            raise UsageError("An endpoint's URL is saved with the run. Put its key in ETUDE_API_KEY instead.")
        self._openai = need("openai", "endpoint")
        headers = {} if is_openais(self._url) else dict.fromkeys(_openais_headers(), self._openai.Omit())
        self._client = self._openai.OpenAI(
            base_url=self._url,
            api_key=key,
            default_headers={**headers, "Authorization": f"Bearer {key}"} if headers else None,
            max_retries=RETRIES,
            timeout=TIMEOUT_SECONDS,
        )
        self._refused: set[str] = set()
        self._warned: set[str] = set()
        self._shows_tools: bool | None = None
        self._model = self._find(address["model"])

    def close(self) -> None:
        self._client.close()

    def reply(self, request: Request) -> Reply:
        completion = self._complete(request)
        reply = reply_of(completion, request)
        if request.constraint and request.constraint.tools and request.constraint.kind != "none":
            self._require_tools_shown(request, reply, completion)
        return reply

    def logprobs(self, ids: Sequence[int]) -> list[float]:
        """Of each token after those before it. The first has none, and gets 0."""
        try:
            answer = self._client.completions.create(
                model=self._model, prompt=list(ids), max_tokens=1, echo=True, logprobs=1
            )
        except self._openai.APIError as error:
            raise RunError(f"{self._url} did not score a prompt at /completions: {error}") from None
        echoed = answer.choices[0].logprobs if answer.choices else None
        found = (echoed and echoed.token_logprobs) or []
        if len(found) < len(ids) or None in found[1 : len(ids)]:
            raise RunError(f"{self._url} does not echo a prompt's log-probabilities, so it cannot teach.")
        return [0.0, *found[1 : len(ids)]]

    def _find(self, model: str | None) -> str:
        try:
            served = [
                entry.id for entry in self._client.with_options(max_retries=1, timeout=30).models.list()
            ]
        except self._openai.AuthenticationError as error:
            raise self._refused_key(error) from None
        except self._openai.APIConnectionError as error:
            raise RunError(f"Could not reach {self._url}: {error.__cause__ or error}") from None
        except (self._openai.APIError, AttributeError, ValueError):
            served = []  # Not every server lists its models.
        if not model and len(served) != 1:
            known = f" It has: {', '.join(served[:20])}." if served else ""
            raise UsageError(f"Name the model, as MODEL@{self._url}.{known}")
        return model or served[0]

    def _refused_key(self, error: Exception) -> UsageError:
        return UsageError(masked(f"{self._url} refused the key. {_KEY_ADVICE}. It said: {error}"))

    def _complete(self, request: Request) -> "ChatCompletion":
        """A refusal is remembered only once the request has gone through without that field."""
        marks = {
            name: name + dump(value) if name in _BY_VALUE else name
            for name, value in fields_of(request).items()
            if name in _OPTIONAL
        }
        without = {name for name, mark in marks.items() if mark in self._refused}
        while True:
            fields = fields_of(request, without)
            try:
                completion = self._create(fields)
            except self._openai.AuthenticationError as error:  # Some list their models to anyone.
                raise self._refused_key(error) from None
            except self._openai.APIError as error:
                without |= self._to_leave_out(error, fields)
                continue
            self._refused.update(marks[name] for name in without if name in marks)
            for name in without - self._warned:
                self._warn(name)
            return completion

    def _create(self, fields: dict[str, Any]) -> "ChatCompletion":
        if self._has_responses:
            return responses.complete(self._client, self._model, fields)
        return self._client.chat.completions.create(model=self._model, **fields)

    def _to_leave_out(self, error: "APIError", fields: dict[str, Any]) -> set[str]:
        """Raises if the request is not worth making again."""
        if getattr(error, "status_code", None) not in _REFUSED:
            raise RunError(f"{self._url} failed: {error}") from None
        if CONTEXT_FULL.search(str(error)):
            # Where only the prompt and the cap together are too much, the context is the lower cap.
            if fields.keys() & {"max_tokens", "max_completion_tokens"} and _COUNTS_THE_CAP.search(str(error)):
                return {CAP}
            raise ContextFull(str(error)) from None
        named = fields_named(error.body, _OPTIONAL.keys() & fields.keys())
        if not named:
            raise RunError(f"{self._url} refused a request: {error}") from None
        if "temperature" in named and fields["temperature"] != 1 and not self._any_temperature:
            raise RunError(
                f"{self._url} does not take a temperature of {fields['temperature']:g}. Set it to 1. "
                f"It said: {error}"
            ) from None
        return set(named)

    def _warn(self, name: str) -> None:
        self._warned.add(name)
        if loss := _OPTIONAL.get(name):
            print(printable(masked(f"Warning: {self._url} refused `{name}`, so {loss}.")), file=sys.stderr)

    def _require_tools_shown(self, request: Request, reply: Reply, completion: "ChatCompletion") -> None:
        """llama.cpp drops the tools that a template has no place for. The prompt is then no longer."""
        if reply.tool_calls:
            self._shows_tools = True
        elif self._shows_tools is None and (size := _prompt_tokens(completion)):
            bare = replace(request, constraint=None, max_tokens=16)
            other = replace(bare, messages=({"role": "user", "content": "Hi"},))
            # The second question tells a true count from a constant.
            self._shows_tools = self._size_of(bare) != size or self._size_of(other) in (size, None)
        if self._shows_tools is False:
            raise RunError(
                f"{self._url} does not show the tools to its model. Start it with a chat template that has "
                "tools, or serve the model with etude serve."
            )

    def _size_of(self, request: Request) -> int | None:
        try:
            return _prompt_tokens(self._complete(request))
        except EtudeError:
            return None


def helper_at(name: str) -> Endpoint:
    """A model that plays a part in an environment."""
    return Endpoint(name, any_temperature=True)


class EndpointSampler:
    lockstep = False

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._pending = PendingCalls[Request, Reply](MAX_IN_FLIGHT)

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    def advance(self, requests: Sequence[Request]) -> list[Answer]:
        for request in requests:
            self._pending.add(request, partial(self._endpoint.reply, request))
        return self._pending.finished()


def _prompt_tokens(completion: "ChatCompletion") -> int | None:
    return getattr(completion.usage, "prompt_tokens", None)


def _openais_headers() -> list[str]:
    """The client fills these from OpenAI's variables, whatever the address."""
    custom = (
        line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
    )
    named = ["OpenAI-Organization", "OpenAI-Project", *custom]
    return [name for name in named if name and name.lower() != "authorization"]
