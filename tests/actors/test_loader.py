"""Who waits for a library, and for how long. Time is trio's virtual clock, moved by hand.

The library is real: its constructor or destructor stops at a gate until the test opens it.
"""

import math
import os
import signal
from contextlib import asynccontextmanager

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import opstage
from opstage.actors.base.supervisor import Supervisor
from opstage.actors.loader import AcquireLibrary, Lease, ListLibraries, Loader, ReleaseLease
from tests.loader.libraries.samples import (
    Gate,
    answering,
    bundle_of,
    call,
    copies,
    fresh,
    gated,
    is_running,
    no_new_copies,
)
from tests.support import NEG

pytestmark = pytest.mark.trio_only


class Waiter:
    """A task that awaits something, and keeps the outcome: None if it gave up."""

    def __init__(self, nursery, function, timeout=math.inf):
        self.scope, self._done, self._outcome = trio.move_on_after(timeout), trio.Event(), None
        nursery.start_soon(self._wait, function)

    async def _wait(self, function):
        with self.scope:
            try:
                self._outcome = await function()
            except opstage.OpstageError as error:
                self._outcome = error
        self._done.set()

    @property
    def waiting(self):
        return not self._done.is_set()

    async def outcome(self):
        await self._done.wait()
        return self._outcome


class Scene:
    def __init__(self, supervisor, loader, nursery, events):
        self.supervisor, self.loader, self.nursery, self.events = (
            supervisor,
            loader,
            nursery,
            events,
        )

    async def ask(self, message, timeout=math.inf):
        """Return once the loader has the message."""
        waiter = Waiter(self.nursery, lambda: self.loader.ask(message), timeout)
        await wait_all_tasks_blocked()
        return waiter

    async def leases(self):
        return [info.leases for info in await self.loader.ask(ListLibraries())]


@asynccontextmanager
async def scene():
    """A loader, which must leave nothing behind."""
    before = copies()
    async with Supervisor() as supervisor, trio.open_nursery() as nursery:
        await supervisor.start(loader := Loader(supervisor))
        with supervisor.events.subscribe() as events:
            yield Scene(supervisor, loader, nursery, events)
    assert no_new_copies(before)


async def arrival(gate):
    return await trio.to_thread.run_sync(gate.arrival)


def acquire_gated():
    return AcquireLibrary(bundle_of(fresh(gated())))


@pytest.fixture
def in_probe(tmp_path, monkeypatch, mock_clock):
    return Gate(tmp_path, monkeypatch)


@pytest.fixture
def in_host(tmp_path, monkeypatch, mock_clock):
    return Gate(tmp_path, monkeypatch, host_only=True)


async def let_through(gate):
    """Open the gate for the probe that is at it, and then for the host."""
    gate.open()
    assert await arrival(gate) == os.getpid()
    gate.open()


async def test_waiters_have_their_own_deadlines_and_the_rest_share_one_attempt(
    in_probe, mock_clock
):
    acquire = acquire_gated()
    async with scene() as s:
        first, second, cancelled, *patient = [await s.ask(acquire, t) for t in (1, 5, 9, 9, 9)]
        child = await arrival(in_probe)
        mock_clock.jump(1)
        assert await first.outcome() is None
        assert second.waiting
        mock_clock.jump(4)
        cancelled.scope.cancel()
        assert (await second.outcome(), await cancelled.outcome()) == (None, None)
        assert is_running(child)
        await let_through(in_probe)
        leases = [await waiter.outcome() for waiter in patient]
        assert [call(lease) for lease in leases] == [5, 5]
        assert await s.leases() == [2]


async def test_the_last_waiter_to_leave_ends_the_attempt(in_probe, mock_clock):
    async with scene() as s:
        waiter = await s.ask(acquire_gated(), 3600)
        child = await arrival(in_probe)
        mock_clock.jump(3600)
        assert await waiter.outcome() is None
        await trio.to_thread.run_sync(lambda: all(iter(lambda: is_running(child), False)))
        assert await s.leases() == []
    assert [event async for event in s.events] == []


async def test_one_who_comes_as_an_attempt_is_abandoned_gets_a_new_one(in_probe):
    acquire = acquire_gated()
    async with scene() as s:
        first = s.loader.send(acquire, lambda _: None)
        child = await arrival(in_probe)
        first.abandon()
        second = s.loader.send(acquire, lambda _: None)
        assert await arrival(in_probe) != child
        await let_through(in_probe)
        assert call(await s.supervisor.wait(second)) == 5


