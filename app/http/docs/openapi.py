"""The OpenAPI document, generated from the table of operations."""

import inspect
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, get_args, is_typeddict

from pydantic import BaseModel, TypeAdapter

from app import __version__
from app.framework.json_schema import REFERENCE_TEMPLATE, PublicSchemaGenerator
from app.framework.operation import Deferred, Operation, Section
from app.framework.parsing import get_upload_parameters
from app.framework.problems import STATUSES
from app.framework.query_string import get_query_schemas
from app.framework.responses import JSON, PROBLEM, SVG, list_media_types
from app.http.middleware.authentication import PUBLIC
from app.http.responses import is_inference_protocol
from app.storage.preconditions import PreconditionFailedError
from schemas import errors
from schemas.common.pagination import MAX_NAME_LENGTH
from schemas.service.jobs import Job
from schemas.service.problems import Problem

Json = dict[str, Any]

_INTRODUCTION = """\
Dubito reasons under uncertainty. It learns and queries Bayesian networks; solves decisions and their value of \
information; analyzes Markov chains and PageRank; runs hidden Markov models, Kalman filters and particle filters; \
fits extreme values; and trains open-set classifiers. **An answer is right, or says how far off it may be, or is \
refused with the cause.**

Begin at the top: open a route, press **Execute**, and go on to the next. The examples work in order on an empty \
database.

* For a **plot**, choose `image/svg+xml` as the media type under *Responses*, where it is offered.
* To send a **file**, choose its type beside *Request body*; its options are then the parameters above.
* If the service has **keys**, press *Authorize* first.
"""

# Deletions are listed last, since the examples in between use the resources that the first ones store.
_DELETION_TAG = {
    "name": "Deleting resources",
    "description": "Delete the resources that the examples have stored.",
}

_BINARY_CONTENT = {"schema": {"type": "string", "format": "binary"}}
_TEXT_CONTENT = {"schema": {"type": "string"}}
_PROTOCOL_ERROR = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}
_PREFER = {
    "name": "Prefer",
    "in": "header",
    "description": "`respond-async` submits the request as a job, and responds with 202.",
    "schema": {"type": "string"},
}
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "Any text. A retry with the same key returns the same job, or applies the write only once.",
    "schema": {"type": "string"},
}

_PRECONDITIONS = {
    "If-Match": "An `ETag` of the resource. If the resource has changed since, the response is 412.",
    "If-None-Match": "An `ETag`, or `*` for any. If the resource matches, a GET is 304 and a write is 412.",
}

# A wheel holds the examples inside the package; a checkout has them next to it.
_PACKAGE = Path(str(files("app")))
EXAMPLES = _PACKAGE / "examples" if (_PACKAGE / "examples").is_dir() else _PACKAGE.parent / "examples"


def build_openapi_document(sections: Sequence[Section], root_path: str = "") -> Json:
    """Return the document for the operations in `sections`, which are served under the prefix `root_path`."""
    operations = [operation for section in sections for operation in section.operations]
    models = {Problem, Job}.union(
        *((operation.request, *_list_result_models(operation)) for operation in operations)
    )
    sorted_models: list[Any] = sorted(models, key=lambda model: model.__name__)
    schemas_by_key, definitions = TypeAdapter.json_schemas(
        [(model, "validation", TypeAdapter(model)) for model in sorted_models],
        ref_template=REFERENCE_TEMPLATE,
        schema_generator=PublicSchemaGenerator,
    )
    references: dict[Any, Json] = {model: schema for (model, _), schema in schemas_by_key.items()}

    paths: dict[str, Json] = defaultdict(dict)
    for section in sections:
        for operation in section.operations:
            paths[operation.path][operation.method.lower()] = _describe_operation(
                operation, section, references
            )
    tags = {
        section.title: {"name": section.title, "description": section.description} for section in sections
    }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Dubito",
            "version": __version__,
            "description": _INTRODUCTION,
            "license": {"name": "MIT", "identifier": "MIT"},
        },
        **({"servers": [{"url": root_path}]} if root_path else {}),
        "tags": [*tags.values(), _DELETION_TAG],
        "paths": dict(paths),
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {
                "key": {
                    "type": "http",
                    "scheme": "bearer",
                    "description": "Required if the service has keys.",
                }
            },
        },
    }


def _list_result_models(operation: Operation) -> list[type]:
    options = get_args(operation.result) or [operation.result]
    return [
        option
        for option in options
        if is_typeddict(option) or (isinstance(option, type) and issubclass(option, BaseModel))
    ]


def _describe_operation(operation: Operation, section: Section, references: Mapping[type, Json]) -> Json:
    summary, _, description = (inspect.getdoc(operation.run) or "").partition("\n\n")
    entry = {
        "operationId": operation.id,
        "tags": [
            _DELETION_TAG["name"]
            if operation.method == "DELETE" and operation.path.endswith("{name}")
            else section.title
        ],
        "summary": summary.removesuffix("."),
        "description": description,
        "parameters": list(_describe_parameters(operation, {**section.example, **operation.options.example})),
        "responses": _describe_success_responses(operation, references)
        | _describe_error_responses(operation, references[Problem]),
        "security": [] if PUBLIC.fullmatch(operation.path) else [{"key": []}, {}],
    }
    if operation.has_body:
        content: Json = {}
        if operation.options.json:
            content[JSON] = {"schema": references[operation.request], "examples": _load_examples(operation)}
        else:
            # Such a route accepts any media type, and client generators support this one.
            content["application/octet-stream"] = _BINARY_CONTENT
        content |= {upload.media_types[0]: _BINARY_CONTENT for upload in operation.uploads}
        entry["requestBody"] = {"required": True, "content": content}
    return entry


