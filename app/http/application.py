"""The FastAPI application: a route for each operation, the documentation, and the middleware."""

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp

from app.http.dispatch import Dispatcher
from app.http.docs.routes import add_docs
from app.http.endpoint import Endpoint
from app.http.middleware.access_log import AccessLogMiddleware
from app.http.middleware.authentication import AuthenticationMiddleware
from app.http.middleware.errors import ErrorMiddleware
from app.http.middleware.root_path import RootPathMiddleware
from app.http.routing import CachingRouter
from app.http.services import Services
from app.operations import OPERATIONS

# The wildcard covers the operations' own headers, such as Dubito-Seed.
_EXPOSED_HEADERS = ["Content-Disposition", "ETag", "Location", "Retry-After", "X-Request-ID", "*"]


class _Application(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        """Omit FastAPI's five built-in layers, which only add latency: `ErrorMiddleware` handles every error."""
        app: ASGIApp = CachingRouter(self.router)
        for middleware_type, arguments, options in reversed(self.user_middleware):
            app = middleware_type(app, *arguments, **options)
        return app


def create_application(services: Services) -> FastAPI:
    """Return the ASGI application that serves every operation with `services`."""
    application = _Application(
        openapi_url=None,
        # curl prints nothing for a redirect, whereas the 404 names the correct path.
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    settings = services.settings
    application.state.root_path = settings.root_path
    dispatcher = Dispatcher(services)
    for operation in OPERATIONS.values():
        endpoint = Endpoint(operation, dispatcher, services)
        application.routes.append(Route(operation.path, endpoint, methods=[operation.method]))
    add_docs(application)

    # The middleware added last is outermost.
    application.add_middleware(AuthenticationMiddleware, services)
    application.add_middleware(ErrorMiddleware)
    if settings.cors_origins:
        application.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=_EXPOSED_HEADERS,
        )
    application.add_middleware(AccessLogMiddleware)
    if settings.root_path:
        application.add_middleware(RootPathMiddleware, settings.root_path)
    return application