async def test_a_failure_reaches_every_waiter_and_is_not_cached(in_probe):
    acquire = acquire_gated()
    async with scene() as s:
        waiters = [await s.ask(acquire) for _ in range(3)]
        os.kill(await arrival(in_probe), signal.SIGKILL)
        errors = [await waiter.outcome() for waiter in waiters]
        assert all(isinstance(e, opstage.LoadError) and "SIGKILL" in str(e) for e in errors)
        assert len(set(map(id, errors))) == 3
        again = await s.ask(acquire)
        await arrival(in_probe)
        await let_through(in_probe)
        assert isinstance(await again.outcome(), Lease)


async def test_other_libraries_load_and_the_mailbox_answers_while_one_hangs(in_probe):
    async with scene() as s:
        stuck = await s.ask(acquire_gated())
        await arrival(in_probe)
        lease = await s.loader.ask(AcquireLibrary(bundle_of(fresh(answering(3)))))
        assert (call(lease), await s.leases()) == (3, [1])
        await s.loader.ask(ReleaseLease(lease))
        assert (await s.leases(), stuck.waiting) == ([], True)
        stuck.scope.cancel()


@pytest.mark.parametrize("latecomer", [False, True])
async def test_a_library_that_opens_after_its_waiter_left_is_used_or_closed(
    in_host, mock_clock, latecomer
):
    acquire = acquire_gated()
    async with scene() as s:
        waiter = await s.ask(acquire, 1)
        await arrival(in_host)
        mock_clock.jump(1)
        assert (await waiter.outcome(), await s.leases()) == (None, [])
        late = await s.ask(acquire) if latecomer else None
        in_host.open()
        if late:
            assert call(await late.outcome()) == 5


async def test_an_acquire_that_races_the_last_release_waits_and_opens_afresh(
    tmp_path, monkeypatch, mock_clock
):
    acquire = acquire_gated()
    async with scene() as s:
        old = await s.loader.ask(acquire)
        gate = Gate(tmp_path, monkeypatch, "GATE_CLOSE", host_only=True)
        release = await s.ask(ReleaseLease(old))
        await arrival(gate)
        monkeypatch.delenv("GATE_CLOSE")
        new = await s.ask(acquire)
        (info,) = await s.loader.ask(ListLibraries())
        assert (info.leases, info.reason) == (0, "it is being closed")
        assert (release.waiting, new.waiting) == (True, True)
        gate.open()
        assert call(await new.outcome()) == 5
        await s.loader.ask(ReleaseLease(old))
        assert await s.leases() == [1]
    kinds = [type(event).__name__ async for event in s.events]
    assert kinds == ["LibraryLoaded", "LibraryUnloaded", "LibraryLoaded"]


async def test_a_lease_that_its_asker_never_sees_is_released(mock_clock):
    acquire = AcquireLibrary(bundle_of(answering(1)))
    async with scene() as s:
        await s.loader.ask(acquire)
        unseen = s.loader.send(acquire, lambda _: None)
        assert await s.leases() == [2]
        unseen.abandon()
        assert await s.leases() == [1]


async def test_stopping_answers_the_waiters_and_ends_the_attempt(in_probe):
    async with scene() as s:
        waiter = await s.ask(acquire_gated())
        child = await arrival(in_probe)
        await s.supervisor.stop(s.loader)
        assert isinstance(await waiter.outcome(), opstage.ClosedError)
        assert not is_running(child)


async def test_each_load_times_out_alone_and_the_default_is_finite(in_probe, mock_clock):
    library = fresh(gated())
    async with opstage.open_runtime() as runtime, trio.open_nursery() as nursery:
        default = Waiter(nursery, lambda: runtime.load(NEG, ops=[library]))
        child = await arrival(in_probe)
        short = Waiter(nursery, lambda: runtime.load(NEG, ops=[library], timeout=2))
        await wait_all_tasks_blocked()
        mock_clock.jump(2)
        assert isinstance(await short.outcome(), opstage.LoadTimeoutError)
        assert (default.waiting, is_running(child)) == (True, True)
        mock_clock.jump(3600)
        assert isinstance(await default.outcome(), opstage.LoadTimeoutError)
        assert (list(runtime), await runtime.libraries()) == ([], [])
    assert not is_running(child)
