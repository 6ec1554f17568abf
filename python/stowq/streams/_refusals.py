"""Refusals, and how an error becomes one. Every refusal is `{"error": reason}`."""

import json
from collections.abc import Mapping

from starlette.responses import Response

from stowq._errors import Corrupt, DiskFull, NotFound, Stalled, TooLarge, Unsupported
from stowq.streams._changes import Conflict
from stowq.streams._counts import Reason

_STATUSES: dict[type[Exception], int] = {NotFound: 404, Conflict: 409, TooLarge: 413}
_REASONS: dict[int, Reason] = {
    404: "unknown_stream",
    408: "too_slow",
    413: "too_large",
    503: "unavailable",
}


class Refusal(Exception):
    def __init__(self, status: int, text: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(text)
        self.status = status
        self.reason: Reason = _REASONS.get(status, "bad_request")
        self.detail = text
        """What the log says. Like `reason`, it may say more than the answer does."""
        self.headers = dict(headers or {})
        if status == 503:
            self.headers["retry-after"] = "1"

    def response(self) -> Response:
        body = json.dumps({"error": str(self)}) + "\n"
        return Response(body, self.status, self.headers, "application/json")


def unauthorized() -> Refusal:
    reason = (
        "send a key that is good for this route, in the X-API-Key header or in Authorization as "
        "Bearer or Basic; Basic does not count in a request from another site's page"
    )
    # Not Basic: a browser would ask for the API key, and remember it.
    return Refusal(401, reason, {"www-authenticate": 'Bearer, ApiKey header="X-API-Key"'})


def refusal_for(error: Exception, *, to_admin: bool) -> Refusal:
    """Only the holder of the API key is told of paths and processes."""
    if isinstance(error, Refusal):
        return error
    status = _STATUSES.get(type(error), 503)
    if to_admin:
        return Refusal(status, str(error))
    if isinstance(error, TooLarge):
        return Refusal(status, "the message is larger than this stream takes")
    if isinstance(error, DiskFull):
        return Refusal(status, "the disk is full, and nothing was stored; try again later")
    if isinstance(error, Stalled):
        return Refusal(status, "a stopped process holds this stream up; the server's log names it")
    if isinstance(error, Corrupt | Unsupported):
        return Refusal(status, "the server cannot read its data; its log says why")
    return Refusal(503, "the stream cannot take this now; try again")
