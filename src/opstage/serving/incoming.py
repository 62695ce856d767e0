"""The requests in the bytes that one connection receives. httptools parses all but the plainest."""

from collections import deque
from functools import lru_cache
from urllib.parse import unquote

import httptools
import msgspec
from starlette.exceptions import HTTPException

from opstage._core import split_plain
from opstage.serving.transport import Headers

MAX_HEAD = 64 << 10


class Incoming(msgspec.Struct):
    method: str
    path: str
    headers: Headers
    keep_alive: bool
    unread: bytearray = msgspec.field(default_factory=bytearray)
    """What has arrived of the body, and has not been taken."""
    complete: bool = False
    fault: HTTPException | None = None
    """Why it cannot be read. It is then the last, and is never complete."""


class Reader:
    """The `on_` methods are the parser's callbacks."""

    def __init__(self) -> None:
        self.requests: deque[Incoming] = deque()
        """Each one is added once its head is whole."""
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: Headers = {}
        self._head_size = 0
        """Bytes since the last read that ended a head or held some of a body."""
        self._current: Incoming | None = None
        self._begun = False
        self.ended = 0
        """How many requests have arrived whole."""

    @property
    def unfinished(self) -> bool:
        """Whether a request has begun to arrive, and has not ended."""
        return self._begun or not self._parser

    def feed(self, data: bytes) -> None:
        if self._parser and not self._begun and (plain := split_plain(data)):
            url, headers, body = plain
            self.requests.append(Incoming("POST", _path(url), headers, True, body, True))
            self.ended += 1
            self._head_size = 0
            return
        try:
            while data and self._parser:
                self._head_size += len(data)
                try:
                    self._parser.feed_data(data)
                    break
                except httptools.HttpParserUpgrade as upgrade:
                    data = self._without_upgrade(self._parser) + data[upgrade.args[0] :]
        except httptools.HttpParserError as error:
            in_callback = isinstance(error, httptools.HttpParserCallbackError)
            cause = error.__context__ if in_callback else error
            self.refuse(HTTPException(400, f"the request is not valid HTTP/1.1: {cause!s:.200}"))
        if self._head_size > MAX_HEAD:
            reason = f"the request's headers have not ended after {MAX_HEAD} bytes"
            self.refuse(HTTPException(431, reason))

    def close(self) -> None:
        self._parser = None

    def on_message_begin(self) -> None:
        self._begun = True

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._current is None:  # Otherwise it is a trailer.
            if (name := name.lower()) in self._headers and name == b"host":
                raise ValueError("it has two Host headers")
            self._headers[name] = value.rstrip(b" \t")

    def on_headers_complete(self) -> None:
        parser = self._parser
        assert parser
        if not parser.should_upgrade():
            current = parser.get_http_version() == "1.1"
            if current and b"host" not in self._headers:
                raise ValueError("it has no Host header")
            stays = current and parser.should_keep_alive()
            method = parser.get_method().decode()
            self._current = Incoming(method, _path(self._url), self._headers, stays)
            self.requests.append(self._current)
            self._url, self._headers, self._head_size = b"", {}, 0

    def on_body(self, body: bytes) -> None:
        assert self._current
        self._current.unread += body
        self._head_size = 0

    def on_message_complete(self) -> None:
        self._begun = False
        if request := self._current:
            request.complete, self._current = True, None
            self.ended += 1

    def _without_upgrade(self, parser: httptools.HttpRequestParser) -> bytes:
        """Some clients offer HTTP/2 with every request, and httptools then skips the body."""
        if self._headers.pop(b"upgrade", None) is None:
            raise httptools.HttpParserError("this server is no proxy") from None
        version = parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (parser.get_method(), self._url, version)]
        lines += [b"%b: %b" % pair for pair in self._headers.items()]
        self._parser, self._url, self._headers = httptools.HttpRequestParser(self), b"", {}
        return b"\r\n".join([*lines, b"", b""])

    def refuse(self, fault: HTTPException) -> None:
        """End the request that is arriving, and read no more."""
        if (request := self._current) is None:
            self.requests.append(request := Incoming("", "", {}, False))
        request.fault, request.keep_alive = fault, False
        self._parser, self._head_size = None, 0


@lru_cache(256)
def _path(url: bytes) -> str:
    return unquote(httptools.parse_url(url).path or b"/")
