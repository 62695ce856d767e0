"""One HTTP/1.1 connection of `opstage serve`, whose one task answers its requests in order.

An ASGI server starts a task and a timer for each request, and takes its answer as two messages.
That costs more than all that opstage does for a small model.
"""

import asyncio
import socket
from contextlib import suppress
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from time import monotonic, time
from typing import cast

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message

from opstage.serving.app import App
from opstage.serving.budget import SMALL, Claim
from opstage.serving.incoming import Incoming, Reader
from opstage.serving.transport import SEND_TIMEOUT, Answer, Exchange, too_slow

IDLE_TIMEOUT = 75.0
"""Longer than a load balancer's usual 60 s, so that it closes first."""

_MAX_UNREAD = 32 << 10
"""One full read passes it even in chunks of a byte, so a client gets one such read a turn."""
_STOPPING = "the server is shutting down"
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class Connection(asyncio.Protocol):
    task: asyncio.Task[None]
    """It ends once the connection has closed. Cancelling it cuts the current request short."""

    def __init__(self, app: App, alive: set["Connection"]) -> None:
        self._app, self._alive = app, alive
        self._loop = asyncio.get_running_loop()
        self._reader = Reader()
        self._requests = self._reader.requests
        self._change: asyncio.Future[None] | None = None
        """What the task awaits while it is the client's turn."""
        self._waiting_since = 0.0
        self._received = 0
        self._behind: tuple[int, int, float] | None = None
        """The whole requests and the bytes that had come when one was seen unfinished, and when."""
        self._reading = self._writing = True
        self._lost = self._ending = self._inferring = False

    def end(self) -> None:
        """Close once the request in progress, if any, has been answered."""
        self._ending = True
        self._wake()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._from_peer = transport.get_extra_info("socket").family == socket.AF_UNIX
        self._check_pace()
        self._alive.add(self)
        self.task = self._loop.create_task(self._serve())
        self.task.add_done_callback(lambda _: self._alive.discard(self))

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        self._reader.feed(data)
        if len(requests := self._requests) != 1 or not requests[0].complete:
            self._regulate()
        if (change := self._change) and not change.done():
            change.set_result(None)

    def pause_writing(self) -> None:
        self._writing = False

    def resume_writing(self) -> None:
        self._writing = True
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = True
        self._timer.cancel()
        self._reader.close()
        if self._inferring:
            self.task.cancel()
        self._wake()

    async def _serve(self) -> None:
        try:
            with suppress(ClientDisconnect):
                await self._converse()
        finally:
            self._transport.close()
        while not self._lost:  # The last answer is still being sent.
            await self._wait()

    async def _converse(self) -> None:
        requests, app = self._requests, self._app
        while not self._lost:
            while not requests:
                if self._ending:
                    return
                await self._wait()
            request = requests[0]
            if request.fault:
                self._write(request, app.refuse(request.fault))
                return await self._catch_up(request)
            body, headers, claim = request.unread, request.headers, Claim(app.budget)
            whole = request.complete and len(body) <= SMALL and b"content-encoding" not in headers
            exchange = Exchange(
                request.method,
                request.path,
                headers,
                self._receive,
                claim,
                body if whole else None,
                True,
                self._from_peer,
            )
            del body
            try:
                self._inferring = request.path.endswith("/infer")
                try:
                    answer = await app.answer(exchange)
                except asyncio.CancelledError:
                    if self._lost:  # A task that ends as cancelled would keep the body, in a cycle.
                        app.refuse(ClientDisconnect())
                        return
                    request.keep_alive = False
                    self._write(request, app.refuse(HTTPException(503, _STOPPING)))
                    raise
                finally:
                    self._inferring = False
                if self._write(request, answer):
                    await self._write_in_pieces(answer)
            finally:
                claim.close()
            del exchange, answer
            if not (request.complete and self._writing):
                await self._catch_up(request)
            if not request.keep_alive:
                return
            requests.popleft()
            del request  # The next one may be long in coming.
            if requests or not self._reading:
                self._regulate()
                await asyncio.sleep(0)

    async def _receive(self) -> Message:
        request = self._requests[0]
        if not request.complete and request.headers.pop(b"expect", b"").lower() == b"100-continue":
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not (request.unread or request.complete or request.fault or self._lost):
            await self._wait()
        if self._lost:
            raise ClientDisconnect
        if request.fault:
            raise request.fault
        return {
            "type": "http.request",
            "body": self._take(request),
            "more_body": not request.complete,
        }

    def _take(self, request: Incoming) -> bytearray:
        body, request.unread = request.unread, bytearray()
        if not self._reading:
            self._regulate()
        return body

    def _write(self, request: Incoming, answer: Answer) -> bool:
        """True if the body is large, and is left for `_write_in_pieces`."""
        if self._transport.is_closing():
            return False
        if not request.complete and b"expect" in request.headers:  # Its body may never come.
            request.keep_alive = False
        if self._ending:
            request.keep_alive = False
        head = _head(answer.status, int(time()), request.keep_alive, answer.headers)
        body, size = answer.body, answer.size() if answer.more else len(answer.body)
        if size > SMALL or request.method == "HEAD":
            self._transport.write(head % (size, b""))
            return request.method != "HEAD"
        self._transport.write(
            head % (size, b"".join((body, *answer.more)) if answer.more else body)
        )
        return False

    async def _write_in_pieces(self, answer: Answer) -> None:
        for piece in answer.pieces():
            await asyncio.sleep(0)
            if self._transport.is_closing():
                return
            self._transport.write(piece)
            while not self._writing:
                await self._wait()

    async def _catch_up(self, request: Incoming) -> None:
        """Skip the rest of a refused request, since many clients read only once they have sent it.

        To close before then would reset the connection, and lose the answer.
        """
        while not (request.complete and self._writing):
            if not (request.keep_alive or self._transport.is_closing()):
                self._transport.write_eof()
            self._take(request)
            await self._wait()

    def _regulate(self) -> None:
        """Read no further ahead than the next request, or a little of this one's body.

        After a whole request the reading goes on, since only that shows when its client leaves.
        """
        requests = self._requests
        wanted = not requests or (
            len(requests) == 1 and (requests[0].complete or len(requests[0].unread) < _MAX_UNREAD)
        )
        if wanted != self._reading and not self._transport.is_closing():
            self._reading = wanted
            (self._transport.resume_reading if wanted else self._transport.pause_reading)()

    def _wait(self) -> asyncio.Future[None]:
        if self._lost:
            raise ClientDisconnect
        self._change, self._waiting_since = self._loop.create_future(), monotonic()
        return self._change

    def _wake(self) -> None:
        if self._change and not self._change.done():
            self._change.set_result(None)

    def _check_pace(self) -> None:
        """Drop a client that has kept the task waiting, and refuse a request that trickles in."""
        waiting = self._change is not None and not self._change.done()
        left = IDLE_TIMEOUT - (monotonic() - self._waiting_since if waiting else 0)
        reader, before, now = self._reader, self._behind, monotonic()
        if not (waiting and self._writing and reader.unfinished):
            self._behind = None
        elif not before or before[0] != reader.ended or self._received >= before[1] + SMALL:
            self._behind = reader.ended, self._received, now
        elif now - before[2] > 0.99 * SEND_TIMEOUT:  # The loop's timers can be a little early.
            if self._requests and self._requests[-1].fault:  # It has had its answer.
                left = 0
            else:
                reader.refuse(too_slow())
                self._wake()
        if left > 0:
            self._timer = self._loop.call_later(min(left, SEND_TIMEOUT), self._check_pace)
        else:
            self._transport.abort()  # `close` would wait for ever for a client that does not read.


@lru_cache(64)
def _head(status: int, second: int, stays: bool, headers: tuple[tuple[bytes, bytes], ...]) -> bytes:
    """A template for an answer, which takes the size of its body and the body."""
    lines = [
        f"HTTP/1.1 {status} {_PHRASES.get(status, '')}".encode(),
        f"date: {formatdate(second, usegmt=True)}".encode(),
        *(b"%b: %b" % pair for pair in headers),
        *([] if stays else [b"connection: close"]),
    ]
    return b"\r\n".join(lines).replace(b"%", b"%%") + b"\r\ncontent-length: %d\r\n\r\n%b"
