"""What the framework cannot know for the OpenAPI document: ingest, the key, and refusals."""

from typing import Any

from stowq.streams._ingest import MAX_KEY_BYTES
from stowq.streams._settings import DEDUP_HEADER

Json = dict[str, Any]

_REFUSALS = {
    "400": "The request is wrong, or the stream is disabled.",
    "401": "The key or the signature is missing or wrong, or the signed time is stale.",
    "404": "There is no such stream, relay, group or dead letter.",
    "408": "The body came too slowly.",
    "409": "The change does not fit what is there.",
    "413": "The body is too large.",
    "415": "A batch has a Content-Encoding.",
    "503": "There is no room just now, or a lock is stalled. Try again after Retry-After.",
}
_OF_ANY_ROUTE = ("400", "401", "404", "408", "413", "503")
_ALSO = {
    "create_stream": ("409",),
    "add_relay": ("409",),
    "change_relay": ("409",),
    "change_stream": ("409",),
    "add_group": ("409",),
    "replay_messages": ("409",),
    "ingest_batch": ("415",),
}
_TEXT = {"type": "string"}
_BYTES = {"type": "string", "format": "binary"}


def completed(document: Json) -> Json:
    schemas = document["components"]["schemas"]
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    schemas["Refusal"] = _object(error=_TEXT)
    schemas["Receipt"] = _object(
        position={"type": "integer", "description": "Of the first message."},
        count={"type": "integer"},
    )
    document["components"]["securitySchemes"] = {
        "apiKey": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
        "bearer": {"type": "http", "scheme": "bearer"},
        "basic": {"type": "http", "scheme": "basic", "description": "The key is the password."},
    }
    document["paths"] = _ingest_paths() | document["paths"]
    for path, operations in document["paths"].items():
        for operation in operations.values():
            is_open = path.startswith("/health")
            operation["security"] = (
                [] if is_open else [{"apiKey": []}, {"bearer": []}, {"basic": []}]
            )
            operation["responses"].pop("422", None)
            statuses = (*_OF_ANY_ROUTE, *_ALSO.get(operation["operationId"], ()))
            for status in ("503",) if is_open else statuses:
                operation["responses"][status] = _response(_REFUSALS[status], "Refusal")
    return document


def _ingest_paths() -> Json:
    in_path = [_parameter("streamId", "path", _TEXT)]
    elsewhere = [_parameter("X-Stream-Id", "header", _TEXT), _parameter("stream", "query", _TEXT)]
    any_type = "application/octet-stream"
    return {
        "/streams/{streamId}/ingest": _ingest(
            "ingest", "Store the body, of any type", in_path, any_type
        ),
        "/ingest": _ingest(
            "ingest_named", "The same, naming the stream in a header or query", elsewhere, any_type
        ),
        "/streams/{streamId}/ingest/batch": _ingest(
            "ingest_batch", "Store each line, or none", in_path, "application/x-ndjson"
        ),
    }


def _ingest(name: str, summary: str, parameters: list[Json], media_type: str) -> Json:
    ordering = [
        _parameter("X-Ordering-Required", "header", {"type": "boolean"}),
        _parameter("X-Ordering-Key", "header", _TEXT | {"maxLength": MAX_KEY_BYTES}),
    ]
    dedup = _parameter(DEDUP_HEADER, "header", _TEXT) | {
        "description": "A repeat within the stream's dedupWindowSeconds stores nothing, and gets "
        "the first answer. The stream's dedupHeader may name another header."
    }
    operation = {
        "tags": ["ingest"],
        "operationId": name,
        "summary": summary,
        "parameters": [*parameters, *ordering, dedup],
        "requestBody": {"content": {media_type: {"schema": _BYTES}}},
        "responses": {"202": _response("It is on disk.", "Receipt")},
    }
    return {"post": operation}


def _parameter(name: str, place: str, schema: Json) -> Json:
    return {"name": name, "in": place, "required": place == "path", "schema": schema}


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _response(description: str, schema: str) -> Json:
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{schema}"}}}
    return {"description": description, "content": content}
