"""The loader: one attempt for each digest however many wait for it, and leases on the result.

It also owns the store of weights, and the leases on that.
"""

import itertools
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import anyio
import msgspec

from opstage import _core
from opstage.actors.base.actor import Actor, Message, Reply, handles
from opstage.actors.base.supervisor import Supervisor
from opstage.actors.events import LibraryLoaded, LibraryUnloaded
from opstage.errors import ClosedError, LoadError
from opstage.loader.libraries.bundle import Bundle
from opstage.loader.libraries.library import Key, OpenLibrary, key_of, open_library, resident
from opstage.loader.libraries.probe import Attempt
from opstage.loader.store.cache import Cache
from opstage.loader.store.store import Store, WeightLease, weigh


class Lease(msgspec.Struct, frozen=True):
    """Keeps a library loaded until it is released."""

    number: int
    bundle: Bundle
    handle: _core.Library


class LibraryInfo(msgspec.Struct, frozen=True):
    digest: str
    name: str
    leases: int
    resident: bool
    reason: str | None = None
    """Why it is still in the process, if it has no lease."""


class AcquireLibrary(Message[Lease], frozen=True):
    bundle: Bundle


class ReleaseLease(Message[None], frozen=True):
    """Answered once the library has been closed, if this was its last lease. Idempotent."""

    lease: Lease


class ListLibraries(Message[list[LibraryInfo]], frozen=True):
    pass


class AcquireWeights(Message[WeightLease], frozen=True):
    """An empty lease, for a load to fill on its thread."""


class ReleaseWeights(Message[None], frozen=True):
    """Answered once whatever no other lease holds has been freed. Idempotent."""

    lease: WeightLease


class Weigh(Message[int], frozen=True):
    """The bytes that these models have in memory, or would if awake. Shared bytes count once."""

    leases: Collection[WeightLease]


class _Left(Message[None], frozen=True):
    entry: "_Entry"
    waiter: Reply[Lease]


class _Opened(Message[None], frozen=True):
    entry: "_Entry"
    attempt: Attempt
    outcome: Reply[OpenLibrary]


class _Closed(Message[None], frozen=True):
    entry: "_Entry"
    outcome: Reply[str | None]


@dataclass(eq=False)
class _Entry:
    """A library that is opening, open or closing. At most one thread works on it."""

    bundle: Bundle
    keep_loaded: bool = False
    waiters: dict[Reply[Lease], None] = field(default_factory=dict)
    leases: set[int] = field(default_factory=set)
    opening: Attempt | None = None
    held: OpenLibrary | None = None
    closing: bool = False
    announced: bool = False
    releaser: Reply[None] | None = None
    """Whoever gave up the last lease, and waits for the close."""

    def info(self) -> LibraryInfo:
        reason = "it is being closed" if self.closing else None
        return LibraryInfo(self.bundle.digest, self.bundle.name, len(self.leases), True, reason)


