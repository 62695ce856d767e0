"""The connections of `opstage serve`, spoken to byte by byte."""

import asyncio
import gc
import gzip
import json
import mmap
import random
import re
import select
import socket
import time
import tracemalloc
import weakref
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial, wraps
from types import SimpleNamespace

import anyio
import pytest

import opstage
from opstage import _core
from opstage.serving import budget, connection, incoming
from opstage.serving.incoming import MAX_HEAD, Reader
from opstage.serving.server import http_server
from tests.serving.servers import request, wait_for
from tests.support import NEG, Gate, until

pytestmark = pytest.mark.trio_only

LIMIT = 4 << 20
CLOSE = b"Connection: close"


def head(name, *lines):
    return b"\r\n".join([b"POST /v2/models/%b/infer HTTP/1.1" % name, b"Host: x", *lines, b"", b""])


def body_of(x):
    return json.dumps(request(x)).encode()


def post(name, x, *lines, body=None):
    body = body or body_of(x)
    return head(name, b"Content-Length: %d" % len(body), *lines) + body


def chunked(name, x, *lines):
    body = body_of(x)
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:9], body[9:]))
    return head(name, b"Transfer-Encoding: chunked", *lines) + chunks + b"0\r\nSum: 1\r\n\r\n"


def statuses(answers):
    return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", answers)]


def values(answers):
    return [float(value) for value in re.findall(rb'"data":\[(.*?)\]', answers)]


def on_uvloop(test):
    """Run the test on the loop that the command uses."""

    @wraps(test)
    def run(**arguments):
        anyio.run(partial(test, **arguments), backend_options={"use_uvloop": True})

    return run


@asynccontextmanager
async def serving():
    async def connect():
        reader, writer = await asyncio.open_connection(*address)
        stack.callback(writer.transport.abort)
        return reader, writer

    async def say(data):
        """All that the server says, until it closes the connection."""
        reader, writer = await connect()
        writer.write(data)
        return await reader.read()

    gate, listener = Gate(), socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    async with opstage.open_runtime() as runtime, AsyncExitStack() as stack:
        for name in "neg", "50% é":
            await runtime.load(NEG, name=name)
        held = await runtime.load(gate.model, name="gate", ops=[gate.op])
        app = opstage.asgi_app(runtime, max_body_size=LIMIT)
        await stack.enter_async_context(http_server(app, listener, 5))
        stack.callback(gate.open)
        yield SimpleNamespace(
            connect=connect, say=say, gate=gate, held=held, address=address, app=app
        )


@on_uvloop
async def test_pipelined_answers_keep_their_order_and_only_an_idle_connection_closes(monkeypatch):
    monkeypatch.setattr(connection, "IDLE_TIMEOUT", 0.01)
    monkeypatch.setattr(connection, "monotonic", lambda: 0)
    async with serving() as server:
        reader, writer = await server.connect()
        writer.write(post(b"gate", [1]) + post(b"absent", [2]) + post(b"neg", [3]))
        await until(lambda: server.gate.entered)
        monkeypatch.setattr(connection, "monotonic", time.monotonic)
        assert await server.say(b"") == b""  # The busy one has lasted as long.
        server.gate.open()
        answers = await reader.read()
    assert (statuses(answers), values(answers)) == ([200, 404, 200], [1, -3])


