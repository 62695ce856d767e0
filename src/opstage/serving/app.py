"""The ASGI app: the protocol's routes, and the status that each error gets."""

import logging
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from opstage import errors
from opstage.model import Model
from opstage.options import whole_number
from opstage.runtime import Runtime
from opstage.serving import metrics, protocol
from opstage.serving.disconnect import Disconnects
from opstage.serving.folder import Folder
from opstage.serving.transport import (
    JSON,
    Answer,
    json_answer,
    read_body,
    send_answer,
    size_header,
)
from opstage.text import readable

MAX_BODY_SIZE = 64 << 20
CANCELS_ITSELF = "opstage.cancels"
"""In the scope of a server that cancels an inference as soon as its client leaves."""
WHOLE_BODY = "opstage.body"
"""In the scope of a server that has all of the body already. `receive` gives it too."""

_MAX_CONTROL_SIZE = 1 << 20
_NO_RUNTIME = "the server has no runtime yet"
_JSON_SIZE = b"inference-header-content-length"
_STATUSES: dict[type[Exception], int] = {
    errors.OverloadedError: 503,
    errors.ClosedError: 503,
    errors.DeviceLostError: 503,
    errors.WorkerDiedError: 500,
    errors.OutOfMemoryError: 500,
    errors.OpstageError: 400,
}

log = logging.getLogger("opstage.serving")


class _Control(msgspec.Struct):
    """The body of any request to the repository."""

    ready: bool = False
    parameters: dict[str, msgspec.Raw] | None = None


_CONTROL = msgspec.json.Decoder(_Control)


