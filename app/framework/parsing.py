"""Parsing of a raw request (JSON, a file or a query string) into a validated request."""

import codecs
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import simdjson
from pydantic import BaseModel, ValidationError

from app.core.byte_count import count_byte
from app.framework.authorization import authorize_resource
from app.framework.context import Caller, RawRequest, RequestContext
from app.framework.duplicate_keys import check_document_keys, check_text_keys, has_several_keys
from app.framework.json_arrays import MIN_BODY_BYTES, validate_with_arrays
from app.framework.json_tables import validate_with_tables
from app.framework.operation import Operation, UploadFormat
from app.framework.query_string import get_query_schemas, parse_query_values
from app.framework.validation import convert_validation_error
from app.storage.kinds import Revision
from app.storage.store import Store
from engines.core.execution import Execution
from schemas.common.base import check_limit
from schemas.common.pagination import validate_name
from schemas.errors import InvalidRequestError, format_names, quote_text, suggest_name

# A value takes about 70 bytes during parsing, however short its text, so this is about 1.4 GB.
MAX_JSON_VALUES = 20_000_000


def build_context(
    operation: Operation,
    message: RawRequest,
    execution: Execution,
    store: Store,
    caller: Caller,
    pinned: Revision | None = None,
) -> RequestContext[Any]:
    """Parse `message` as a request of `operation`, and authorize `caller` for the resource that it names.

    `pinned` is the revision that a job reads.
    """
    for parameter in message.parameters.values():
        validate_name(parameter)
    context: RequestContext[Any] = RequestContext(None, message, execution, store, caller, pinned=pinned)
    if operation.options.parse:
        context.request = operation.options.parse(message)
    elif not operation.has_body:
        values = parse_query_values(message.query, get_query_schemas(operation.request))
        context.request = validate_fields(operation.request, values)
    else:
        _check_body_present(message)
        if upload := select_upload_format(operation, message):
            context.request = _parse_upload(operation, upload, message)
        else:
            context.request = _parse_json_request(operation, message)
    if operation.options.resource and (reference := operation.options.resource(context)):
        validate_name(reference.name)
        authorize_resource(operation, caller, reference)
        context.reference = reference
    return context


def parse_json_body[M: BaseModel](
    model: type[M], body: bytes, parse_large_json: Callable[[bytes], M | None] | None = None
) -> M:
    """Validate the JSON `body` as `model`, or raise an error that names the invalid fields.

    `parse_large_json` is as in `OperationOptions`.
    """
    if len(body) > 2 * MAX_JSON_VALUES:  # A value takes at least two bytes.
        value_count = sum(count_byte(body, byte) for byte in (b",", b"[", b"{"))
        check_limit(MAX_JSON_VALUES, value_count, "JSON values", "Send a file, or split the request.")
    body = body.removeprefix(codecs.BOM_UTF8)
    if len(body) >= MIN_BODY_BYTES and (
        request := parse_large_json(body) if parse_large_json else validate_with_tables(model, body)
    ):
        return request
    has_unchecked_keys = has_several_keys(body)
    if has_unchecked_keys or len(body) >= MIN_BODY_BYTES:
        try:
            document = simdjson.Parser().parse(body)
        except ValueError, RuntimeError:
            pass  # pydantic reports a syntax error below, and accepts some numbers that simdjson does not.
        else:
            check_document_keys(document, body)
            has_unchecked_keys = False
            if len(body) >= MIN_BODY_BYTES and (request := validate_with_arrays(model, document, body)):
                return request
            del document
    try:
        request = model.model_validate_json(body)
    except ValidationError as error:
        raise convert_validation_error(error, model, body) from None
    if has_unchecked_keys:
        check_text_keys(body, [])
    return request


def validate_fields[M: BaseModel](model: type[M], fields: Mapping[str, Any]) -> M:
    """Validate the Python values `fields` as `model`, or raise an error that names the invalid fields."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise convert_validation_error(error, model, fields) from None


@cache
def get_upload_parameters(operation: Operation, upload: UploadFormat) -> dict[str, dict[str, Any]]:
    """Return the JSON schema of each query parameter that `operation` accepts with `upload`."""
    request_schemas = get_query_schemas(operation.request)
    fields = {name: schema for name, schema in request_schemas.items() if name not in upload.supplies}
    return get_query_schemas(upload.options) | fields


def select_upload_format(operation: Operation, message: RawRequest) -> UploadFormat | None:
    """Return the file format of the body of `message`, or None if it is JSON."""
    media_type = _get_media_type(message)
    for upload in operation.uploads:
        if media_type in upload.media_types:
            return upload
    for upload in operation.uploads:
        if upload.chosen_by and any(name == upload.chosen_by for name, _ in message.query):
            return upload
    return None if operation.options.json else operation.uploads[0]


def _get_media_type(message: RawRequest) -> str:
    return message.headers.get("content-type", "").partition(";")[0].strip().lower()


def _check_body_present(message: RawRequest) -> None:
    if not message.body or message.body.isspace():
        raise InvalidRequestError(
            "The body is empty. With curl, send JSON with --json and a file with --data-binary."
        )
    if _get_media_type(message) == "multipart/form-data":
        raise InvalidRequestError(
            "Send a file as the raw body, not in a form: with curl, --data-binary @FILE, not -F."
        )


def _parse_upload(operation: Operation, upload: UploadFormat, message: RawRequest) -> Any:
    """Return the request whose fields are in the query string and in the file that is the body of `message`."""
    values = parse_query_values(message.query, get_upload_parameters(operation, upload))
    option_values = {name: values.pop(name) for name in upload.options.model_fields if name in values}
    if "content_type" in upload.options.model_fields:
        option_values["content_type"] = message.headers.get("content-type", "")
    fields = upload.read(message.body, validate_fields(upload.options, option_values))
    return validate_fields(operation.request, {**values, **fields})


def _parse_json_request(operation: Operation, message: RawRequest) -> Any:
    media_type = _get_media_type(message)
    # curl -d labels every body as a form, so the first character takes precedence over Content-Type.
    if not media_type.endswith("json") and not message.body[:256].lstrip(
        codecs.BOM_UTF8 + b" \t\r\n"
    ).startswith(b"{"):
        media_types = ["application/json", *(upload.media_types[0] for upload in operation.uploads)]
        raise InvalidRequestError(
            f"The body is not a JSON object, and its Content-Type is {quote_text(media_type)}. "
            f"This route takes {format_names(media_types)}. With curl, send JSON with --json, "
            "and a file with -H 'Content-Type: ...' --data-binary @FILE."
        )
    if message.query:
        name = message.query[0][0]
        known_names = [
            key for upload in operation.uploads for key in get_upload_parameters(operation, upload)
        ]
        raise InvalidRequestError(
            f"The query string holds {quote_text(name)}, but with JSON every option goes in the body."
            + ("" if name in known_names else suggest_name(name, known_names))
        )
    return parse_json_body(operation.request, message.body, operation.options.parse_large_json)