@on_uvloop
async def test_a_drain_answers_those_that_had_connected_but_were_not_yet_accepted():
    listener = socket.create_server(("127.0.0.1", 0))
    async with http_server(opstage.asgi_app(), listener, 30):
        raw = socket.create_connection(listener.getsockname(), 30)
        raw.sendall(b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n\r\n")
        select.select([listener], [], [], 30)
    with raw:
        assert statuses(raw.recv(1000)) == [200]


FORMS = {
    "plain": post(b"neg", [1]),
    "chunked, with a trailer": chunked(b"neg", [1]),
    "gzip": post(b"neg", None, b"Content-Encoding: gzip ", body=gzip.compress(body_of([1]))),
    "an offer of HTTP/2": post(b"neg", [1], b"Connection: Upgrade", b"Upgrade: h2c"),
    "the offer, chunked": chunked(b"neg", [1], b"Connection: Upgrade", b"Upgrade: h2c"),
    "an escaped name": post(b"50%25%20%C3%A9", [1]),
    "a whole URL": post(b"neg", [1]).replace(b"/v2", b"http://x/v2").replace(b"er H", b"er?a=1 H"),
    "a blank line after it": post(b"neg", [1]) + b"\r\n",
}


@on_uvloop
async def test_each_form_of_a_request_is_answered_and_leaves_the_connection_usable():
    async with serving() as server:
        for name, form in FORMS.items():
            answers = await server.say(form + post(b"neg", [2], CLOSE) + post(b"neg", [3]))
            assert values(answers) == [-1, -2], name
            assert answers.count(b"connection: close") == 1 and answers.count(b"\r\ndate: ") == 2
        assert values(await server.say(post(b"neg", [4]).replace(b"1.1\r\nHost: x", b"1.0"))) == [
            -4
        ]
        answer = await server.say(b"HEAD /v2/health/live HTTP/1.1\r\nHost: x\r\n%b\r\n\r\n" % CLOSE)
        assert answer.endswith(b"content-length: 13\r\n\r\n")


def read(data, rng=None):
    reader, at, data = Reader(), 0, bytes(data)
    while at < len(data):
        reader.feed(data[at : (at := at + (rng.randint(1, 40) if rng else len(data)))])
    return list(reader.requests)


def test_requests_are_the_same_however_they_are_cut_and_damage_only_ends_them():
    rng, forms = random.Random(0), list(FORMS.values())
    for _ in range(500):
        data = bytearray(b"".join(rng.choices(forms, k=3)))
        assert len(whole := read(data)) == 3 and read(data, rng) == whole
        assert all(each.complete and not each.fault for each in whole)
        data[rng.randrange(len(data))] = rng.randrange(256)
        assert not any(each.fault for each in read(data, rng)[:-1])


def test_the_cores_short_cut_reads_a_request_as_httptools_does(monkeypatch):
    rng, cases = random.Random(0), []
    lines = b"Connection: keep-alive", b"Accept:\t*/* ", b"A:", b"a: 2", CLOSE, b"Host: y", b" a: b"
    for _ in range(5000):
        data = bytearray(post(b"neg", [1], *rng.sample(lines, rng.randrange(3))))
        at = rng.randrange(data.index(b"{"))
        data[at : at + rng.randrange(2)] = rng.choice([b"", rng.randbytes(1), b" ", b"\n", b"0"])
        cases.append(bytes(data))
    quick = [(data, read(data)) for data in cases if incoming.split_plain(data)]
    monkeypatch.setattr(incoming, "split_plain", lambda _: None)
    assert len(quick) > 500
    for data, requests in quick:
        assert read(data) == requests, data


@pytest.mark.parametrize(
    ("data", "status", "cause"),
    [
        (b"hello\r\n\r\n", 400, "method"),
        (b"GET /v2 HTTP/1.1\r\n\r\n", 400, "no Host"),
        (head(b"neg", b"Host: y"), 400, "two Host"),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400, "no proxy"),
        (head(b"neg", b"Content-Length: 1", b"Content-Length: 2"), 400, "Content-Length"),
        (head(b"neg", b"Content-Length: 1", b"Transfer-Encoding: chunked"), 400, "Content-Length"),
        (head(b"neg", b"Transfer-Encoding: chunked") + b"no\r\n", 400, "chunk size"),
        (head(b"neg", b"Content-Length: 9999999", b"Expect: 100-continue"), 413, "max_body_size"),
    ],
)
@on_uvloop
async def test_a_bad_request_is_refused_in_its_turn_with_the_cause(data, status, cause):
    async with serving() as server:
        answers = await server.say(post(b"neg", [1]) + data)
    assert statuses(answers) == [200, status]
    assert cause in json.loads(answers.rpartition(b"\r\n")[2])["error"]


