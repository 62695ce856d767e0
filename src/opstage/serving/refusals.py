"""The answer that each error gets."""

import logging

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from opstage import errors
from opstage.serving.transport import Answer, json_answer
from opstage.text import readable

_STATUSES: dict[type[Exception], int] = {
    errors.OverloadedError: 503,
    errors.ClosedError: 503,
    errors.DeviceLostError: 503,
    errors.WorkerDiedError: 500,
    errors.OutOfMemoryError: 500,
    errors.OpstageError: 400,
    TimeoutError: 504,
}

log = logging.getLogger("opstage.serving")


def no_route(path: str) -> HTTPException:
    return HTTPException(404, f"there is no route {path!r:.200}; the protocol is under /v2")


def wrong_method(path: str, allowed: str) -> HTTPException:
    return HTTPException(405, f"{path!r:.200} takes {allowed}", {"allow": allowed})


def refusal(raised: Exception) -> Answer:
    error, headers = errors.as_answer(raised), {}
    if isinstance(error, ClientDisconnect):
        status, message = 499, "the client has gone"
    elif isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, dict(error.headers or {})
    elif isinstance(error, tuple(_STATUSES)):
        status = next(code for kind, code in _STATUSES.items() if isinstance(error, kind))
        message, headers = str(error), {"retry-after": "1"} if status == 503 else {}
    else:
        log.error("a request failed", exc_info=error)
        status, message = 500, f"the server failed with {type(error).__name__}; see its log"
    link: BaseException | None = raised
    while link:  # Their frames hold the body, and often the error itself.
        link.__traceback__, link = None, link.__context__
    answer = json_answer({"error": readable(message)}, status)
    answer.headers += tuple((key.encode(), value.encode()) for key, value in headers.items())
    return answer
