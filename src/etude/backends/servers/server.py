"""What is asked of an inference server, and how its outages are waited out."""

import json
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from tenacity import (
    Retrying,
    retry_if_exception,
    retry_if_exception_type,
    stop_after_attempt,
    stop_after_delay,
    wait_exponential,
)

from etude.backends.addresses import key_for
from etude.backends.refusals import CONTEXT_FULL
from etude.core.policy import ContextFull
from etude.core.token_ids import Ids
from etude.utils.errors import RunError
from etude.utils.extras import need

T = TypeVar("T")

MAX_IN_FLIGHT = 256
REPLY_SECONDS = 600.0
# Long enough for a server to start again.
OUTAGE_SECONDS = 300.0
FIRST_PAUSE_SECONDS = 0.05
MAX_FAULTS = 3
_BUSY = (408, 429, 502, 503, 504)


@dataclass(frozen=True)
class Upload:
    """One version of a role's weights, in a `folder` that the server can read. With none, the bare model."""

    label: str
    folder: str | None
    is_adapter: bool = True


@dataclass(frozen=True, kw_only=True)
class Call:
    """Some tokens after `prompt`: one of `allowed`, or as a `grammar` in Lark permits, or free.

    `barred` are the model's other end tokens, with which a server must not end the grammar.
    """

    prompt: Ids
    max_tokens: int
    temperature: float
    seed: int
    stop_ids: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()
    allowed: tuple[int, ...] | None = None
    grammar: str | None = None
    barred: tuple[int, ...] = ()

    @property
    def sampling(self) -> dict[str, Any]:
        """The fields that both dialects name alike. What is left out would come from the model's config."""
        return {
            "temperature": self.temperature,
            "top_p": 1.0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "stop": self.stop,
            "stop_token_ids": self.stop_ids,
            "skip_special_tokens": False,
        }


# Each token with its log-probability.
Sampled = list[tuple[int, float]]


class ServerLost(RunError):
    """It cannot give what the learner's weights would. This ends the run, and not just an episode."""


class Refused(RunError):
    def __init__(self, url: str, path: str, status: int, body: str) -> None:
        super().__init__(f"{url} answered {path} with {status}: {body:.500}")
        self.status, self.body = status, body


class Unavailable(RunError):
    """Worth trying again."""


class Behind(RunError):
    """It does not have the weights that were asked for."""


