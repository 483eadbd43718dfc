"""A request id, an access log record and a latency measurement for every request."""

import logging
import random
import re
import time
from functools import cache

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.core.logging import log, log_access
from app.core.metrics import REQUEST_SECONDS

_REQUEST_ID = re.compile(rb"[\w.:-]{1,64}")
_MAX_LOGGED_PATH_LENGTH = 300
_NO_SNIFF = (b"x-content-type-options", b"nosniff")

_get_histogram = cache(REQUEST_SECONDS.labels)


class AccessLogMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start = time.perf_counter()
        request_id = dict(scope["headers"]).get(b"x-request-id")
        if not (request_id and _REQUEST_ID.fullmatch(request_id)):
            request_id = b"%016x" % random.getrandbits(64)
        scope["request_id"] = request_id.decode()
        status = 0

        async def send_with_request_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id), _NO_SNIFF]
            await send(message)

        await self._app(scope, receive, send_with_request_id)
        seconds = time.perf_counter() - start
        _get_histogram(scope.get("operation", "none"), status).observe(seconds)
        if log.isEnabledFor(logging.INFO):
            fields = {
                "request_id": scope["request_id"],
                "method": scope["method"],
                "path": scope["path"][:_MAX_LOGGED_PATH_LENGTH],
                "status": status,
                "seconds": round(seconds, 6),
            }
            if (caller := scope.get("caller")) and caller.name:
                fields["key"] = caller.name
            log_access(fields)
        return None
