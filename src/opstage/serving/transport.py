"""One HTTP exchange: a bounded body in, and an answer out."""

import mmap
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import anyio
import anyio.lowlevel
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

from opstage.actors.base.virtual_time import run_sync
from opstage.serving.budget import SMALL, Buffer, Bytes, Claim

Headers = dict[bytes, bytes]

JSON = (b"content-type", b"application/json")
JSON_SIZE = b"inference-header-content-length"
SEND_TIMEOUT = 30.0
"""A client has this long for each `SMALL` bytes of its request."""

_WINDOWS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
_PIECE = 256 << 10
"""What is sent or inflated at a stretch."""


class Exchange(msgspec.Struct):
    """A request as the app sees it. Whoever sends the answer then closes the claim."""

    method: str
    path: str
    headers: Headers
    receive: Receive
    claim: Claim
    body: Bytes | None = None
    """All of it, if it is small, plain and here already. `receive` gives it too."""
    watched: bool = False
    """Whether the server cancels an inference as soon as its client leaves."""
    from_peer: bool = False
    """Whether another worker of this server asks."""


class Answer(msgspec.Struct, gc=False):
    status: int
    body: Bytes
    headers: tuple[tuple[bytes, bytes], ...] = (JSON,)
    more: Sequence[Bytes] = ()
    """What follows `body`."""

    def size(self) -> int:
        return len(self.body) + sum(map(len, self.more))

    def pieces(self) -> Iterator[bytes]:
        """Once only. A mapping is freed as it goes, since all at once would hold up the loop."""
        for part in self.body, *self.more:
            view = memoryview(part)
            for at in range(0, len(view), _PIECE):
                yield bytes(view[at : at + _PIECE])
                if isinstance(view.obj, mmap.mmap):
                    view.obj.madvise(mmap.MADV_DONTNEED, at, _PIECE)


def json_answer(value: Any, status: int = 200) -> Answer:
    return Answer(status, msgspec.json.encode(value))


async def send_answer(send: Send, answer: Answer) -> None:
    size = answer.size()
    headers = [*answer.headers, (b"content-length", b"%d" % size)]
    await send({"type": "http.response.start", "status": answer.status, "headers": headers})
    if size <= SMALL:
        body = b"".join((answer.body, *answer.more))
        return await send({"type": "http.response.body", "body": body})
    for piece in answer.pieces():
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        await anyio.lowlevel.checkpoint()
    await send({"type": "http.response.body", "body": b""})


def size_header(headers: Headers, name: bytes) -> int | None:
    value = headers.get(name)
    if value is None:
        return None
    if not value.isdigit() or len(value) > 20:
        shown = value[:40].decode("latin-1")
        raise HTTPException(400, f"{name.decode().title()} must be a count of bytes, not {shown!r}")
    return int(value)


def too_slow() -> HTTPException:
    return HTTPException(
        408, f"the request came too slowly; send at least {SMALL} bytes in {SEND_TIMEOUT:g} s"
    )


async def read_body(exchange: Exchange, limit: int) -> Bytes:
    """The whole body, inflated. It is refused as soon as it is known to pass `limit`."""
    if (size_header(exchange.headers, b"content-length") or 0) > limit:
        raise _too_large(limit)
    body: Bytes = (start := bytearray())
    more = True
    while more and len(start) <= SMALL:
        more = await _read_into(start, exchange.receive, limit)
    if len(start) > SMALL:
        (buffer := Buffer(exchange.claim)).extend(start)
        start.clear()
        with anyio.move_on_after(SEND_TIMEOUT) as patience:
            due = len(buffer) + SMALL
            while more:
                more = await _read_into(buffer, exchange.receive, limit)
                if len(buffer) >= due:
                    due, patience.deadline = (
                        len(buffer) + SMALL,
                        anyio.current_time() + SEND_TIMEOUT,
                    )
        if more:
            raise too_slow()
        body = buffer.view()
    encoding = exchange.headers.get(b"content-encoding", b"identity").lower()
    if encoding == b"identity":
        return body
    inflated = await run_sync(_inflate, body, encoding, limit, exchange.claim)
    exchange.claim.give(len(body) if len(body) > SMALL else 0)
    return inflated


async def _read_into(body: bytearray | Buffer, receive: Receive, limit: int) -> bool:
    """True if there is more."""
    message = await receive()
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    if len(body) + len(chunk := message.get("body", b"")) > limit:
        raise _too_large(limit)
    body.extend(chunk)
    return bool(message.get("more_body"))


def _inflate(body: Bytes, encoding: bytes, limit: int, claim: Claim) -> Bytes:
    name = encoding[:40].decode("latin-1")
    if encoding not in _WINDOWS:
        raise HTTPException(415, f"Content-Encoding {name!r} is not supported; use gzip or deflate")
    stream, inflated = zlib.decompressobj(_WINDOWS[encoding]), Buffer(claim)
    try:
        for at in range(0, len(body), SMALL):
            piece = stream.decompress(body[at : at + SMALL], _PIECE)
            while piece:
                if len(inflated) + len(piece) > limit:
                    raise _too_large(limit, " once inflated")
                inflated.extend(piece)
                piece = b"" if stream.eof else stream.decompress(stream.unconsumed_tail, _PIECE)
            if stream.unused_data:
                break
    except zlib.error as error:
        raise HTTPException(400, f"the body is not valid {name}: {error}") from None
    if not stream.eof or stream.unused_data:
        raise HTTPException(400, f"the body is not exactly one whole {name} stream")
    return inflated.view()


def _too_large(limit: int, when: str = "") -> HTTPException:
    return HTTPException(
        413, f"the body passes {limit} bytes{when}, which is this server's max_body_size"
    )
