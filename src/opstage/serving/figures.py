"""What one process has counted, and the sum over a server's workers."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Self, TypeVar

import anyio
import msgspec
from msgspec.structs import replace

from opstage.device.stats import MemoryStats, ModelStats
from opstage.errors import OpstageError
from opstage.runtime import Runtime

T = TypeVar("T")

_AT_A_TURN = 8
"""Models to ask in one turn of the loop, so that thousands of them hold no request up."""


class Figures(msgspec.Struct):
    responses: dict[int, int] = {}
    last_asked: dict[str, float] = {}
    """When each model last had a request over HTTP, by `time.time`."""
    memory: MemoryStats | None = None
    versions: dict[str, int] = {}
    stats: dict[str, ModelStats] = {}
    memories: dict[str, MemoryStats] = {}
    resident: dict[str, int] = {}
    """How many processes have each model in memory."""
    resident_bytes: int = 0

    async def read(self, runtime: Runtime) -> None:
        """What has stopped is left out.

        All is asked for at once, so that stuck workers hold a scrape up once, and not once each.
        """

        async def total() -> None:
            with suppress(OpstageError):
                self.memory = await runtime.memory_stats()

        async def note(found: dict[str, T], name: str, ask: Callable[[], Awaitable[T]]) -> None:
            with suppress(OpstageError):
                found[name] = await ask()

        self.resident_bytes = runtime.resident_bytes
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(total)
            for count, model in enumerate([runtime[name] for name in runtime], 1):
                tasks.start_soon(note, self.stats, name := model.name, model.stats)
                tasks.start_soon(note, self.memories, name, model.memory_stats)
                self.versions[name], self.resident[name] = model.version, int(model.resident)
                if count % _AT_A_TURN == 0:
                    await anyio.lowlevel.checkpoint()

    def counts(self, models: Iterable[str]) -> Self:
        """What stays true of these models once the process has gone."""
        kept = self.stats.keys() & models
        stats = {name: replace(self.stats[name], queue_depth=0, running=0) for name in kept}
        return type(self)(self.responses, self.last_asked, stats=stats)

    def __add__(self, other: Self) -> Self:
        memories = self.memory, other.memory
        return type(self)(
            dict(Counter(self.responses) + Counter(other.responses)),
            _merged(self.last_asked, other.last_asked, max),
            _sharing(*filter(None, memories)) if all(memories) else self.memory or other.memory,
            _merged(self.versions, other.versions, max),
            _merged(self.stats, other.stats, ModelStats.__add__),
            _merged(self.memories, other.memories, _sharing),
            _merged(self.resident, other.resident, int.__add__),
            self.resident_bytes + other.resident_bytes,
        )


def _merged(ours: dict[str, T], theirs: dict[str, T], both: Callable[[T, T], T]) -> dict[str, T]:
    return ours | theirs | {key: both(ours[key], theirs[key]) for key in ours.keys() & theirs}


def _sharing(ours: MemoryStats, theirs: MemoryStats) -> MemoryStats:
    """Two processes have the same weights."""
    return replace(ours + theirs, weight_bytes=max(ours.weight_bytes, theirs.weight_bytes))