@pytest.mark.parametrize("start", [b"GET /", b"GET / HTTP/1.1\r\nA: ", chunked(b"neg", [1])[:-4]])
def test_a_head_or_trailer_that_never_ends_is_refused(start):
    reader = Reader()
    for data in start, b"a" * (MAX_HEAD // 2), b"a" * (MAX_HEAD // 2), b"a":
        reader.feed(data)
    assert [each.fault.status_code for each in reader.requests] == [431]


@on_uvloop
async def test_a_refused_body_is_skipped():
    async with serving() as server:
        large = post(b"neg", None, body=b" " * (LIMIT + 1))
        answers = await server.say(large + large.replace(b"neg", b"not") + post(b"neg", [1], CLOSE))
    assert statuses(answers) == [413, 404, 200]


@on_uvloop
async def test_a_client_that_reads_nothing_stops_being_read():
    large = post(b"neg", [0.1] * 100_000)
    async with serving() as server:
        reader, writer = await server.connect()
        for sent in range(1, 200):  # noqa: B007
            writer.write(large)
            with anyio.move_on_after(0.5) as blocked:
                await writer.drain()
            if blocked.cancelled_caught:
                break
        assert blocked.cancelled_caught
        writer.write(post(b"neg", [1], CLOSE))
        assert statuses(await reader.read()) == [200] * (sent + 1)


@pytest.mark.parametrize("most_unread", [1, 1 << 20])
@on_uvloop
async def test_a_client_that_leaves_has_its_request_cancelled(monkeypatch, most_unread):
    monkeypatch.setattr(connection, "_MAX_UNREAD", most_unread)
    async with serving() as server:
        _, writer = await server.connect()
        writer.write(post(b"gate", [1]))
        await until(lambda: server.gate.entered)
        writer.close()
        ask = b"GET /metrics HTTP/1.1\r\nHost: x\r\n%b\r\n\r\n" % CLOSE
        with anyio.fail_after(10):
            while b'{status="499"} 1.0' not in await server.say(ask):
                await anyio.sleep(0.01)
        server.gate.open()
        while (stats := await server.held.stats()).running:
            await anyio.sleep(0.01)
        assert (stats.cancelled, stats.completed) == (1, 0)


@pytest.mark.parametrize(
    ("start", "status"),
    [
        (head(b"neg", b"Content-Length: 99999999", b"Expect: 100-continue"), 413),
        (head(b"neg", b"Content-Length: many"), 400),
        (head(b"neg", b"Transfer-Encoding: chunked") + b"80000\r\n" + b" " * 0x80000, 400),
        (b"GET / HTTP/1.1\r\nCookie: ", 431),
    ],
    ids=["expect", "head", "chunk", "cookie"],
)
@on_uvloop
async def test_a_last_refusal_reaches_a_client_that_sends_everything_first(start, status):
    def ask():
        with socket.create_connection(server.address, 10) as raw, raw.makefile("rb") as answer:
            raw.sendall(start + b"z" * (16 << 20))
            return answer.read()

    async with serving() as server:
        assert statuses(await asyncio.to_thread(ask)) == [status]


@pytest.mark.parametrize("lines", [(), (CLOSE,)])
@on_uvloop
async def test_a_client_that_stops_reading_is_dropped_but_a_slow_one_is_not(monkeypatch, lines):
    def take(wait, times):
        with socket.socket() as raw, raw.makefile("rb") as answer:
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 18)
            raw.connect(server.address)
            raw.sendall(post(b"neg", [1], *lines))
            size = len(answer.read(1))
            for _ in range(times):
                wait()
                size += len(answer.read(2 << 20))
            return size + len(answer.read(max(0, (32 << 20) + 1 - size)))

    def linger():
        """The server's clock moves only here, by an eighth of its patience."""
        clock.now += connection.IDLE_TIMEOUT / 8
        time.sleep(connection.IDLE_TIMEOUT)

    def stall():
        wait_for(lambda: linger() or clock.lost)

    def note_loss(self, error):
        clock.lost = True
        lose(self, error)

    clock, lose = SimpleNamespace(now=0, lost=False), connection.Connection.connection_lost
    monkeypatch.setattr(connection.Connection, "connection_lost", note_loss)
    monkeypatch.setattr(connection, "monotonic", lambda: clock.now)
    monkeypatch.setattr(connection, "IDLE_TIMEOUT", 0.01)
    monkeypatch.setattr(_core, "write_plain", lambda *_: bytes(32 << 20))
    async with serving() as server:
        assert await asyncio.to_thread(take, stall, 1) < 32 << 20
        assert await asyncio.to_thread(take, linger, 14) > 32 << 20