class Server:
    """A subclass speaks one project's dialect. Its `needs` say how the server must be started."""

    needs: ClassVar[Mapping[str, str]]

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._urllib3 = need("urllib3", "servers")
        key = key_for(self.url)
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {key}"} if key else {}
        )
        timeout = self._urllib3.Timeout(connect=10, read=REPLY_SECONDS)
        self._pool = self._urllib3.PoolManager(maxsize=MAX_IN_FLIGHT, retries=False, timeout=timeout)
        self._loading, self._closed = threading.Lock(), threading.Event()
        self.model, self.context_limit = "", 0

    def greet(self, retry: bool = False) -> None:
        """Learn the name and the context of its model."""

        def ask() -> tuple[str, int]:
            card = self._cards()[0]
            return card["id"], self._limit(card)

        self.model, self.context_limit = self._through_outage(ask) if retry else ask()

    def hold(self, upload: Upload) -> None:
        """Have it load these weights, unless it has them."""

        def load() -> None:
            if upload.folder and not self._has(upload):
                (self._load_adapter if upload.is_adapter else self._load_model)(upload)
                if not self._has(upload):
                    raise ServerLost(f"{self.url} missed an update, though it accepted it.")

        try:
            with self._loading:
                self._through_outage(load)
        except Refused as error:
            advice = self.needs["adapters" if upload.is_adapter else "models"]
            raise ServerLost(
                f"A server did not take the new weights. {error} It needs {advice}, and must be able to read "
                f"{upload.folder}."
            ) from None

    def release(self, upload: Upload) -> None:
        """As far as it is there to do so."""
        if upload.folder and upload.is_adapter:
            with suppress(Refused, Unavailable):
                self._adapters("unload", {"lora_name": upload.label})

    def sample(self, call: Call, upload: Upload) -> Sampled:
        """A server that has started again is given the weights again. No token from others is returned."""
        attempts = Retrying(stop=stop_after_attempt(MAX_FAULTS + 1), reraise=True)
        on_fault = attempts.copy(
            retry=retry_if_exception(lambda e: isinstance(e, Refused) and e.status >= 500)
        )
        on_behind = attempts.copy(
            retry=retry_if_exception_type(Behind), before_sleep=lambda _: self.hold(upload)
        )
        try:
            return on_behind(on_fault, self._through_outage, lambda: self._generate(call, upload))
        except Behind as error:
            raise ServerLost(f"{self.url} missed an update, though it says that it has it: {error}") from None
        except Refused as error:
            if error.status == 400 and CONTEXT_FULL.search(error.body):
                raise ContextFull(str(error)) from None
            raise
        except (LookupError, TypeError, ValueError) as error:
            dialect = type(self).__name__.lower()
            raise RunError(f"{self.url} did not answer as {dialect} does ({error!r:.100}).") from error

    def close(self) -> None:
        self._closed.set()
        self._pool.clear()

    def _limit(self, card: dict[str, Any]) -> int:
        return card.get("max_model_len") or 0

    def _generate(self, call: Call, upload: Upload) -> Sampled:
        raise NotImplementedError

    def _model_label(self) -> str | None:
        raise NotImplementedError

    def _load_model(self, upload: Upload) -> None:
        raise NotImplementedError

    def _load_adapter(self, upload: Upload) -> None:
        try:
            self._adapters("load", {"lora_name": upload.label, "lora_path": upload.folder})
        except Refused:
            if not self._has(upload):  # Another rollout worker may have come first.
                raise

    def _adapters(self, verb: str, body: dict[str, Any]) -> None:
        raise NotImplementedError

    def _has(self, upload: Upload) -> bool:
        if upload.is_adapter:
            return any(card["id"] == upload.label for card in self._cards())
        return self._model_label() == upload.label

    def _cards(self) -> list[dict[str, Any]]:
        """The model's comes first, and then the adapters'."""
        answer = self._ask("/v1/models")
        cards = answer.get("data") if isinstance(answer, dict) else None
        if not cards or not isinstance(cards, list) or not all(map(_is_card, cards)):
            raise RunError(f"{self.url} lists no model at /v1/models, so it is not an inference server.")
        return cards

    def _paired(self, ids: list[int], logprobs: list[Any]) -> Sampled:
        if not all(type(token) is int and 0 <= token < 2**31 for token in ids):
            raise RunError(f"{self.url} gave {ids!r:.200} as token ids")
        if (
            not ids
            or len(ids) != len(logprobs)
            or not all(isinstance(p, int | float) and -1e30 < p <= 1e-3 for p in logprobs)
        ):
            raise RunError(f"{self.url} gave {len(ids)} tokens with the log-probabilities {logprobs!r:.200}")
        return [(token, min(float(logprob), 0.0)) for token, logprob in zip(ids, logprobs, strict=True)]

    def _ask(self, path: str, body: Mapping[str, object] | None = None) -> Any:
        """With a body, a POST. Returns JSON, or text where the answer is not JSON."""
        try:
            method, sent = ("GET", None) if body is None else ("POST", json.dumps(body))
            response = self._pool.request(method, self.url + path, body=sent, headers=self._headers)
        except self._urllib3.exceptions.HTTPError as error:
            raise Unavailable(f"Could not reach {self.url}: {error}") from None
        text = response.data.decode("utf-8", "replace")
        if response.status in _BUSY:
            raise Unavailable(f"{self.url} answered {path} with {response.status}: {text:.500}")
        if response.status != 200:
            raise Refused(self.url, path, response.status, text)
        try:
            return json.loads(text)
        except ValueError:
            return text

    def _through_outage(self, work: Callable[[], T]) -> T:
        """An outage is timed from the first failure, which may come after a long reply."""
        with suppress(Unavailable):
            return work()
        self._sleep(FIRST_PAUSE_SECONDS)
        retrying = Retrying(
            retry=retry_if_exception_type(Unavailable),
            wait=wait_exponential(2 * FIRST_PAUSE_SECONDS, max=5),
            stop=stop_after_delay(OUTAGE_SECONDS),
            sleep=self._sleep,
            reraise=True,
        )
        try:
            return retrying(work)
        except Unavailable as error:
            raise ServerLost(f"A server was away for over {OUTAGE_SECONDS:g} s. {error}") from None

    def _sleep(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise ServerLost(f"The run has stopped waiting for {self.url}.")


def _is_card(card: object) -> bool:
    if not isinstance(card, dict) or not isinstance(card.get("id"), str):
        return False
    return isinstance(limit := card.get("max_model_len") or 0, int) and limit >= 0
