"""The declaration of an operation, from which its route, its job and its OpenAPI entry are derived."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Concatenate, NamedTuple, Protocol, get_args, get_type_hints

from pydantic import BaseModel

from app.framework.context import RawRequest, RequestContext
from app.storage.keys import Role
from app.storage.kinds import ResourceKind, ResourceReference
from schemas.common.pagination import NoOptions
from schemas.errors import DubitoError

Content = bytes | str | Iterator[bytes] | AsyncIterator[bytes]
Handler = Callable[[RequestContext[Any]], Any]


@dataclass(frozen=True)
class UploadFormat:
    """A file format accepted as the request body. The request's other fields come from the query string."""

    media_types: tuple[str, ...]
    """The first is documented; the others are aliases."""
    read: Callable[[bytes, Any], Mapping[str, Any]]
    """`read(body, options)` returns request fields."""
    supplies: tuple[str, ...]
    """The request fields that come from the file, and so are not query parameters."""
    options: type[BaseModel] = NoOptions
    """The reader's own query parameters."""
    chosen_by: str | None = None
    """A query parameter whose presence selects this format, regardless of Content-Type."""


class Download(NamedTuple):
    """A result that is not serialized as JSON. An iterator is spooled; an async iterator is streamed."""

    media_type: str
    content: Content
    filename: str | None = None
    headers: Mapping[str, str] = {}


class Deferred(NamedTuple):
    """A result that submits another operation as a job."""

    operation: str
    name: str | None
    body: bytes


@dataclass(frozen=True, kw_only=True)
class OperationOptions:
    """The keyword arguments of `Section.route`. None selects the default that the field describes."""

    resource: Callable[[RequestContext[Any]], ResourceReference | None] | None = None
    """Returns the resource read by `context.load_resource` and `context.revision`. A job pins its revision."""
    run_inline: Callable[[RequestContext[Any]], bool] | None = None
    """Returns whether the request takes under about 1 ms, and may run on the event loop. The resource is cached."""
    precheck: Callable[[RequestContext[Any]], object] | None = None
    """Validates a job's request against the stored resource at submission, and raises to reject it."""
    writes: bool | None = None
    """Whether it modifies a resource. By default PUT, PATCH and DELETE do."""
    returns_training_data: bool = False
    """Whether the response holds training rows, which only a key with the role `write` may read."""
    required_role: Role | None = None
    """The least role that may call it. By default: `write` if it writes, `read` for a GET, else `predict`."""
    computes: bool | None = None
    """Whether it runs in a worker process. By default the methods with a body do."""
    jobs: bool | None = None
    """Whether it can be a job. By default a computing operation with a body can."""
    uploads: tuple[UploadFormat, ...] = ()
    json: bool = True
    """False if the body can only be a file."""
    parse: Callable[[RawRequest], Any] | None = None
    """Replaces the default parser, for a protocol with its own rules."""
    parse_large_json: Callable[[bytes], Any] | None = None
    """A faster parser of a large JSON body. It returns None to leave the body, and every error, to the default."""
    plot: Callable[[RequestContext[Any], Any], str] | None = None
    """Renders the result as SVG, for `Accept: image/svg+xml`."""
    table: Callable[[RequestContext[Any], Any], Mapping[str, Any]] | None = None
    """Maps the result to columns of equal length (arrays or lists), for `Accept: text/csv` or Arrow."""
    alternatives: Mapping[str, Callable[[RequestContext[Any]], Download]] = field(default_factory=dict)
    """Handlers that replace the operation's own, by the media type in `Accept`."""
    downloads: tuple[str, ...] = ()
    """The media types of the `Download`s that it may return."""
    creates: bool | None = None
    """Whether it may respond with 201. By default a computing PUT may."""
    errors: tuple[type[DubitoError], ...] = ()
    """Additional errors to document, such as `ImpossibleEvidenceError` and `ConflictError`."""
    example: Mapping[str, Any] = field(default_factory=dict)
    """Path and query parameters for Swagger UI, which override the section's."""


class Operation:
    """A route whose handler `run(context: RequestContext[Request]) -> Result` supplies the id and the schemas.

    The handler's docstring is the description. The request of a GET or a DELETE comes from the query string.
    A result of None is 204.
    """

    def __init__(self, method: str, path: str, run: Handler, options: OperationOptions) -> None:
        self.method, self.path, self.run, self.options = method, path, run, options
        self.id = run.__name__
        hints = get_type_hints(run)
        self.request: type[BaseModel] = get_args(hints["context"])[0]
        self.result: Any = hints["return"]
        self.has_body = method in ("POST", "PUT", "PATCH")
        self.writes = method in ("PUT", "PATCH", "DELETE") if options.writes is None else options.writes
        self.computes = self.has_body if options.computes is None else options.computes
        self.may_be_job = self.computes and self.has_body if options.jobs is None else options.jobs
        self.creates = method == "PUT" and self.computes if options.creates is None else options.creates
        self.uploads = options.uploads


class _HandlerDecorator(Protocol):
    def __call__[F: Handler](self, run: F, /) -> F: ...


def _build_route_method[**P](
    build_options: Callable[P, OperationOptions],
) -> Callable[Concatenate[Section, str, str, P], _HandlerDecorator]:
    """Return `Section.route`, whose keyword arguments are type-checked as those of `build_options`."""

    def route(
        section: Section, method: str, path: str, /, *args: P.args, **kwargs: P.kwargs
    ) -> _HandlerDecorator:
        def register_handler[F: Handler](run: F, /) -> F:
            section.operations.append(Operation(method, path, run, build_options(*args, **kwargs)))
            return run

        return register_handler

    return route


@dataclass
class Section:
    """A group of operations, shown in Swagger UI in the order of declaration."""

    title: str
    description: str
    example: Mapping[str, Any] = field(default_factory=dict)
    """Path parameters for Swagger UI, such as `{"name": "umbrella"}`."""
    operations: list[Operation] = field(default_factory=list)

    route = _build_route_method(OperationOptions)
    """`@section.route(method, path, **options)` declares an operation."""


def reference_by_name(kind: ResourceKind[Any]) -> Callable[[RequestContext[Any]], ResourceReference]:
    """Return the `resource` option for the path's `{name}` of `kind`, at the request's `version` if it has one."""
    return lambda context: ResourceReference(kind, context.name, getattr(context.request, "version", None))
