"""The application: each API's routes, the page, and the guards before them."""

from importlib import metadata
from pathlib import Path

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException

from foredraft.server.api.access_log import AccessLog
from foredraft.server.api.answers import error_response, json_response
from foredraft.server.api.anthropic.routes import AnthropicRoutes
from foredraft.server.api.body import JsonRoute
from foredraft.server.api.callers import KeyCheck
from foredraft.server.api.ollama.routes import OllamaRoutes
from foredraft.server.api.openai.routes import OpenAiRoutes
from foredraft.server.api.origins import OriginCheck, origin_pattern
from foredraft.server.api.responses.routes import ResponsesRoutes
from foredraft.server.api.service import Service
from foredraft.server.api.uploads import BodyReceiver, Uploads
from foredraft.server.errors import ApiError
from foredraft.server.process.link import EngineLink
from foredraft.server.settings import ServerConfig

_PAGE_FOLDER = Path(__file__).parents[1] / "page"
_PAGE_FILES = {"/": _PAGE_FOLDER / "index.html"} | {
    f"/{file.relative_to(_PAGE_FOLDER).as_posix()}": file for file in _PAGE_FOLDER.rglob("*") if file.is_file()
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_OPEN_PATHS = {"/health", *_PAGE_FILES}
_LONGEST_QUOTE = 200  # so that an error has room for the routes


def create_app(link: EngineLink, config: ServerConfig, model: str) -> FastAPI:
    app = FastAPI(title="Foredraft", version=metadata.version("foredraft"), docs_url=None, redoc_url=None)
    app.router.route_class = JsonRoute
    app.state.config, app.state.link, app.state.uploads = config, link, Uploads(config)
    _add_guards(app, config)
    app.add_middleware(AccessLog, polled_paths={"/metrics", *_OPEN_PATHS})  # outside the guards, to see their refusals
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle_error)
    service, operations = Service(link, config, model), _Operations(link)
    for dialect in (OpenAiRoutes, ResponsesRoutes, AnthropicRoutes, OllamaRoutes):
        dialect(service).add_to(app)
    app.get("/health")(operations.health)
    app.get("/metrics")(operations.metrics)
    app.head("/", include_in_schema=False)(_page)  # by which Ollama's clients look for a server
    for path in _PAGE_FILES:
        app.get(path, include_in_schema=False)(_page)
    return app


def _add_guards(app: FastAPI, config: ServerConfig) -> None:
    """A request meets the last one first. A preflight has no key, and a page must be able to read a 401."""
    app.add_middleware(BodyReceiver, uploads=app.state.uploads, config=config)
    app.add_middleware(KeyCheck, api_keys=config.api_keys, open_paths=_OPEN_PATHS)
    if config.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origin_regex=origin_pattern(config.allowed_origins),
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    app.add_middleware(OriginCheck, config=config)


class _Operations:
    def __init__(self, link: EngineLink) -> None:
        self._link = link

    async def health(self) -> Response:
        self._link.require_ready()
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        if not request.user.is_owner:  # read often enough, counters show each prompt's length and each step's drafts
            raise ApiError("the metrics count every key's requests, so only the first key may read them", status=403)
        text = prometheus_client.generate_latest(self._link.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")


async def _page(request: Request) -> Response:
    return FileResponse(_PAGE_FILES[request.scope["path"]], headers=_PAGE_HEADERS)


async def _handle_error(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error_response(error, request.scope)
        case HTTPException(status_code=404 | 405):
            return error_response(_no_such_route(request, error.status_code), request.scope, error.headers)
        case HTTPException():
            return error_response(ApiError(error.detail, status=error.status_code), request.scope, error.headers)
    return error_response(ApiError("the server failed on this request; see its log", status=500), request.scope)


def _no_such_route(request: Request, status: int) -> ApiError:
    routes = [route for route in request.app.routes if isinstance(route, JsonRoute) and route.include_in_schema]
    listed = ", ".join(f"{method} {route.path_format}" for route in routes for method in route.methods or ())
    asked = f"{request.method} {request.scope['path']}"[:_LONGEST_QUOTE]
    message = f"there is no route {asked}; this server has {listed}, and a chat page at GET /"
    return ApiError(message, status=status, code="unknown_url" if status == 404 else "method_not_allowed")
