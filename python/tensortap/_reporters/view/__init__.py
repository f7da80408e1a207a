"""Serves the report's page, which then loads only what it shows, and follows a live run."""

from __future__ import annotations

import functools
import ipaddress
import socket
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from tensortap._arguments import Url, as_mode
from tensortap._errors import ArgumentError, DependencyError, TensortapError
from tensortap._query.matching import Names
from tensortap._query.table import LAST_STEP
from tensortap._query.trial import Trial
from tensortap._reporters.report._charts import as_json
from tensortap._reporters.report._page import page, plotting_library
from tensortap._reporters.report._summary import labels_of, profile_of
from tensortap._reporters.view._run import ViewedRun
from tensortap._text import printable

try:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.middleware import Middleware
    from starlette.middleware.base import BaseHTTPMiddleware
    from starlette.requests import Request
    from starlette.responses import HTMLResponse, PlainTextResponse, Response
    from starlette.routing import Route
except ImportError as error:
    raise DependencyError(
        "view needs starlette and uvicorn. Run: pip install 'tensortap[view]'"
    ) from error

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise ArgumentError(
            f"cannot listen on port {port} of {host!r}: {getattr(error, 'strerror', error)}."
            " Choose another with --port or --host; --port 0 takes any free one."
        ) from None


def serve(application: Starlette, listener: socket.socket) -> None:
    config = uvicorn.Config(application, log_level="warning", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([listener])


def _is_our_name(name: str, host: str, is_on_loopback: bool) -> bool:
    """Another site can point its own name at this machine, to have its script read the runs."""
    try:
        return ipaddress.ip_address(name).is_loopback or not is_on_loopback
    except ValueError:
        own = [] if is_on_loopback else [socket.gethostname().lower()]
        return name in ("localhost", host.lower(), *own)


def make_application(
    trials: Sequence[Trial], names: Names, host: str, listener: socket.socket
) -> Starlette:
    runs = [ViewedRun(trial) for trial in trials]
    threading.Thread(target=runs[0].read_first_map).start()
    contents = {
        "is_served": True,
        "runs": [{"label": label} for label in labels_of(trials)],
        # Each look at a bucket is a request that its owner pays for.
        "poll_milliseconds": 5000 if any(isinstance(one.path, Url) for one in trials) else 400,
    }
    html = page(printable(str(trials[0].path)), plotting_library("view"), contents).encode()
    is_on_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback

    async def guard(request: Request, go_on: Callable[[Request], Awaitable[Response]]) -> Response:
        given = request.headers.get("host", "").lower()
        name = given[1:].partition("]")[0] if given.startswith("[") else given.partition(":")[0]
        if not _is_our_name(name, host, is_on_loopback):
            return PlainTextResponse("Use the address that tensortap view has printed.", 400)
        response = await go_on(request)
        response.headers.update(_HEADERS)
        return response

    def answer(request: Request) -> Response:
        number, given = request.path_params["run"], request.query_params
        if number >= len(runs):
            return PlainTextResponse("There is no such run.", 404)
        run, worker = runs[number], given.get("worker", "")
        try:
            mode = as_mode(given.get("mode", "train"))
            first, last, step = (
                min(max(int(given.get(key, usual)), 0), LAST_STEP)
                for key, usual in (("first", 0), ("last", LAST_STEP), ("step", LAST_STEP))
            )
        except (TensortapError, ValueError) as error:
            return PlainTextResponse(str(error), 400)
        name, kind = given.get("name", ""), given.get("kind", "")
        readers: dict[str, Callable[[], Any]] = {
            "summary": run.summary,
            "check": run.check,
            "tensors": run.tensors,
            "curves": functools.partial(run.curves, worker, first, last),
            "details": functools.partial(run.details, name, mode, worker, first, last, step),
            "map": functools.partial(run.heat_map, kind, mode, worker, first, last),
            "profile": functools.partial(profile_of, trials[0], run.trial, names),
        }
        if (read := readers.get(request.path_params["part"])) is None:
            return PlainTextResponse("There is no such part of a run.", 404)
        try:
            return Response(as_json(read()), media_type="application/json")
        except (TensortapError, OSError) as error:
            return PlainTextResponse(printable(str(error)), 409)

    routes = [Route("/", lambda _: HTMLResponse(html)), Route("/runs/{run:int}/{part}", answer)]
    return Starlette(routes=routes, middleware=[Middleware(BaseHTTPMiddleware, dispatch=guard)])
