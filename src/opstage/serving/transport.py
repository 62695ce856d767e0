"""One HTTP exchange over ASGI: a bounded body in, and an answer out."""

import zlib
from typing import Any

import anyio.to_thread
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

Headers = dict[bytes, bytes]

JSON = (b"content-type", b"application/json")
_WINDOWS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
_CHUNK = 1 << 20


class Answer(msgspec.Struct, gc=False):
    status: int
    body: bytes
    headers: list[tuple[bytes, bytes]]


def json_answer(value: Any, status: int = 200) -> Answer:
    return Answer(status, msgspec.json.encode(value), [JSON])


async def send_answer(send: Send, answer: Answer) -> None:
    body, headers, at = answer.body, answer.headers, 0
    headers.append((b"content-length", b"%d" % len(body)))
    await send({"type": "http.response.start", "status": answer.status, "headers": headers})
    while (end := at + _CHUNK) < len(body):
        await send({"type": "http.response.body", "body": body[at:end], "more_body": True})
        at = end
    await send({"type": "http.response.body", "body": body[at:]})


def size_header(headers: Headers, name: bytes) -> int | None:
    value = headers.get(name)
    if value is None:
        return None
    if not value.isdigit() or len(value) > 20:
        shown = value[:40].decode("latin-1")
        raise HTTPException(400, f"{name.decode().title()} must be a count of bytes, not {shown!r}")
    return int(value)


async def read_body(headers: Headers, receive: Receive, limit: int) -> bytes:
    """The whole body, inflated. It is refused as soon as it is known to pass `limit`."""
    if (size_header(headers, b"content-length") or 0) > limit:
        raise _too_large(limit)
    chunks, size, more = [], 0, True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunks.append(message.get("body", b""))
        size, more = size + len(chunks[-1]), message.get("more_body", False)
        if size > limit:
            raise _too_large(limit)
    body, encoding = b"".join(chunks), headers.get(b"content-encoding", b"identity").lower()
    if encoding == b"identity":
        return body
    return await anyio.to_thread.run_sync(_inflate, body, encoding, limit)


def _inflate(body: bytes, encoding: bytes, limit: int) -> bytes:
    name = encoding[:40].decode("latin-1")
    if encoding not in _WINDOWS:
        raise HTTPException(415, f"Content-Encoding {name!r} is not supported; use gzip or deflate")
    stream = zlib.decompressobj(_WINDOWS[encoding])
    try:
        inflated = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise HTTPException(400, f"the body is not valid {name}: {error}") from None
    if len(inflated) > limit:
        raise _too_large(limit, " once inflated")
    if not stream.eof or stream.unused_data:
        raise HTTPException(400, f"the body is not exactly one whole {name} stream")
    return inflated


def _too_large(limit: int, when: str = "") -> HTTPException:
    return HTTPException(
        413, f"the body passes {limit} bytes{when}, which is this server's max_body_size"
    )
