"""The ASGI app: the protocol's routes."""

import re
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import lru_cache
from importlib.metadata import version
from operator import methodcaller

import anyio
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from opstage import _core, errors
from opstage.actors.base.virtual_time import run_sync
from opstage.device.values.arrays import Array
from opstage.model import Model
from opstage.options import seconds, whole_number
from opstage.runtime import Runtime
from opstage.serving import metrics, protocol, triton
from opstage.serving.budget import SMALL, Budget, Claim
from opstage.serving.disconnect import Disconnects
from opstage.serving.figures import Figures
from opstage.serving.folder import Folder
from opstage.serving.peers import PUBLISH, Peers
from opstage.serving.refusals import no_route, refusal, wrong_method
from opstage.serving.repository import Repository
from opstage.serving.sequences import MAX_SEQUENCES, SEQUENCE_TIMEOUT, Sequences
from opstage.serving.transport import (
    JSON_SIZE,
    Answer,
    Exchange,
    json_answer,
    read_body,
    send_answer,
    size_header,
)

MAX_BODY_SIZE = 64 << 20
MAX_BODY_MEMORY = 512 << 20

_NO_RUNTIME = "the server has no runtime yet"
_LOADING = "the server is still loading its models"

_Handler = Callable[[Exchange, str], Awaitable[Answer]]


