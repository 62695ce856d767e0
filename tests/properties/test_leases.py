"""The loader, with real libraries, under any order of acquires, deadlines, failures and closes."""

import itertools
from functools import cache
from unittest import mock

import trio
from hypothesis import strategies as st

from bench.stress_checks import Order
from opstage.actors import loader as module
from opstage.actors.base.supervisor import Supervisor
from opstage.actors.loader import AcquireLibrary, ListLibraries, Loader, ReleaseLease
from opstage.errors import LoadError
from opstage.loader.libraries.library import open_library, resident
from tests.loader.libraries.samples import answering, bundle_of, call
from tests.properties.simulation import for_all, play, scripts, threads_as_tasks

TIMES = st.integers(0, 3)


@cache
def bundle(number):
    """It has passed its probe, which takes real time."""
    open_library(made := bundle_of(answering(number))).close()
    return made


@for_all(
    150,
    plan=scripts(st.tuples(TIMES, st.sampled_from([71, 72]), st.none() | TIMES, TIMES)),
    delays=st.lists(st.tuples(TIMES, TIMES), min_size=1, max_size=5),
    failures=st.lists(st.sampled_from([False, False, True]), min_size=1, max_size=5),
)
async def test_a_library_is_open_once_while_it_is_leased_and_then_gone(plan, delays, failures):
    fates, faults = itertools.cycle(failures), []
    digests = {bundle(number).digest for number in (71, 72)}

    def opening(wanted, attempt):
        if (wanted.digest, None) in resident():
            faults.append("it was opened twice at once")
        if next(fates):
            raise LoadError("this attempt fails")
        return open_library(wanted, attempt)

    async def borrow(pause, number, patience, keep):
        await trio.sleep(pause)
        began, limit, lease = trio.current_time(), 1000 if patience is None else patience, None
        with trio.move_on_after(limit):
            try:
                lease = await loader.ask(AcquireLibrary(bundle(number)))
            except LoadError as error:
                assert str(error) == "this attempt fails", "it got another waiter's abandonment"
        assert trio.current_time() - began <= min(limit, 100)
        if lease:
            await trio.sleep(keep)
            assert call(lease) == number
            listed = await loader.ask(ListLibraries())
            assert [info.leases > 0 for info in listed if info.digest == lease.bundle.digest] == [1]
            for _ in range(2):
                with trio.move_on_after(limit + 0.5):
                    await loader.ask(ReleaseLease(lease))

    order = Order(lambda *fault: faults.append(fault))
    with threads_as_tasks(trio.sleep, delays), mock.patch.object(module, "open_library", opening):
        async with Supervisor() as supervisor, trio.open_nursery() as nursery:
            await supervisor.start(loader := Loader(supervisor))
            with supervisor.events.subscribe() as events:
                nursery.start_soon(order.follow, events)
                await play(plan, borrow)
                await trio.sleep(100)
                assert await loader.ask(ListLibraries()) == []
                assert not digests & {digest for digest, _ in resident()}
    assert faults == order.unfinished() == []
