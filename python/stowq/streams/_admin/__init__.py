"""Every route but ingest. The key has been checked before a request gets here."""

from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from stowq._errors import Error
from stowq._native import __version__
from stowq.streams._admin import dead_letters, groups, monitoring, relay_control, routes, workers
from stowq.streams._admin.openapi import completed
from stowq.streams._refusals import Refusal, refusal_for
from stowq.streams._registry import Registry

_PROBLEMS_SHOWN = 5
_REASONS = {
    400: "the body is not JSON in UTF-8, or is nested too deeply",
    404: "there is no such route; /openapi.json lists them",
}


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            self.openapi_schema = completed(super().openapi())
        return self.openapi_schema


def admin_api(registry: Registry) -> FastAPI:
    api = _Api(
        title="stowq streams",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        dependencies=[Depends(_refuse_query)],
        generate_unique_id_function=lambda route: route.name,
    )
    api.state.registry = registry
    api.state.readiness = monitoring.Readiness(registry)
    for router in (routes.streams, routes.relays, routes.messages, monitoring.router):
        api.include_router(router)
    api.include_router(relay_control.router)
    api.include_router(dead_letters.router("/relays/{configId}", routes.relay_of))
    api.include_router(groups.router)
    api.include_router(dead_letters.router("/groups/{name}", groups.group_of, "_of_group"))
    api.include_router(workers.router)
    for kind in (Refusal, Error, OSError, RequestValidationError, HTTPException):
        api.add_exception_handler(kind, _refuse)
    return api


async def _refuse_query(request: Request) -> None:
    """Only reads take one. Any other route would ignore it, and act on its defaults."""
    if request.method != "GET" and request.scope["query_string"]:
        raise Refusal(400, "this route takes no query string: send its fields as a JSON body")


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = Refusal(400, "; ".join(map(_problem, error.errors()[:_PROBLEMS_SHOWN])))
    elif isinstance(error, HTTPException):
        reason = _REASONS.get(error.status_code, error.detail)
        error = Refusal(error.status_code, reason, error.headers)
    return refusal_for(error, to_admin=request.auth).response()


def _problem(error: dict[str, Any]) -> str:
    """Never with the value that was sent, which may be a secret."""
    if error["type"] == "json_invalid":
        return f"the body is not JSON: {error['ctx']['error']} at character {error['loc'][-1]}"
    field = ".".join(str(part)[:100] for part in error["loc"][1:])
    if not field and error["type"] != "value_error":
        return "the body must be a JSON object"
    if error["type"] == "extra_forbidden":
        return f"{field}: no such field can be set here"
    if error["type"] == "string_pattern_mismatch" and field in ("streamId", "name"):
        return f"{field}: 1 to 100 letters, digits, '.', '_' and '-', the first a letter or digit"
    if error["type"] == "string_pattern_mismatch" and field in ("ingestKey", "consumeKey"):
        return f"{field}: printable ASCII, not empty, with no line break and no space at either end"
    return f"{field or 'the body'}: {error['msg'].removeprefix('Value error, ')}"