class Loader(Actor):
    """No library's code runs in a handler: opening and closing happen on threads."""

    vital = True

    def __init__(self, supervisor: Supervisor, store: Store | None = None) -> None:
        super().__init__(supervisor, "the loader")
        self._store = store or Store(Cache.from_environment())
        self._weights: set[WeightLease] = set()
        self._entries: dict[Key, _Entry] = {}
        self._stayed: dict[Key, str] = {}
        """The name of each library that was still in the process after it was closed."""
        self._numbers = itertools.count(1)
        self._emptied = anyio.Event()

    async def tear_down(self) -> None:
        self.fail_pending(self.refusal or "")
        for entry in list(self._entries.values()):
            entry.leases.clear()  # Quarantined work has references of its own, in the core.
            self._advance(entry)
        if self._entries:
            self._emptied = anyio.Event()
            with anyio.CancelScope(deadline=self.supervisor.deadline()):
                await self._emptied.wait()
        # Quarantined sessions have references of their own here too.
        if left := [lease for lease in self._weights if lease.revoke()]:
            released = self.supervisor.in_thread(partial(_release_all, left), patient=True)
            with anyio.CancelScope(deadline=self.supervisor.deadline()), suppress(ClosedError):
                await self.supervisor.wait(released)

    @handles(AcquireWeights)
    def _acquire_weights(self, _: AcquireWeights, reply: Reply[WeightLease]) -> None:
        self._weights.add(lease := WeightLease(self._store))
        reply.on_abandon = lambda: self.tell(ReleaseWeights(lease))
        reply.resolve(lease)

    @handles(ReleaseWeights)
    def _release_weights(self, message: ReleaseWeights, reply: Reply[None]) -> None:
        self._weights.discard(message.lease)
        if message.lease.revoke():
            self.supervisor.in_thread(message.lease.release, self.hand_over(reply), patient=True)
        else:
            reply.resolve(None)

    @handles(Weigh)
    def _weigh(self, message: Weigh, reply: Reply[int]) -> None:
        reply.resolve(weigh(message.leases))

    @handles(AcquireLibrary)
    def _acquire(self, message: AcquireLibrary, reply: Reply[Lease]) -> None:
        entry = self._entries.setdefault(key_of(message.bundle), _Entry(message.bundle))
        entry.keep_loaded |= message.bundle.keep_loaded
        entry.waiters[reply] = None
        reply.on_abandon = lambda: self.tell(_Left(entry, reply))
        self._advance(entry)

    @handles(ReleaseLease)
    def _release(self, message: ReleaseLease, reply: Reply[None]) -> None:
        entry = self._entries.get(key_of(message.lease.bundle))
        if entry and message.lease.number in entry.leases:
            entry.leases.remove(message.lease.number)
            if not entry.leases:
                entry.releaser = self.hand_over(reply)
                return self._advance(entry)
        reply.resolve(None)

    @handles(ListLibraries)
    def _list(self, _: ListLibraries, reply: Reply[list[LibraryInfo]]) -> None:
        known = {key: entry.info() for key, entry in self._entries.items() if entry.announced}
        stayed = {key: name for key, name in self._stayed.items() if key not in known}

        def report() -> list[LibraryInfo]:
            why = resident()
            rest = (
                LibraryInfo(k[0], name, 0, True, why[k]) for k, name in stayed.items() if k in why
            )
            return [*known.values(), *rest]

        if stayed:
            self.supervisor.in_thread(report, reply)
        else:
            reply.resolve([*known.values()])

    @handles(_Left)
    def _left(self, message: _Left, _: Reply[None]) -> None:
        if message.waiter in message.entry.waiters:
            del message.entry.waiters[message.waiter]
            self._advance(message.entry)

    @handles(_Opened)
    def _opened(self, message: _Opened, _: Reply[None]) -> None:
        entry, error = message.entry, message.outcome.error
        entry.opening = message.outcome.wake = None  # Or a cycle would keep the library's bytes.
        if error is None:
            entry.held = message.outcome.value
        elif not message.attempt.abandoned:  # If it was, whoever came since gets a new attempt.
            waiters, entry.waiters = entry.waiters, {}
            for waiter in waiters:
                waiter.reject(_copy_of(error, entry.bundle))
        self._advance(entry)

    @handles(_Closed)
    def _closed(self, message: _Closed, _: Reply[None]) -> None:
        entry, bundle, outcome = message.entry, message.entry.bundle, message.outcome
        outcome.wake = None
        if stayed := outcome.error is not None or outcome.value is not None:
            self._stayed[key_of(bundle)] = bundle.name
        else:
            self._stayed.pop(key_of(bundle), None)
        if entry.announced:
            self.supervisor.events.emit(LibraryUnloaded(bundle.digest, bundle.name, stayed))
        if entry.releaser:
            entry.releaser.resolve(None)
        entry.held, entry.releaser, entry.closing, entry.announced = None, None, False, False
        self._advance(entry)

    def _advance(self, entry: _Entry) -> None:
        """Take the library's next step towards being open if it is wanted, and gone if not."""
        if entry.opening:
            if not entry.waiters:
                entry.opening.abandon()
        elif entry.closing:
            return
        elif entry.held:
            waiters, entry.waiters = entry.waiters, {}
            for waiter in waiters:
                if not waiter.done:
                    self._grant(entry, entry.held, waiter)
            if not entry.leases:
                self._close(entry, entry.held)
        elif entry.waiters:
            self._open(entry)
        else:
            del self._entries[key_of(entry.bundle)]
            if not self._entries:
                self._emptied.set()

    def _open(self, entry: _Entry) -> None:
        attempt = Attempt()

        def work() -> OpenLibrary:
            opened = open_library(entry.bundle, attempt)
            if self.stopped.is_set():  # Its constructor outlasted the runtime.
                opened.close(entry.keep_loaded)
            return opened

        outcome = self.supervisor.in_thread(work)
        outcome.wake = lambda: self.tell(_Opened(entry, attempt, outcome))
        entry.opening = attempt

    def _grant(self, entry: _Entry, held: OpenLibrary, reply: Reply[Lease]) -> None:
        if not entry.announced:
            entry.announced = True
            self.supervisor.events.emit(LibraryLoaded(entry.bundle.digest, entry.bundle.name))
        lease = Lease(next(self._numbers), entry.bundle, held.handle)
        entry.leases.add(lease.number)
        reply.on_abandon = lambda: self.tell(ReleaseLease(lease))
        reply.resolve(lease)

    def _close(self, entry: _Entry, held: OpenLibrary) -> None:
        outcome = self.supervisor.in_thread(lambda: held.close(entry.keep_loaded), patient=True)
        outcome.wake = lambda: self.tell(_Closed(entry, outcome))
        entry.closing = True


def _release_all(leases: Collection[WeightLease]) -> None:
    for lease in leases:
        lease.release()


def _copy_of(error: BaseException, bundle: Bundle) -> LoadError:
    """Each waiter raises an error of its own, since raising one changes it."""
    known = isinstance(error, LoadError)
    copy = LoadError(str(error) if known else f"cannot load library {bundle.name}: {error!r}")
    copy.__cause__ = error.__cause__ if known else error
    return copy
