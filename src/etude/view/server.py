"""The viewer's server, on loopback. No route takes a path: a run has an id, and a step is a number.

Other users of the machine reach loopback too, so each request needs the token. The page takes it from its own
address. A cookie would also go to whoever listens on another port.
"""

import secrets
import threading
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from etude.core.settings import Settings
from etude.core.task import Split
from etude.serve.http import json_response, listen, server_for
from etude.utils.errors import EtudeError, UsageError, describe
from etude.utils.loopback import is_local_request
from etude.view.document import document
from etude.view.library import Library, Query
from etude.view.sources import Sources
from etude.view.text_search import TextIndex

_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
}


class _Place(Settings):
    split: Split
    step: int
    row: int


class _Evaluations(Settings):
    """One, and perhaps another's run and step."""

    step: int
    against: str = ""
    against_step: int = 0


class Viewer(AbstractContextManager["Viewer"]):
    def __init__(self, sources: Sources, port: int) -> None:
        self._listener, self._token = listen("127.0.0.1", port), secrets.token_hex(24)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/?token={self._token}"
        self._sources, self._index = sources, TextIndex()
        self._closed = threading.Event()
        self._indexing = threading.Thread(target=self._index_runs, name="etude-index")
        routes = [
            Route("/", lambda _: HTMLResponse(document())),
            Route("/api/runs", self._runs),
            Route("/api/stamps", lambda _: json_response(sources.stamps())),
            Route("/api/episodes", self._episodes),
            Route("/api/group", self._group),
            Route("/api/diagnosis", self._diagnosis),
        ]
        guard = Middleware(BaseHTTPMiddleware, dispatch=self._guard)
        app = Starlette(routes=routes, middleware=[guard], exception_handlers={404: _no_page})
        self._server = server_for(app)

    def __exit__(self, *error: object) -> None:
        self._closed.set()
        if self._indexing.is_alive():
            self._indexing.join()
        self._listener.close()

    def serve_forever(self) -> None:
        self._server.run([self._listener])

    def shutdown(self) -> None:
        self._server.should_exit = True

    async def _guard(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        headers = request.headers
        token = request.query_params.get("token") or headers.get("authorization", "").partition(" ")[2]
        if not is_local_request(headers.get("host"), headers.get("origin")):
            response = json_response({"error": "The viewer answers only on loopback."}, 403)
        elif not secrets.compare_digest(token.encode(), self._token.encode()):
            response = json_response({"error": "Open the whole address that etude view printed."}, 401)
        else:
            try:
                response = await call_next(request)
            except Exception as error:
                response = json_response(
                    {"error": describe(error)}, 404 if isinstance(error, EtudeError) else 500
                )
        response.headers.update(_HEADERS)
        return response

    def _index_runs(self) -> None:
        for source in self._sources.present().values():
            with suppress(EtudeError, OSError):
                self._index.fill(reversed(source.tables("train").values()), self._closed)

    def _runs(self, request: Request) -> Response:
        """The texts are indexed once the page has what it shows first."""
        response = json_response(self._sources.overviews())
        with suppress(RuntimeError):  # It has begun already.
            self._indexing.start()
        return response

    def _episodes(self, request: Request) -> Response:
        library, query = self._asked(request)
        return json_response(library.search(Query.parse(query)))

    def _group(self, request: Request) -> Response:
        library, query = self._asked(request)
        place = _Place.parse(query)
        return json_response(library.groups(place.split, place.step, [place.row]))

    def _diagnosis(self, request: Request) -> Response:
        library, query = self._asked(request)
        asked = _Evaluations.parse(query)
        against = self._library(asked.against).held_out(asked.against_step) if asked.against else None
        return json_response(asdict(library.diagnosis(asked.step, against)))

    def _asked(self, request: Request) -> tuple[Library, dict[str, str]]:
        """The library of the run that is asked for, and the rest of the query."""
        query = {key: value for key, value in request.query_params.items() if value and key != "token"}
        return self._library(query.pop("run", "")), query

    def _library(self, run: str) -> Library:
        if not (source := self._sources.present().get(run)):
            raise UsageError("There is no such run.")
        return Library(source, self._index)


async def _no_page(request: Request, error: Exception) -> Response:
    return json_response({"error": "There is no such page."}, 404)
