"""How one worker reaches the others: by HTTP, on Unix sockets in a private folder."""

import os
import secrets
import zlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import anyio
import anyio.to_thread
import msgspec
from anyio.streams.buffered import BufferedByteStream

from opstage.errors import ClosedError
from opstage.serving.budget import SMALL, Buffer, Bytes, Claim
from opstage.serving.figures import Figures
from opstage.serving.roster import Roster
from opstage.serving.transport import JSON_SIZE, Answer, Headers

PUBLISH = "/workers/publish"

_PATIENCE = 3.0
"""Seconds for a worker's figures. It may itself wait 2 for those of an isolated model."""
_KEPT_OPEN = 64
_RELAYED = b"content-type", b"retry-after", JSON_SIZE
_GONE = OSError, anyio.BrokenResourceError, anyio.EndOfStream, anyio.IncompleteRead


class Peers:
    def __init__(self, folder: Path, index: int, count: int, roster: Roster) -> None:
        self.roster = roster
        self.index, self.count, self._folder = index, count, folder
        self._links: list[list[BufferedByteStream]] = [[] for _ in range(count)]
        self._file = folder / f"{secrets.token_hex(8)}.figures"
        self._publishing = anyio.Lock()

    def address(self, index: int) -> str:
        return str(self._folder / str(index))

    def keeper(self, model: str, sequence: int | str | None) -> int:
        """The worker that has a sequence's state."""
        return zlib.crc32(ascii((model, sequence)).encode()) % self.count

    async def publish(self, read: Callable[[], Awaitable[Figures]]) -> str:
        """Put this worker's figures in a file that outlasts it, so that no total ever falls."""
        async with self._publishing:
            (draft := self._file.with_suffix(".new")).write_bytes(msgspec.json.encode(await read()))
            os.replace(draft, self._file)
        return self._file.name

    async def total(self, read: Callable[[], Awaitable[Figures]], claim: Claim) -> Figures:
        """A worker that has died or is stuck adds the counts that it last published."""

        async def refresh(index: int) -> None:
            if index == self.index:
                return fresh.add(await self.publish(read))
            with anyio.move_on_after(_PATIENCE), suppress(ClosedError):
                answer = await self.ask(index, PUBLISH, b"", None, claim)
                fresh.add(str(answer.body, "utf-8"))

        fresh: set[str] = set()
        async with anyio.create_task_group() as tasks:
            for index in range(self.count):
                tasks.start_soon(refresh, index)
        return await anyio.to_thread.run_sync(self._add_up, fresh)

    async def ask(
        self, index: int, path: str, body: Bytes, json_size: int | None, claim: Claim
    ) -> Answer:
        lines = [b"POST %b HTTP/1.1" % quote(path).encode(), b"host: worker"]
        lines.append(b"content-length: %d" % len(body))
        if json_size is not None:
            lines.append(b"%b: %d" % (JSON_SIZE, json_size))
        link = None
        try:
            link = await self._begin(index, b"\r\n".join([*lines, b"", b""]))
            await link.send(body)  # type: ignore[arg-type]
            answer = await _read_answer(link, claim)
            if len(self._links[index]) < _KEPT_OPEN:
                self._links[index].append(link)
                link = None
            return answer
        except _GONE:
            raise ClosedError(
                f"worker {index} has stopped, and the sequences that it kept are lost; start again"
            ) from None
        finally:
            if link:
                await anyio.aclose_forcefully(link)

    async def _begin(self, index: int, head: bytes) -> BufferedByteStream:
        """A link that was closed while it lay idle fails here, before anything has been asked."""
        while True:
            idle = bool(links := self._links[index])
            link = links.pop() if idle else await self._connect(index)
            try:
                await link.send(head)
                return link
            except BaseException as error:
                await anyio.aclose_forcefully(link)
                if not (idle and isinstance(error, _GONE)):
                    raise

    async def _connect(self, index: int) -> BufferedByteStream:
        return BufferedByteStream(await anyio.connect_unix(self.address(index)))

    def _add_up(self, fresh: set[str]) -> Figures:
        found = {
            path.name: msgspec.json.decode(path.read_bytes(), type=Figures)
            for path in self._folder.glob("*.figures")
        }
        live = sum((found.pop(name) for name in fresh & found.keys()), Figures())
        return sum((figures.counts(live.versions) for figures in found.values()), live)


async def _read_answer(link: BufferedByteStream, claim: Claim) -> Answer:
    first, *lines = (await link.receive_until(b"\r\n\r\n", SMALL)).split(b"\r\n")
    headers: Headers = dict(line.partition(b": ")[::2] for line in lines)
    if (size := int(headers[b"content-length"])) <= SMALL:
        body: Bytes = await link.receive_exactly(size)
    else:
        buffer = Buffer(claim)
        while len(buffer) < size:
            buffer.extend(await link.receive(SMALL))
        body = buffer.view()
    relayed = tuple(pair for pair in headers.items() if pair[0] in _RELAYED)
    return Answer(int(first.split()[1]), body, relayed)
