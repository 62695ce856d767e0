"""Mailboxes, replies and supervision, under any order of asks, deadlines, failures and stops."""

from collections import Counter
from contextlib import suppress
from itertools import pairwise

import trio
from hypothesis import given
from hypothesis import strategies as st

from opstage.actors.base.actor import MAX_RESTARTS, Actor, Message, handles
from opstage.actors.base.supervisor import Supervisor
from opstage.errors import ClosedError, RunError
from tests.properties.simulation import for_all, play, scripts
from tests.seeded import seeded

TIMES = st.integers(0, 3)
"""Few, so that things often happen at the same instant, where the scheduler decides."""


class Work(Message[object], frozen=True):
    kind: str
    ticket: object
    takes: int = 0


class Worker(Actor):
    def __init__(self, supervisor, starts_in=0, stops_in=0, sound=True):
        super().__init__(supervisor, "worker")
        self.handled, self.undone, self.life = [], Counter(), []
        self.inside = self.overlaps = self.failures = 0
        self._starts_in, self._stops_in, self._sound = starts_in, stops_in, sound

    async def set_up(self):
        self.life.append("starting")
        await trio.sleep(self._starts_in)
        if not self._sound:
            raise RunError("unsound")
        self.life.append("up")

    async def tear_down(self):
        self.stopping_at = trio.current_time()
        await trio.sleep(self._stops_in)
        self.stopped_at = trio.current_time()
        self.life.append("down")

    @handles(Work)
    def _work(self, message, reply):
        self.overlaps += self.inside
        self.inside += 1
        try:
            self.handled.append(message.ticket)
            self._do(message, reply)
        finally:
            self.inside -= 1

    def _do(self, message, reply):
        async def later():
            await trio.sleep(message.takes)
            reply.resolve(message.ticket)

        if message.kind == "refuse":
            raise RunError(message.ticket)
        if message.kind == "crash":
            self.failures += 1
            raise KeyError(message.ticket)
        reply.on_abandon = lambda: self.undone.update([message.ticket])
        if message.kind == "later":
            self.supervisor.spawn(later)
        elif message.kind == "relay":
            self.send(Work("now", object()), lambda _: reply.resolve(message.ticket))
        elif message.kind == "now":
            reply.resolve(message.ticket)


KINDS = st.sampled_from(["now", "later", "later", "relay", "never", "refuse", "crash"])


@for_all(
    150,
    plan=scripts(st.tuples(TIMES, KINDS, TIMES, st.none() | TIMES), tasks=6),
    stop_at=st.integers(0, 20),
)
async def test_every_ask_ends_with_its_own_answer_and_only_unseen_work_is_undone(plan, stop_at):
    seen, unseen, sent = [], [], []

    async def ask(pause, kind, takes, patience):
        await trio.sleep(pause)
        sent.append(ticket := object())
        began, limit = trio.current_time(), 1000 if patience is None else patience
        with trio.move_on_after(limit) as scope:
            try:
                assert await actor.ask(Work(kind, ticket, takes)) is ticket
                return seen.append(ticket)
            except RunError as error:
                assert (kind, error.args) == ("refuse", (ticket,))
            except ClosedError:
                assert actor.refusal or actor.failures
        assert trio.current_time() <= min(began + limit, max(began, stop_at + 1))
        assert patience is not None or not scope.cancelled_caught
        if kind not in ("refuse", "crash") and ticket in actor.handled:
            unseen.append(ticket)

    async with Supervisor() as supervisor, trio.open_nursery() as nursery:
        await supervisor.start(actor := Worker(supervisor, stops_in=1))
        nursery.start_soon(play, plan, ask)
        await trio.sleep(stop_at)
        assert bool(actor.refusal) == (actor.failures > MAX_RESTARTS)
        await supervisor.stop(actor)

    assert not actor.overlaps
    assert len(set(actor.handled)) == len(actor.handled)
    assert [actor.undone[ticket] for ticket in seen] == [0] * len(seen)
    assert [actor.undone[ticket] for ticket in unseen] == [1] * len(unseen)
    assert actor.life == ["starting", "up", "down"]


@for_all(
    150,
    plan=scripts(st.tuples(TIMES, TIMES, st.booleans(), st.none() | TIMES, st.none() | TIMES)),
    close_at=st.integers(0, 12),
)
async def test_whatever_starts_is_torn_down_once_and_the_last_goes_first(plan, close_at):
    actors, left_to_the_close = [], []

    async def start(starts_in, stops_in, sound, patience, stop_after):
        actor = Worker(supervisor, starts_in, stops_in, sound)
        actors.append(actor)
        with suppress(ClosedError), trio.move_on_after(1000 if patience is None else patience):
            try:
                await supervisor.start(actor)
            except RunError:
                assert not sound and actor.stopped.is_set()
                return
            assert "up" in actor.life
            if stop_after is None:
                return left_to_the_close.append(actor)
            await trio.sleep(stop_after)
            await supervisor.stop(actor)
            assert actor.life[-1] == "down"

    async with trio.open_nursery() as nursery, Supervisor(1000) as supervisor:
        nursery.start_soon(play, plan, start)
        await trio.sleep(close_at)

    assert trio.current_time() < 1000
    for actor in actors:
        assert actor.life in ([], ["down"], ["starting", "down"], ["starting", "up", "down"])
    lasting = [actor for actor in actors if actor in left_to_the_close]
    for earlier, later in pairwise(lasting):
        assert later.stopped_at <= earlier.stopping_at


def test_the_seed_decides_the_order_of_tasks():
    async def order():
        async def note(number):
            seen.append(number)

        seen = []
        await play([[(number,)] for number in range(8)], note)
        return tuple(seen)

    @seeded(10)
    @given(st.random_module())
    def record(_):
        orders.append(trio.run(order))

    orders = []
    record()
    record()
    assert orders[:10] == orders[10:]
    assert len(set(orders)) > 5