@pytest.mark.parametrize(
    "start", [b"POST /v2/", b"GET / HTTP/1.1\r\nA: ", head(b"neg", b"Content-Length: 60000")]
)
@on_uvloop
async def test_a_request_that_trickles_in_gets_a_408_and_is_then_dropped(monkeypatch, start):
    async def trickle():
        while not writer.is_closing():
            writer.write(b"a")
            await anyio.sleep(0.01)

    monkeypatch.setattr(connection, "SEND_TIMEOUT", 0.1)
    async with serving() as server:
        idle, idler = await server.connect()
        raw = socket.create_connection(server.address, 10)
        _, writer = await asyncio.open_connection(sock=raw.dup())
        writer.transport.pause_reading()
        writer.write(start)
        with raw, anyio.fail_after(10):
            await trickle()
            assert statuses(raw.recv(1000)) == [408]
        idler.write(post(b"neg", [1], CLOSE))
        assert values(await idle.read()) == [-1]


@pytest.mark.parametrize("ending", ["leaves", "bad chunk", "bad gzip", "bad JSON", "stays"])
@on_uvloop
async def test_a_body_and_its_answer_are_freed_without_the_collector(ending, monkeypatch):
    def large(*_):
        return bytes(size)

    def ask():
        raw.sendall(data)
        if ending == "leaves":
            raw.shutdown(socket.SHUT_WR)
        with raw.makefile("rb") as answer:
            answer.read(size if ending == "stays" else 1)

    size = 2 << 20
    body = body_of([1]).ljust(size)
    data = {
        "leaves": post(b"neg", None, body=body)[:-1],
        "bad chunk": head(b"neg", b"Transfer-Encoding: chunked") + b"%x\r\n%bno" % (size, body),
        "bad gzip": post(b"neg", None, b"Content-Encoding: gzip", body=body),
        "bad JSON": post(b"neg", None, body=body + b"}"),
        "stays": post(b"neg", None, body=body),
    }[ending]
    monkeypatch.setattr(_core, "write_plain", large)
    maps, make = [], mmap.mmap
    noting = lambda *args: maps.append(weakref.ref(made := make(*args))) or made  # noqa: E731
    monkeypatch.setattr(budget, "mmap", SimpleNamespace(mmap=noting, MAP_PRIVATE=mmap.MAP_PRIVATE))
    async with serving() as server, AsyncExitStack() as stack:
        raw = stack.enter_context(socket.create_connection(server.address, 10))
        stack.callback(gc.enable)
        stack.callback(tracemalloc.stop)
        gc.disable()
        tracemalloc.start()
        await asyncio.to_thread(ask)
        await until(lambda: tracemalloc.get_traced_memory()[0] < size // 2)
        await until(lambda: maps and all(each() is None for each in maps))
        assert server.app.budget.used == 0
