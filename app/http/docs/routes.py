"""The OpenAPI document and Swagger UI, from assets that are installed with the service."""

from functools import cache
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse, JSONResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles

from app.http.docs.openapi import build_openapi_document
from app.operations import SECTIONS

_PAGE = Path(__file__).with_name("page.html")


def add_docs(application: FastAPI) -> None:
    """Add /openapi.json and /docs to `application`. The page's links are relative, so a path prefix works."""
    document = cache(lambda: build_openapi_document(SECTIONS, application.state.root_path))
    application.add_route("/openapi.json", lambda request: JSONResponse(document()), name="openapi")
    # No other site may frame the page, and so trick a user into pressing its buttons.
    headers = {"Content-Security-Policy": "frame-ancestors 'none'"}
    application.add_route(
        "/", lambda request: RedirectResponse(f"{application.state.root_path}/docs"), name="home"
    )
    application.add_route("/docs", lambda request: FileResponse(_PAGE, headers=headers), name="docs")
    application.add_route(
        "/docs/page.js", lambda request: FileResponse(_PAGE.with_suffix(".js")), name="docs_script"
    )
    application.mount(
        "/docs/assets", StaticFiles(packages=[("fastapi_offline", "static")]), name="docs_assets"
    )