class App:
    """Made by `asgi_app`."""

    def __init__(
        self,
        runtime: Runtime | None,
        max_body_size: int,
        max_body_memory: int,
        sequences: Sequences,
        allow_load: bool,
    ) -> None:
        self.runtime = runtime
        """The runtime whose models are served. Until it is set, the app is live but not ready."""
        self.folder: Folder | None = None
        """Where the repository's index and load look for models."""
        self.loading: anyio.Event | None = None
        """While there is one, the app is not ready, and requests that need a model wait for it."""
        self.peers: Peers | None = None
        self.budget = Budget(max_body_memory)
        self._max_body_size = max_body_size
        self._sequences = sequences
        repository = Repository(self, max_body_size, allow_load)
        self._responses: defaultdict[int, int] = defaultdict(int)
        self._last_asked: dict[str, float] = {}
        self._disconnects = Disconnects()
        routes: list[tuple[str | None, str, _Handler]] = [
            ("POST", "/v2/models/(.+)/infer", self._infer),
            (None, "/v2/models/(.+)", self._about_model),
            ("GET", "/v2/health/live", self._live),
            ("GET", "/v2/health/ready", self._ready),
            ("GET", "/v2/?", self._server_metadata),
            ("POST", "/v2/repository/index", repository.index),
            ("POST", "/v2/repository/models/(.+)/load", repository.load),
            ("POST", "/v2/repository/models/(.+)/unload", repository.unload),
            ("GET", "/metrics", self._metrics),
            (None, PUBLISH, self._publish),
        ]
        self._routes = [
            (method, re.compile(path, re.DOTALL).fullmatch, handler)
            for method, path, handler in routes
        ]
        self._route = lru_cache(256)(self._find_route)
        self._views = {"ready": self._model_ready, "config": self._config, "stats": self._stats}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await _decline(scope, receive, send)
        path, root = scope["path"], scope.get("root_path", "").rstrip("/")
        if root and path.startswith(f"{root}/"):
            path = path[len(root) :]
        claim = Claim(self.budget)
        try:
            exchange = Exchange(scope["method"], path, dict(scope["headers"]), receive, claim)
            await send_answer(send, await self.answer(exchange))
        finally:
            claim.close()

    async def answer(self, exchange: Exchange) -> Answer:
        try:
            handler, target = self._route(exchange.method, exchange.path)
            answer = await handler(exchange, target)
        except Exception as error:
            exchange.claim.close()
            answer = refusal(error)
        if not exchange.from_peer:
            self._responses[answer.status] += 1
        return answer

    def refuse(self, error: Exception) -> Answer:
        answer = refusal(error)
        self._responses[answer.status] += 1
        return answer

    def _find_route(self, asked: str, path: str) -> tuple[_Handler, str]:
        for method, match, handler in self._routes:
            if found := match(path):
                if method and method != ("GET" if asked == "HEAD" else asked):
                    raise wrong_method(path, method)
                return handler, "".join(found.groups())
        raise no_route(path)

    async def _infer(self, exchange: Exchange, target: str) -> Answer:
        if self.loading:
            await self.loading.wait()
        body, headers, claim = exchange.body, exchange.headers, exchange.claim
        if body is None or len(body) > self._max_body_size:
            self.model(target)  # Before a large body is read in vain.
            body = await read_body(exchange, self._max_body_size)
        model = self.model(target)
        json_size = size_header(headers, JSON_SIZE) if JSON_SIZE in headers else None
        if json_size is None and (plain := _core.read_plain(body)):
            request, inputs = protocol.Request([], None, plain[0]), plain[1]
        elif len(body) <= SMALL:
            request, inputs = protocol.read_request(body, json_size)
        else:
            request, inputs = await run_sync(protocol.read_request, body, json_size, claim)
        if (given := request.parameters) and self.peers and given.is_step and model.state:
            keeper = self.peers.keeper(model.name, given.sequence_id)
            if keeper != self.peers.index:
                return await self.peers.ask(keeper, exchange.path, body, json_size, claim)
        if claim.held:
            claim.give(len(body))
        del body
        work = self._run(model, request, inputs, claim)
        return await (work if exchange.watched else self._disconnects.guard(exchange.receive, work))

    async def _run(
        self, model: Model, request: protocol.Request, inputs: dict[str, Array], claim: Claim
    ) -> Answer:
        self._last_asked[name := model.name] = time.time()
        wanted = protocol.wanted_outputs(request) if request.outputs else None
        priority = timeout = None
        if given := request.parameters:
            priority = triton.priority_of(given.priority)
            timeout = min(given.timeout, 2**63) / 1e6 if given.timeout else None
        try:
            if given and given.is_step and model.state:
                outputs = await self._sequences.step(
                    model,
                    given,
                    methodcaller(
                        "run",
                        inputs,
                        outputs=wanted,
                        wait=False,
                        priority=priority,
                        timeout=timeout,
                    ),
                )
            else:
                outputs = await model.run(
                    inputs, outputs=wanted, wait=False, priority=priority, timeout=timeout
                )
        except errors.InvalidInputError:
            protocol.check_datatypes(inputs, model.signature)
            raise
        except errors.LoadError as error:  # A waking failed, through no fault of the client's.
            raise HTTPException(500, str(error)) from None
        in_json = not (wanted or (given and given.binary_data_output))
        if in_json and (text := _core.write_plain(name, outputs.version, request.id, outputs)):
            return Answer(200, text)
        inputs.clear()
        if claim.held:
            claim.give(claim.held)
        await protocol.make_tensors(outputs)
        if protocol.is_small(outputs):
            return protocol.write_response(name, request, outputs)
        return await run_sync(protocol.write_response, name, request, outputs, claim)

    async def _live(self, exchange: Exchange, _: str) -> Answer:
        return json_answer({"live": True})

    async def _ready(self, exchange: Exchange, _: str) -> Answer:
        why = _NO_RUNTIME if self.runtime is None else self.runtime.why_not_ready
        if why := _LOADING if self.loading else why:
            return json_answer({"live": True, "ready": False, "error": why}, 503)
        return json_answer({"live": True, "ready": True})

    async def _server_metadata(self, exchange: Exchange, _: str) -> Answer:
        return json_answer(
            {"name": "opstage", "version": version("opstage"), "extensions": triton.EXTENSIONS}
        )

    async def _about_model(self, exchange: Exchange, target: str) -> Answer:
        """A name may have slashes in it, so only the models tell where it ends."""
        runtime, (name, _, last) = self.open_runtime(), target.rpartition("/")
        view = self._views.get(last) if name or last == "stats" else None
        if view is None or (target in runtime and name not in runtime):
            view, name = self._model_metadata, target
        if self.loading:
            if view == self._model_ready:
                raise errors.ClosedError(_LOADING)
            await self.loading.wait()
        model = self.model(name) if name else None
        if exchange.method not in ("GET", "HEAD"):
            raise wrong_method(exchange.path, "GET")
        return await (view(exchange, model) if model else self._stats(exchange, None))

    async def _model_ready(self, exchange: Exchange, model: Model) -> Answer:
        ready = model.ready
        return json_answer({"name": model.name, "ready": ready}, 200 if ready else 503)

    async def _model_metadata(self, exchange: Exchange, model: Model) -> Answer:
        inputs, outputs = triton.tensors_of(model)
        return json_answer(
            {
                "name": model.name,
                "versions": [str(model.version)],
                "platform": triton.PLATFORM,
                "inputs": list(map(protocol.describe, inputs)),
                "outputs": list(map(protocol.describe, outputs)),
            }
        )

    async def _config(self, exchange: Exchange, model: Model) -> Answer:
        return json_answer(triton.configuration(model, self._sequences.timeout))

    async def _stats(self, exchange: Exchange, model: Model | None) -> Answer:
        figures = await self._figures(exchange)
        entries = [
            triton.statistics(name, figures.versions[name], stats, figures.last_asked.get(name, 0))
            for name, stats in sorted(figures.stats.items())
            if model is None or name == model.name
        ]
        return json_answer({"model_stats": entries})

    async def _metrics(self, exchange: Exchange, _: str) -> Answer:
        text = await run_sync(metrics.render, await self._figures(exchange))
        return Answer(200, text, ((b"content-type", metrics.CONTENT_TYPE),))

    async def _publish(self, exchange: Exchange, _: str) -> Answer:
        if not (self.peers and exchange.from_peer):
            raise no_route(exchange.path)
        return Answer(200, (await self.peers.publish(self._own_figures)).encode())

    async def _figures(self, exchange: Exchange) -> Figures:
        if self.peers:
            return await self.peers.total(self._own_figures, exchange.claim)
        return await self._own_figures()

    async def _own_figures(self) -> Figures:
        figures = Figures(dict(self._responses), dict(self._last_asked))
        if self.runtime is not None:
            await figures.read(self.runtime)
        return figures

    def open_runtime(self) -> Runtime:
        if self.runtime is None:
            raise errors.ClosedError(_NO_RUNTIME)
        return self.runtime

    def model(self, target: str) -> Model:
        """`target` is a name, which may have slashes in it, and perhaps `/versions/N`."""
        runtime = self.runtime or self.open_runtime()
        try:
            return runtime[target]
        except KeyError:
            pass
        name, _, number = target.rpartition("/versions/")
        if name not in runtime or "/" in number:
            if any(target.startswith(f"{loaded}/") for loaded in runtime):
                raise no_route(f"/v2/models/{target}")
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
    runtime: Runtime | None = None,
    *,
    max_body_size: int = MAX_BODY_SIZE,
    max_body_memory: int = MAX_BODY_MEMORY,
    max_sequences: int = MAX_SEQUENCES,
    sequence_timeout: float = SEQUENCE_TIMEOUT,
    allow_load: bool = False,
) -> App:
    """An app that serves a runtime's models by the Open Inference Protocol.

    To mount it before the runtime is open, leave `runtime` out and set `app.runtime` later.
    """
    if not isinstance(runtime, Runtime | None):
        raise TypeError(f"runtime must be what `async with open_runtime()` gives, got {runtime!r}")
    size = whole_number("max_body_size", max_body_size)
    memory = whole_number("max_body_memory", max_body_memory)
    most = whole_number("max_sequences", max_sequences)
    sequences = Sequences(most, seconds("sequence_timeout", sequence_timeout))
    return App(runtime, size, memory, sequences, allow_load)


async def _decline(scope: Scope, receive: Receive, send: Send) -> None:
    """There is nothing to start or stop, and no WebSocket."""
    if scope["type"] != "lifespan":
        return await send({"type": "websocket.close"})
    for _ in ("startup", "shutdown"):
        await send({"type": f"{(await receive())['type']}.complete"})
