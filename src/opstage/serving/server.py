"""Serve a folder in this process until a signal comes, then drain."""

import asyncio
import gc
import resource
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio
import msgspec

from opstage.errors import LoadError, OpstageError
from opstage.runtime import open_runtime
from opstage.serving.app import App, asgi_app
from opstage.serving.connection import Connection
from opstage.serving.folder import Folder
from opstage.serving.refusals import log

BACKLOG = 2048
_LAST_CALL = 0.1
"""Seconds for connections that were just accepted to send their request, once the port closes."""

Announce = Callable[[str, int], None]
"""Takes the address and the number of models, once they are loaded."""
Adopt = Callable[[socket.socket], Awaitable[object]]
"""Serves a connection that another process has accepted."""


class Settings(msgspec.Struct, frozen=True):
    folder: str
    host: str
    port: int
    reuse_port: bool
    workers: int
    trust: bool | list[str]
    allow_load: bool
    watch: bool
    strict: bool
    threads: int | None
    device: str
    max_body_size: int
    max_body_memory: int
    max_sequences: int
    sequence_timeout: float
    drain_timeout: int
    lazy: bool = False
    weight_limit: int | None = None


def serve(settings: Settings, announce: Announce) -> None:
    async def main() -> None:
        async def stop_on(signals: AsyncIterator[signal.Signals]) -> None:
            async for _ in signals:
                server.stop(at_once=server.stopping)

        async def loaded(count: int) -> None:
            announce(url_of(listener), count)

        server = Server(settings)
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            await server.run(listener, lambda _: stop_on(signals), loaded)

    with listen(settings) as listener:
        run_loop(main)


def tune_process() -> None:
    # Requests in flight would set off collections, and each full one would walk all the modules.
    gc.freeze()
    gc.set_threshold(20_000)
    # Once it has freed a block this large, glibc keeps twice as much spare heap. Otherwise it gives
    # pages back, and faults them in again, for each read of a large body.
    bytes(2 << 20)


def run_loop(main: Callable[[], Awaitable[None]]) -> None:
    """Run the process's one event loop. What the user can mend is raised as a plain error."""
    tune_process()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # The usual 1,024 is few clients.
    try:
        anyio.run(main, backend_options={"use_uvloop": True})
    except* (OpstageError, ValueError) as errors:
        failure: BaseException = errors
    else:
        return
    while isinstance(failure, BaseExceptionGroup):
        failure = failure.exceptions[0]
    raise failure


class Server:
    """A runtime, its folder and its connections."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._draining, self._scope = settings, anyio.Event(), anyio.CancelScope()
        self.app = asgi_app(
            max_body_size=settings.max_body_size,
            max_body_memory=settings.max_body_memory,
            max_sequences=settings.max_sequences,
            sequence_timeout=settings.sequence_timeout,
            allow_load=settings.allow_load,
        )

    @property
    def stopping(self) -> bool:
        return self._draining.is_set()

    def stop(self, *, at_once: bool = False) -> None:
        """Drain. While the models are still loading there is nothing to wait for."""
        self._draining.set()
        if at_once or self.app.loading:
            self._scope.cancel()

    async def run(
        self,
        listener: socket.socket,
        control: Callable[[Adopt], Coroutine[Any, Any, None]],
        loaded: Callable[[int], Awaitable[None]],
    ) -> None:
        """`control` runs alongside, to call `stop`. The server is ready once `loaded` returns."""
        settings, app = self._settings, self.app
        app.loading = loading = anyio.Event()
        async with open_runtime(
            threads=settings.threads, device=settings.device, weight_limit=settings.weight_limit
        ) as runtime:
            app.runtime = runtime
            app.folder = folder = Folder(
                runtime, settings.folder, trust=settings.trust, lazy=settings.lazy
            )
            folder.roster = app.peers.roster if app.peers else None
            async with anyio.create_task_group() as group:
                with self._scope:
                    async with http_server(app, listener, settings.drain_timeout) as adopt:
                        group.start_soon(control, adopt)
                        await folder.load_all()
                        _check_start(settings, folder, list(runtime))
                        await loaded(len(list(runtime)))
                        app.loading = None
                        loading.set()
                        if settings.watch:
                            group.start_soon(folder.watch)
                        await self._draining.wait()
                group.cancel_scope.cancel()


@asynccontextmanager
async def http_server(app: App, listener: socket.socket, drain: float) -> AsyncIterator[Adopt]:
    """Leaving the block closes the port. Requests get `drain` seconds, unless an error left it."""

    def connection() -> Connection:
        return Connection(app, alive)

    alive: set[Connection] = set()
    loop = asyncio.get_running_loop()
    server = await loop.create_server(connection, sock=listener, backlog=BACKLOG)
    try:
        try:
            yield (adopt := partial(loop.connect_accepted_socket, connection))
            late = backlog_of(listener)
        finally:
            server.close()
        for accepted in late:
            with suppress(OSError):  # The client has gone already.
                await adopt(accepted)
        await anyio.sleep(_LAST_CALL)
        for each in alive:
            each.end()
        if alive:
            await asyncio.wait([each.task for each in alive], timeout=drain)
    finally:
        if tasks := [each.task for each in alive if each.task.cancel()]:
            log.warning("the server stopped with %d connections still busy", len(tasks))
            with anyio.CancelScope(shield=True):
                await asyncio.wait(tasks)


def backlog_of(listener: socket.socket) -> list[socket.socket]:
    """The connections that wait to be accepted, which closing the listener would reset."""
    found: list[socket.socket] = []
    listener.setblocking(False)
    with suppress(OSError):
        while len(found) < BACKLOG:
            found.append(listener.accept()[0])
    return found


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _check_start(settings: Settings, folder: Folder, loaded: list[str]) -> None:
    may_come = settings.watch or settings.allow_load
    if folder.problems and (settings.strict or not (loaded or may_come)):
        raise LoadError(f"could not load {', '.join(map(repr, sorted(folder.problems)))}")
    if not (loaded or may_come):
        raise LoadError(
            f"folder {settings.folder!r} has no NAME.onnx or NAME.opstage; add one, or wait "
            "for one with --watch"
        )


def listen(settings: Settings) -> socket.socket:
    host, port = settings.host, settings.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(
            (host, port), family=family, backlog=BACKLOG, reuse_port=settings.reuse_port
        )
    except OSError as error:
        raise OpstageError(
            f"cannot listen on {host} port {port}: {error.strerror}; change --host or --port"
        ) from None
    # Connections inherit this. Without it, a large answer's body can wait 40 ms for its headers to
    # be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
