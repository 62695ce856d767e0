"""What must hold however operations interleave: shutdowns keep their order, and nothing stays."""

import gc
import logging
import os
import re
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from opstage import events

_MAY_FOLLOW = {
    events.StreamCreated: {None},
    events.StreamBound: {events.StreamCreated},
    events.StreamSynchronized: {events.StreamCreated, events.StreamBound},
    events.StreamUnbound: {events.StreamSynchronized},
    events.StreamDestroyed: {events.StreamSynchronized, events.StreamUnbound},
}
_TROUBLE = (
    events.ActorFailed,
    events.ModelWakeFailed,
    events.EventsDropped,
    events.ModelQuarantined,
    events.StreamFailed,
)


@dataclass
class _Life:
    """One executor, from its first event to its `ModelUnloaded`."""

    streams: dict = field(default_factory=dict)
    """The last event of each stream that has not been destroyed."""
    bound: set = field(default_factory=set)
    released: bool = False
    awake: bool = False
    """Whether a lazy one has woken, and has not released its memory since."""


class Order:
    """Follows a runtime's events, and calls `fault(kind, detail)` for any that is out of turn."""

    def __init__(self, fault):
        self.fault = fault
        self.seen = Counter()
        self.shared = set()
        """Versions that were abandoned as they loaded. A second try has the same name and number,
        and may overlap the first, so only the order within each stream can be told."""
        self.in_doubt = set()
        """Isolated versions whose worker is not ready. It reports nothing if it is killed now."""
        self.lazy = set()
        """The names of models that may sleep, so that a version has one executor after another."""
        self._lives = defaultdict(_Life)
        self._libraries = set()

    async def follow(self, reader):
        async for event in reader:
            self.see(event)

    def see(self, event):
        self.seen[type(event)] += 1
        if isinstance(event, _TROUBLE):
            self.fault("trouble", event)
        elif isinstance(event, events.LibraryEvent):
            if (event.digest in self._libraries) == isinstance(event, events.LibraryLoaded):
                self.fault("order", f"{event} came twice")
            self._libraries ^= {event.digest}
        elif why := self._advance((event.model, event.version), event):
            self.fault("order", f"{event} came {why}")

    def unfinished(self):
        """Once all is unloaded, what has not reported its end."""
        lives = {k for k, life in self._lives.items() if life.streams or k not in self.shared}
        return [*(lives - self.in_doubt), *self._libraries]

    def _advance(self, key, event):
        life, alone = self._lives[key], key not in self.shared
        match event:
            case events.StreamEvent():
                return self._advance_stream(life, event, alone)
            case events.WorkerStarted() if alone:
                self.in_doubt.discard(key)
            case events.WorkerDied():
                self._lives[key] = _Life()
                self.in_doubt.add(key)
            case events.ModelWoke() | events.ModelSlept() if alone:
                early, life.awake = life.awake, isinstance(event, events.ModelWoke)
                if early:
                    return "before the memory of its last waking was released"
            case events.MemoryReleased():
                life.released, life.awake = key[0] not in self.lazy, False
                if life.streams and alone:
                    return "before its streams were destroyed"
            case events.ModelUnloaded() if alone:
                del self._lives[key]
                released = not life.awake if key[0] in self.lazy else life.released
                if key not in self.in_doubt and (life.streams or not released):
                    return "before its streams and memory were released"

    def _advance_stream(self, life, event, alone):
        kind, last = type(event), life.streams.pop(event.stream, None)
        if kind is not events.StreamDestroyed:
            life.streams[event.stream] = event
        if kind in (events.StreamBound, events.StreamUnbound):
            life.bound ^= {event.stream}
        if (last and type(last)) not in _MAY_FOLLOW[kind]:
            return f"after {last}"
        if event.stream in life.bound and kind in (events.StreamUnbound, events.StreamDestroyed):
            return "with its bind and unbind unpaired"
        ending_main = kind is events.StreamSynchronized and event.key is None
        if alone and ending_main and any(other.key for other in life.streams.values()):
            return "before the attached streams were destroyed"
        if alone and life.released:
            return "after its memory was released"


async def held_by(runtime):
    """What a runtime has, by kind. With no model and no output, all are false."""
    gc.collect()
    await runtime.empty_cache()
    memory = await runtime.memory_stats()
    return {
        "leases": await runtime.libraries(),
        "bytes": memory.allocated_bytes + memory.reserved_bytes + memory.weight_bytes,
        "room": runtime.resident_bytes,
    }


def held_by_process():
    """A set for each kind of thing that the operating system lends."""
    descriptors = set()
    for path in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # The listing's own.
            descriptors.add((path.name, os.readlink(path)))
    maps = Path("/proc/self/maps").read_text()
    return {
        "descriptors": descriptors,
        "threads": set(os.listdir("/proc/self/task")),
        "processes": children(),
        "mappings": set(re.findall(r"\d+ +/(?:memfd:.*|.*/[0-9a-f]{64}-[0-9a-f]{16}.*)", maps)),
    }


def children():
    found = set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(path.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.add(int(path.parent.name))
    return found


async def drains(measure, fault, patience):
    """Clean-up may go on in the background, so wait for all that `measure` gives to be false."""
    deadline = anyio.current_time() + patience
    while any((held := await measure()).values()) and anyio.current_time() < deadline:
        await anyio.sleep(0.05)
    for kind, what in held.items():
        if what:
            fault(f"leaked {kind}", what)


@contextmanager
def logged_errors(fault):
    """The runtime logs a failure of its own tasks and carries on, as do the loop and the server."""
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: fault("trouble", handler.format(record))
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