class App:
    """Made by `asgi_app`."""

    def __init__(self, runtime: Runtime | None, max_body_size: int, allow_load: bool) -> None:
        self.runtime = runtime
        """The runtime whose models are served. Until it is set, the app is live but not ready."""
        self.folder: Folder | None = None
        """Where the repository's index and load look for models."""
        self._max_body_size = max_body_size
        self._allow_load = allow_load
        self._responses: Counter[int] = Counter()
        self._disconnects = Disconnects()
        routes: list[tuple[str, str, Callable[..., Awaitable[Answer]]]] = [
            ("POST", "/v2/models/(.+)/infer", self._infer),
            ("GET", "/v2/health/live", self._live),
            ("GET", "/v2/health/ready", self._ready),
            ("GET", "/v2/?", self._server_metadata),
            ("GET", "/v2/models/(.+)/ready", self._model_ready),
            ("GET", "/v2/models/(?!.+/infer$)(.+)", self._model_metadata),
            ("POST", "/v2/repository/index", self._index),
            ("POST", "/v2/repository/models/(.+)/load", self._load),
            ("POST", "/v2/repository/models/(.+)/unload", self._unload),
            ("GET", "/metrics", self._metrics),
        ]
        self._routes = [
            (method, re.compile(path, re.DOTALL).fullmatch, handler)
            for method, path, handler in routes
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await _decline(scope, receive, send)
        await send_answer(send, await self.answer(scope, receive))

    async def answer(self, scope: Scope, receive: Receive) -> Answer:
        try:
            answer = await self._route(scope, receive)
        except Exception as error:
            return self.refuse(error)
        self._responses[answer.status] += 1
        return answer

    def refuse(self, error: Exception) -> Answer:
        answer = _refusal(error)
        error.__traceback__ = None  # Its frames hold the body, and often the error itself.
        self._responses[answer.status] += 1
        return answer

    def _route(self, scope: Scope, receive: Receive) -> Awaitable[Answer]:
        path, root = scope["path"], scope.get("root_path", "").rstrip("/")
        if root and path.startswith(f"{root}/"):
            path = path[len(root) :]
        asked, allowed = "GET" if scope["method"] == "HEAD" else scope["method"], None
        for method, match, handler in self._routes:
            if found := match(path):
                if method == asked:
                    return handler(scope, receive, *found.groups())
                allowed = allowed or method
        if allowed:
            raise HTTPException(405, f"{path!r:.200} takes {allowed}", {"allow": allowed})
        raise HTTPException(404, f"there is no route {path!r:.200}; the protocol is under /v2")

    async def _infer(self, scope: Scope, receive: Receive, target: str) -> Answer:
        self._model(target)
        headers, body = dict(scope["headers"]), scope.get(WHOLE_BODY)
        if body is None or len(body) > self._max_body_size or b"content-encoding" in headers:
            body = await read_body(headers, receive, self._max_body_size)
        work: Awaitable[list[bytes]] = self._run(target, body, size_header(headers, _JSON_SIZE))
        if CANCELS_ITSELF not in scope:
            work = self._disconnects.guard(receive, work)
        text, *blocks = await work
        if not blocks:
            return Answer(200, text, [JSON])
        binary = [(b"content-type", b"application/octet-stream"), (_JSON_SIZE, b"%d" % len(text))]
        return Answer(200, b"".join([text, *blocks]), binary)

    async def _run(self, target: str, body: bytes, json_size: int | None) -> list[bytes]:
        request, inputs = await protocol.read_request(body, json_size)
        model = self._model(target)  # It may have been swapped while the request was read.
        try:
            outputs = await model.run(inputs, outputs=protocol.wanted_outputs(request), wait=False)
        except errors.InvalidInputError:
            protocol.check_datatypes(request, model.signature)
            raise
        return await protocol.write_response(model.name, request, outputs)

    async def _live(self, scope: Scope, receive: Receive) -> Answer:
        return json_answer({"live": True})

    async def _ready(self, scope: Scope, receive: Receive) -> Answer:
        if why := _NO_RUNTIME if self.runtime is None else self.runtime.why_not_ready:
            return json_answer({"live": True, "ready": False, "error": why}, 503)
        return json_answer({"live": True, "ready": True})

    async def _server_metadata(self, scope: Scope, receive: Receive) -> Answer:
        offered = ["binary_tensor_data", "model_repository"]
        return json_answer(
            {"name": "opstage", "version": version("opstage"), "extensions": offered}
        )

    async def _model_ready(self, scope: Scope, receive: Receive, target: str) -> Answer:
        model = self._model(target)
        ready = model.ready
        return json_answer({"name": model.name, "ready": ready}, 200 if ready else 503)

    async def _model_metadata(self, scope: Scope, receive: Receive, target: str) -> Answer:
        model = self._model(target)
        return json_answer(
            {
                "name": model.name,
                "versions": [str(model.version)],
                "platform": "onnx_onnxv1",
                "inputs": list(map(protocol.describe, model.inputs)),
                "outputs": list(map(protocol.describe, model.outputs)),
            }
        )

    async def _index(self, scope: Scope, receive: Receive) -> Answer:
        only_ready = (await self._control(scope, receive)).ready
        runtime, entries = self._open(), []
        on_disk = await self.folder.names() if self.folder else []
        for name in sorted({*runtime, *on_disk}):
            entry = {"name": readable(name), "state": "UNAVAILABLE"}
            reason = self.folder.problems.get(name, "") if self.folder else ""
            if name in runtime:
                entry["version"] = str(runtime[name].version)
                stopped = runtime[name].why_not_ready
                entry["state"], reason = "UNAVAILABLE" if stopped else "READY", stopped or reason
            else:
                reason = reason or "unloaded"
            if entry["state"] == "READY" or not only_ready:
                entries.append(entry | {"reason": readable(reason)})
        return json_answer(entries)

    async def _load(self, scope: Scope, receive: Receive, name: str) -> Answer:
        self._check_allowed()
        for key in (await self._control(scope, receive)).parameters or ():
            raise HTTPException(
                400,
                f"a load takes no parameters, but has {key!r:.200}; a model's files and config "
                "come only from the server's folder",
            )
        if self.folder is None:
            raise HTTPException(400, "this server has no folder to load models from")
        if name not in await self.folder.names():
            raise HTTPException(404, f"the server's folder has no model named {name!r:.200}")
        await self.folder.load(name, confined=True)
        return json_answer({})

    async def _unload(self, scope: Scope, receive: Receive, name: str) -> Answer:
        self._check_allowed()
        await self._control(scope, receive)
        if self.folder and name in await self.folder.names():
            await self.folder.unload(name)
        else:
            await self._model(name).unload()
        return json_answer({})

    async def _metrics(self, scope: Scope, receive: Receive) -> Answer:
        text = await metrics.scrape(self.runtime, self._responses)
        return Answer(200, text, [(b"content-type", metrics.CONTENT_TYPE)])

    async def _control(self, scope: Scope, receive: Receive) -> _Control:
        body = await read_body(dict(scope["headers"]), receive, self._max_body_size)
        if len(body) > _MAX_CONTROL_SIZE:
            raise HTTPException(400, "a request to the repository cannot carry files or a config")
        return protocol.parse(body or b"{}", _CONTROL)

    def _check_allowed(self) -> None:
        if not self._allow_load:
            raise HTTPException(
                403, "loading and unloading over HTTP are off; start the server with --allow-load"
            )

    def _open(self) -> Runtime:
        if self.runtime is None:
            raise errors.ClosedError(_NO_RUNTIME)
        return self.runtime

    def _model(self, target: str) -> Model:
        """`target` is a name, which may have slashes in it, and perhaps `/versions/N`."""
        runtime = self._open()
        if target in runtime:
            return runtime[target]
        name, _, number = target.rpartition("/versions/")
        if name not in runtime:
            name = name or target
            problem = self.folder and self.folder.problems.get(name)
            why = f": {problem}" if problem else "; POST /v2/repository/index lists the models"
            raise HTTPException(404, f"no model named {name!r:.200} is loaded{why}")
        model = runtime[name]
        if number != str(model.version):
            raise HTTPException(
                404, f"model {name!r} serves version {model.version}, not {number!r:.50}"
            )
        return model


def asgi_app(
    runtime: Runtime | None = None, *, max_body_size: int = MAX_BODY_SIZE, allow_load: bool = False
) -> App:
    """An app that serves a runtime's models by the Open Inference Protocol.

    To mount it before the runtime is open, leave `runtime` out and set `app.runtime` later.
    """
    if not isinstance(runtime, Runtime | None):
        raise TypeError(f"runtime must be what `async with open_runtime()` gives, got {runtime!r}")
    return App(runtime, whole_number("max_body_size", max_body_size), allow_load)


def _refusal(error: Exception) -> Answer:
    headers: dict[str, Any] = {}
    if isinstance(error, ClientDisconnect):
        status, message = 499, "the client has gone"
    elif isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, dict(error.headers or {})
    elif isinstance(error, errors.OpstageError):
        status = next(code for kind, code in _STATUSES.items() if isinstance(error, kind))
        message, headers = str(error), {"retry-after": "1"} if status == 503 else {}
    else:
        log.error("a request failed", exc_info=error)
        status, message = 500, f"the server failed with {type(error).__name__}; see its log"
    answer = json_answer({"error": readable(message)}, status)
    answer.headers.extend((key.encode(), value.encode()) for key, value in headers.items())
    return answer


async def _decline(scope: Scope, receive: Receive, send: Send) -> None:
    """There is nothing to start or stop, and no WebSocket."""
    if scope["type"] != "lifespan":
        return await send({"type": "websocket.close"})
    for _ in ("startup", "shutdown"):
        await send({"type": f"{(await receive())['type']}.complete"})
