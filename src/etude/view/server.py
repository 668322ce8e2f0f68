"""The viewer's server, on loopback. No route takes a path: a run is a number, and so is a step.

Other users of the machine reach loopback too, so each request needs the token. The page takes it from its own
address. A cookie would also go to whoever listens on another port.
"""

import secrets
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from etude.core.settings import Settings
from etude.serve.http import json_response, listen, server_for
from etude.utils.errors import EtudeError, UsageError, describe
from etude.utils.loopback import is_local_request
from etude.view.document import document
from etude.view.library import Library, Query, Split
from etude.view.overview import overview, stamp

_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
}


class _Place(Settings):
    split: Split
    step: int
    row: int


class Viewer(AbstractContextManager["Viewer"]):
    def __init__(self, runs: Sequence[Path], port: int) -> None:
        self._listener, self._token = listen("127.0.0.1", port), secrets.token_hex(24)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/?token={self._token}"
        self._runs = {str(number): run for number, run in enumerate(runs)}
        self._overviews: dict[Path, dict[str, Any]] = {}
        routes = [
            Route("/", lambda _: HTMLResponse(document())),
            Route("/api/runs", lambda _: json_response(self.overviews())),
            Route("/api/stamps", lambda _: json_response([stamp(run) for run in runs])),
            Route("/api/episodes", self._episodes),
            Route("/api/group", self._group),
        ]
        guard = Middleware(BaseHTTPMiddleware, dispatch=self._guard)
        app = Starlette(routes=routes, middleware=[guard], exception_handlers={404: _no_page})
        self._server = server_for(app)

    def __exit__(self, *error: object) -> None:
        self._listener.close()

    def serve_forever(self) -> None:
        self._server.run([self._listener])

    def shutdown(self) -> None:
        self._server.should_exit = True

    def overviews(self) -> list[dict[str, object]]:
        for run in self._runs.values():
            if self._overviews.get(run, {}).get("stamp") != stamp(run):
                self._overviews[run] = overview(run)
        return [self._overviews[run] for run in self._runs.values()]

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

    def _episodes(self, request: Request) -> Response:
        library, query = self._library(request)
        return json_response(library.search(Query.parse(query)))

    def _group(self, request: Request) -> Response:
        library, query = self._library(request)
        place = _Place.parse(query)
        return json_response(library.group(place.split, place.step, place.row))

    def _library(self, request: Request) -> tuple[Library, dict[str, str]]:
        """That of the run which is asked for, and the rest of the query."""
        query = {key: value for key, value in request.query_params.items() if value and key != "token"}
        if not (run := self._runs.get(query.pop("run", ""))):
            raise UsageError("There is no such run.")
        return Library(run), query


async def _no_page(request: Request, error: Exception) -> Response:
    return json_response({"error": "There is no such page."}, 404)