def _load_examples(operation: Operation) -> Json:
    return {
        (name := file.stem.partition("-")[2]): {
            "summary": name.replace("-", " ").capitalize(),
            "value": json.loads(file.read_bytes()),
        }
        for file in sorted((EXAMPLES / operation.id).glob("*.json"))
    }


def _describe_parameters(operation: Operation, example: Mapping[str, Any]) -> Iterator[Json]:
    for name in re.findall(r"{(\w+)}", operation.path):
        schema = {"type": "string", "minLength": 1, "maxLength": MAX_NAME_LENGTH}
        entry = {
            "description": f"The {name} of the resource.",
            "schema": schema,
            "example": example.get(name),
        }
        yield {"name": name, "in": "path", "required": True, **entry}

    fields = {} if operation.has_body or operation.options.parse else get_query_schemas(operation.request)
    for upload in operation.uploads:
        fields = fields | get_upload_parameters(operation, upload)
    for name, field in fields.items():
        yield _describe_query_parameter(name, field, operation) | (
            {"example": example[name]} if name in example else {}
        )

    if operation.may_be_job:
        yield _PREFER
    if operation.may_be_job or operation.result is Deferred:
        yield _IDEMPOTENCY_KEY
    if _is_conditional(operation):
        for name, description in _PRECONDITIONS.items():
            yield {"name": name, "in": "header", "description": description, "schema": {"type": "string"}}


def _is_conditional(operation: Operation) -> bool:
    """Return whether `operation` evaluates `If-Match` and `If-None-Match`."""
    if operation.method == "GET":
        return bool(operation.options.resource and re.fullmatch(r"/v1/\w+/{name}(/export)?", operation.path))
    return operation.writes and operation.options.required_role is None


def _describe_query_parameter(name: str, field: Json, operation: Operation) -> Json:
    schema = dict(field)
    description = schema.pop("description", "")
    # Swagger UI would prefill a default and send it, and a JSON body takes no query string.
    if (default := schema.pop("default", None)) is not None:
        description += f" By default `{json.dumps(default)}`."
    variants = [variant for variant in schema.get("anyOf", []) if variant != {"type": "null"}]
    if len(variants) == 1:
        del schema["anyOf"]
        schema |= variants[0]
    if operation.has_body and operation.options.json:
        description = f"*With a file.* {description}"
    # Swagger UI would also prefill an object, and send its members as parameters.
    if any({"$ref", "oneOf"} & item.keys() or item.get("type") == "object" for item in (schema, *variants)):
        schema = {"type": "string"}
        description += " An object is written as JSON."
    return {"name": name, "in": "query", "description": description, "schema": schema}


def _describe_success_responses(operation: Operation, references: Mapping[type, Json]) -> Json:
    job = {"description": "Accepted as a job, at `Location`.", "content": {JSON: {"schema": references[Job]}}}
    if operation.result is Deferred:
        return {"202": job}
    if operation.result is type(None):
        return {"204": {"description": "Success, with no content."}}
    content: Json = {}
    if variants := [references[model] for model in _list_result_models(operation)]:
        content[JSON] = {"schema": variants[0] if len(variants) == 1 else {"anyOf": variants}}
    for media_type in (*list_media_types(operation)[1:], *operation.options.downloads):
        content.setdefault(media_type, _TEXT_CONTENT if media_type.startswith("text/") else _BINARY_CONTENT)
    if operation.options.plot:
        content[SVG] = _TEXT_CONTENT | {"example": "Press Execute, and the plot appears above."}
    responses = {"200": {"description": "The result.", "content": content}}
    if operation.method == "GET" and _is_conditional(operation):
        responses["304"] = {"description": "The resource still has the `ETag` in `If-None-Match`."}
    if operation.creates:
        responses["201"] = {"description": "The resource was created.", "content": content}
    return responses | ({"202": job} if operation.may_be_job else {})


def _describe_error_responses(operation: Operation, problem: Json) -> Json:
    error_types: list[type[errors.DubitoError]] = [
        errors.InvalidRequestError,
        errors.ForbiddenError,
        errors.TooLargeError,
        errors.BusyError,
        *operation.options.errors,
    ]
    if not PUBLIC.fullmatch(operation.path):
        error_types.append(errors.UnauthorizedError)
    if "{" in operation.path or operation.options.resource:
        error_types.append(errors.NotFoundError)
    if operation.may_be_job:
        error_types.append(errors.ConflictError)
    if _is_conditional(operation):
        error_types.append(PreconditionFailedError)

    uses_protocol_errors = is_inference_protocol(operation.path)
    causes = defaultdict(list)
    for error_type in dict.fromkeys(error_types):
        status = STATUSES[error_type.code]
        summary = (error_type.__doc__ or "").partition(". ")[0].removesuffix(".")
        causes[400 if uses_protocol_errors and status == 422 else status].append(
            f"`{error_type.code}`: {summary}."
        )
    content = {JSON: {"schema": _PROTOCOL_ERROR}} if uses_protocol_errors else {PROBLEM: {"schema": problem}}
    return {
        str(status): {"description": " ".join(causes[status]), "content": content}
        for status in sorted(causes)
    }
