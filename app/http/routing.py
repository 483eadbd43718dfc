"""Routing with a cache, so that a request is not matched against the pattern of every route."""

from collections.abc import Mapping
from functools import lru_cache

from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from app.http.endpoint import Endpoint

_CACHED_PATH_COUNT = 256


class CachingRouter:
    """Calls the `Endpoint` that a request matches, and leaves any other request to `router`."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._find_cached_endpoint = lru_cache(_CACHED_PATH_COUNT)(self._find_endpoint)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = self._router
        if scope["type"] == "http" and (match := self._find_cached_endpoint(scope["method"], scope["path"])):
            app, scope["path_params"] = match
        await app(scope, receive, send)

    def _find_endpoint(self, method: str, path: str) -> tuple[Endpoint, Mapping[str, str]] | None:
        """Return the endpoint of `method` and `path`, with the path parameters."""
        for route in self._router.routes:
            if (
                isinstance(route, Route)
                and isinstance(route.app, Endpoint)
                and method in (route.methods or ())
                and (match := route.path_regex.match(path))
            ):
                return route.app, match.groupdict()
        return None
